"""A second module with a model's layers, in which other weights can be shown."""

import copy
import functools
import gc
import types
from collections.abc import Mapping
from typing import Any, NoReturn

import mlx.core as mx
import mlx.nn as nn

from workbench.engine.backend.internals import frozen_keys, under_checkpoint
from workbench.engine.backend.trees import like
from workbench.engine.backend.walk import CONTAINERS, walk_model
from workbench.engine.devices.device import streams, use_stream
from workbench.engine.execution.reach import is_opaque
from workbench.engine.execution.transaction import refill
from workbench.errors import WorkbenchError

# A larger array keeps the model's own handle, so that a step's memory counts it once.
_MOST_BYTES_APART = 2**20
_MOST_SEARCHED = 20_000


class Twin:
    """Copies the layers, and whatever leads to one, such as a lambda. All else is shared.

    Each copy is kept and refilled, so that one which the user holds stays up to date.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # These hold each original too, so that its `id` is not reused.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._shared: dict[int, Any] = {}

    def follow(self, weights: Mapping[str, mx.array]) -> nn.Module:
        """The module, with these `weights` and the model's other arrays, settings and layers."""
        nodes = list(walk_model(self._model))
        self._parts = {id(node.value) for node in nodes if isinstance(node.value, CONTAINERS)}
        self._parts.discard(id(()))
        self._old_copies, self._copies = self._copies, {}
        self._old_shared, self._shared = self._shared, {}
        twin = self._copy(self._model)
        self._old_copies, self._old_shared = {}, {}
        for node in list(walk_model(twin)):
            if isinstance(node.value, mx.array):
                node.assign(_shown(node.value, weights.get(node.name)))
        return twin

    def _copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if not self._leads_to_a_layer(value):
            return value
        if (inner := under_checkpoint(value)) is not None:
            return self._copy(inner.__call__ if isinstance(inner, nn.Module) else inner)
        if isinstance(value, tuple):
            return like(value, map(self._copy, value))
        if type(value) is types.MethodType:
            return types.MethodType(self._copy(value.__func__), self._copy(value.__self__))
        _, twin = self._old_copies.get(id(value)) or (value, _shell(value))
        self._copies[id(value)] = value, twin
        if not isinstance(twin, _Uncopied):
            self._fill(twin, value)
        return twin

    def _fill(self, twin: Any, value: Any) -> None:
        if isinstance(value, dict):
            refill(twin, {key: self._copy(item) for key, item in dict.items(value)})
        elif isinstance(value, CONTAINERS):
            refill(twin, list(map(self._copy, value)))
        elif isinstance(value, types.FunctionType):
            for cell, own in zip(value.__closure__ or (), twin.__closure__ or (), strict=True):
                for contents in gc.get_referents(cell):  # A cell may be empty.
                    own.cell_contents = self._copy(contents)
            twin.__defaults__ = self._copy(value.__defaults__)
            twin.__kwdefaults__ = self._copy(value.__kwdefaults__)
        elif isinstance(value, functools.partial):
            twin.__setstate__((*self._copy((value.func, value.args, value.keywords)), None))
        own = vars(twin) if isinstance(value, nn.Module) else {}
        attributes = {
            name: self._copy(item) for name, item in getattr(value, "__dict__", {}).items()
        }
        # A layer's mode and its frozen weights are its own.
        attributes |= {name: own[name] for name in ("_training", "_no_grad") if name in own}
        if attributes:
            refill(vars(twin), attributes)
        if isinstance(value, nn.Module):
            refill(frozen_keys(twin), frozen_keys(value))

    def _leads_to_a_layer(self, value: Any) -> bool:
        if id(value) in self._parts or id(value) in self._old_copies:
            return True
        if not gc.is_tracked(value) or isinstance(value, mx.array):
            return False
        pending, seen = [value] * (id(value) not in self._old_shared), set[int]()
        while pending and len(seen) < _MOST_SEARCHED:
            if id(item := pending.pop()) in self._parts:
                return True
            if id(item) not in seen:
                seen.add(id(item))
                pending += _held_by(item)[:_MOST_SEARCHED]
        self._shared[id(value)] = value
        return False


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, type | types.ModuleType) or is_opaque(type(value)):
        return []
    if type(value) is types.FunctionType:
        held = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        return [*held, *_global_layers(value)]
    return gc.get_referents(value)


def _global_layers(function: types.FunctionType) -> list[Any]:
    named = map(function.__globals__.get, function.__code__.co_names)
    return [value for value in named if isinstance(value, nn.Module)]


def _shell(value: Any) -> Any:
    """An object to fill as a copy of `value`, if it can have one."""
    if type(value) is not value.__class__:
        pass  # MLX's transforms, such as `mx.vmap`, pose as the function that they wrap.
    elif isinstance(value, nn.Module):
        shell = dict.__new__(type(value))
        nn.Module.__init__(shell)
        return shell.eval()
    elif isinstance(value, types.FunctionType):
        if not _global_layers(value):
            cells = tuple(types.CellType() for _ in value.__closure__ or ())
            return types.FunctionType(value.__code__, value.__globals__, closure=cells)
    elif isinstance(value, functools.partial):
        return functools.partial(value.func)
    elif isinstance(value, CONTAINERS):
        return copy.copy(value)
    elif type(value).__new__ is object.__new__ and not hasattr(value, "__slots__"):
        return object.__new__(type(value))
    return _Uncopied(getattr(value, "__qualname__", None) or f"a {type(value).__name__}")


class _Uncopied:
    """Stands for what would compute with the model's own weights, or even overwrite them."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise WorkbenchError(
            f"trainer.averaged could not copy {self._name}, which holds layers of the model. Use "
            "trainer.predict, or have the model reach those layers through self when it is called."
        )

    __getitem__ = __call__


def _shown(array: mx.array, other: mx.array | None) -> mx.array:
    if other is not None and other.shape == array.shape:
        if other.dtype != array.dtype:
            with use_stream(streams.cpu):
                return other.astype(array.dtype)
        array = other
    return array if array.nbytes > _MOST_BYTES_APART else copy.copy(array)
