"""One run, a step at a time. `fit` and `start` both drive it."""

import functools
import math
import operator
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from time import perf_counter
from types import MappingProxyType
from typing import Any

import mlx.core as mx

from workbench.engine.backend.lookout import lookout
from workbench.engine.backend.random_state import key_arrays
from workbench.engine.checkpoints.schedule import Checkpointer
from workbench.engine.data.batch import Batch, Feed
from workbench.engine.data.iterable_feed import IterableFeed
from workbench.engine.execution.transaction import Transaction
from workbench.engine.findings import non_finite
from workbench.engine.findings.monitors import left_in_evaluation_mode
from workbench.engine.findings.weights import IdleLayers, RoundedUpdates, in_no_phase
from workbench.engine.kernels import BufferCache
from workbench.engine.memory.runner import Runner
from workbench.engine.step.distributed import Ranks
from workbench.engine.step.means import Means
from workbench.engine.step.sample import Sample
from workbench.engine.step.tasks import Outcome, Step
from workbench.engine.tracing.trace import Trace
from workbench.engine.training import settings
from workbench.engine.training.groups import Groups, can_see_training
from workbench.engine.training.interrupts import Interrupts
from workbench.engine.training.job import Job
from workbench.engine.training.judging import Judge
from workbench.engine.training.looks import Looks
from workbench.engine.training.resume import Progress
from workbench.engine.training.run_log import RunLog, status_after
from workbench.engine.training.supervised import calling_back
from workbench.engine.training.validation import Validation, require_distinct_names
from workbench.errors import NonFiniteError, StopTraining, WorkbenchError
from workbench.records.events import EpochFinished, StepFinished
from workbench.records.record import RunRecord
from workbench.records.run import Controls, Run
from workbench.records.store import supervision


