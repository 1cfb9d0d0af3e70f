"""Undoes what importing the workbench does to MLX, until the script imports it for itself."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from workbench.engine.backend import blas

_PACKAGE = __name__.partition(".")[0]


class _Reimport(Loader):
    """Notices an import of a package that is loaded already, and gives it that same package."""

    def __init__(self, on_import: Callable[[], object]) -> None:
        self._package, self._on_import = sys.modules.pop(_PACKAGE), on_import
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == _PACKAGE else None

    def exec_module(self, module: ModuleType) -> None:
        self._on_import()

    def close(self) -> None:
        sys.modules[_PACKAGE] = self._package
        if self in sys.meta_path:
            sys.meta_path.remove(self)


@contextmanager
def as_under_python() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(blas.stock("the script does not import workbench"))
        stack.callback(_Reimport(stack.close).close)
        yield
