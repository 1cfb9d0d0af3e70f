"""One run, a step at a time. `fit` and `start` both drive it."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from types import MappingProxyType
from typing import Any

import mlx.core as mx

from workbench.engine.backend.random_state import RandomStream, current_key
from workbench.engine.checkpoints.schedule import Keeper
from workbench.engine.data.batch import Batch, Feed
from workbench.engine.execution.transaction import Transaction
from workbench.engine.findings import non_finite
from workbench.engine.findings.monitors import Divergence, IdleLayers, MemoryGrowth
from workbench.engine.kernels import BufferCache
from workbench.engine.step.distributed import Team
from workbench.engine.step.tasks import Means, Outcome, Stepper
from workbench.engine.tracing.trace import Trace
from workbench.engine.training.callbacks import catch_up
from workbench.engine.training.interrupts import Interrupts
from workbench.engine.training.placed_model import Bench
from workbench.errors import NonFiniteError, StopTraining
from workbench.records.events import Callback, EpochFinished, StepFinished
from workbench.records.record import RunRecord


@dataclass(frozen=True)
class Job:
    """What `fit` was asked for. `epochs` and `steps` are totals; at least one is set."""

    train: Feed
    validation: Feed | None
    epochs: int | None
    steps: int | None
    accumulate: int
    callbacks: Sequence[Callback]

    @property
    def total_steps(self) -> int | None:
        if self.steps is not None or self.epochs is None or self.train.length is None:
            return self.steps
        return self.epochs * math.ceil(self.train.length / self.accumulate)


@dataclass
class Cursor:
    """Where a run stands in its data.

    Attributes:
        epochs_before: The epochs of this trainer's earlier runs, so that this one shuffles anew.
        batches: How many batches of the present epoch are done.
    """

    epochs_before: int = 0
    epochs_done: int = 0
    batches: int = 0
    means: Means = field(default_factory=Means)

    @property
    def epochs_begun(self) -> int:
        return self.epochs_before + self.epochs_done + bool(self.batches)


class _Groups:
    """An epoch's batches in groups, one group a step, with the next made ready in advance."""

    def __init__(self, batches: Iterator[Batch], size: int) -> None:
        self._batches, self._size = batches, size
        self._ready: list[Batch] | None = None
        self.seconds = 0.0  # that the latest group took to make

    def prefetch(self) -> None:
        if self._ready is None:
            began = perf_counter()
            self._ready = list(itertools.islice(self._batches, self._size))
            self.seconds = perf_counter() - began

    def take(self) -> list[Batch]:
        self.prefetch()
        group, self._ready = self._ready or [], None
        return group


