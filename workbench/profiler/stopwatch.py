"""Times each op and each op's gradient, by evaluating the real step's graph a piece at a time."""

import dataclasses
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import mlx.core as mx

from workbench.engine.backend.calls import Call, LayerCall
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.mlx_errors import has_no_value
from workbench.engine.backend.observer import observed_by, present_stream
from workbench.engine.backend.trees import arrays_in, evaluate, keeping_graphs, map_arrays
from workbench.engine.devices.device import use_stream
from workbench.engine.memory.limit import limit_for
from workbench.engine.placement.routing import Route
from workbench.engine.step.update import read_report
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.profiler.flops import forward_flops
from workbench.profiler.memory import refuse_past
from workbench.records.plan import OPTIMIZER, PlannedOp

FORWARD, BACKWARD = "forward", "backward"

# Names in the op table for work that is not one of the user's ops.
OTHER, SUMS, NORMS = "(other)", "(gradient sums)", "(gradient norms)"

_WAITS_BETWEEN_SYNC_SAMPLES = 32


class Work(NamedTuple):
    """What one row of the op table stands for."""

    layer: str
    op: str
    device: str
    reason: str = ""
    kernel: str = "stock"
    source: str = ""


class Reading(NamedTuple):
    """One wait for a device. It includes the fixed cost of waiting, and that of its `taps`."""

    work: Work
    phase: str
    seconds: float
    taps: int = 0


@dataclass
class Output:
    """What the calls of an op or a layer gave. `shape` is that of the largest array."""

    calls: int = 0
    bytes: int = 0
    flops: float = 0
    shape: tuple[int, ...] | None = None
    _largest: int = -1

    def add(self, array: mx.array, flops_each: float = 0, share: float = 1) -> None:
        """Count a `share` of `array`, whose every element took `flops_each`."""
        self.bytes += round(array.nbytes * share)
        self.flops += flops_each * array.size * share
        if array.size > self._largest:
            self.shape, self._largest = array.shape, array.size


@dataclass
class _Mark:
    """Arrays to evaluate in their turn. What that takes is charged to `work`."""

    work: Work
    phase: str
    arrays: list[mx.array]
    taps: int = 0
    taken: bool = False


class _Taps:
    """Identity functions ("taps") on one op's inputs and outputs, with custom transform rules.

    The rules mark the arrays that `grad`, `jvp` and `vmap` derive from the op. Those arrays are
    tapped too, so a gradient of a gradient is charged to the same op.
    """

    def __init__(self, stopwatch: "Stopwatch", work: Work) -> None:
        self.stopwatch, self.work = stopwatch, work
        self.flops_each = 0.0
        self._gradients: _Mark | None = None
        self._uncharged = 0

    def charge(self, mark: _Mark) -> None:
        """Note that `mark` will also evaluate the taps made since the last one."""
        mark.taps, self._uncharged = mark.taps + self._uncharged, 0

    def on(self, tree: Any, phase: str, *, outputs: bool) -> Any:
        """Tap each array of `tree`: the inputs or the `outputs` of the op, or of its gradient."""
        stream = present_stream()
        identity: Any = mx.custom_function(lambda array: array)

        @identity.vjp
        def _(primal: mx.array, cotangent: mx.array, output: mx.array) -> mx.array:
            with observed_by(None), use_stream(stream):
                return self._gradient(cotangent, arriving=outputs)

        @identity.jvp
        def _(primal: mx.array, tangent: mx.array) -> mx.array:
            self.stopwatch.nested = True
            self.stopwatch.mark(tangent, self.work, phase)
            return tangent

        @identity.vmap
        def _(array: mx.array, axis: int) -> tuple[mx.array, int]:
            with observed_by(None), use_stream(stream):
                array = self.on(array, phase, outputs=outputs)
            self.charge(self.stopwatch.mark(array, self.work, phase))
            if outputs and phase == FORWARD and array.size:  # One sample is counted already.
                share = 1 - 1 / array.shape[axis]
                self.stopwatch.op_outputs[self.work].add(array, self.flops_each, share)
            return array, axis

        def tap(array: mx.array) -> mx.array:
            if not mx.issubdtype(array.dtype, mx.inexact):
                return array
            self._uncharged += 1
            return identity(array)

        return map_arrays(tap, tree)

    def _gradient(self, gradient: mx.array, arriving: bool) -> mx.array:
        stopwatch, tapped = self.stopwatch, gradient
        if stopwatch.phase == FORWARD:  # Nothing differentiates the outermost backward pass.
            stopwatch.nested = True
            tapped = self.on(gradient, BACKWARD, outputs=not arriving)
        if arriving:
            stopwatch.mark(gradient, self.work, BACKWARD)  # The sum over the output's users.
            if self.work.op == OTHER:
                stopwatch.catch_up()  # A custom gradient is about to run, and may read values.
                return tapped
        if arriving or self._gradients is None or self._gradients.taken:
            self._gradients = stopwatch.mark([], self.work, BACKWARD)
        if not arriving:
            # MLX reaches some inputs much later. Taken together, they free the output's gradient.
            self._gradients.arrays.append(tapped.__copy__())
            self.charge(self._gradients)
        return tapped


