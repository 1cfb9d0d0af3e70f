"""Times each op and each op's gradient where it stands, in one pass through the real step."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import mlx.core as mx

from workbench.engine.calls import Call
from workbench.engine.devices import Device, use_stream
from workbench.engine.intercept import Function
from workbench.engine.observer import observed_by
from workbench.engine.refusals import reads_a_value
from workbench.engine.routing import Route, Routing
from workbench.engine.tracer import Tracer
from workbench.engine.trees import arrays_in, evaluate, keeping_graphs, map_arrays
from workbench.engine.update import read_report
from workbench.profiler.flops import forward_flops
from workbench.profiler.memory import refuse_past, total_memory
from workbench.records.plan import OPTIMIZER, PlannedOp

FORWARD, BACKWARD = "forward", "backward"

# Work that is no single op of the user's.
OTHER, VMAP, SUMS, NORMS = "(other)", "(vmap)", "(gradient sums)", "(gradient norms)"

_OPS_BETWEEN_SYNC_SAMPLES = 8


class Work(NamedTuple):
    """What one row of the op table stands for."""

    layer: str
    op: str
    device: str
    reason: str = ""
    kernel: str = "stock"
    source: str = ""


class Reading(NamedTuple):
    """One wait for a device. It includes the fixed cost of waiting."""

    work: Work
    phase: str
    seconds: float


@dataclass
class Output:
    """What the calls of an op or a layer gave. `shape` is that of the largest array."""

    calls: int = 0
    bytes: int = 0
    flops: int = 0
    shape: tuple[int, ...] | None = None
    _largest: int = -1

    def add(self, arrays: list[mx.array], flops: int = 0) -> None:
        self.calls += 1
        self.flops += flops
        for array in arrays:
            self.bytes += array.nbytes
            if array.size > self._largest:
                self.shape, self._largest = array.shape, array.size


class _Taps:
    """Identities on an op's inputs and outputs, where its derivatives can be timed.

    A gradient that passes is tapped in turn, so a gradient of a gradient is timed in the same way,
    and belongs to the same op.
    """

    def __init__(self, stopwatch: "Stopwatch", work: Work) -> None:
        self.stopwatch, self.work = stopwatch, work
        self.vmaps_before = len(stopwatch.vmaps) - stopwatch.near_vmap

    def on(self, tree: Any, *, entering: bool) -> Any:
        """`tree` tapped. A gradient is `entering` at an op's outputs, and leaves at its inputs."""
        stream = mx.default_stream(mx.default_device())
        identity: Any = mx.custom_function(lambda array: array)

        @identity.vjp
        def _(primal: mx.array, cotangent: mx.array, output: mx.array) -> mx.array:
            with observed_by(None), use_stream(stream):
                return self._pass_gradient(cotangent, entering)

        @identity.jvp
        def _(primal: mx.array, tangent: mx.array) -> mx.array:
            self.stopwatch.nested = True
            self.stopwatch.time(tangent, self.work, FORWARD)
            return tangent

        return map_arrays(lambda a: identity(a) if mx.issubdtype(a.dtype, mx.inexact) else a, tree)

    def _pass_gradient(self, gradient: mx.array, entering: bool) -> mx.array:
        stopwatch = self.stopwatch
        stopwatch.nested |= stopwatch.phase == FORWARD
        tapped = gradient
        if stopwatch.phase == FORWARD:  # Nothing differentiates the outermost backward pass.
            tapped = self.on(gradient, entering=not entering)
        # Nothing inside `mx.vmap` is tapped, so its gradients are first seen at the ops before it.
        later_vmaps = stopwatch.vmaps[self.vmaps_before :]
        work = later_vmaps[0] if entering and later_vmaps else self.work
        timed = stopwatch.time(gradient if entering else tapped, work, BACKWARD)
        return tapped if timed else gradient


