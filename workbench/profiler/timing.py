"""Times whole steps, and what it costs to go from one device to the other."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from time import perf_counter
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.engine.backend.hooks import Function
from workbench.engine.backend.mlx_errors import reads_a_value
from workbench.engine.backend.trees import evaluate
from workbench.engine.devices.device import Devices
from workbench.engine.execution.guard import MAX_CHANGES_IN_A_ROW
from workbench.engine.execution.transaction import State
from workbench.engine.step.dry_run import DryRun
from workbench.engine.step.update import read_report
from workbench.engine.tracing.compile_mode import compile_is_enabled
from workbench.engine.tracing.trace import Trace
from workbench.engine.tracing.tracer import Attached, Observer, Tracer
from workbench.engine.trainer import Trainer, dry_run
from workbench.profiler.memory import buffers_kept
from workbench.profiler.stopwatch import Stopwatch

_CHAIN_LENGTH, _CHAIN_REPEATS = 16, 7


def median_ms(seconds: Sequence[float]) -> float:
    return float(1000 * np.percentile(seconds, 50))


def spread_ms(seconds: Sequence[float]) -> float:
    """The interquartile range of repeated timings."""
    return float(np.ptp(1000 * np.percentile(seconds, (25, 75))))


class Timer:
    """Times a dry run's step in several ways.

    Attributes:
        trace: What the latest real step showed.
    """

    def __init__(self, step: DryRun) -> None:
        self.step, self.routing = step, step.routing
        self.trace = Trace()

    @property
    def compiled(self) -> bool:
        refused = any(row.kind == "compile" for row in self.trace.fallbacks.values())
        return self.step.executor.compiler.enabled and not refused and compile_is_enabled()

    def time(self) -> float:
        """The seconds of one real step. The state advances, as in training."""
        began = perf_counter()
        (_, report), self.trace = self.step.executor.run(self.step.work)
        read_report(report)
        return perf_counter() - began

    def warm_up(self) -> float:
        """Step until the compiled graph is reused, if it can be. Returns the first step's time."""
        first = self.time()
        for _ in range(MAX_CHANGES_IN_A_ROW + 1):
            earlier = self.trace
            self.time()
            if self.trace is earlier or not self.compiled:
                break
        return first

    def time_each_op(self) -> Stopwatch:
        stopwatch = partial(Stopwatch, reads_values=self._reads_values)
        return self._rehearse(stopwatch)

    @cached_property
    def _reads_values(self) -> bool:
        """Whether the step evaluates arrays itself. Only tracing it for compilation can tell."""
        traces = [self.trace]

        def stop(trace: Trace) -> None:
            traces.append(trace)
            raise _Traced

        if not self.step.executor.compiler.enabled:
            try:
                self.step.executor.fork(compile=True).run(replace(self.step.work, approve=stop))
            except _Traced:
                pass
            except Exception:  # It works only with real values, which may be why it is uncompiled.
                return True
        messages = (row.message for row in traces[-1].fallbacks.values())
        return not compile_is_enabled() or any(reads_a_value(ValueError(m)) for m in messages)

    def time_unfused(self) -> tuple[float, float]:
        """The seconds to build the uncompiled graph, and to evaluate it all at once."""
        whole = partial(_WholeGraph, state=self.step.executor.state)
        return self._rehearse(whole).seconds

    def _rehearse(self, make_observer: Callable[[Tracer], Attached]) -> Attached:
        work = replace(self.step.work, checks_indices=False)  # The warm-up has checked them.
        return self.step.executor.rehearse(work, lambda tracer: tracer.attach(make_observer))


class _Traced(BaseException):
    """Ends a step before anything is evaluated, and so before any kernel is built."""


class _WholeGraph(Observer):
    def __init__(self, tracer: Tracer, state: State) -> None:
        super().__init__(tracer)
        self._state = state
        self.seconds = (0.0, 0.0)

    def run(self, proceed: Function, *args: Any) -> Any:
        began = perf_counter()
        result = proceed(*args)
        self._state.scan()
        built = perf_counter()
        evaluate((result, self._state.read()))
        read_report(result[1])
        self.seconds = (built - began, perf_counter() - built)
        return result


@contextmanager
def timer_for(trainer: Trainer, x: Any, y: Any) -> Iterator[Timer]:
    with dry_run(trainer, x, y) as step, buffers_kept(step.routing.cpu_kernels):
        yield Timer(step)


def crossing_ms(devices: Devices) -> float:
    """The cost of one change of device, timed on tiny ops since the devices share memory."""
    if devices.gpu is None:
        return 0.0
    gpu, cpu = devices.gpu.stream, devices.cpu.stream

    def chain(streams: list[mx.Stream]) -> float:
        value = mx.array(1.0)
        for stream in streams:
            value = mx.negative(value, stream=stream)
        began = perf_counter()
        mx.eval(value)
        return perf_counter() - began

    half = _CHAIN_LENGTH // 2
    extra = [
        chain([gpu, cpu] * half) - chain([gpu] * half + [cpu] * half) for _ in range(_CHAIN_REPEATS)
    ]
    return max(median_ms(extra) / (_CHAIN_LENGTH - 2), 0.0)