class Loop:
    """Trains, validates, calls back, and writes the run's record from its beginning to its end."""

    def __init__(
        self,
        log: RunLog,
        runner: Runner,
        progress: Progress,
        job: Job,
        judge: Judge,
        record: RunRecord,
        ranks: Ranks,
    ) -> None:
        self.log, self.record, self.ranks, self._judge = log, record, ranks, judge
        self.interrupts = Interrupts()
        self._runner, self._planner, tasks = runner, runner.planner, runner.tasks
        self._tasks, self._progress, self._cursor, self._job = tasks, progress, progress.cursor, job
        self._checkpointer: Checkpointer | None = None
        routing = log.placed.routing
        self._buffers = BufferCache(routing.cpu_kernels)
        self._idle = IdleLayers([], [], log.placed.routing.placement.layers)
        self._traces: list[Trace] = []
        self._epoch_means = tasks.objective.new_means()
        self._rounded = RoundedUpdates(tasks.update, log.placed.routing.placement.layers)
        self._compiler, self._programs_made = tasks.executor.compiler, 0
        self._looks = Looks(job, self._cursor, self._compiler)
        self._began_in_training_mode = tasks.model.training
        self._stopping, self._has_last_checkpoint, self._is_between_steps = False, False, True
        self._user_code_ran = True  # and may have changed the model
        self._should_yield: Callable[[], bool] = lambda: False
        self._ran_python = True  # in the latest step
        # The user's iterable keeps its turn if anything could tell the difference.
        self._data_keeps_its_turn = isinstance(job.train, IterableFeed) and (
            job.has_users_callbacks or can_see_training(job.train.source)
        )

    @property
    def is_over(self) -> bool:
        """Whether it has nothing to train."""
        return self._job.is_over

    def begin(self, controls: Controls, runs_dir: str | os.PathLike[str] | None) -> None:
        record, progress = self.record, self._progress
        self.log.begin(Run(record, controls), self._tasks.update.is_fresh)
        if self._job.is_over:  # Its folder stays as it is.
            return
        self._planner.begin_run()
        record.memory_limit = self._buffers.memory_limit = self._planner.limit.bytes
        record.total_steps = self.log.health.schedule.last = self._job.total_steps
        if runs_dir is None:
            record.path = None
        else:
            self._checkpointer = Checkpointer(
                record, runs_dir, progress.contents, progress.extras, self._judge.monitor
            )

    def run(self, should_yield: Callable[[], bool]) -> Iterator[None]:
        """Run the job. It yields between steps if asked to, so that other code can run."""
        self._should_yield, self._is_between_steps = should_yield, False
        for _ in self._steps():
            if should_yield():
                self._is_between_steps = True
                yield
                self._is_between_steps, self._user_code_ran = False, True

    def store(self, has_changed: bool) -> None:
        """Write the record now, after a command that `has_changed` the training or not."""
        if self._checkpointer:
            self._checkpointer.flush()
            if has_changed and supervision.own:  # A crash must not take the change back.
                self._checkpointer.make_due()
                if self._is_between_steps:
                    self._checkpoint("step")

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
            self._runner.drop_next()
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
                last_things.callback(self._leave_weights, status in ("finished", "stopped"))
                last_things.callback(self._progress.end)
                last_things.callback(settings.note_peak, self.record)
                self._checkpoint("end")
        if cause is not None and not isinstance(cause, StopTraining):
            raise cause

    def _steps(self) -> Iterator[None]:
        if self._job.ended_as:
            yield from self._end_again()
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
        self._judge.catch_up(self.record)
        cursor, job = self._cursor, self._job
        if cursor.sums and job.closes_a_row(cursor.step):  # The run was cut short just before it.
            yield from self._close_row(whole=True)
        while not self._done() or cursor.sums:
            ran_out = yield from self._epoch()
            if ran_out and job.validate_every:
                self._progress.end_epoch()
            elif cursor.sums:
                yield from self._close_row(ran_out, ends_epoch=ran_out)
            if not ran_out:
                break

    def _end_again(self) -> Iterator[None]:
        """Leave all as an earlier worker did. Its last checkpoint precedes a row that was cut."""
        job = self._job
        self._refresh()
        self._progress.pass_used_batches(job.train)
        if job.ended_as == "interrupted":
            raise KeyboardInterrupt
        self._judge.catch_up(self.record)
        if self._cursor.sums and self._done():
            yield from self._close_row(whole=False)
        if job.ended_as == "stopped":
            raise StopTraining

    def _leave_weights(self, has_ended_well: bool) -> None:
        """After the last checkpoint, from which a resumed run goes on."""
        self._judge.end(self._progress.contents, restores=has_ended_well)
        self._tasks.update.average.remember_model()

    def _done(self) -> bool:
        job = self._job
        return (job.steps is not None and self._cursor.step >= job.steps) or (
            job.epochs is not None and self._cursor.epochs_done >= job.epochs
        )

    def _epoch(self) -> Any:
        """Yields after each step. Returns whether the epoch's data ran out."""
        cursor, feed = self._cursor, self._job.train
        held_out = self._job.validation.targets if self._job.validation else None
        groups = Groups(self._progress.batches_left(feed), self._job.accumulate)
        while feed.length is None or cursor.batches < feed.length:
            if self._done():
                return False
            if self._stopping:
                raise StopTraining
            if not (batches := self._take(groups)):
                break
            step = Step(batches, cursor.step + 1, cursor.batch_size, held_out)
            with self.interrupts:
                has_started_next = self._step(step, groups)
            if not has_started_next:
                if self._checkpointer and lookout.suspects_from(cursor.step + 1):
                    self._checkpointer.make_due()  # The search may take several more workers.
                self._checkpoint("step")
                yield
            if self._job.closes_a_row(cursor.step):
                yield from self._close_row(whole=True)
        return True

    def _take(self, groups: Groups) -> list[Batch]:
        asked, key = perf_counter(), key_arrays()
        if isinstance(self._job.train, IterableFeed) and not groups.is_ready:
            self._user_code_ran = True
        self._progress.host_random.catch_up()
        if batches := groups.take():
            self.log.loading.append((groups.seconds, perf_counter() - asked))
        # A step that is run again would undo the iterable's draws from MLX's state.
        self._data_keeps_its_turn |= any(map(operator.is_not, key, key_arrays()))
        return batches

    def _look_ahead(self, step: Step, groups: Groups, transaction: Transaction) -> Step | None:
        """While the device works, make the next step's batches. Gives it, if it may start early."""
        job, cursor, feed = self._job, self._cursor, self._job.train
        number, done = cursor.step + 2, cursor.batches + len(step.batches)
        if number > (job.steps or math.inf) or done >= (feed.length or math.inf) or self._stopping:
            return None
        if job.closes_a_row(number - 1) or lookout.suspects(number):
            return None
        # If a step whose Python runs is undone, so are the draws from the host's generators.
        is_replayed = transaction.python is None and not self._ran_python
        if isinstance(feed, IterableFeed) and not groups.is_ready:
            if self._data_keeps_its_turn or feed.uses_the_device or not is_replayed:
                return None
            if self._checkpointer:
                self._progress.host_random.stay_behind()
            with self.interrupts.may_be_caught():
                groups.prefetch()
            self._user_code_ran |= not self._tasks.state.captured.still_holds()
        batches = groups.prefetch()
        if job.has_users_callbacks or self._user_code_ran or self._looks.is_due(number, done):
            return None
        if not batches or self.log.health.schedule.is_due(number):
            return None
        return step._replace(batches=batches, number=number, sample=None)

    def _is_free(self) -> bool:
        """Whether nothing wants the trainer between the step that has ended and the next."""
        is_due = self._checkpointer is not None and self._checkpointer.is_due
        return not (is_due or self._stopping or self._should_yield())

    def _refresh(self) -> None:
        if not self._user_code_ran:
            return
        tasks, placed = self._tasks, self.log.placed
        known = tasks.state.identity
        tasks.refresh()
        if tasks.state.identity is not known or not self._traces:
            placed.notice_new_layers()
            settings.note_users_changes(self.record, tasks, placed.routing.placement.layers)
        tasks.prepare(lambda: self._planner.require_room_for_state(trains=True))
        if self._began_in_training_mode and not tasks.model.training:
            self.log.note_finding(left_in_evaluation_mode(self._cursor.step))
        if (parameters := tasks.update.parameters) is not self._idle.parameters:
            self.log.note_finding(in_no_phase(tasks.update, placed.routing.placement.layers))
            layers = placed.routing.placement.layers
            self._idle = IdleLayers(parameters, tasks.update.weights(), layers)
            self._rounded = RoundedUpdates(tasks.update, layers)
            self.log.health.schedule.begin_again(self._cursor.step)
        self._user_code_ran = False

    def _step(self, step: Step, groups: Groups) -> bool:
        """Train, record and call back. Gives whether the device has begun the next step."""
        tasks, cursor, has_started_next = self._tasks, self._cursor, False
        self._refresh()
        if self._looks.is_due(cursor.step + 1, cursor.batches):
            self._compiler.look_again()
        if self.log.health.schedule.is_due(cursor.step + 1) and not self._runner.is_ahead:
            step = step._replace(sample=Sample(cursor.step + 1, self.log.placed.routing))
        outcome = self._compute(step, groups)
        if not outcome.is_finite:
            parts = self._planner.in_trial_parts
            finding = non_finite.explain(tasks, step, outcome, parts, self.log.traced_back)
            self.log.note_finding(finding, quietly=True)
            raise NonFiniteError(
                f"{finding.message} That step was undone; the weights are the last good ones."
            )
        memory = mx.get_active_memory()
        try:
            if outcome.commit:
                outcome.commit()
                outcome.commit, memory = None, mx.get_active_memory()
            outcome.peak = self._planner.peak_of(step, outcome.peak)
            has_started_next = self._runner.start_next(self._is_free)
        finally:  # An update that was cut short is still in the state, and is computed when read.
            values = self._record_step(step, outcome, memory)
        self.interrupts.hold(briefly=True)  # A step and its callbacks belong together.
        self._watch_weights(outcome)
        if self._job.has_users_callbacks:
            self._call_back(StepFinished(cursor.step, MappingProxyType(values)))
        return has_started_next

    def _compute(self, step: Step, groups: Groups) -> Outcome:
        """Run a step, and keep it if it is finite. Afterwards nothing holds the old state."""
        self._planner.begin_step()
        before = self._tasks.update.weights() if step.sample else []
        with Transaction(self._tasks.state) as transaction:
            meanwhile = functools.partial(self._look_ahead, step, groups, transaction)
            outcome = self._runner.train(step, self.ranks, meanwhile)
            self._ran_python = transaction.python is not None
            if self._job.validation is not None:
                require_distinct_names(outcome.values)
            if outcome.is_finite:
                if step.sample:
                    self._tasks.complete(step.sample, step, outcome, before)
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

    def _record_step(self, step: Step, outcome: Outcome, memory: int) -> dict[str, float]:
        batches = step.batches
        cursor, samples = self._cursor, sum(batch.size for batch in batches)
        self._tasks.schedules.remember()
        self._progress.latest_batch = batches[-1] if batches[-1].rows is None else None
        cursor.step, cursor.batches = cursor.step + 1, cursor.batches + len(batches)
        self._means().add(outcome.values, outcome.weight, samples)
        if list(map(id, outcome.traces)) != list(map(id, self._traces)):
            self._traces = outcome.traces
            self.log.note_trace(Trace.joined(outcome.traces), cursor.step)
        if batches[0].rows is None and batches[0].parts:  # An iterable sets its own batch size.
            stored = self.record.settings
            stored["batch_size"] = max(stored["batch_size"] or 0, batches[0].size)
        self._buffers.fit()
        values = dict(outcome.values)
        values.setdefault("grad_norm", math.sqrt(sum(outcome.gradient_squares)))
        for name, rate in outcome.rates.items():
            values.setdefault(name, rate)
        known, self._programs_made = self._programs_made, self._compiler.programs_made
        compiled = self._programs_made > known
        facts = (bool(batches[0].parts), compiled, outcome.peak, memory)
        self.log.add_step(values, samples, *facts, step.sample, outcome.learning_rate)
        return values

    def _means(self) -> Means:
        self._epoch_means.sums, self._epoch_means.weights = self._cursor.sums, self._cursor.weights
        return self._epoch_means

    def _close_row(self, whole: bool, ends_epoch: bool = False) -> Iterator[None]:
        """Add to the history. A resumed run finishes and replaces a row that is not `whole`."""
        cursor, values = self._cursor, self._means().values()
        if not whole:  # That run must not see what the validation and the callbacks below change.
            self._checkpoint("end")
        elif self._checkpointer and self._job.has_users_callbacks:
            self._checkpointer.before_callbacks()
        if self._job.validation is not None:
            validation = yield from self._validate(self._job.validation)
            values |= {f"val_{name}": value for name, value in validation.items()}
            self.log.note_finding(non_finite.in_validation(validation, cursor.step))
        event = EpochFinished(cursor.rows_done + 1, MappingProxyType(values))
        weights = self._judge.candidate(self._progress.contents)
        self.interrupts.hold(briefly=True)
        try:
            with self.interrupts:
                if ends_epoch:
                    self._progress.end_epoch()
                if whole:
                    cursor.rows_done, cursor.sums, cursor.weights = event.epoch, {}, {}
                with self.record.closing_epoch(values):
                    self._call_back(event, then=lambda: self._judge.see(values, weights))
        finally:
            if whole:
                self._checkpoint("epoch")
            elif self._checkpointer:
                self._checkpointer.judge_last_row()

    def _validate(self, feed: Feed) -> Any:
        validation = Validation(self._runner, self._job.epoch_metrics, self.ranks)
        if self._looks.may_have_changed():
            self._compiler.look_again()
        for batch in validation.batches(feed):
            if self._stopping:
                raise StopTraining
            self._user_code_ran |= batch.rows is None
            self._refresh()
            if batch.size:
                self.log.note_inference(validation.add(batch, self._cursor.step))
                self._buffers.fit()
            yield
        self._user_code_ran |= bool(self._job.epoch_metrics.metrics)
        return validation.values()

    def _call_back(
        self, event: StepFinished | EpochFinished, then: Callable[[], object] = lambda: None
    ) -> None:
        """Every callback sees the event, even after one of them has asked to stop."""
        stop = None
        for callback in self._job.callbacks:
            self._user_code_ran = True
            calling_back.append(self._cursor.step)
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
            finally:
                calling_back.pop()
        then()
        if stop:
            raise stop

    def _checkpoint(self, moment: str) -> None:
        if self._checkpointer and not self._has_last_checkpoint:
            self._checkpointer.checkpoint(moment)
            self._has_last_checkpoint = moment == "end"
