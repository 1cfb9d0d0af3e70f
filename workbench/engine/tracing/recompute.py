"""Computes some layers again in the backward pass, so that their activations need not be kept.

The user's code runs once, as always. Its ops are taped, and the backward pass replays the tape. So
a layer draws the same random numbers, and changes its state once. Whatever the taped ops read from
elsewhere is an input of the tape, and gets its gradient: a weight, an array from a closure, or the
result of code that no hook sees.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from workbench.engine.backend.calls import Call, LayerCall
from workbench.engine.backend.graph import address_of, is_differentiated
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.internals import assign
from workbench.engine.backend.observer import observed_by
from workbench.engine.backend.random_state import key_arrays
from workbench.engine.backend.trees import arrays_in, map_leaves, with_arrays
from workbench.engine.devices.device import Device
from workbench.engine.placement.routing import Route
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.records.plan import PlannedOp

# Each of these takes one key from MLX's state. Any other draw is kept, and not repeated.
_SINGLE_DRAWS = ("random.bernoulli", "random.uniform", "random.normal")
# A few outputs are replayed each by itself, so that one which the loss ignores costs nothing.
_FEW_OUTPUTS = 4
_PLACEHOLDER = mx.array(0)


class Segment(NamedTuple):
    """All that runs from the start of layer `first` to the end of layer `last`."""

    first: str
    last: str


class _Op(NamedTuple):
    """Arrays are named by their addresses. With no `call`, the output is the input."""

    inputs: list[int]
    outputs: list[int]
    call: Call | None = None
    route: Route | None = None


class Recomputing(Observer):
    """Tapes each of `segments`, and gives its outputs a gradient that replays the tape."""

    def __init__(self, tracer: Tracer, segments: Iterable[Segment]) -> None:
        super().__init__(tracer)
        self._lasts = {segment.first: segment.last for segment in segments}
        self._last: str | None = None
        self._tape: list[_Op] = []
        self._arrays: dict[int, mx.array] = {}  # It holds them, so that no address is reused.
        self._keys: list[mx.array] = []

    def call_layer(self, proceed: Function, call: LayerCall) -> Any:
        if self._last is None:
            self._last = self._lasts.get(call.path)
        is_around_it = self._last is None
        result = proceed(call)
        if call.path == self._last:
            outputs = [array for array in arrays_in(result) if _is_inexact(array)]
            with self.tracer.unobserved(call.path, list(self._arrays.values())):
                for group in [outputs] if outputs[_FEW_OUTPUTS:] else [[a] for a in outputs]:
                    self._replay_for_gradient(call.path, group)
        if call.path == self._last or is_around_it:  # Its last layer may not have been called.
            self._last, self._tape, self._arrays = None, [], {}
        return result

    def build(self, proceed: Function, call: Call, wanted: Device, reason: str) -> Any:
        self._keys = key_arrays() if self._last and call.op.startswith("random.") else []
        return proceed(call, wanted, reason)

    def built(
        self, proceed: Function, call: Call, route: Route, planned: PlannedOp, result: Any
    ) -> Any:
        result = proceed(call, route, planned, result)
        if self._last and (repeatable := self._repeatable(call)):
            args, kwargs = map_leaves(_without_arrays, (repeatable.args, repeatable.kwargs))
            template = dataclasses.replace(call, args=args, kwargs=kwargs)
            self._add(repeatable.inputs, arrays_in(result), template, route)
        return result

    def overwrite(self, proceed: Function, array: mx.array, value: mx.array) -> None:
        proceed(array, value)
        if self._last:
            self._add([value], [array])

    def _repeatable(self, call: Call) -> Call | None:
        """`call` in a form that gives the same result later, if it has one."""
        if not call.op.startswith("random."):
            return call
        if self._keys and address_of(self._keys[0]) == address_of(key_arrays()[0]):
            return call  # It came with a key of its own.
        if self._keys and call.op in _SINGLE_DRAWS and all(a is not None for a in call.args):
            key = mx.random.split(self._keys[0])[1]
            return dataclasses.replace(call, kwargs=call.kwargs | {"key": key})
        return None

    def _add(self, inputs: list[mx.array], outputs: list[mx.array], *how: Any) -> None:
        read = [self._address(array) for array in inputs]
        # An op may hand its input back, as a cast to the same type does.
        is_new = any(address_of(array) not in self._arrays for array in outputs)
        if is_new:
            self._tape.append(_Op(read, [self._address(array) for array in outputs], *how))

    def _address(self, array: mx.array) -> int:
        self._arrays.setdefault(address := address_of(array), array.__copy__())
        return address

    def _replay_for_gradient(self, path: str, outputs: list[mx.array]) -> None:
        made = {address for op in self._tape for address in op.outputs}
        if not (outputs := [array for array in outputs if address_of(array) in made]):
            return
        replay = _Replay(self.tracer, path, self._tape, [address_of(array) for array in outputs])
        inputs = [self._arrays[address] for address in replay.inputs]
        # The handles stay the same, since the layer may have stored them.
        for output, replayed in zip(outputs, replay.attach(inputs, outputs), strict=True):
            assign(output, replayed)


class _Replay:
    """The part of a tape that leads to `outputs`, as a function of its `inputs`."""

    def __init__(self, tracer: Tracer, path: str, tape: list[_Op], outputs: list[int]) -> None:
        self._tracer, self._path, self._outputs = tracer, path, outputs
        self._ops: list[_Op] = []
        needed = dict.fromkeys(outputs)
        for op in reversed(tape):
            if any(address in needed for address in op.outputs):
                self._ops.append(op)
                for address in op.outputs:
                    needed.pop(address, None)
                needed |= dict.fromkeys(op.inputs)
        self.inputs = list(needed)
        self._differentiated: list[int] = []
        self._first_results: list[mx.array] = []

    def attach(self, inputs: list[mx.array], outputs: list[mx.array]) -> Sequence[mx.array]:
        """`outputs`, with a gradient that keeps nothing but `inputs`."""
        self._differentiated = [
            n for n, array in enumerate(inputs) if _is_inexact(array) and is_differentiated(array)
        ]
        if not self._differentiated:
            return outputs
        self._first_results = outputs
        function: Any = mx.custom_function(self._forward)
        function.vjp(self._backward)
        function.jvp(self._tangents)
        return function(inputs)

    def _forward(self, inputs: list[mx.array]) -> list[mx.array]:
        results, self._first_results = self._first_results, []
        return results or self._run(inputs)  # `mx.vmap` calls it again.

    def _backward(self, inputs: list[mx.array], cotangents: list[mx.array], _: Any) -> Any:
        with self._tracer.unobserved(self._path, inputs):
            # Otherwise MLX would replay every layer at once, or find that it has the results.
            constants = [n for n in range(len(inputs)) if n not in self._differentiated]
            for positions in (self._differentiated, constants):
                gated = _after([inputs[n] for n in positions], cotangents)
                inputs = _with_items(inputs, positions, gated)
            function, primals = self._of_only(self._differentiated, inputs)
            _, gradients = mx.vjp(function, primals, cotangents)
            # The layer before this one must wait until nothing here is needed any more.
            gradients = _after(gradients, gradients)
            # MLX asks for none of the others. If it did, a zero would be wrong in silence.
            others = [mx.full(a.shape, math.nan if _is_inexact(a) else 0, a.dtype) for a in inputs]
        return _with_items(others, self._differentiated, gradients)

    def _tangents(self, inputs: list[mx.array], tangents: list[Any]) -> list[mx.array]:
        moving = [n for n, tangent in enumerate(tangents) if tangent is not None]
        return mx.jvp(*self._of_only(moving, inputs), [tangents[n] for n in moving])[1]

    def _of_only(self, positions: list[int], inputs: list[mx.array]) -> tuple[Function, Any]:
        """The replay as a function of the inputs at `positions` alone, and those inputs."""
        chosen = [inputs[n] for n in positions]
        return lambda *arrays: self._run(_with_items(inputs, positions, arrays)), chosen

    def _run(self, inputs: list[mx.array]) -> list[mx.array]:
        values = dict(zip(self.inputs, inputs, strict=True))
        with observed_by(None):
            for op in reversed(self._ops):
                arrays = [values[address] for address in op.inputs]
                if op.call and op.route:
                    args, kwargs = with_arrays((op.call.args, op.call.kwargs), arrays)
                    call = dataclasses.replace(op.call, args=args, kwargs=kwargs)
                    prepared, _ = self._tracer.prepare(call, op.route)
                    arrays = arrays_in(op.route.device.build(prepared))
                values |= zip(op.outputs, arrays, strict=True)
        return [values[address] for address in self._outputs]


def _after(arrays: list[mx.array], earlier: list[mx.array]) -> list[mx.array]:
    """`arrays`, evaluated after `earlier`. Unlike `mx.depends`, it passes every transform."""
    if not arrays:
        return []
    gate: Any = mx.custom_function(lambda arrays, _: arrays)
    gate.vjp(lambda inputs, cotangents, _: (cotangents, inputs[1]))
    gate.vmap(_all_mapped)
    return gate(list(arrays), [mx.stop_gradient(array) for array in earlier])


def _all_mapped(inputs: Any, axes: Any) -> tuple[list[mx.array], list[int]]:
    """MLX maps whatever reads a gate, and some of its ops go wrong if no input has an axis."""
    pairs = list(zip([*inputs[0], *inputs[1]], [*axes[0], *axes[1]], strict=True))
    size = next((array.shape[axis] for array, axis in pairs if axis is not None), 1)
    with observed_by(None):
        arrays = [
            mx.broadcast_to(array, (size, *array.shape)) if axis is None else array
            for array, axis in pairs[: len(inputs[0])]
        ]
    return arrays, [axis or 0 for axis in axes[0]]


def _with_items(items: list[Any], positions: list[int], new: Iterable[Any]) -> list[Any]:
    replaced = dict(zip(positions, new, strict=True))
    return [replaced.get(n, item) for n, item in enumerate(items)]


def _without_arrays(leaf: Any) -> Any:
    """An argument as the tape keeps it: safe from later changes, and holding no memory of MLX's."""
    if isinstance(leaf, slice):
        parts = (leaf.start, leaf.stop, leaf.step)
        return slice(*(None if part is None else int(part) for part in parts))
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    return _PLACEHOLDER if isinstance(leaf, mx.array) else leaf


def _is_inexact(array: mx.array) -> bool:
    return mx.issubdtype(array.dtype, mx.inexact)