class Stopwatch(Tracer):
    """Runs a training step, and waits for each op as soon as it is built.

    Attributes:
        sync_seconds: Samples of the fixed cost of a wait, by device, from all through the pass.
        nested: Whether an inner derivative may have been taken.
        vmaps: A row for each call of a layer that used `mx.vmap`, in order.
        near_vmap: Whether the last of those calls is still running.
    """

    can_retry = False

    def __init__(self, routing: Routing) -> None:
        super().__init__(routing)
        self.readings: list[Reading] = []
        self.op_outputs: defaultdict[Work, Output] = defaultdict(Output)
        self.layer_outputs: defaultdict[str, Output] = defaultdict(Output)
        self.sync_seconds: defaultdict[str, list[float]] = defaultdict(list)
        self.phase, self.nested = FORWARD, False
        self.vmaps: list[Work] = []
        self.near_vmap = False
        self._outside_vmap = ""  # the innermost running layer whose inputs have values
        self._inputs_ready = True
        self._taps = _Taps(self, self._in_layer("", OTHER))  # of the op being built
        self._depth = 0
        self._ops_on: Counter[str] = Counter()
        self._ceiling = total_memory(self.devices) * 9 // 10

    def run(self, function: Function, args: tuple[Any, ...], code: Iterable[object] = ()) -> Any:
        result = super().run(function, args, code)
        norms = self._in_layer(OPTIMIZER, NORMS)
        self.time(result, norms, FORWARD)
        began = perf_counter()
        read_report(result[1])
        self.readings.append(Reading(norms, FORWARD, perf_counter() - began))
        return result

    def call_in(self, path: str, function: Function, args: Any, kwargs: Any = None) -> Any:
        if path == OPTIMIZER and not self._depth:
            self.time(args, self.vmaps[0] if self.vmaps else self._in_layer("", SUMS), BACKWARD)
            self.phase, self.nested = FORWARD, False
        is_a_call = self.phase == FORWARD and (path != self.path or not self._depth)
        outer = self._outside_vmap
        if self._settle((args, kwargs), self.path):
            self._outside_vmap = path
        self._depth += 1
        try:
            result = super().call_in(path, function, args, kwargs)
        finally:
            self._depth -= 1
            self._outside_vmap = outer
        if self._settle(result, path) and self.near_vmap and self.vmaps[-1].layer == path:
            self.near_vmap = False
        if is_a_call:
            self.layer_outputs[path].add(arrays_in(result))
        if not self._depth and path != OPTIMIZER:
            # What is built from here to the optimizer is a custom gradient or a recomputation.
            self.phase = BACKWARD
        return result

    def custom_function(self, function: Function, args: Any, kwargs: Any) -> Any:
        if self._settle(args, self.path):
            with self.unobserved(self.path, args):
                args = _Taps(self, self._in_layer(self.path, OTHER)).on(args, entering=False)
        return super().custom_function(function, args, kwargs)

    def build(self, call: Call, wanted: Device, reason: str) -> Any:
        self._inputs_ready = self._settle(call.inputs, call.layer)
        return super().build(call, wanted, reason)

    def prepare(self, call: Call, route: Route) -> tuple[Call, str]:
        prepared, kernel = super().prepare(call, route)
        # The row's reason is known only once the op is built, and no tap fires before that.
        self._taps = taps = _Taps(self, self._in_layer(call.layer, call.op))
        if not self._inputs_ready or call.layer == OPTIMIZER:
            return prepared, kernel

        def tapped(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = taps.on((args, kwargs), entering=False)
            return prepared.function(*args, **kwargs)

        return dataclasses.replace(prepared, function=tapped), kernel

    def built(self, call: Call, route: Route, planned: PlannedOp, result: Any) -> Any:
        super().built(call, route, planned, result)
        if not self._inputs_ready:
            if not self.near_vmap:
                self.vmaps.append(Work(self._outside_vmap, VMAP, planned.device, planned.reason))
                self.op_outputs[self.vmaps[-1]].add([])
            self.near_vmap = self.nested = True
            return result
        work = Work(
            call.layer, call.op, planned.device, planned.reason, planned.kernel, call.source
        )
        self._taps.work = work
        if call.layer != OPTIMIZER:
            with use_stream(route.device.stream):
                result = self._taps.on(result, entering=True)
        self.time(result, work, self.phase)
        outputs = arrays_in(result)
        flops = forward_flops(call, outputs[0]) if self.phase == FORWARD else 0
        self.op_outputs[work].add(outputs, flops)
        if self._ops_on[work.device] % _OPS_BETWEEN_SYNC_SAMPLES == 0:
            self._sample_sync(route.device)
        self._ops_on[work.device] += 1
        return result

    def time(self, tree: Any, work: Work, phase: str) -> bool:
        """Evaluate `tree` and charge it to `work`. False inside `mx.vmap`, where MLX cannot."""
        arrays = arrays_in(tree)

        def read() -> None:
            began = perf_counter()
            evaluate(arrays)
            self.readings.append(Reading(work, phase, perf_counter() - began))

        try:
            with observed_by(None):
                keeping_graphs(read) if self.nested else read()
        except ValueError as error:
            if not reads_a_value(error):
                raise
            return False
        refuse_past(self._ceiling)
        return True

    def _settle(self, tree: Any, layer: str) -> bool:
        """Evaluate what no hook saw being built, so that it is not charged to the next op."""
        work = self.vmaps[-1] if self.near_vmap else self._in_layer(layer, OTHER)
        return self.time(tree, work, self.phase)

    def _in_layer(self, layer: str, op: str) -> Work:
        return Work(layer, op, self.devices.named(self.routing.wanted(layer)[0]).name)

    def _sample_sync(self, device: Device) -> None:
        """Time an op with nothing to do. Between real ops, the device is as awake as for them."""
        with use_stream(device.stream):
            nothing = mx.negative(mx.array(1.0))
        began = perf_counter()
        evaluate([nothing])
        self.sync_seconds[device.name].append(perf_counter() - began)
