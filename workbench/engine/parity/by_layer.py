"""Compares what a layer computes outside the ops that can be replayed.

That is Python which asks for the default device, a custom kernel or a custom gradient. The step
runs again with each layer on the other device and each op where it was, so a healthy layer gives
the very same numbers, however deep the model or coarse its type.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import mlx.core as mx

from workbench.engine.backend.calls import Call
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.internals import is_in_mlxs_losses
from workbench.engine.backend.observer import observed_by
from workbench.engine.backend.source_lines import callers
from workbench.engine.backend.trees import arrays_in, is_float, map_arrays
from workbench.engine.parity import cures, measure, referee, tolerances
from workbench.engine.parity.recording import Borders, Crossing
from workbench.engine.placement.routing import Route, Routing
from workbench.engine.step.dry_run import DryRun
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.records.check import OWN_CODE, Compared

_BRANCH = (
    "The code computes something else on each device, and only you know which branch is meant. "
    "Correct the other, or place the layer on the device whose branch is right."
)


class _SameLosses(Observer):
    """Makes MLX's losses take the branch that they took at first. Their ops are compared apart."""

    def __init__(self, tracer: Tracer, first: Routing) -> None:
        super().__init__(tracer)
        self._first = first

    def default_device(self, proceed: Function, real: mx.Device) -> mx.Device:
        if not is_in_mlxs_losses(callers()[0]):
            return proceed(real)
        return mx.Device(getattr(mx, self._first.device_of(self.tracer.path).name))


class _Referee(Observer):
    """Computes each op in float64, and differentiates a custom function's ops for itself."""

    def prepare(self, proceed: Function, call: Call, route: Route) -> tuple[Call, str]:
        usual, kernel = proceed(call, route)
        # These have no float64 form that all of MLX's transforms can pass through.
        is_kept = call.op in referee.IN_NUMPY or call.op.startswith("linalg.")
        if is_kept or route.device.name != "cpu" or not (wide := referee.in_float64(call)):
            return usual, kernel
        return referee.rounded(wide, usual), "stock"

    def custom_function(self, proceed: Function, function: Function, args: Any, kwargs: Any) -> Any:
        def with_floats(tree: Any, arrays: Any) -> Any:
            remaining = iter(arrays)
            return map_arrays(lambda array: next(remaining) if is_float(array) else array, tree)

        def flat(*arrays: mx.array) -> list[mx.array]:
            with observed_by(self.tracer):
                results.append(function(*with_floats(args, arrays), **kwargs))
            return list(filter(is_float, arrays_in(results[-1])))

        results: list[Any] = []
        inputs = list(filter(is_float, arrays_in(args)))
        if not inputs:
            return function(*args, **kwargs)
        # Forward mode ignores a custom vjp. A tangent of zero leaves the value as it is.
        with observed_by(None):
            fixed = [mx.stop_gradient(array) for array in inputs]
            zeros = [array - value for array, value in zip(inputs, fixed, strict=True)]
            outputs, tangents = mx.jvp(flat, fixed, zeros)
            summed = [mx.stop_gradient(o) + t for o, t in zip(outputs, tangents, strict=True)]
        return with_floats(results[0], summed)


def compare(step: DryRun, first: Borders) -> list[tuple[int, Compared]]:
    """A row for each array that passed between layers in `first`, and its time in the step."""
    given = {key: c for key, c in first.crossings.items() if step.has_values(c.array)}
    first.crossings.clear()
    routing = step.routing

    def run(under: Routing, referee: type[Observer] = Observer) -> dict[Hashable, Crossing]:
        def observe(tracer: Tracer) -> dict[Hashable, Crossing]:
            tracer.attach(referee)
            tracer.attach(functools.partial(_SameLosses, first=routing))
            return tracer.attach(functools.partial(Borders, given=given)).crossings

        return step.under(under).rehearse(observe)

    second = run(cures.with_layers_swapped(routing, routing.placement.layers.parents))

    @functools.cache
    def refereed(branch: str) -> dict[Hashable, Crossing]:
        """The step in float64 on the CPU, with its Python told that the device is `branch`."""
        under = cures.rerouted(routing, lambda layer, op: "cpu" if op else branch)
        crossings = step.attempt(lambda: run(under, _Referee))
        return {} if isinstance(crossings, Exception) else crossings

    coarsest = _types_by_layer(first.tracer)
    rows = []
    for key, crossing in given.items():
        if key not in second or not step.has_values(second[key].array):
            continue
        device = routing.device_of(crossing.layer).name
        values = {
            device: measure.to_numpy(crossing.array),
            cures.other(device): measure.to_numpy(second.pop(key).array),
        }
        tolerance = tolerances.of_layer([crossing.array.dtype, *coarsest.get(crossing.layer, ())])
        ruling = measure.rule(values, None, tolerance)
        if ruling.status == "differs" and all(key in refereed(branch) for branch in values):
            truth, other = (measure.to_numpy(refereed(branch)[key].array) for branch in values)
            if measure.error(other, truth) <= tolerance:
                ruling = measure.rule(values, truth, tolerance)
            else:
                ruling = dataclasses.replace(ruling, note=_BRANCH)
        figures = (*ruling.figures, ruling.status, ruling.device)
        row = Compared(crossing.layer, OWN_CODE, crossing.phase, *figures, note=ruling.note)
        rows.append((crossing.time, row))
    return rows


def _types_by_layer(tracer: Tracer) -> dict[str, set[mx.Dtype]]:
    types: dict[str, set[mx.Dtype]] = {}
    for op in tracer.trace.ops:
        if op.dtype in ("float16", "bfloat16"):
            types.setdefault(op.layer, set()).add(getattr(mx, op.dtype))
    return types
