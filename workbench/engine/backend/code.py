"""What Python code names, and which code runs."""

import copy
import dis
import functools
import gc
import sys
import types
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from workbench.engine.backend.mlx_errors import reads_a_value
from workbench.engine.backend.source_lines import is_installed, is_library, shown_name


class Names(NamedTuple):
    """The names that a function and the functions inside it use.

    Attributes:
        lines: Every global, variable, attribute and text, and the last line that has it.
    """

    globals: list[str]
    imports: list[str]
    lines: dict[str, int]


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    used = [i for inner in nested_code(code) for i in dis.get_instructions(inner)]
    used = [instruction for instruction in used if isinstance(instruction.argval, str)]
    return Names(
        list(dict.fromkeys(i.argval for i in used if i.opname.endswith("_GLOBAL"))),
        list(dict.fromkeys(i.argval for i in used if i.opname == "IMPORT_NAME")),
        {i.argval: (i.positions and i.positions.lineno) or 0 for i in used},
    )


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


class Calls:
    """The code that this thread runs inside the `with` block, unless a debugger is attached.

    Attributes:
        code: Each code object that ran, and its globals.
        caught: An error for reading a traced array, which the code may have swallowed.
    """

    def __init__(self) -> None:
        self.code: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        self.caught: tuple[BaseException, str] | None = None

    def __enter__(self) -> "Calls":
        if sys.gettrace() is None:
            sys.settrace(self._on_call)
        return self

    def __exit__(self, *exception: object) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(None)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if is_library(frame.f_code.co_filename):
            return None
        self.code[id(frame.f_code)] = frame.f_code, frame.f_globals
        frame.f_trace_lines = False
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and self.caught is None and reads_a_value(argument[1]):
            line = f"{shown_name(frame.f_code.co_filename)}:{frame.f_lineno}"
            self.caught = copy.copy(argument[1]), line
        return self._on_event

    def users_functions(self, known: Iterable[types.FunctionType]) -> list[types.FunctionType]:
        """The functions of the user's own that ran, apart from those `known` and their parts."""
        seen = {id(code) for function in known for code in nested_code(function.__code__)}
        ran = [pair for pair in self.code.values() if _is_users(*pair)]
        seen |= {id(inner) for code, _ in ran for inner in list(nested_code(code))[1:]}
        return [_function_of(code, namespace) for code, namespace in ran if id(code) not in seen]

    @property
    def a_library_may_draw(self) -> bool:
        """Whether a library ran that may use the global generators, as SciPy and PyTorch do."""
        return any(
            name == "torch"
            or ("random" in name and is_installed(code.co_filename) and "mx" not in namespace)
            for code, namespace in self.code.values()
            for name in (*code.co_names, *code.co_freevars)
        )


def _is_users(code: CodeType, namespace: dict[str, Any]) -> bool:
    """What `eval` runs is no function, and dataclasses and named tuples generate their methods."""
    is_generated = code.co_filename == "<string>" and (
        "__create_fn__" in code.co_qualname or "_tuple_new" in namespace
    )
    return not (is_installed(code.co_filename) or is_generated or code.co_name == "<module>")


def _function_of(code: CodeType, namespace: dict[str, Any]) -> types.FunctionType:
    """A frame does not know its function, and only a search of the heap finds a closure's cells."""
    for holder in gc.get_referrers(code) if code.co_freevars else ():
        if isinstance(holder, types.FunctionType) and holder.__code__ is code:
            return holder
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, namespace, closure=cells)
