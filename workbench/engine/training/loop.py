"""One run, a step at a time. `fit` and `start` both drive it."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from time import perf_counter
from types import MappingProxyType
from typing import Any

from workbench.engine.backend.random_state import RandomStream, current_key
from workbench.engine.checkpoints.schedule import Checkpointer
from workbench.engine.data.batch import Batch, Feed
from workbench.engine.data.iterable_feed import IterableFeed
from workbench.engine.devices.device import logger
from workbench.engine.execution.transaction import Transaction
from workbench.engine.findings import non_finite
from workbench.engine.findings.monitors import left_in_evaluation_mode
from workbench.engine.findings.weights import IdleLayers, RoundedUpdates
from workbench.engine.kernels import BufferCache
from workbench.engine.memory.runner import Runner
from workbench.engine.step.distributed import Ranks
from workbench.engine.step.means import Means
from workbench.engine.step.tasks import Outcome, Step
from workbench.engine.tracing.trace import Trace
from workbench.engine.training.callbacks import EarlyStopping, catch_up
from workbench.engine.training.interrupts import Interrupts
from workbench.engine.training.resume import Progress
from workbench.engine.training.run_log import RunLog, status_after
from workbench.errors import NonFiniteError, StopTraining, WorkbenchError
from workbench.records.events import Callback, EpochFinished, StepFinished
from workbench.records.record import RunRecord
from workbench.records.run import Controls, Run

_FIRST_LOOKS, _FIRST_EPOCHS = 4, 3


@dataclass(frozen=True)
class Job:
    """What `fit` was asked for. `epochs` and `steps` are totals; at least one is set.

    Attributes:
        is_over: Whether the run that it resumes has already reached that length.
    """

    train: Feed
    validation: Feed | None
    epochs: int | None
    steps: int | None
    accumulate: int
    callbacks: Sequence[Callback]
    is_over: bool = False

    @functools.cached_property
    def has_users_callbacks(self) -> bool:
        return any(type(callback) is not EarlyStopping for callback in self.callbacks)

    @functools.cached_property
    def total_steps(self) -> int | None:
        if self.steps is not None or self.epochs is None or self.train.length is None:
            return self.steps
        return self.epochs * math.ceil(self.train.length / self.accumulate)


class _Groups:
    """An epoch's batches in groups, one group a step, with the next made ready in advance."""

    def __init__(self, batches: Iterator[Batch], size: int) -> None:
        self._batches, self._size = batches, size
        self._ready: list[Batch] | Exception | None = None
        self.seconds = 0.0  # that the latest group took to make

    def prefetch(self) -> None:
        """Make the next group. An error waits for `take`, so the step under way can finish."""
        if self._ready is None:
            began = perf_counter()
            try:
                self._ready = list(itertools.islice(self._batches, self._size))
            except Exception as error:
                self._ready = error
            self.seconds = perf_counter() - began

    def take(self) -> list[Batch]:
        self.prefetch()
        group, self._ready = self._ready or [], None
        if isinstance(group, Exception):
            raise group
        return group


