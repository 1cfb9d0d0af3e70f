"""Says how much memory a step needs, without running it."""

import math
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import Any

import mlx.core as mx

from workbench.engine.backend.assumptions import GRAPH, broken, holds
from workbench.engine.backend.graph import is_computed
from workbench.engine.backend.trees import arrays_in, map_arrays
from workbench.engine.data.batch import Batch
from workbench.engine.memory.need import Purpose
from workbench.engine.memory.planner import Planner
from workbench.engine.memory.scales import Scales
from workbench.engine.step.dry_run import DryRun
from workbench.engine.step.tasks import Step
from workbench.engine.tracing.error_notes import with_short_tracebacks
from workbench.engine.tracing.trace import Trace
from workbench.engine.trainer import Trainer, dry_run, planner_of
from workbench.engine.training.front import log_of
from workbench.errors import DeviceError, WorkbenchError
from workbench.records.memory import LayerMemory, MemoryEstimate
from workbench.records.plan import LOSS
from workbench.records.rows import Rows

_FEW_ROWS = 4
# The search for the largest batch grows by this factor at most, and extrapolates after this long.
_GROWTH, _SEARCH_SECONDS = 8, 3.0


@with_short_tracebacks
def estimate_memory(trainer: Trainer, x: Any = None, y: Any = None) -> MemoryEstimate:
    """The memory of a training step, worked out from its graph. Nothing of that size is computed.

    Args:
        x: All of it is one batch. With none, the latest full batch trained on.

    Example:
        >>> estimate = wb.estimate_memory(trainer, x[:256], y[:256])
        >>> estimate.peak, estimate.limit, estimate.largest_batch
    """
    if not holds(GRAPH):
        raise WorkbenchError(broken()[GRAPH])
    with dry_run(trainer, x, y, only_to_weigh=True) as step:
        estimate = _Estimator(planner_of(trainer), step).estimate()
    return replace(estimate, stamp=log_of(trainer).stamp(step.batch))


