"""`wb.profile`: takes the measurements within a time budget, and builds a `Profile` of them."""

import itertools
import statistics
import weakref
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.engine.data.feeds import single_batch
from workbench.engine.memory.limit import bytes_in, limit_for
from workbench.engine.trainer import Trainer
from workbench.engine.training.front import log_of
from workbench.profiler.stopwatch import Stopwatch
from workbench.profiler.tables import Times
from workbench.profiler.timing import Timer, crossing_ms, median_ms, spread_ms, timer_for
from workbench.records.plan import OPTIMIZER
from workbench.records.profile import (
    BUILDING,
    COMPILATION,
    CROSSINGS,
    DATA,
    LayerTime,
    Memory,
    OpTime,
    Overhead,
    Profile,
    Span,
    ms,
)
from workbench.records.rows import Rows
from workbench.records.run import record_of

# A profile takes as many rounds as fit into the time of this many steps, and at least three.
_BUDGET_IN_STEPS = 24
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 9
_MOST_STEPS_A_ROUND = 8


def profile(trainer: Trainer, x: Any = None, y: Any = None) -> Profile:
    """Measure where the time and the memory of one training step go.

    It changes no weight, optimizer state or random state, and may be called between the steps of a
    live run. The result is also stored with the latest run. MLX's peak memory counter is reset.

    Args:
        x: All of it is one batch. With none, the latest full batch trained on.

    Example:
        >>> result = wb.profile(trainer, x[:128], y[:128])
        >>> result.step_ms, result.layers.to_pandas()
        >>> result.save_trace("step.json")
    """
    cache = mx.get_cache_memory()
    with timer_for(trainer, x, y) as timer:
        resident = mx.get_active_memory()
        weights = bytes_in(trainer.model.parameters())
        optimizer = bytes_in(timer.step.tasks.update.state)
        samples = _measure(timer)
        compiled = timer.compiled
        times = Times(samples.passes)
        ops = times.ops()
        layers = times.layers(ops)

    devices = timer.routing.devices
    note = devices.hardware.note
    other = max(resident - weights - optimizer, 0)
    parts = (weights, optimizer, samples.allocated, other)
    loading, data_share = _data_loading(trainer, x, y)
    overheads = [loading, _python(samples, compiled), _crossings(timer)]
    result = Profile(
        model=type(trainer.model).__name__,
        hardware=devices.hardware,
        batch_size=timer.step.batch.size,
        accumulate=timer.step.tasks.accumulate,
        compiled=compiled,
        repeats=len(samples.passes),
        step_ms=median_ms(samples.steps),
        spread_ms=spread_ms(samples.steps),
        unfused_ms=median_ms(samples.unfused),
        sync_ms=times.sync_ms,
        data_share=data_share,
        layers=Rows(LayerTime, layers, note),
        ops=Rows(OpTime, ops, note),
        overheads=Rows(Overhead, filter(None, overheads), note),
        memory=Memory(*parts, sum(parts), max(cache, samples.cache), *limit_for(devices)[:2]),
        timeline=Rows(Span, times.timeline(), note),
        find_trainer=weakref.ref(trainer),
        noise_ms=times.noise_ms,
        stamp=log_of(trainer).stamp(timer.step.batch),
    )
    log_of(trainer).add_result(result)
    return result


@dataclass
class _Samples:
    """Timings in seconds, and the bytes that one step allocated and left in MLX's cache."""

    first_step: float
    allocated: int = 0
    cache: int = 0
    steps: list[float] = field(default_factory=list)
    building: list[float] = field(default_factory=list)
    unfused: list[float] = field(default_factory=list)
    passes: list[Stopwatch] = field(default_factory=list)


def _measure(timer: Timer) -> _Samples:
    """Interleave the three kinds of timing, so that other load affects them equally."""
    began = perf_counter()
    samples = _Samples(timer.warm_up())
    for name in ("cpu", "gpu"):  # A stream lets go of its last buffers only after `mx.eval` ends.
        mx.synchronize(timer.step.routing.devices.named(name).stream)
    resident = mx.get_active_memory()
    mx.reset_peak_memory()
    samples.steps.append(timer.time())
    samples.allocated = max(mx.get_peak_memory() - resident, 0)
    samples.cache = mx.get_cache_memory()

    turn = perf_counter()
    timer.time_each_op()  # This fills MLX's cache, and on a GPU builds the unfused kernels.
    # Where steps are cheap beside a pass, more of them cost little.
    count = int((perf_counter() - turn) / samples.steps[0] / 4)
    for rounds in range(1, _MOST_ROUNDS + 1):
        turn = perf_counter()
        samples.passes.append(timer.time_each_op())
        building, unfused = timer.time_unfused()
        samples.building.append(building)
        samples.unfused.append(unfused)
        samples.steps += [timer.time() for _ in range(min(max(count, 1), _MOST_STEPS_A_ROUND))]
        now = perf_counter()
        after_another = (now - began) + (now - turn)
        budget = _BUDGET_IN_STEPS * statistics.median(samples.steps)
        if rounds >= _FEWEST_ROUNDS and after_another > budget:
            break
    return samples


def _python(samples: _Samples, compiled: bool) -> Overhead:
    if not compiled:
        detail = "Running the model's Python, traced. It is part of step_ms."
        return Overhead(BUILDING, median_ms(samples.building), "each step", detail)
    extra = max(samples.first_step - statistics.median(samples.steps), 0.0)
    return Overhead(COMPILATION, 1000 * extra, "once", "A fresh first step, less a later one.")


def _crossings(timer: Timer) -> Overhead:
    pairs = itertools.pairwise(timer.trace.ops)
    # The backward pass crosses wherever the forward pass did.
    count = sum(1 if b.layer == OPTIMIZER else 2 for a, b in pairs if a.device != b.device)
    each = crossing_ms(timer.routing.devices) if count else 0.0
    detail = f"{count} at {ms(each)} each. They are part of step_ms." if count else "None."
    return Overhead(CROSSINGS, count * each, "each step", detail)


def _data_loading(trainer: Trainer, x: Any, y: Any) -> tuple[Overhead | None, float | None]:
    """The row for data, and the share of the latest run's time that it waited for data."""
    loaded, record = log_of(trainer).loading, trainer.run and record_of(trainer.run)
    if not (record and record.step and loaded):
        if x is None or (y is None and not hasattr(x, "shape")):
            return None, None  # An iterable would lose a batch to the measurement.
        began = perf_counter()
        mx.eval(single_batch(x, y).parts)
        detail = "Converting this batch. There is no run to time."
        return Overhead(DATA, 1000 * (perf_counter() - began), "each step", detail), None
    # The first step also compiles and starts the loader, so it counts only if it is the only one.
    count = max(min(len(loaded), record.step) - 1, 1)
    loading, waiting = np.array(loaded)[-count:].mean(axis=0).tolist()
    clock = record.clock.column("seconds", max(record.step - count - 1, 0))
    each_step = float(clock[-1] - (clock[0] if len(clock) > count else 0.0)) / count
    which = f"Mean of the run's last {count} steps" if count > 1 else "The run's last step"
    detail = f"{which}, which waited {ms(1000 * waiting)}."
    return Overhead(DATA, 1000 * loading, "each step", detail), waiting / max(each_step, waiting)
