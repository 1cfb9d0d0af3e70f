"""A second module with a model's layers, in which other weights can be shown."""

import copy
import types
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from workbench.engine.backend.walk import CONTAINERS, Node, walk_model
from workbench.engine.devices.device import logger, streams, use_stream

# A larger array keeps the model's own handle, so that a step's memory counts it once.
_MOST_BYTES_APART = 2**20


def twin_of(model: nn.Module) -> nn.Module:
    """A copy in evaluation mode. It shares the memory of the arrays."""
    memo: dict[int, Any] = {}
    nodes = list(walk_model(model))
    for node in nodes:
        if isinstance(node.value, np.ndarray):
            memo[id(node.value)] = node.value
    for node in nodes:
        if not isinstance(node.value, (*CONTAINERS, mx.array)) and not _can_copy(node, nodes):
            memo[id(node.value)] = node.value
            if callable(node.value):
                logger.warning(
                    "trainer.averaged shares %r with the model, since that cannot be copied. If it "
                    "holds layers, it uses their latest weights. trainer.predict is not affected.",
                    node.name,
                )
    twin = copy.deepcopy(model, memo)
    for node in walk_model(twin):
        if isinstance(node.value, types.FunctionType):
            node.assign(_rebound(node.value, memo))
    return twin.eval()


def _can_copy(node: Node, nodes: list[Node]) -> bool:
    if isinstance(node.value, bool | int | float | str | set | np.ndarray | None):
        return True
    with suppress(Exception):  # It is the user's object, and so is its way of copying.
        copy.deepcopy(
            node.value, {id(n.value): n.value for n in nodes if n.value is not node.value}
        )
        return True
    return False


def _rebound(function: types.FunctionType, memo: dict[int, Any], depth: int = 4) -> Any:
    """`function` with the copies in place of the layers that it encloses, as a lambda does."""
    old = [cell.cell_contents for cell in function.__closure__ or ()]
    new = [
        _rebound(value, memo, depth - 1)
        if depth and isinstance(value, types.FunctionType)
        else memo.get(id(value), value)
        for value in old
    ]
    if all(one is other for one, other in zip(old, new, strict=True)):
        return function
    closure = tuple(map(types.CellType, new))
    rebound = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, closure
    )
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound


def follow(twin: nn.Module, model: nn.Module, weights: Mapping[str, mx.array]) -> None:
    """Give `twin` these `weights`, and the model's other arrays, settings and layers."""
    theirs, own = list(walk_model(model)), {node.path: node for node in walk_model(twin)}
    if any(_is_missing(node, own) for node in theirs) or _layers(theirs) != _layers(own.values()):
        fresh, training = twin_of(model), twin.training
        for kept, new in ((twin, fresh), (vars(twin), vars(fresh))):
            kept.clear()
            dict.update(kept, new)
        own = {node.path: node for node in walk_model(twin.train(training))}
    for node in theirs:
        value = node.value
        if isinstance(value, mx.array):
            own[node.path].assign(_shown(value, weights.get(node.name)))
        elif isinstance(value, int | float | str) and node.key != "_training" and node.path in own:
            own[node.path].assign(value)


def _is_missing(node: Node, own: Mapping[Any, Node]) -> bool:
    is_array = isinstance(node.value, mx.array)
    return is_array and not (node.path in own and isinstance(own[node.path].value, mx.array))


def _layers(nodes: Any) -> dict[Any, type]:
    return {node.path: type(node.value) for node in nodes if isinstance(node.value, nn.Module)}


def _shown(array: mx.array, other: mx.array | None) -> mx.array:
    if other is not None and other.shape == array.shape:
        if other.dtype != array.dtype:
            with use_stream(streams.cpu):
                return other.astype(array.dtype)
        array = other
    return array if array.nbytes > _MOST_BYTES_APART else copy.copy(array)
