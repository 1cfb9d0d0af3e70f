"""Everything that a step can read: its arrays, and the Python values around them.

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
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.optimizers import Optimizer

from workbench.engine.backend.hooks import layer_methods
from workbench.engine.backend.source_lines import is_library
from workbench.engine.backend.walk import Node, is_container, members, walk
from workbench.engine.execution.bytecode import Names, names_in

_PLAIN = (bool, int, float, complex, str, bytes, type(None), mx.Dtype, enum.Enum, np.generic, range)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})

# Beyond these, a value is known by its identity or its length alone, to keep the walk quick.
_MAX_ITEMS = 1024
_MAX_MLX_ITEMS = 16
_MAX_OBJECT_DEPTH = 3

ARRAY_OUTSIDE = "array outside the model"


class Same:
    """Equal only to the very same object, which it keeps alive so that its `id` is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


class _Attribute:
    """Lets one attribute of an object be read and set like an item of a dict, under any key."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name

    def __getitem__(self, key: Any) -> Any:
        return getattr(self._owner, self._name, None)

    def __setitem__(self, key: Any, value: Any) -> None:
        object.__setattr__(self._owner, self._name, value)


class Captured:
    """One walk from the named `roots`.

    Attributes:
        slots: The holder and key of every array of a layer or an optimizer.
        facts: By path, the shape and type of those arrays, and every Python value in reach.
        nodes: By path, where each of those was found.
        containers: The dicts and lists in reach, which a rollback restores.
        variables: The global and enclosed variables in reach, which it restores too.
        generators: NumPy's and Python's random generators in reach.
        functions: The code in reach, and in `names` what it reads and updates.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        self.slots: list[tuple[Any, Any]] = []
        self.facts: dict[tuple[Any, ...], Hashable] = {}
        self.nodes: dict[tuple[Any, ...], Node] = {}
        self.generators: list[Any] = []
        self.functions: list[types.FunctionType] = []
        self.variables: list[Node] = []
        self._containers: list[tuple[Node, Any]] = []
        self._forms: list[tuple[tuple[int, ...], mx.Dtype]] = []
        self._found: list[tuple[Any, Any, Any]] = []
        self._changeable: list[tuple[Any, Hashable]] = []
        self._seen: set[int] = set()
        for name in roots:
            for node in walk(Node(roots, name), self._members):
                self._note(node)
        self.has_float64 = any(dtype == mx.float64 for _, dtype in self._forms)
        self._lengths = [(container, len(container)) for _, container in self._containers]

        self.names = _names_of(tuple(Same(function.__code__) for function in self.functions))
        # A counter or a log that the code never reads cannot change what it computes.
        unread = self.names.updated - self.names.read.keys()
        for path, node in self.nodes.items():
            if node.attribute.key in unread and not _is_slot(node):
                self.facts.pop(path, None)
        self.variables = [node for node in self.variables if node.key not in unread]
        self.containers = [
            container
            for node, container in self._containers
            if not isinstance(container, tuple)
            if _is_in_state(node)
            or (node.attribute.key not in unread and len(container) <= _MAX_ITEMS)
        ]

    def still_holds(self) -> bool:
        """Whether a new walk would find the same. This is many times quicker than one."""
        try:
            arrays = [holder[key] for holder, key in self.slots]
            return (
                all(holder[key] is value for holder, key, value in self._found)
                and all(len(container) == length for container, length in self._lengths)
                and all(_contents(value) == contents for value, contents in self._changeable)
                and [(a.shape, a.dtype) for a in arrays if type(a) is mx.array] == self._forms
            )
        except (LookupError, TypeError, ValueError):  # something has gone
            return False

    def _note(self, node: Node) -> None:
        value, path = node.value, node.path
        self.nodes[path] = node
        if _is_slot(node):
            self.slots.append((node.holder, node.key))
            self._forms.append((value.shape, value.dtype))
            self.facts[path] = (len(self.slots), *self._forms[-1])
            return
        self._found.append((node.holder, node.key, value))
        if isinstance(value, _PLAIN):
            self.facts[path] = repr(value)
        elif isinstance(value, mx.array | np.ndarray | set | frozenset):
            self.facts[path] = _contents(value)
            self._changeable.append((value, self.facts[path]))
        elif isinstance(value, _GENERATORS):
            self.generators.append(value)
        elif not is_container(value):
            # A bound method is a new object at each access.
            self.facts[path] = Same(getattr(value, "__func__", value) if callable(value) else value)

    def _members(self, node: Node) -> list[Node]:
        value = node.value
        if isinstance(value, (*_PLAIN, *_GENERATORS, mx.array)) or id(value) in self._seen:
            return []
        if not isinstance(value, tuple):
            self._seen.add(id(value))
        if is_container(value):
            return self._items(node)
        if isinstance(value, types.FunctionType):
            return self._variables(node)
        if isinstance(value, types.MethodType):
            return [Node(_Attribute(value, name), name, node) for name in ("__func__", "__self__")]
        if isinstance(value, functools.partial):
            return [
                Node(_Attribute(value, name), name, node) for name in ("func", "args", "keywords")
            ]
        return self._methods(node) if isinstance(value, type) else self._attributes(node)

    def _items(self, node: Node) -> list[Node]:
        items = node.value
        self._containers.append((node, items))
        if len(items) > _MAX_ITEMS:
            first = next(iter(items.values() if isinstance(items, dict) else items))
            if not _is_in_state(node) or isinstance(first, _PLAIN):
                self.facts[node.path] = len(items)
                return []
        return members(node)

    def _attributes(self, node: Node) -> list[Node]:
        value, kind = node.value, Node(_Attribute(node.value, "__class__"), "__class__", node)
        if isinstance(value, nn.Module | Optimizer):
            self._containers += [(node, c) for c in (value, vars(value)) if isinstance(c, dict)]
            return [*members(node), kind]
        if _object_depth(node) >= _MAX_OBJECT_DEPTH or not _is_users_object(value):
            return []
        attributes = getattr(value, "__dict__", {})
        self._containers.append((node, attributes))
        slots = [Node(_Attribute(value, name), name, node) for name in _filled_slots(value)]
        self.variables += slots
        return [*(Node(attributes, name, node) for name in attributes), *slots, kind]

    def _methods(self, node: Node) -> list[Node]:
        kind = node.value
        methods = {name: method for _, name, method in layer_methods(kind)}
        if kind.__module__.startswith("mlx."):
            self.functions += map(
                inspect.unwrap, methods.values() if issubclass(kind, nn.Module) else ()
            )
            return []
        plain = [n for n, v in vars(kind).items() if isinstance(v, _PLAIN) and n[:2] != "__"]
        found = [
            Node({(owner, name): method}, (owner, name), node)
            for owner, name, method in layer_methods(kind)
        ]
        return found + [Node(vars(kind), name, node) for name in plain]

    def _variables(self, node: Node) -> list[Node]:
        function, code = node.value, node.value.__code__
        is_of_a_layer = isinstance(node.owner, type) and issubclass(node.owner, nn.Module)
        if code.co_filename.startswith(_INSTALLED) and node.owner is not None and not is_of_a_layer:
            return []
        self.functions.append(function)
        if is_library(code.co_filename):
            return []
        names = sorted(names_in(code, code.co_filename).globals & function.__globals__.keys())
        found = [Node(function.__globals__, name, node) for name in names]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not assigned yet.
                found.append(Node(_Attribute(cell, "cell_contents"), name, node))
        self.variables += found
        return found


def _is_in_state(node: Node) -> bool:
    """Whether `node` is a layer, an optimizer or a root, or is held by one."""
    kinds = (nn.Module, Optimizer)
    return node.owner is None or isinstance(node.owner, kinds) or isinstance(node.value, kinds)


def _is_slot(node: Node) -> bool:
    return isinstance(node.value, mx.array) and _is_in_state(node)


def _object_depth(node: Node) -> int:
    """How many plain objects lie between `node` and the nearest layer, class or function."""
    if _is_in_state(node) or isinstance(node.owner, type | types.FunctionType):
        return 0
    assert node.attribute.parent
    return _object_depth(node.attribute.parent) + 1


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
