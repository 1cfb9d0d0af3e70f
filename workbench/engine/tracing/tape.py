"""Tapes the ops of a pass, so that they can run again without the user's Python."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from workbench.engine.backend.calls import Call
from workbench.engine.backend.graph import address_of
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.random_state import key_arrays
from workbench.engine.backend.trees import arrays_in, map_leaves, with_arrays
from workbench.engine.devices.device import Device, use_stream
from workbench.engine.placement.routing import Route
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.records.plan import PlannedOp

# Each of these takes one key from MLX's state. Any other draw is not taped.
_SINGLE_DRAWS = ("random.bernoulli", "random.uniform", "random.normal")
PLACEHOLDER = mx.array(0)


class Op(NamedTuple):
    """Arrays are named by their addresses. With no `call`, the output is the input.

    Attributes:
        draws: Whether the last input is MLX's random state, from which the op takes a key.
    """

    inputs: list[int]
    outputs: list[int]
    call: Call | None = None
    route: Route | None = None
    draws: bool = False

    def run(
        self, arrays: list[mx.array], prepare: Callable[[Call, Route], tuple[Call, str]]
    ) -> list[mx.array]:
        if not (self.call and self.route):
            return arrays
        args, kwargs = with_arrays((self.call.args, self.call.kwargs), arrays)
        if self.draws:
            with use_stream(self.route.device.stream):
                kwargs["key"] = mx.random.split(arrays[-1])[1]
        call, _ = prepare(dataclasses.replace(self.call, args=args, kwargs=kwargs), self.route)
        return arrays_in(self.route.device.build(call))


class Taping(Observer):
    """Adds each op to `tape` while `is_taping`.

    Attributes:
        arrays: All that the tape names. They are held, so that no address is reused.
    """

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self.is_taping = False
        self.tape: list[Op] = []
        self.arrays: dict[int, mx.array] = {}
        self._keys: list[mx.array] = []

    def build(self, proceed: Function, call: Call, wanted: Device, reason: str) -> Any:
        self._keys = key_arrays() if self.is_taping and call.op.startswith("random.") else []
        return proceed(call, wanted, reason)

    def built(
        self, proceed: Function, call: Call, route: Route, planned: PlannedOp, result: Any
    ) -> Any:
        result = proceed(call, route, planned, result)
        if self.is_taping and (keys := self._keys_of(call)) is not None:
            args, kwargs = map_leaves(_without_arrays, (call.args, call.kwargs))
            template = dataclasses.replace(call, args=args, kwargs=kwargs)
            self._add([*call.inputs, *keys], arrays_in(result), template, route, bool(keys))
        return result

    def overwrite(self, proceed: Function, array: mx.array, value: mx.array) -> None:
        proceed(array, value)
        if self.is_taping:
            self._add([value], [array])

    def address(self, array: mx.array) -> int:
        if (address := address_of(array)) not in self.arrays:
            self.arrays[address] = array.__copy__()
        return address

    def _keys_of(self, call: Call) -> list[mx.array] | None:
        """The random state that `call` needs to give the same result later. `None` if it cannot."""
        if not call.op.startswith("random."):
            return []
        if self._keys and address_of(self._keys[0]) == address_of(key_arrays()[0]):
            return []  # It came with a key of its own.
        if self._keys and call.op in _SINGLE_DRAWS and all(a is not None for a in call.args):
            return self._keys
        return None

    def _add(self, inputs: list[mx.array], outputs: list[mx.array], *how: Any) -> None:
        read, known = [self.address(array) for array in inputs], len(self.arrays)
        made = [self.address(array) for array in outputs]
        # An op may hand its input back, as a cast to the same type does.
        if len(self.arrays) > known:
            self.tape.append(Op(read, made, *how))


def leading_to(tape: list[Op], outputs: Iterable[int]) -> tuple[list[Op], list[int]]:
    """The ops that `outputs` need, in order, and the arrays that those read from elsewhere."""
    ops, needed = [], dict.fromkeys(outputs)
    for op in reversed(tape):
        if any(address in needed for address in op.outputs):
            ops.append(op)
            for address in op.outputs:
                needed.pop(address, None)
            needed |= dict.fromkeys(op.inputs)
    return ops[::-1], list(needed)


def _without_arrays(leaf: Any) -> Any:
    """An argument as the tape keeps it: safe from later changes, and holding no memory of MLX's."""
    if isinstance(leaf, slice):
        parts = (leaf.start, leaf.stop, leaf.step)
        return slice(*(None if part is None else int(part) for part in parts))
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    return PLACEHOLDER if isinstance(leaf, mx.array) else leaf
