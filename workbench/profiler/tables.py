"""From the stopwatch's readings over several passes to a profile's rows."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from workbench.engine.memory.limit import bytes_in
from workbench.engine.tracing.plan import plan_of
from workbench.profiler.stopwatch import BACKWARD, FORWARD, OTHER, SUMS, Output, Stopwatch, Work
from workbench.records.profile import LayerTime, OpTime, Span


class Times:
    """The readings of several passes, matched by op, with the fixed cost of a wait subtracted.

    Attributes:
        sync_ms: That cost, by device.
        noise_ms: About how much of the rows' sum is only the variation of that cost.
    """

    def __init__(self, passes: list[Stopwatch]) -> None:
        self._last = passes[-1]
        self.sync_ms = _medians_ms(stopwatch.sync_seconds for stopwatch in passes)
        tap_ms = _medians_ms(stopwatch.tap_seconds for stopwatch in passes)
        readings: dict[tuple[Work, str, int], list[float]] = {}
        for index, stopwatch in enumerate(passes):
            counts: Counter[tuple[Work, str]] = Counter()
            for work, phase, seconds, taps in stopwatch.readings:
                counts[work, phase] += 1
                key = (work, phase, counts[work, phase])
                ms = 1000 * seconds - taps * tap_ms.get(work.device, 0.0)
                readings.setdefault(key, [0.0] * len(passes))[index] = ms
        self._keys = list(readings)
        sync = np.array([self.sync_ms.get(work.device, 0.0) for work, _, _ in readings])
        net = np.maximum(np.array(list(readings.values())) - sync[:, None], 0.0)
        # Most waits for unseen code find nothing to do, and their noise would pass for time.
        unseen = np.array([work.op in (OTHER, SUMS) for work, _, _ in readings])
        net[unseen & (np.median(net, axis=1) < sync)] = 0.0
        self._net, self._medians = net, np.median(net, axis=1).tolist()
        jitter = _jitter_ms(stopwatch.sync_seconds for stopwatch in passes)
        # A piece counts as noise as far as a wait for nothing might have taken as long.
        self.noise_ms = sum(
            min(ms, jitter.get(work.device, 0.0))
            for (work, _, _), ms in zip(self._keys, self._medians, strict=True)
        )

    def ops(self) -> list[OpTime]:
        """One row for each op, in the order that they first ran."""
        indices = defaultdict(list)
        for index, (work, _, _) in enumerate(self._keys):
            indices[work].append(index)
        rows = []
        for work, own in indices.items():
            forward, backward, spread = self._times(own)
            output = self._last.op_outputs.get(work)
            if output is None and not forward + backward:
                continue
            output = output or Output(calls=1)
            rows.append(
                OpTime(
                    **work._asdict(),
                    calls=output.calls,
                    forward_ms=forward,
                    backward_ms=backward,
                    total_ms=forward + backward,
                    spread_ms=spread,
                    shape=output.shape,
                    output_bytes=output.bytes,
                    gflops=_gflops(output.flops, forward),
                )
            )
        return rows

    def layers(self, ops: list[OpTime]) -> list[LayerTime]:
        """One row for each layer in the order of definition, then the loss and the optimizer."""
        last = self._last
        modules = last.tracer.routing.placement.layers.by_path
        indices, ops_in = defaultdict(list), defaultdict(list)
        for index, (work, _, _) in enumerate(self._keys):
            indices[work.layer].append(index)
        for op in ops:
            ops_in[op.layer].append(op)
        rows = {}
        for layer in plan_of(last.tracer.routing, last.tracer.trace).layers:
            path, own = layer.layer, ops_in[layer.layer]
            forward, backward, spread = self._times(indices[path])
            output = last.layer_outputs.get(path, Output())
            rated = [(op.gflops, op.forward_ms) for op in own if op.gflops]
            flops = sum(rate * ms * 1e6 for rate, ms in rated)
            kernels = dict.fromkeys(op.kernel for op in own if op.kernel != "stock")
            rows[path] = LayerTime(
                layer=path,
                parent=layer.parent,
                type=layer.type,
                device=_busiest_device(own) or layer.device,
                calls=output.calls,
                forward_ms=forward,
                backward_ms=backward,
                self_ms=forward + backward,
                total_ms=forward + backward,
                spread_ms=spread,
                shape=layer.shape,
                output_bytes=output.bytes,
                parameter_bytes=bytes_in(modules[path].parameters()) if path in modules else 0,
                gflops=_gflops(flops, sum(ms for _, ms in rated)),
                kernel=", ".join(kernels) or "stock",
            )
        for path in reversed(rows):  # Children come after their parents.
            if (parent := rows[path].parent) is not None:
                total = rows[parent].total_ms + rows[path].total_ms
                rows[parent] = replace(rows[parent], total_ms=total)
        return list(rows.values())

    def timeline(self) -> list[Span]:
        spans: list[Span] = []
        now, previous = 0.0, None
        for (work, phase, _), ms in zip(self._keys, self._medians, strict=True):
            if not ms:
                continue
            if (work, phase) == previous:
                spans[-1] = replace(spans[-1], ms=spans[-1].ms + ms)
            else:
                spans.append(Span(work.layer, work.op, work.device, phase, now, ms))
            now, previous = now + ms, (work, phase)
        return spans

    def _times(self, indices: list[int]) -> tuple[float, float, float]:
        """The forward and backward milliseconds of some readings, and the spread of their sum."""
        phases = {FORWARD: 0.0, BACKWARD: 0.0}
        for index in indices:
            phases[self._keys[index][1]] += self._medians[index]
        totals = sorted(self._net[indices].sum(axis=0).tolist())
        low, _, high = statistics.quantiles(totals, method="inclusive") if totals[1:] else (0, 0, 0)
        return phases[FORWARD], phases[BACKWARD], high - low


def _pooled(samples: Iterable[dict[str, list[float]]]) -> dict[str, list[float]]:
    pooled: defaultdict[str, list[float]] = defaultdict(list)
    for by_device in samples:
        for device, seconds in by_device.items():
            pooled[device] += seconds
    return pooled


def _medians_ms(samples: Iterable[dict[str, list[float]]]) -> dict[str, float]:
    return {
        name: max(1000 * statistics.median(seen), 0.0) for name, seen in _pooled(samples).items()
    }


def _jitter_ms(samples: Iterable[dict[str, list[float]]]) -> dict[str, float]:
    """The range of each device's samples, without the tenth at either end."""
    return {
        name: 1000 * float(np.ptp(np.percentile(seen, (10, 90))))
        for name, seen in _pooled(samples).items()
    }


def _gflops(flops: float, ms: float) -> float | None:
    return flops / ms / 1e6 if flops and ms else None


def _busiest_device(ops: list[OpTime]) -> str | None:
    time_on: defaultdict[str, float] = defaultdict(float)
    for op in ops:
        if op.reason:  # Work that no hook saw has only a presumed device.
            time_on[op.device] += op.total_ms
    return max(time_on, key=time_on.__getitem__, default=None)
