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
from workbench.engine.backend.observer import observed_by
from workbench.engine.backend.trees import arrays_in, is_float, map_arrays
from workbench.engine.parity import cures, measure, referee, tolerances
from workbench.engine.parity.recording import Borders, Crossing
from workbench.engine.placement.routing import Route, Routing
from workbench.engine.placement.rules import Placement
from workbench.engine.step.dry_run import DryRun
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.records.check import OWN_CODE, Compared

_BRANCH = "The referee runs on the CPU, so it follows any branch that the code has for the CPU."


class _Swapped(Routing):
    """Puts each layer on the other device, and leaves each op where it was."""

    def wanted(self, layer: str, op: str | None = None) -> tuple[str, str]:
        name, reason = super().wanted(layer, op)
        return (name if op else cures.other(self.devices.named(name).name)), reason


class _Referee(Observer):
    """Computes each op in float64, and differentiates a custom function's ops for itself."""

    def prepare(self, proceed: Function, call: Call, route: Route) -> tuple[Call, str]:
        usual, kernel = proceed(call, route)
        wide = referee.in_float64(call)
        if wide is None or route.device.name != "cpu" or call.op.startswith("linalg."):
            return usual, kernel

        def rounded(*args: Any, **kwargs: Any) -> Any:
            types = iter(array.dtype for array in arrays_in(usual.function(*args, **kwargs)))
            return map_arrays(lambda a: a.astype(next(types)), wide.function(*args, **kwargs))

        return dataclasses.replace(call, function=rounded), "stock"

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
    swapped = _Swapped(**vars(routing.copy()))

    def observe(tracer: Tracer, referee: type[Observer] = Observer) -> dict[Hashable, Crossing]:
        tracer.attach(referee)
        return tracer.attach(functools.partial(Borders, given=given)).crossings

    second = step.under(swapped).rehearse(observe)

    @functools.cache
    def refereed() -> dict[Hashable, Crossing]:
        on_cpu = step.under(
            routing.copy(default="cpu", placement=Placement(routing.placement.layers))
        )
        crossings = step.attempt(lambda: on_cpu.rehearse(lambda tracer: observe(tracer, _Referee)))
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
        if ruling.status == "differs" and key in refereed():
            ruling = measure.rule(values, measure.to_numpy(refereed()[key].array), tolerance)
        note = _BRANCH if ruling.device == "gpu" and crossing.phase == "forward" else ruling.note
        figures = (ruling.error, ruling.tolerance, ruling.status, ruling.device)
        row = Compared(crossing.layer, OWN_CODE, crossing.phase, *figures, note=note)
        rows.append((crossing.time, row))
    return rows


def _types_by_layer(tracer: Tracer) -> dict[str, set[mx.Dtype]]:
    types: dict[str, set[mx.Dtype]] = {}
    for op in tracer.trace.ops:
        if op.dtype in ("float16", "bfloat16"):
            types.setdefault(op.layer, set()).add(getattr(mx, op.dtype))
    return types
