"""Replays each op of a step on both devices, with the same inputs and incoming gradients."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.engine.backend.calls import Call
from workbench.engine.backend.random_state import current_key, set_key
from workbench.engine.backend.trees import HALF_TYPES, arrays_in, is_float
from workbench.engine.devices.device import Device, use_stream
from workbench.engine.parity import cures, known_losses, measure, referee, ties, tolerances
from workbench.engine.parity.measure import Ruling
from workbench.engine.parity.recording import Recorder, Site, with_inputs
from workbench.engine.placement.routing import Route
from workbench.engine.step.dry_run import DryRun
from workbench.records.check import Compared

# An op's outputs under "forward", and the gradients of its inputs under "backward".
Results = dict[str, list[mx.array]]
Timed = tuple[int, Compared]

_KEY = [0, 1]
_SHAKES = 3
_PINNED = "A stream in your code puts it there, and beats any rule: change that line."


def compare(step: DryRun, recorder: Recorder) -> list[Timed]:
    """A row for each output and gradient of each kept call, and its time in the step."""
    rows: list[Timed] = []
    key = current_key()
    try:
        while recorder.sites:
            _, site = recorder.sites.popitem()  # which frees its arrays as the work goes on
            for call in site.calls:
                rows += _Replay(step, recorder, site, call).rows()
    finally:
        set_key(key)
    return rows


def compare_other_branches(step: DryRun, first: Recorder) -> list[Timed]:
    """The same for the ops that the layers in `first` would run on the other device."""
    if not first.branching:
        return []
    routing = cures.with_layers_swapped(step.routing, first.branching)
    recorder = step.under(routing).rehearse(lambda tracer: tracer.attach(Recorder))
    recorder.borders.crossings.clear()
    recorder.sites = {
        key: dataclasses.replace(site, device="")
        for key, site in recorder.sites.items()
        if key not in first.sites
    }
    return compare(step, recorder)


class _Replay:
    """Runs one call on each device, and in float64 if their results differ."""

    def __init__(self, step: DryRun, recorder: Recorder, site: Site, call: Call) -> None:
        self._dry_run, self._recorder, self._site = step, recorder, site
        self._call, self._needed = call, sorted(site.gradient_times)
        if not all(map(step.has_values, call.inputs)):
            # Inside `mx.vmap` arrays have only shapes, and their gradients cannot be watched.
            inputs = [
                a if step.has_values(a) else _made_up(a, i) for i, a in enumerate(call.inputs)
            ]
            self._call = with_inputs(call, inputs)
            self._needed = [index for index, array in enumerate(inputs) if is_float(array)]

    def rows(self) -> Iterator[Timed]:
        results = self._on_both()
        if isinstance(results, str) and self._needed:
            yield self._row("backward", None, results)
            self._needed = []
            results = self._on_both()
        if isinstance(results, str):
            yield self._row("forward", None, results)
            return
        for phase, arrays in results["cpu"].items():
            for index in range(len(arrays)):
                yield self._row(phase, self._judge(results, phase, index))

    def _row(self, phase: str, ruling: Ruling | None, note: str = "") -> Timed:
        call, site = self._call, self._site
        time = site.time
        if phase == "backward":
            time = min(site.gradient_times.values(), default=next(self._recorder.clock))
        name = (call.layer, call.op, site.phase if phase == "forward" else phase)
        if ruling is None:
            return time, Compared(*name, None, None, "skipped", source=call.source, note=note)
        status, note = ruling.status, ruling.note
        if ruling.device and site.pinned_to:
            status, note = (status, _PINNED) if site.pinned_to == ruling.device else ("avoided", "")
        figures = (*name, *ruling.figures, status, ruling.device)
        return time, Compared(*figures, source=call.source, note=note)

    # Running

    def _on_both(self) -> dict[str, Results] | str:
        """Each device's results, or why one of them cannot run the op."""
        devices, results = self._dry_run.routing.devices, {}
        half = any(array.dtype in HALF_TYPES for array in self._call.inputs)
        for name in ("gpu", "cpu"):
            result = self._on(Route(devices.named(name)))
            if isinstance(result, Exception) and name == "cpu" and half:
                result = self._on(Route(devices.cpu, widened=True))
            if isinstance(result, Exception):
                return f"The {name.upper()} cannot run it: {str(result).strip()}"
            results[name] = result
        return results

    def _on(self, route: Route) -> Any:
        def build(call: Call) -> Any:
            return route.device.build(self._recorder.tracer.prepare(call, route)[0])

        return self._dry_run.attempt(lambda: self._run(route.device, build, self._call.inputs))

    def _run(
        self,
        device: Device,
        build: Callable[[Call], Any],
        inputs: list[mx.array],
        shake: Any = None,
    ) -> Results:
        def outputs_of(*differentiated: mx.array) -> list[mx.array]:
            replaced = dict(zip(self._needed, differentiated, strict=False))
            set_key(_KEY)
            arrays = [replaced.get(index, array) for index, array in enumerate(inputs)]
            outputs[:] = arrays_in(build(with_inputs(self._call, arrays)))
            return [
                ties.without_order(self._call, o)
                for o in outputs
                if mx.issubdtype(o.dtype, mx.inexact)
            ]

        outputs: list[mx.array] = []
        with use_stream(device.stream):
            inexact = outputs_of()
            if not inexact or not self._needed:
                return {"forward": outputs}
            incoming = [_incoming_gradient(o, index, shake) for index, o in enumerate(inexact)]
            _, gradients = mx.vjp(outputs_of, [inputs[i] for i in self._needed], incoming)
        return {"forward": outputs, "backward": gradients}

    @functools.cached_property
    def _truth(self) -> Results | None:
        return self._in_float64()

    def _in_float64(self, share: float = 0.0, draw: int = 0) -> Results | None:
        """The results in float64. With `share`, each term of a sum is perturbed by that share."""
        wide = referee.in_float64(self._call)
        if wide is None:
            return None
        cpu = Device("cpu")
        with use_stream(cpu.stream):
            inputs = [a.astype(mx.float64) if is_float(a) else a for a in self._call.inputs]
        if share and tolerances.accumulates(self._call.op):
            inputs = [
                measure.shaken(array, share, draw + _SHAKES * index) if is_float(array) else array
                for index, array in enumerate(inputs)
            ]

        def build(call: Call) -> Any:
            return wide.function(*call.args, **call.kwargs)

        shake = (share, draw + 1) if share else None
        results = self._dry_run.attempt(lambda: self._run(cpu, build, inputs, shake))
        return None if isinstance(results, Exception) else results

    # Judging

    def _judge(self, results: dict[str, Results], phase: str, index: int) -> Ruling:
        def read(of: Results | None) -> Any:
            if of is None:
                return None
            values = measure.to_numpy(of[phase][index])
            return (ties.value if phase == "forward" else ties.gradient)(self._call, values)

        result = results["cpu"][phase][index]
        tolerance = tolerances.of_op(self._call, result, results["cpu"]["forward"])
        floor = tolerances.floor_of(self._call, result, phase, tolerance)
        values = {device: read(of_device) for device, of_device in results.items()}
        ruling = measure.rule(values, None, tolerance, floor)
        if ruling.status != "differs" or (truth := read(self._truth)) is None:
            return ruling
        if tolerance and (phase == "backward" or tolerances.accumulates(self._call.op)):
            # Where terms cancel, rounding them moves the result by far more than its own rounding.
            for draw in range(_SHAKES):
                moved = read(self._in_float64(ruling.tolerance / 4, draw))
                if moved is not None and np.isfinite(by := measure.error(moved, truth, floor)):
                    tolerance = max(tolerance, 2 * by)
        ruling = measure.rule(values, truth, tolerance, floor)
        if ruling.status == "differs" and known_losses.cancels(self._call, values["cpu"], truth):
            ruling = known_losses.without_the_cpu(
                measure.rule(values | {"cpu": truth}, truth, tolerance, floor),
                ruling,
                self._site.device,
            )
        return known_losses.excused(self._call, ruling)


def _incoming_gradient(output: mx.array, index: int, shake: Any) -> mx.array:
    """A cotangent of noise for `output`. Unlike the step's own gradient, it is never zero."""
    values = measure.noise(output.shape, 100 + index)
    if output.dtype == mx.complex64:
        values = values + 1j * measure.noise(output.shape, 150 + index)
    gradient = measure.from_numpy(values, output.dtype)
    return measure.shaken(gradient, *shake) if shake else gradient


def _made_up(array: mx.array, index: int) -> mx.array:
    """Values that are inside the domain of nearly every op, and indices that are in range."""
    values = 0.5 + measure.noise(array.shape, index) / 4
    return measure.from_numpy(values > 0.5 if array.dtype == mx.bool_ else values, array.dtype)
