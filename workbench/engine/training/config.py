"""The user's own `config`, as plain JSON."""

import argparse
import dataclasses
import enum
import inspect
import math
import re
from collections.abc import Mapping, Set
from typing import Any

import mlx.nn as nn
import numpy as np

from workbench.engine.training.settings import described
from workbench.errors import WorkbenchError

MAX_VALUES, MAX_DEPTH, MAX_TEXT = 10_000, 32, 100_000
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def checked_config(config: object) -> dict[str, Any] | None:
    """A copy of `config`, which later changes to it do not reach."""
    if config is not None and _fields(config) is None:
        raise WorkbenchError(
            f"config is a {type(config).__name__}, and must be a dict or an instance of a "
            "dataclass. Pass one such as config={'width': 128}."
        )
    return _Copier().copy(config, ("config",))


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, argparse.Namespace):
        return vars(value)
    return value if isinstance(value, Mapping) and not isinstance(value, nn.Module) else None


class _Copier:
    def __init__(self) -> None:
        self._values = 0

    def copy(self, value: Any, path: tuple[str, ...]) -> Any:
        is_array = hasattr(value, "tolist") and not isinstance(value, type)
        self._values += 1
        size = math.prod(getattr(value, "shape", ())) if is_array else 0
        is_long = isinstance(value, str) and len(value) > MAX_TEXT
        if is_long or self._values + size > MAX_VALUES or len(path) > MAX_DEPTH:
            raise WorkbenchError(
                f"config is too large at {'.'.join(path[:4])!r}. It may hold {MAX_VALUES:,} "
                f"values, {MAX_DEPTH} levels deep, and texts of {MAX_TEXT:,} characters. Keep "
                "data and models out of it, and give their names."
            )
        if (fields := _fields(value)) is not None:
            return {str(key): self.copy(item, (*path, str(key))) for key, item in fields.items()}
        if isinstance(value, list | tuple | Set):
            items = sorted(value, key=repr) if isinstance(value, Set) else value
            return [self.copy(item, (*path, str(n))) for n, item in enumerate(items)]
        if isinstance(value, np.longdouble):  # Python has no number for it.
            return float(value)
        return self.copy(value.tolist(), path) if is_array else _leaf(value)


def _leaf(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, str | int | float):
        return value
    if inspect.isfunction(value):
        return described(value)
    # An address would make the same setting differ between two processes.
    return getattr(value, "__name__", None) or _ADDRESS.sub("", str(value))[:MAX_TEXT]