class Loop:
    """Trains, validates, calls back, and writes the run's record from its beginning to its end."""

    def __init__(
        self,
        log: RunLog,
        runner: Runner,
        progress: Progress,
        job: Job,
        record: RunRecord,
        ranks: Ranks,
    ) -> None:
        self.log, self.record, self.ranks = log, record, ranks
        self.interrupts = Interrupts()
        self._runner, self._planner, tasks = runner, runner.planner, runner.tasks
        self._tasks, self._progress, self._cursor, self._job = tasks, progress, progress.cursor, job
        self._checkpointer: Checkpointer | None = None
        routing = log.placed.routing
        self._buffers = BufferCache(routing.cpu_kernels, routing.devices.named("auto").working_set)
        self._idle = IdleLayers([], [], log.placed.routing.placement.layers)
        self._traces: list[Trace] = []
        self._epoch_means = tasks.objective.new_means()
        self._rounded = RoundedUpdates(tasks.update, log.placed.routing.placement.layers)
        self._compiler, self._programs_made = tasks.executor.compiler, 0
        self._first_step, self._first_epoch = self._cursor.step, self._cursor.epochs_done
        self._began_in_training_mode = tasks.model.training
        self._stopping = self._has_last_checkpoint = False
        self._user_code_ran = True  # and may have changed the model

    def begin(self, controls: Controls, runs_dir: str | os.PathLike[str] | None) -> None:
        record, progress = self.record, self._progress
        self.log.begin(Run(record, controls))
        if self._job.is_over:  # Its folder stays as it is.
            return
        self._planner.begin_run()
        record.memory_limit = self._planner.limit.bytes
        record.total_steps = self._job.total_steps
        if runs_dir is None:
            record.path = None
        else:
            self._checkpointer = Checkpointer(record, runs_dir, progress.contents, progress.extras)

    def run(self, should_yield: Callable[[], bool]) -> Iterator[None]:
        """Run the job. It yields between steps if asked to, so that other code can run."""
        for _ in self._steps():
            if should_yield():
                yield
                self._user_code_ran = True

    def stop(self) -> None:
        """Make `run` raise `StopTraining` before its next step."""
        self._stopping = True

    def undo_unfinished_work(self) -> None:
        """Put back what an evaluation or a dry run in another cell has changed so far."""
        self._tasks.state.undo_open_transactions()

    def end(self, cause: BaseException | None) -> None:
        """Close the run, and raise the `cause` of its end again unless that was a plain stop."""
        status = status_after(cause)
        self.interrupts.acknowledge()
        try:
            self.ranks.leave(failed=status == "failed")
            if status in ("finished", "stopped"):
                self._runner.check_last_steps()
            if status != "failed":
                for finding in self._idle.last_findings(self._cursor.step):
                    self.log.note_finding(finding)
                self.log.note_finding(self._rounded.verdict(self._cursor.step))
        except WorkbenchError as error:  # another rank failed
            cause = error
        finally:
            with self.interrupts.hold(), ExitStack() as last_things:
                last_things.callback(self._buffers.release)
                if self._checkpointer:
                    last_things.callback(self._checkpointer.close)
                last_things.callback(self.log.end, cause)
                last_things.callback(self._progress.end)
                self._checkpoint("end")
        if cause is not None and not isinstance(cause, StopTraining):
            raise cause

    def _steps(self) -> Iterator[None]:
        if self._job.is_over:
            return
        self._compiler.begin_run()
        self._tasks.begin_run()
        self._refresh()
        for finding in self.log.placed.take_ties():
            self.log.note_finding(finding)
        if self.ranks.size > 1:
            state = self._tasks.state
            state.write(self.ranks.leaders_arrays(state.read()))
            self._tasks.schedules.remember()
        self._checkpoint("start")
        catch_up(self._job.callbacks, self.record.epochs.columns())  # type: ignore[arg-type]
        while not self._done() or self._cursor.sums:
            whole = yield from self._epoch()
            if self._cursor.sums:
                yield from self._end_epoch(whole)
            if not whole:
                break

    def _done(self) -> bool:
        job = self._job
        return (job.steps is not None and self._cursor.step >= job.steps) or (
            job.epochs is not None and self._cursor.epochs_done >= job.epochs
        )

    def _epoch(self) -> Any:
        """Yields after each step. Returns whether the epoch's data ran out."""
        cursor, feed = self._cursor, self._job.train
        held_out = self._job.validation.targets if self._job.validation else None
        groups = _Groups(self._batches_left(), self._job.accumulate)
        while feed.length is None or cursor.batches < feed.length:
            if self._done():
                return False
            if self._stopping:
                raise StopTraining
            asked = perf_counter()
            if not (batches := groups.take()):
                break
            self.log.loading.append((groups.seconds, perf_counter() - asked))
            with self.interrupts:
                self._step(Step(batches, cursor.step + 1, cursor.batch_size, held_out), groups)
            self._checkpoint("step")
            yield
        return True

    def _batches_left(self) -> Iterator[Batch]:
        cursor, random = self._cursor, self._progress.host_random
        epoch = cursor.epochs_before + cursor.epochs_done + 1
        batches = self._job.train.batches(epoch, max(cursor.batches - 1, 0))
        if not cursor.batches:
            random.begin_epoch()
            return batches
        with random.replaying_epoch():
            last = next(batches, None)  # The feed reads and skips the others on its way there.
        if last:  # All that is left may be the epoch's remainder.
            self._tasks.note_batch(last)
        if last and last.rows is None and cursor.checksum not in (None, last.checksum()):
            logger.warning(
                "Batch %d of the data is not the one that the run was trained on, so the rest of "
                "this epoch may repeat or miss samples.",
                cursor.batches,
            )
        return batches

    def _refresh(self) -> None:
        if not self._user_code_ran:
            return
        tasks, placed = self._tasks, self.log.placed
        known = tasks.state.identity
        tasks.refresh()
        if tasks.state.identity is not known or not self._traces:
            placed.notice_new_layers()
        tasks.prepare(lambda: self._planner.require_room_for_state(trains=True))
        if self._began_in_training_mode and not tasks.model.training:
            self.log.note_finding(left_in_evaluation_mode(self._cursor.step))
        if (parameters := tasks.update.parameters) is not self._idle.parameters:
            layers = placed.routing.placement.layers
            self._idle = IdleLayers(parameters, tasks.update.weights(), layers)
            self._rounded = RoundedUpdates(tasks.update, layers)
        self._user_code_ran = False

    def _needs_a_look(self) -> bool:
        """Whether this step must run its Python, whatever that costs. See `execution.compiler`."""
        job, cursor, number = self._job, self._cursor, self._cursor.step + 1
        if number <= self._first_step + _FIRST_LOOKS or (job.total_steps or math.inf) - number < 2:
            return True
        if not cursor.batches:
            return self._may_have_changed()
        # If the last steps of an epoch are known to be right, a change after it did no harm. The
        # very last may have a shape of its own, so it takes two.
        ends_epoch = (job.train.length or math.inf) - cursor.batches <= 2 * job.accumulate
        suspects = (
            cursor.epochs_done < self._first_epoch + _FIRST_EPOCHS or self._compiler.unseen_change
        )
        return ends_epoch and bool(suspects) and job.has_users_callbacks

    def _may_have_changed(self) -> bool:
        """Between epochs with no code of the user's, only a thread or a clock changes anything."""
        is_early = self._cursor.epochs_done <= self._first_epoch + _FIRST_EPOCHS
        return (
            is_early or self._job.has_users_callbacks or isinstance(self._job.train, IterableFeed)
        )

    def _step(self, step: Step, groups: _Groups) -> None:
        tasks, first = self._tasks, step.batches[0]
        # The user's iterator may touch the model or draw random numbers, so it keeps its turn.
        from_arrays = first.rows is not None
        self._user_code_ran |= not from_arrays and bool(first.parts)
        self._refresh()
        if self._needs_a_look():
            self._compiler.look_again()
        outcome = self._compute(step, groups.prefetch if from_arrays else None)
        if not outcome.is_finite:
            finding = non_finite.explain(tasks, step, outcome, self._planner.in_trial_parts)
            self.log.note_finding(finding, quietly=True)
            raise NonFiniteError(
                f"{finding.message} That step was undone; the weights are the last good ones."
            )
        try:
            if outcome.commit:
                outcome.commit()
        finally:  # An update that was cut short is still in the state, and is computed when read.
            values = self._record_step(step, outcome)
        self.interrupts.hold(briefly=True)  # A step and its callbacks belong together.
        self._watch_weights(outcome)
        self._call_back(StepFinished(self._cursor.step, MappingProxyType(values)))

    def _compute(self, step: Step, meanwhile: Callable[[], object] | None) -> Outcome:
        """Run a step, and keep it if it is finite. Afterwards nothing holds the old state."""
        self._planner.begin_step()
        with Transaction(self._tasks.state) as transaction:
            finish = self._runner.launch(step, self.ranks)
            if meanwhile:
                meanwhile()
            outcome = finish()
            if self._job.validation is not None:
                _require_distinct_names(outcome.values)
            if outcome.is_finite:
                self.interrupts.hold(briefly=not outcome.commit)
                transaction.keep()
            else:
                outcome.commit = None
        return outcome

    def _watch_weights(self, outcome: Outcome) -> None:
        tasks, step = self._tasks, self._cursor.step
        self.log.note_finding(self._rounded.see(step, outcome.learning_rate))
        # A schedule may hold the rate at zero for a while, and then nothing is meant to move.
        if outcome.learning_rate or not tasks.schedules.active:
            weights = tasks.update.weights() if self._idle.needs_weights else []
            trace = self.log.placed.trace
            for finding in self._idle.see(step, outcome.gradient_squares, weights, trace):
                self.log.note_finding(finding)

    def _record_step(self, step: Step, outcome: Outcome) -> dict[str, float]:
        batches, peak = step.batches, self._planner.peak_of(step, outcome.peak)
        cursor, samples = self._cursor, sum(batch.size for batch in batches)
        self._tasks.schedules.remember()
        self._progress.latest_batch = batches[-1] if batches[-1].rows is None else None
        cursor.step, cursor.batches = cursor.step + 1, cursor.batches + len(batches)
        self._means().add(outcome.values, outcome.weight, samples)
        if list(map(id, outcome.traces)) != list(map(id, self._traces)):
            self._traces = outcome.traces
            self.log.note_trace(Trace.joined(outcome.traces), cursor.step)
        if batches[0].rows is None and batches[0].parts:  # An iterable sets its own batch size.
            settings = self.record.settings
            settings["batch_size"] = max(settings["batch_size"] or 0, batches[0].size)
        self._buffers.fit()
        values = dict(outcome.values)
        values.setdefault("grad_norm", math.sqrt(sum(outcome.gradient_squares)))
        if outcome.learning_rate is not None:
            values.setdefault("learning_rate", outcome.learning_rate)
        known, self._programs_made = self._programs_made, self._compiler.programs_made
        compiled = self._programs_made > known
        self.log.add_step(values, samples, bool(batches[0].parts), compiled, peak)
        return values

    def _means(self) -> Means:
        self._epoch_means.sums, self._epoch_means.weights = self._cursor.sums, self._cursor.weights
        return self._epoch_means

    def _end_epoch(self, whole: bool) -> Iterator[None]:
        """Record an epoch. If `steps` cut it short, a resumed run finishes and records it anew."""
        cursor, values = self._cursor, self._means().values()
        if not whole:  # That run must not see what the validation and the callbacks below change.
            self._checkpoint("end")
        if self._job.validation is not None:
            validation = yield from self._validate(self._job.validation)
            values |= {f"val_{name}": value for name, value in validation.items()}
            self.log.note_finding(non_finite.in_validation(validation, cursor.step))
        epoch = cursor.epochs_done + 1
        self.interrupts.hold(briefly=True)
        try:
            with self.interrupts:
                if whole:
                    cursor.epochs_done, cursor.batches = epoch, 0
                    cursor.sums, cursor.weights = {}, {}
                self.record.add_epoch(values)
                self._call_back(EpochFinished(epoch, MappingProxyType(values)))
        finally:
            if whole:
                self._checkpoint("epoch")

    def _validate(self, feed: Feed) -> Any:
        # A model that samples in evaluation must not shift the draws of the training after it.
        random = RandomStream(current_key())
        means = self._tasks.objective.new_means()
        if self._may_have_changed():
            self._compiler.look_again()
        for batch in map(self.ranks.shard, feed.batches(1)):
            if self._stopping:
                raise StopTraining
            self._user_code_ran |= batch.rows is None
            self._refresh()
            if batch.size:
                with random.in_use(privately=True):
                    values, weight, trace = self._runner.evaluate(batch, self._cursor.step)
                means.add(values, weight, batch.size)
                self.log.note_inference(trace)
                self._buffers.fit()
            yield
        return means.over(self.ranks).values()

    def _call_back(self, event: StepFinished | EpochFinished) -> None:
        """Every callback sees the event, even after one of them has asked to stop."""
        stop = None
        for callback in self._job.callbacks:
            self._user_code_ran = True
            try:
                callback(event)
            except StopTraining as request:
                stop = request
            except BaseException as error:
                self._cursor.has_cut_a_callback = True
                if isinstance(error, Exception):
                    name = getattr(callback, "__name__", type(callback).__name__)
                    error.add_note(
                        f"Raised by the callback {name}, after step {self._cursor.step}."
                    )
                raise
        if stop:
            raise stop

    def _checkpoint(self, moment: str) -> None:
        if self._checkpointer and not self._has_last_checkpoint:
            self._checkpointer.checkpoint(moment)
            self._has_last_checkpoint = moment == "end"


def _require_distinct_names(values: Mapping[str, float]) -> None:
    for name in values:
        if f"val_{name}" in values:
            raise WorkbenchError(
                f"A term or a metric is named 'val_{name}', which is also the name of {name!r} on "
                "the validation data. Rename it."
            )
