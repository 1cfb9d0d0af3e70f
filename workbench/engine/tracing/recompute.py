"""Computes some layers again in the backward pass, so that their activations need not be kept.

The user's code runs once, as always. Its ops are taped, and the backward pass replays the tape. So
a layer draws the same random numbers, and changes its state once. Whatever the taped ops read from
elsewhere is an input of the tape, and gets its gradient: a weight, an array from a closure, or the
result of code that no hook sees.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from workbench.engine.backend.calls import LayerCall
from workbench.engine.backend.graph import address_of, is_differentiated
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.internals import assign
from workbench.engine.backend.observer import observed_by
from workbench.engine.backend.trees import arrays_in
from workbench.engine.tracing.tape import Op, Taping, leading_to
from workbench.engine.tracing.tracer import Tracer

# A few outputs are replayed each by itself, so that one which the loss ignores costs nothing.
_FEW_OUTPUTS = 4


class Segment(NamedTuple):
    """All that runs from the start of layer `first` to the end of layer `last`."""

    first: str
    last: str


class Recomputing(Taping):
    """Tapes each of `segments`, and gives its outputs a gradient that replays the tape."""

    def __init__(self, tracer: Tracer, segments: Iterable[Segment]) -> None:
        super().__init__(tracer)
        self._lasts = {segment.first: segment.last for segment in segments}
        self._last: str | None = None

    def call_layer(self, proceed: Function, call: LayerCall) -> Any:
        if self._last is None:
            self._last = self._lasts.get(call.path)
        self.is_taping, is_around_it = self._last is not None, self._last is None
        result = proceed(call)
        if call.path == self._last:
            outputs = [array for array in arrays_in(result) if _is_inexact(array)]
            with self.tracer.unobserved(call.path, list(self.arrays.values())):
                for group in [outputs] if outputs[_FEW_OUTPUTS:] else [[a] for a in outputs]:
                    self._replay_for_gradient(call.path, group)
        if call.path == self._last or is_around_it:  # Its last layer may not have been called.
            self._last, self.is_taping, self.tape, self.arrays = None, False, [], {}
        return result

    def _replay_for_gradient(self, path: str, outputs: list[mx.array]) -> None:
        made = {address for op in self.tape for address in op.outputs}
        if not (outputs := [array for array in outputs if address_of(array) in made]):
            return
        replay = _Replay(self.tracer, path, self.tape, [address_of(array) for array in outputs])
        inputs = [self.arrays[address] for address in replay.inputs]
        # The handles stay the same, since the layer may have stored them.
        for output, replayed in zip(outputs, replay.attach(inputs, outputs), strict=True):
            assign(output, replayed)


class _Replay:
    """The part of a tape that leads to `outputs`, as a function of its `inputs`."""

    def __init__(self, tracer: Tracer, path: str, tape: list[Op], outputs: list[int]) -> None:
        self._tracer, self._path, self._outputs = tracer, path, outputs
        self._ops, self.inputs = leading_to(tape, outputs)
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
            for op in self._ops:
                arrays = op.run([values[address] for address in op.inputs], self._tracer.prepare)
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


def _is_inexact(array: mx.array) -> bool:
    return mx.issubdtype(array.dtype, mx.inexact)
