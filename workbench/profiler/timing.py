"""Times whole steps, and what it costs to go from one device to the other."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from time import perf_counter
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from workbench.engine.backend.hooks import Function
from workbench.engine.backend.mlx_errors import reads_a_value
from workbench.engine.backend.trees import evaluate
from workbench.engine.data.batch import Batch
from workbench.engine.devices.device import Devices
from workbench.engine.execution.executor import MAX_CHANGES_IN_A_ROW, Runner, Task
from workbench.engine.step.update import read_report
from workbench.engine.tracing.compile_mode import compile_is_enabled
from workbench.engine.tracing.trace import Trace
from workbench.engine.tracing.tracer import Tracer
from workbench.engine.trainer import Trainer
from workbench.errors import WorkbenchError
from workbench.profiler.memory import buffers_kept
from workbench.profiler.stopwatch import Stopwatch

_CHAIN_LENGTH, _CHAIN_REPEATS = 16, 7


class Quartiles(NamedTuple):
    """Of repeated timings, in milliseconds."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Quartiles":
        return cls(*(1000 * np.percentile(seconds, (25, 50, 75))).tolist())

    @property
    def spread(self) -> float:
        return self.high - self.low


class Step:
    """One batch's training step on a loaned runner, to be timed in several ways.

    Attributes:
        trace: What the latest real step showed.
    """

    def __init__(self, runner: Runner, task: Task, batch: Batch) -> None:
        self.runner, self.task, self.batch = runner, task, batch
        self.trace = Trace()

    @property
    def compiled(self) -> bool:
        refused = any(row.kind == "compile" for row in self.trace.fallbacks.values())
        return self.runner.compile and not refused and compile_is_enabled()

    def time(self) -> float:
        """The seconds of one real step. The state advances, as in training."""
        began = perf_counter()
        (_, report), self.trace = self.runner.run(self.task, self.batch.parts)
        read_report(report)
        return perf_counter() - began

    def warm_up(self) -> tuple[float, float]:
        """Step until the graph is reused, or cannot be. Gives the first and the last seconds."""
        first = self.time()
        for _ in range(MAX_CHANGES_IN_A_ROW + 1):
            earlier, last = self.trace, self.time()
            if self.trace is earlier or not self.compiled:
                break
        return first, last

    def time_each_op(self) -> Stopwatch:
        stopwatch = Stopwatch(self.runner.routing, self._reads_values)
        self.runner.rehearse(self.task, self.batch.parts, stopwatch)
        return stopwatch

    @cached_property
    def _reads_values(self) -> bool:
        """Whether the step evaluates arrays itself. Only tracing it for compilation can tell."""
        traces = [self.trace]

        def stop(trace: Trace) -> None:
            traces.append(trace)
            raise _Traced

        if not self.runner.compile:
            try:
                self.runner.fork(compile=True).run(self.task, self.batch.parts, stop)
            except _Traced:
                pass
            except Exception:  # It works only with real values, which may be why it is uncompiled.
                return True
        messages = (row.message for row in traces[-1].fallbacks.values())
        return not compile_is_enabled() or any(reads_a_value(ValueError(m)) for m in messages)

    def time_unfused(self) -> tuple[float, float]:
        """The seconds to build the uncompiled graph, and to evaluate it all at once."""
        tracer = _WholeGraph(self.runner)
        self.runner.rehearse(self.task, self.batch.parts, tracer)
        return tracer.seconds


class _Traced(BaseException):
    """Ends a step before anything is evaluated, and so before any kernel is built."""


class _WholeGraph(Tracer):
    can_retry = False

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner.routing)
        self._state = runner.state
        self.seconds = (0.0, 0.0)

    def run(self, function: Function, args: tuple[Any, ...], code: Iterable[object] = ()) -> Any:
        began = perf_counter()
        result = super().run(function, args, code)
        self._state.scan()
        built = perf_counter()
        evaluate((result, self._state.read()))
        read_report(result[1])
        self.seconds = (built - began, perf_counter() - built)
        return result


def batch_for(trainer: Trainer, x: Any, y: Any) -> Batch:
    if not isinstance(trainer, Trainer):
        raise WorkbenchError(
            f"Cannot time the step of a {type(trainer).__name__}. Pass a wb.Trainer, as in "
            "wb.Trainer(model, optimizer, loss)."
        )
    return trainer._batch_for(x, y)


@contextmanager
def borrowed_step(trainer: Trainer, batch: Batch) -> Iterator[Step]:
    """The trainer's step. Afterwards it is as if none had run, even on a live run's clock."""
    stepper, began = trainer._stepper, perf_counter()
    try:
        with buffers_kept(trainer._routing.cpu_kernels), stepper.on_loan(batch) as runner:
            yield Step(runner, stepper.train_task, batch)
    finally:
        record, loop = trainer._live_record(), trainer._runs._loop
        if loop and record and record.status == "running":  # A pause is left out already.
            loop.leave_out(perf_counter() - began)


def crossing_ms(devices: Devices) -> float:
    """What one hand-over adds to a chain of tiny ops. Memory is shared, so size plays no part."""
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
    return max(Quartiles.of(extra).median / (_CHAIN_LENGTH - 2), 0.0)
