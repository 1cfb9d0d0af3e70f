"""Extends the walk of a model to all that its code can read: classes, functions and objects."""

import enum
import functools
import gc
import inspect
import itertools
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.optimizers import Optimizer

from workbench.engine.backend.code import names_in
from workbench.engine.backend.hooks import Proxy
from workbench.engine.backend.random_state import GENERATORS
from workbench.engine.backend.source_lines import is_engine, is_installed, is_library
from workbench.engine.backend.walk import Node, is_container, members

PLAIN = (bool, int, float, complex, str, bytes, type(None), mx.Dtype, enum.Enum, np.generic, range)
_LEAVES = (*PLAIN, *GENERATORS, mx.array, np.ndarray)

# Past these limits, a value is known by its identity or its length alone, to keep the walk quick.
MAX_ITEMS = 1024
_MAX_NODES_OUTSIDE = 20_000
_MAX_DEPTH, _MAX_DEPTH_IN_LIBRARIES = 12, 3

_OPAQUE_HOMES = ("workbench.engine", "workbench.records", "logging", "pandas", "threading")
# The attributes through which a wrapper holds the code that it runs.
_WRAPPED: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}
_HEAP_TYPE = 1 << 9  # The flag of a class that was not compiled into Python or an extension.
_NEVER_IN_A_STEP = ("__init__", "__repr__", "__str__", "__post_init__", "__annotate_func__")


class _Attribute:
    """Lets one attribute of an object be read and set like an item of a dict, under any key."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name

    def __getitem__(self, key: Any) -> Any:
        try:
            return getattr(self._owner, self._name)
        except (AttributeError, ValueError):  # A slot or an enclosed variable is not assigned yet.
            return None

    def __setitem__(self, key: Any, value: Any) -> None:
        object.__setattr__(self._owner, self._name, value)


class _Referents:
    """The functions inside one of MLX's wrappers, such as a `custom_function` with its rules."""

    def __init__(self, wrapper: object) -> None:
        self._wrapper = wrapper

    def __len__(self) -> int:
        return len(gc.get_referents(self._wrapper))

    def __getitem__(self, index: int) -> Any:
        return gc.get_referents(self._wrapper)[index]