class _Estimator:
    def __init__(self, planner: Planner, step: DryRun) -> None:
        self._planner, self._tasks, self._batch = planner, step.tasks, step.batch
        self._purpose = Purpose.SHARE if step.tasks.accumulate > 1 else Purpose.STEP
        self._step = Step([], batch_size=self._batch.size)
        self._room = planner.measure_room(self._purpose, self._batch)
        # Such code computes as it goes, so it can only be tried on a few rows.
        self._extrapolates = self._batch.size > 2 * _FEW_ROWS and self._reads_values(step)

    def estimate(self) -> MemoryEstimate:
        size, routing = self._batch.size, self._tasks.executor.routing
        rows = 2 * _FEW_ROWS if self._extrapolates else size
        plain = (scales := self._scales(rows)).plain(self._room)
        peaks = {rows: plain.need.peak}
        if self._extrapolates:
            peaks[_FEW_ROWS] = self._peak(_FEW_ROWS)
            peaks[size] = round(_on_line((rows, peaks[rows]), (_FEW_ROWS, peaks[_FEW_ROWS]), size))
        layers, kept = routing.placement.layers, Trace(costs=plain.costs).kept()
        kinds = {path: type(module).__name__ for path, module in layers.by_path.items()}
        table = [
            LayerMemory(
                *(path, layers.parents[path], kind, kept.get(path, 0) * size // rows),
                recompute=bool(routing.placement.recomputes(path)),
            )
            for path, kind in (kinds | {LOSS: "loss"}).items()
        ]
        limit, sizes, hardware = self._planner.limit, scales.sizes, routing.devices.hardware
        return MemoryEstimate(
            peak=peaks[size],
            limit=limit.bytes,
            layers=Rows(LayerMemory, table, hardware.note),
            verdict=self._verdict(peaks[size]),
            largest_batch=self._largest_batch(peaks),
            batch_size=size,
            weights=sizes.weights,
            optimizer=sizes.optimizer,
            gradients=sizes.trainable,
            limit_name=limit.name,
            hardware=hardware,
        )

    def _reads_values(self, step: DryRun) -> bool:
        probe = self._batch.take(list(range(_FEW_ROWS)))
        work = self._tasks.work_for(self._step, probe, self._tasks.differentiate).quietly()
        executor = step.executor.fork(compile=False)
        try:
            executor.inspect(replace(work, checks_indices=False), lambda graph: None)
        except Exception:  # It needs all of its rows.
            return False
        inputs = [array for array in arrays_in(probe.parts) if array.shape[:1] == (_FEW_ROWS,)]
        return any(map(is_computed, inputs))

    def _scales(self, rows: int) -> Scales:
        batch = _with_rows(self._batch, rows)
        return Scales(self._tasks, self._purpose, self._step, batch, self._planner.limit)

    def _peak(self, rows: int) -> int:
        return self._scales(rows).plain(self._room, surveys=False).need.peak

    def _verdict(self, peak: int) -> str:
        if self._extrapolates:
            return (
                f"It {'fits' if peak <= self._room else 'does not fit as it is'}. Your code reads "
                f"values, so this is scaled up from {2 * _FEW_ROWS} samples."
            )
        if peak <= self._room:
            return "It fits."
        try:
            way, warning = self._planner.plan(self._purpose, self._step, self._batch)
        except DeviceError as error:
            return str(error)
        rows = list(way.notes.fallbacks.values()) if way.notes else []
        return " ".join([warning, *(f"{row.message} {row.remedy}" for row in rows)]).strip()

    def _largest_batch(self, peaks: dict[int, int]) -> int | None:
        if not self._batch.parts:
            return None
        if self._extrapolates:
            few, more = ((peaks[rows], rows) for rows in (_FEW_ROWS, 2 * _FEW_ROWS))
            return max(math.floor(_on_line(few, more, self._room)), 0)
        try:
            return _largest(self._peak, peaks, self._room)
        except Exception:  # The step takes no batch of another size.
            return None


def _largest(peak: Callable[[int], int], peaks: dict[int, int], room: int) -> int:
    """The most rows whose `peak` is within `room`. `peaks` holds those that are known."""
    deadline = perf_counter() + _SEARCH_SECONDS
    while True:
        fits = max((rows for rows in peaks if peaks[rows] <= room), default=0)
        fails = min((rows for rows in peaks if rows > fits), default=math.inf)
        if fails <= fits * 1.01 + 1:
            return fits
        if len(peaks) == 1 or not fits:
            rows = fits * 2 or (1 if peaks.keys() != {fails} else max(int(fails) // 2, 1))
        else:
            other = int(fails) if fails < math.inf else min(peaks)
            line = (peaks[fits], fits), (max(peaks[other], peaks[fits] + 1), other)
            guess = _on_line(*line, room) if other > fits else _beyond(peaks, fits, room)
            if perf_counter() > deadline:
                return fits if fails < math.inf else math.floor(guess)
            rows = int(min(max(guess, fits * 1.01 + 1), fits * _GROWTH, fails - 1))
        peaks[rows] = peak(rows)


def _beyond(peaks: dict[int, int], most: int, room: int) -> float:
    """The rows at which the peak would reach `room`, if it goes on growing as it has."""
    earlier = max(rows for rows in peaks if rows <= most // 2)
    return _on_line((peaks[earlier], earlier), (max(peaks[most], peaks[earlier] + 1), most), room)


def _on_line(first: tuple[int, int], second: tuple[int, int], x: float) -> float:
    (x1, y1), (x2, y2) = first, second
    return y1 + (y2 - y1) * (x - x1) / ((x2 - x1) or 1)


def _with_rows(batch: Batch, rows: int) -> Batch:
    """`batch` cut short, or else stood in for by its first sample, repeated in no memory."""
    if rows <= batch.size:
        return next(batch.in_parts(rows))

    def repeated(array: mx.array) -> mx.array:
        if array.shape[:1] != (batch.size,):
            return array
        return mx.broadcast_to(array[:1], (rows, *array.shape[1:]))

    with mx.stream(mx.cpu):
        return replace(batch, parts=map_arrays(repeated, batch.parts), size=rows, rows=None)
