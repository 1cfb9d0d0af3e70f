"""A walk over everything that a step can read: its arrays, and the Python values around them.

The arrays become the compiled step's inputs. Compilation freezes the Python values, so they are
recorded as facts, and a step is traced again when one changes.
"""

import enum
import functools
import inspect
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.optimizers import Optimizer

from workbench.engine.backend.hooks import layer_methods
from workbench.engine.backend.source_lines import is_library
from workbench.engine.execution.bytecode import Names, names_in
from workbench.engine.execution.holders import InCell, InSlots, InTuple

_PLAIN = (bool, int, float, complex, str, bytes, type(None), mx.Dtype, enum.Enum, np.generic, range)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})

# Beyond these, a value is known by its identity or its length alone, to keep the walk quick.
_MAX_ITEMS = 1024
_MAX_MLX_ITEMS = 16
_MAX_OBJECT_DEPTH = 3

ARRAY_OUTSIDE = "array outside the model"

# The layer, the attribute or variable, and the keys below it.
Where = tuple[Any, ...]


class Same:
    """Equal only to the very same object, which it keeps alive so that its `id` is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


class Survey:
    """One walk.

    Attributes:
        slots: The container and key of every array of the model and the optimizer.
        facts: The shape and type of those arrays, and every Python value in reach.
        containers: The dicts and lists in reach, which a rollback restores.
        variables: The namespace, name and value of each global and enclosed variable in reach.
        generators: NumPy's and Python's random generators in reach.
        functions: The code in reach, and in `names` what it reads and updates.
    """

    def __init__(self, roots: dict[str, Any], functions: Iterable[object]) -> None:
        self.slots: list[tuple[Any, Any]] = []
        self.facts: dict[Where, Hashable] = {}
        self.containers: list[Any] = []
        self.variables: list[tuple[Any, str, Any]] = []
        self.generators: list[Any] = []
        self.has_float64 = False
        self._layout: dict[Where, Hashable] = {}
        self._forms: list[tuple[tuple[int, ...], mx.Dtype]] = []
        self._found: list[tuple[Any, Any, Any]] = []
        self._lengths: list[tuple[Any, int]] = []
        self._changeable: list[tuple[Any, Hashable]] = []
        self._outside: list[tuple[str, Any]] = []
        self.functions: list[types.FunctionType] = []
        self._seen: set[int] = set()
        for name in roots:
            self._visit(roots, name, (name, ""), True, 0)
        for index, function in enumerate(functions):
            self._visit([function], 0, ("<loss>", "", index), False, 0)

        self.names = _names_of(tuple(Same(function.__code__) for function in self.functions))
        # A counter or a log that the code never reads cannot change what it computes.
        unread = self.names.updated - self.names.read.keys()
        self.facts = {where: v for where, v in self.facts.items() if where[1] not in unread}
        self.facts |= self._layout
        self.containers += [container for name, container in self._outside if name not in unread]
        self.variables = [variable for variable in self.variables if variable[1] not in unread]

    def still_holds(self) -> bool:
        """Whether a new walk would find the same. This is many times quicker than one."""
        try:
            arrays = [parent[key] for parent, key in self.slots]
            return (
                all(parent[key] is value for parent, key, value in self._found)
                and all(len(container) == length for container, length in self._lengths)
                and all(_contents(value) == contents for value, contents in self._changeable)
                and [(a.shape, a.dtype) for a in arrays if type(a) is mx.array] == self._forms
            )
        except (LookupError, TypeError, ValueError):  # something has gone
            return False

    def _visit(self, parent: Any, key: Any, where: Where, inside: bool, depth: int) -> None:
        """Visit `parent[key]`. `inside` says that it is part of a module or an optimizer."""
        value = parent[key]
        if inside and isinstance(value, mx.array):
            self.slots.append((parent, key))
            self._forms.append((value.shape, value.dtype))
            self._layout[where] = (len(self.slots), *self._forms[-1])
            self.has_float64 |= value.dtype == mx.float64
            return
        self._found.append((parent, key, value))
        if isinstance(value, _PLAIN):
            self.facts[where] = repr(value)
        elif isinstance(value, tuple):
            self._visit_items(InTuple(parent, key), value, where, inside, depth)
        elif isinstance(value, mx.array | np.ndarray | set | frozenset):
            self.facts[where] = _contents(value)
            self._changeable.append((value, self.facts[where]))
        elif isinstance(value, _GENERATORS):
            self.generators.append(value)
        elif isinstance(value, dict | list | deque) and not isinstance(value, nn.Module):
            if self._is_new(value):
                self._keep(value, where, inside)
                self._visit_items(value, value, where, inside, depth)
        else:
            # A bound method is a new object at each access.
            self.facts[where] = Same(
                getattr(value, "__func__", value) if callable(value) else value
            )
            if self._is_new(value):
                self._visit_object(value, where, depth)

    def _is_new(self, value: object) -> bool:
        new = id(value) not in self._seen
        self._seen.add(id(value))
        return new

    def _keep(self, container: Any, where: Where, inside: bool) -> None:
        self._lengths.append((container, len(container)))
        if inside:
            self.containers.append(container)
        elif len(container) <= _MAX_ITEMS:
            self._outside.append((where[1], container))

    def _visit_items(self, parent: Any, items: Any, where: Where, inside: bool, depth: int) -> None:
        if len(items) > _MAX_ITEMS:
            first = next(iter(items.values() if isinstance(items, dict) else items))
            if not inside or isinstance(first, _PLAIN):
                self.facts[where] = len(items)
                return
        for key in items if isinstance(items, dict) else range(len(items)):
            self._visit(parent, key, (*where, key), inside, depth)

    def _visit_object(self, value: Any, where: Where, depth: int) -> None:
        if isinstance(value, nn.Module | Optimizer):
            path = ".".join(str(part) for part in where if part != "")
            self._visit_class(type(value), path)
            for attributes in (value, vars(value)) if isinstance(value, dict) else (vars(value),):
                self._keep(attributes, where, True)
                for name in attributes:
                    self._visit(attributes, name, (path, name), True, 0)
        elif isinstance(value, types.FunctionType):
            if where[1] == "" or not value.__code__.co_filename.startswith(_INSTALLED):
                self._visit_function(value, where[0])
        elif isinstance(value, types.MethodType):
            self._visit_items([value.__func__, value.__self__], (0, 1), where, False, depth)
        elif isinstance(value, functools.partial):
            parts = [value.func, value.args, value.keywords]
            self._visit_items(parts, parts, where, False, depth)
        elif isinstance(value, type):
            self._visit_class(value, where[0])
        elif depth < _MAX_OBJECT_DEPTH and _is_users_object(value):
            self._visit_class(type(value), where[0])
            attributes = getattr(value, "__dict__", {})
            self._keep(attributes, where, False)
            for name in attributes:
                self._visit(attributes, name, (where[0], name, *where[1:]), False, depth + 1)
            for name in _filled_slots(value):
                self._visit_variable(InSlots(value), name, (where[0], name, *where[1:]), depth + 1)

    def _visit_class(self, kind: type, layer: str) -> None:
        if (kind, "methods") in self.facts:
            return
        self.facts[kind, "methods"] = None
        if kind.__module__.startswith("mlx."):
            self.functions += _methods_of_mlx_class(kind)
            return
        for _, _, method in layer_methods(kind):
            if issubclass(kind, nn.Module) or not method.__code__.co_filename.startswith(
                _INSTALLED
            ):
                self._visit_function(method, layer)
        for name, value in vars(kind).items():
            if isinstance(value, _PLAIN) and not name.startswith("__"):
                self._visit(vars(kind), name, (layer, name, kind), False, 0)

    def _visit_function(self, function: types.FunctionType, layer: str) -> None:
        code = function.__code__
        self.functions.append(function)
        if is_library(code.co_filename):
            return
        for name in names_in(code, code.co_filename).globals & function.__globals__.keys():
            self._visit_variable(function.__globals__, name, (layer, name, id(code)))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not assigned yet.
                self._visit_variable(InCell(cell), name, (layer, name, id(cell)))

    def _visit_variable(self, namespace: Any, name: str, where: Where, depth: int = 0) -> None:
        self.variables.append((namespace, name, namespace[name]))
        self._visit(namespace, name, where, False, depth)


@functools.cache
def _methods_of_mlx_class(kind: type) -> list[types.FunctionType]:
    methods = [inspect.unwrap(method) for _, _, method in layer_methods(kind)]
    return methods if issubclass(kind, nn.Module) else []


@functools.lru_cache(maxsize=16)
def _names_of(codes: tuple[Same, ...]) -> Names:
    names = Names()
    for code in sorted((same.value for same in codes), key=lambda c: is_library(c.co_filename)):
        names.merge(names_in(code, code.co_filename))
    return names


def _filled_slots(value: object) -> list[str]:
    """The attributes that an object keeps in `__slots__`, unless its class is a library's."""
    kinds = [kind for kind in type(value).__mro__ if "__slots__" in vars(kind)]
    own = [kind for kind in kinds if not _is_installed(kind)]
    members = (n for k in own for n, m in vars(k).items() if inspect.ismemberdescriptor(m))
    return [name for name in members if hasattr(value, name)]


def _is_installed(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return file.startswith(_INSTALLED)


def _is_users_object(value: object) -> bool:
    """Whether `value` may be settings of the user's, and not a module, a logger or a trainer."""
    if isinstance(value, types.ModuleType) or not isinstance(getattr(value, "__dict__", {}), dict):
        return False
    home = type(value).__module__
    return not home.startswith(("workbench.engine", "workbench.records", "logging", "pandas"))


def _contents(value: Any) -> Hashable:
    """The fact for an array or a set, which can be changed in place."""
    if isinstance(value, set | frozenset):
        return frozenset(value) if len(value) <= _MAX_ITEMS else len(value)
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.size <= _MAX_ITEMS else Same(value)
    with suppress(ValueError, RuntimeError):  # An array left over from a trace has no value.
        if value.size <= _MAX_MLX_ITEMS:
            return ARRAY_OUTSIDE, repr(value.tolist())
    return ARRAY_OUTSIDE, Same(value)