class Reach:
    """Gives the members of each node of one walk, and goes into each object only once.

    Attributes:
        containers: Everything whose length may change: containers and objects' namespaces.
        variables: The nodes whose holder is not among those, such as globals and closures.
        functions: The functions whose globals were followed.
    """

    def __init__(self) -> None:
        self.containers: list[Any] = []
        self.variables: list[Node] = []
        self.functions: list[types.FunctionType] = []
        self._seen: set[int] = set()
        self._globals: set[tuple[int, str]] = set()
        self._room = _MAX_NODES_OUTSIDE

    def members(self, node: Node) -> list[Node]:
        value = node.value
        if isinstance(value, _LEAVES) or id(value) in self._seen:
            return []
        if not isinstance(value, tuple | types.ModuleType):
            self._seen.add(id(value))
        if is_container(value):
            return self._items(node)
        if isinstance(value, nn.Module | Optimizer):
            self.containers += [part for part in (value, vars(value)) if isinstance(part, dict)]
            return [*members(node), *_attributes(node, "__class__")]
        found = self._outside(node) if self._room > 0 else []
        self._room -= len(found)
        return found

    def _items(self, node: Node) -> list[Node]:
        items, outside = node.value, not is_in_state(node)
        if not isinstance(items, tuple):
            self.containers.append(items)
        if len(items) > MAX_ITEMS or self._room <= 0:
            first = next(iter(items.values() if isinstance(items, dict) else items), None)
            if outside or isinstance(first, PLAIN):
                return []
        self._room -= len(items) if outside else 0
        return members(node)

    def _outside(self, node: Node) -> list[Node]:
        value = node.value
        if isinstance(value, Proxy):  # A supervised script made it before its trainer.
            return _attributes(node, "like")
        if isinstance(value, types.FunctionType):
            return self._function(node)
        if isinstance(value, type):
            return self._class(node)
        if isinstance(value, types.ModuleType):
            return self._module(node)
        if isinstance(value, types.BuiltinMethodType):  # Those of some C types are a subclass.
            return _attributes(node, "__self__")
        if type(value) in _WRAPPED:
            return _attributes(node, *_WRAPPED[type(value)])
        if callable(value) and type(value).__module__ == "mlx.core":
            self.containers.append(referents := _Referents(value))
            return [Node(referents, index, node) for index in range(len(referents))]
        return self._object(node)

    def _object(self, node: Node) -> list[Node]:
        value, kind = node.value, type(node.value)
        namespace = getattr(value, "__dict__", None)
        deepest = _MAX_DEPTH_IN_LIBRARIES if is_librarys(kind) else _MAX_DEPTH
        if is_opaque(kind) or _depth(node) >= deepest:
            return []
        slots = [
            name
            for base in kind.__mro__
            if "__slots__" in vars(base) and not is_librarys(base)
            for name, member in vars(base).items()
            if inspect.ismemberdescriptor(member)
        ]
        found = _attributes(node, *slots)
        self.variables += found
        if isinstance(namespace, dict):
            self.containers.append(namespace)
            found += [Node(namespace, name, node) for name in list(namespace)]
        return found + _attributes(node, "__class__")

    def _class(self, node: Node) -> list[Node]:
        kind, namespace = node.value, vars(node.value)
        is_layer = issubclass(kind, nn.Module) and kind is not nn.Module
        if is_librarys(kind) and not is_layer:
            return []
        self.containers.append(namespace)
        found = [
            Node(namespace, name, node)
            for name, value in namespace.items()
            if not name.startswith("__")
            or (inspect.isfunction(value) and name not in _NEVER_IN_A_STEP)
        ]
        self.variables += found
        return found + _attributes(node, "__bases__")

    def _function(self, node: Node) -> list[Node]:
        function, code = node.value, node.value.__code__
        if is_engine(code.co_filename):
            return _attributes(node, "__wrapped__") if code.co_name == "gradient" else []
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        found = [Node(_Attribute(cell, "cell_contents"), name, node) for name, cell in cells]
        self.variables += found
        # A library's closure may wrap the user's code, as `join_schedules` does.
        if is_library(code.co_filename) or (
            is_installed(code.co_filename) and not _is_step_code(node)
        ):
            return found
        self.functions.append(function)
        self.containers.append(vars(function))
        names = names_in(code)
        return [
            *found,
            *self._named(node, function.__globals__, names.globals),
            *self._named(node, sys.modules, names.imports),
            *(Node(vars(function), name, node) for name in vars(function)),
            *_attributes(node, "__code__", "__defaults__", "__kwdefaults__"),
        ]

    def _module(self, node: Node) -> list[Node]:
        """The attributes that the nearest function names, or all of a module of settings."""
        namespace = vars(node.value)
        if node.value.__name__.partition(".")[0] in ("mlx", "builtins", "workbench"):
            return []
        user = next(above.value for above in node.ancestors() if not inspect.ismodule(above.value))
        if isinstance(user, types.FunctionType):
            # A look replaces `default_rng` for a while, to see whether it is given a seed.
            names = (name for name in names_in(user.__code__).lines if name != "default_rng")
            return self._named(node, namespace, names)
        if node.value in (np.random, random):
            return self._named(node, namespace, ["random"])
        if is_installed(namespace.get("__file__") or "<frozen >"):
            return []
        return self._named(
            node, namespace, [n for n, v in namespace.items() if isinstance(v, PLAIN)]
        )

    def _named(self, node: Node, namespace: dict[str, Any], names: Iterable[str]) -> list[Node]:
        found = []
        for name in (name for name in names if name in namespace):
            # Each function reads its own attributes of a module, so a module is visited again.
            if inspect.ismodule(namespace[name]) or (id(namespace), name) not in self._globals:
                self._globals.add((id(namespace), name))
                found.append(Node(namespace, name, node))
        self.variables += found
        return found


def is_in_state(node: Node) -> bool:
    """Whether `node` is a root, or is held by a root, a layer or an optimizer."""
    return node.owner is None or isinstance(node.owner, nn.Module | Optimizer)


def is_opaque(kind: type) -> bool:
    """Whether objects of this class change all the time, in ways that are nothing to a step."""
    return str(kind.__module__).startswith(_OPAQUE_HOMES)


def _attributes(node: Node, *names: str) -> list[Node]:
    return [Node(_Attribute(node.value, name), name, node) for name in names]


def _is_step_code(node: Node) -> bool:
    """Whether an installed function is the objective itself, or a method of a layer."""
    owner = next(_owners(node), None)
    return owner is None or (isinstance(owner, type) and issubclass(owner, nn.Module))


def _owners(node: Node) -> Iterator[Any]:
    """What holds `node`, nearest first, apart from containers and wrappers such as `partial`."""
    values = (above.value for above in node.ancestors())
    return (value for value in values if not is_container(value) and type(value) not in _WRAPPED)


def is_librarys(kind: type) -> bool:
    if kind is types.SimpleNamespace:
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_native = not kind.__flags__ & _HEAP_TYPE or str(kind.__module__).startswith("mlx.")
    return is_native or bool(file and is_installed(file))


def _depth(node: Node) -> int:
    """How many plain objects lie between `node` and the nearest layer, class or function."""
    anchors = (nn.Module, Optimizer, type, types.FunctionType, types.ModuleType)
    return len(list(itertools.takewhile(lambda o: not isinstance(o, anchors), _owners(node))))