class Stopwatch(Observer):
    """Marks each op of a training step as it is built, and then times the marks in order.

    Timing them afterwards, outside `mx.grad`, lets MLX free and reuse memory as in a real step.

    Args:
        reads_values: Whether the step evaluates arrays itself, as `.item()` does. Ops are then
            timed as they are built, before it can, and the forward pass frees nothing.

    Attributes:
        sync_seconds: Samples of the fixed cost of a wait, by device, from all through the pass.
        tap_seconds: Samples of the cost of evaluating one tap, by device.
        nested: Whether an inner derivative has been taken.
    """

    can_retry = False

    def __init__(self, tracer: Tracer, reads_values: bool = False) -> None:
        super().__init__(tracer)
        self.readings: list[Reading] = []
        self.op_outputs: defaultdict[Work, Output] = defaultdict(Output)
        self.layer_outputs: defaultdict[str, Output] = defaultdict(Output)
        self.sync_seconds: defaultdict[str, list[float]] = defaultdict(list)
        self.tap_seconds: defaultdict[str, list[float]] = defaultdict(list)
        self.phase, self.nested = FORWARD, False
        self._reads_values = reads_values
        self._marks: deque[_Mark] = deque()
        self._taps: _Taps | None = None  # of the op being built
        self._depth = 0
        self._waits: Counter[str] = Counter()
        self._ceiling = limit_for(self.tracer.devices).bytes * 9 // 10

    def run(self, proceed: Function, *args: Any) -> Any:
        try:
            result = proceed(*args)
            self.mark(result, norms := self._in_layer(OPTIMIZER, NORMS), FORWARD)
            self._time_marks()
        finally:
            self._marks.clear()
            self._taps = None
        began = perf_counter()
        read_report(result[1])
        self.readings.append(Reading(norms, FORWARD, perf_counter() - began))
        return result

    def call_layer(self, proceed: Function, call: LayerCall) -> Any:
        path, args, kwargs = call.path, call.args, call.kwargs
        if path == OPTIMIZER and not self._depth:
            self.mark(args, self._in_layer("", SUMS), BACKWARD)
            self.phase, self.nested = FORWARD, False
        is_a_call = self.phase == FORWARD and (path != self.tracer.path or not self._depth)
        self._mark_unseen((args, kwargs), self.tracer.path)
        self._depth += 1
        try:
            result = proceed(call)
        finally:
            self._depth -= 1
        self._mark_unseen(result, path)
        if is_a_call:
            self.layer_outputs[path].calls += 1
            for array in arrays_in(result):
                self.layer_outputs[path].add(array)
        if not self._depth and path != OPTIMIZER:
            # What is built from here to the optimizer is a custom gradient or a recomputation.
            self.phase = BACKWARD
        return result

    def custom_function(self, proceed: Function, function: Function, args: Any, kwargs: Any) -> Any:
        taps = _Taps(self, self._in_layer(self.tracer.path, OTHER))
        with self.tracer.unobserved(self.tracer.path, args):
            args = taps.on(args, self.phase, outputs=False)
        result = proceed(function, args, kwargs)
        with self.tracer.unobserved(self.tracer.path, result):
            return taps.on(result, self.phase, outputs=True)

    def prepare(self, proceed: Function, call: Call, route: Route) -> tuple[Call, str]:
        self._mark_unseen(call.inputs, call.layer)
        prepared, kernel = proceed(call, route)
        if call.layer == OPTIMIZER:
            self._taps = None
            return prepared, kernel
        self._taps = taps = _Taps(self, self._in_layer(call.layer, call.op))

        def tapped(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = taps.on((args, kwargs), self.phase, outputs=False)
            return prepared.function(*args, **kwargs)

        return dataclasses.replace(prepared, function=tapped), kernel

    def built(
        self, proceed: Function, call: Call, route: Route, planned: PlannedOp, result: Any
    ) -> Any:
        result = proceed(call, route, planned, result)
        work = Work(
            call.layer, call.op, planned.device, planned.reason, planned.kernel, call.source
        )
        outputs = arrays_in(result)
        flops = forward_flops(call, outputs[0]) if self.phase == FORWARD else 0
        flops_each = flops / max(outputs[0].size, 1)
        self.op_outputs[work].calls += 1
        for array in outputs:
            self.op_outputs[work].add(array, flops_each)
        if self._taps:
            self._taps.work, self._taps.flops_each = work, flops_each
            with use_stream(route.device.stream):
                result = self._taps.on(result, self.phase, outputs=True)
            self._taps.charge(self.mark(result, work, self.phase))
        else:
            self.mark(result, work, self.phase)
        self.catch_up()
        return result

    def mark(self, tree: Any, work: Work, phase: str) -> _Mark:
        # The user's code can change an array in place, so a mark has its own handles.
        self._marks.append(_Mark(work, phase, [array.__copy__() for array in arrays_in(tree)]))
        return self._marks[-1]

    def catch_up(self) -> None:
        """Time what is marked so far, if the user's code might evaluate it first."""
        if self._reads_values:
            with observed_by(None):
                keeping_graphs(self._time_marks) if self.nested else self._time_marks()

    def _mark_unseen(self, tree: Any, layer: str) -> None:
        """Charge arrays that no hook saw being built to `OTHER`, rather than to the next op."""
        self.mark(tree, self._in_layer(layer, OTHER), self.phase)

    def _time_marks(self) -> None:
        while self._marks:
            mark = self._marks.popleft()
            mark.taken = True
            if not mark.arrays:
                continue
            try:
                seconds = _wait_for(mark.arrays)
                self.readings.append(Reading(mark.work, mark.phase, seconds, mark.taps))
            except (ValueError, RuntimeError) as error:
                # One sample's stand-ins inside `mx.vmap` have no values. The taps see the batch's.
                if not has_no_value(error):
                    raise
            mark.arrays.clear()
            refuse_past(self._ceiling)
            self._sample_sync(mark.work.device)

    def _sample_sync(self, device: str) -> None:
        """Time a trivial op now and then, between real ops so that the device is equally warm."""
        if self._waits[device] % _WAITS_BETWEEN_SYNC_SAMPLES == 0:
            taps = _Taps(self, Work("", OTHER, device))
            with use_stream(self.tracer.devices.named(device).stream):
                plain = -mx.array(1.0)
                tapped = -taps.on(mx.array(1.0), FORWARD, outputs=False)
                tapped = taps.on(tapped, FORWARD, outputs=True)
            self.sync_seconds[device].append(sync := _wait_for([plain]))
            self.tap_seconds[device].append((_wait_for([tapped]) - sync) / 2)
        self._waits[device] += 1

    def _in_layer(self, layer: str, op: str) -> Work:
        return Work(layer, op, self.tracer.routing.device_of(layer).name)


def _wait_for(arrays: list[mx.array]) -> float:
    began = perf_counter()
    evaluate(arrays)
    return perf_counter() - began