class Loop:
    """Trains, validates, records and calls back.

    Attributes:
        stale: Set it when code that is not the engine's may have changed the model.
        latest_batch: The batch of the latest step, whole or not.
        loading: For the latest steps, the seconds that their data took, and that they waited.
    """

    def __init__(
        self,
        bench: Bench,
        stepper: Stepper,
        job: Job,
        record: RunRecord,
        cursor: Cursor,
        team: Team,
    ) -> None:
        self.record, self.cursor, self.team = record, cursor, team
        self.interrupts = Interrupts()
        self.keeper: Keeper | None = None
        self.buffers = BufferCache(bench._routing.cpu_kernels)
        self.bench = bench
        self.stale = True
        self.stopping = False
        self.latest_batch: Batch | None = None
        self.loading: deque[tuple[float, float]] = deque(maxlen=100)
        self._stepper, self._job = stepper, job
        self._divergence, self._memory = Divergence(), MemoryGrowth()
        self._idle = IdleLayers([], bench._routing.placement.layers)
        self._traces: list[Trace] = []
        self._trace = Trace()
        self._clock_start = perf_counter() - record.seconds

    def leave_out(self, seconds: float) -> None:
        """Do not count a pause as training time."""
        self._clock_start += seconds

    def steps(self) -> Iterator[None]:
        """Run the job, yielding wherever other code may use the model. May raise `StopTraining`."""
        self._refresh()
        if self.team.size > 1:
            state = self._stepper.state
            state.write(self.team.leaders_arrays(state.read()))
            self._stepper.schedules.remember()
        self._checkpoint("start")
        catch_up(self._job.callbacks, self.record.epochs.columns())  # type: ignore[arg-type]
        while not self._done():
            whole = yield from self._epoch()
            if self.cursor.means.weight:
                yield from self._end_epoch(whole)
            if not whole:
                break

    def finish(self) -> None:
        """Report what a run too short for its usual moment has shown."""
        for finding in self._idle.first_findings(self.record.step) if self._idle.watching else ():
            self.bench._note_finding(finding)

    def _done(self) -> bool:
        job = self._job
        return (job.steps is not None and self.record.step >= job.steps) or (
            job.epochs is not None and self.cursor.epochs_done >= job.epochs
        )

    def _epoch(self) -> Any:
        """Yields after each step. Returns whether the epoch's data ran out."""
        cursor, feed = self.cursor, self._job.train
        epoch = cursor.epochs_before + cursor.epochs_done + 1
        groups = _Groups(feed.batches(epoch, cursor.batches), self._job.accumulate)
        while feed.length is None or cursor.batches < feed.length:
            if self._done():
                return False
            if self.stopping:
                raise StopTraining
            asked = perf_counter()
            if not (batches := groups.take()):
                break
            self.loading.append((groups.seconds, perf_counter() - asked))
            # The user's iterator may touch the model or draw random numbers, so it keeps its turn.
            from_arrays = batches[0].rows is not None
            self.stale |= not from_arrays and bool(batches[0].parts)
            self._step(batches, groups.prefetch if from_arrays else None)
            yield
        return True

    def _refresh(self) -> None:
        state = self._stepper.state
        known = state.identity
        state.scan()
        if state.identity is not known or not self._traces:
            self.bench._notice_new_layers()
        self._stepper.prepare()
        if (parameters := self._stepper.update.parameters) is not self._idle.parameters:
            self._idle = IdleLayers(parameters, self.bench._routing.placement.layers)
        self.stale = False

    def _step(self, batches: list[Batch], meanwhile: Callable[[], object] | None) -> None:
        stepper, job, step = self._stepper, self._job, self.record.step + 1
        if self.stale:
            self._refresh()
        self.latest_batch = batches[-1]
        stepper.runner.step = step
        held_out = None if job.validation is None else job.validation.targets
        stepper.expect(*(batch.targets for batch in batches), held_out)
        weights = stepper.update.weights() if self._idle.watching else []
        with Transaction(stepper.state) as transaction:
            outcome = stepper.train(batches, self.team, meanwhile)
            if non_finite.is_finite(outcome, transaction.arrays, stepper.state.read):
                with self.interrupts.held():
                    transaction.keep()
                    values = self._record_step(step, batches, outcome)
            else:
                values = None
        if values is None:
            finding = non_finite.explain(stepper, batches, outcome, step)
            self.bench._note_finding(finding)
            raise NonFiniteError(
                f"{finding.message} That step was undone; the weights are the last good ones."
            )
        # A schedule may hold the rate at zero for a while, and then nothing is meant to move.
        if outcome.learning_rate or not stepper.schedules.active:
            after = stepper.update.weights() if weights else []
            for finding in self._idle.see(step, outcome.gradient_squares, weights, after):
                self.bench._note_finding(finding)
        self._call_back(StepFinished(step, MappingProxyType(values)))
        self._checkpoint("step")

    def _record_step(self, step: int, batches: list[Batch], outcome: Outcome) -> dict[str, float]:
        bench, record = self.bench, self.record
        samples = sum(batch.size for batch in batches)
        self._stepper.schedules.remember()
        self.cursor.batches += len(batches)
        self.cursor.means.add(outcome.values, samples)

        if list(map(id, outcome.traces)) != list(map(id, self._traces)):
            self._traces, self._trace = outcome.traces, Trace.joined(outcome.traces)
            bench._note_trace(self._trace, step)
        if self._trace.fallbacks:
            bench._note_fallbacks(self._trace.fallbacks.values(), step)

        self.buffers.fit()
        record.memory = mx.get_active_memory()
        loss = outcome.values["loss"]
        for finding in (
            self._divergence.see(step, loss, samples if batches[0].parts else None),
            self._memory.see(step, record.memory),
        ):
            if finding:
                bench._note_finding(finding)

        values = dict(outcome.values)
        values.setdefault("grad_norm", math.sqrt(sum(outcome.gradient_squares)))
        if outcome.learning_rate is not None:
            values.setdefault("learning_rate", outcome.learning_rate)
        record.add_step(values, perf_counter() - self._clock_start, samples)
        return values

    def _end_epoch(self, whole: bool) -> Iterator[None]:
        """Record an epoch. If `steps` cut it short, a resumed run finishes and records it anew."""
        cursor = self.cursor
        values = cursor.means.values()
        if self._job.validation is not None:
            validation = yield from self._validate(self._job.validation)
            values |= {f"val_{name}": value for name, value in validation.items()}
        epoch = cursor.epochs_done + 1
        with self.interrupts.held():
            if whole:
                cursor.epochs_done, cursor.batches, cursor.means = epoch, 0, Means()
            self.record.add_epoch(values)
        try:
            self._call_back(EpochFinished(epoch, MappingProxyType(values)))
        finally:
            if whole:
                self._checkpoint("epoch")

    def _validate(self, feed: Feed) -> Any:
        # A model that samples in evaluation must not shift the draws of the training after it.
        random = RandomStream(None)
        random.key = current_key()
        means = Means()
        for batch in map(self.team.shard, feed.batches(1)):
            if self.stopping:
                raise StopTraining
            if self.stale:
                self._refresh()
            if batch.size:
                with random.in_use(privately=True):
                    values, trace = self._stepper.evaluate(batch)
                means.add(values, batch.size)
                self.bench._note_inference(trace)
            yield
        return Means(self.team.total_of_values(means.sums)).values()

    def _call_back(self, event: StepFinished | EpochFinished) -> None:
        """Every callback sees the event, even after one of them has asked to stop."""
        stop = None
        for callback in self._job.callbacks:
            self.stale = True
            try:
                callback(event)
            except StopTraining as request:
                stop = request
        if stop:
            raise stop

    def _checkpoint(self, moment: str) -> None:
        if self.keeper:
            self.keeper.checkpoint(moment)
