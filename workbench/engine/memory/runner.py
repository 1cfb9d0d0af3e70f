"""Runs steps, evaluations and predictions in the ways that the planner has for them."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from workbench.engine.backend.hooks import Function
from workbench.engine.backend.trees import HALF_TYPES, cast, map_arrays
from workbench.engine.data.batch import Batch
from workbench.engine.devices.device import streams, use_stream
from workbench.engine.devices.failures import OutOfMemory
from workbench.engine.execution.executor import Launch
from workbench.engine.execution.work import Work
from workbench.engine.memory.in_place import InPlace
from workbench.engine.memory.need import Purpose
from workbench.engine.memory.planner import Planner, Way
from workbench.engine.step.distributed import Ranks
from workbench.engine.step.means import Means
from workbench.engine.step.tasks import Figures, Outcome, Step, Tasks
from workbench.engine.step.update import read_report
from workbench.engine.tracing.ceiling import TooLarge
from workbench.engine.tracing.trace import Trace


@dataclass
class _Sum:
    """The passes of a step so far.

    Attributes:
        samples: How many the whole step has.
        done: How many of the present batch are in the sum.
    """

    means: Means
    samples: int
    done: int = 0
    gradients: Any = None
    traces: list[Trace] = field(default_factory=list)
    ways: list[Way] = field(default_factory=list)

    def notes(self) -> list[Trace]:
        return [way.notes for way in self.ways if way.notes]


class Runner:
    def __init__(self, tasks: Tasks, planner: Planner) -> None:
        self.tasks, self.planner = tasks, planner
        self._in_place = InPlace(tasks)
        self._last_work: Work | None = None

    def launch(self, step: Step, ranks: Ranks) -> Callable[[], Outcome]:
        """Start one update, as if on all of the step's batches. The result waits for its end."""
        self.tasks.note_step(step)
        if len(step.batches) > 1 or ranks.size > 1:
            return self._launch_shares(step, ranks)
        return self._launch_alone(step)

    def _launch_alone(self, step: Step) -> Callable[[], Outcome]:
        launch = functools.partial(self._launch_batch, step)
        return self.planner.fitting(Purpose.STEP, step, step.batches[0], launch)

    def check_last_steps(self) -> None:
        """After a run, find out whether its last steps ran on a stale graph."""
        if self._last_work:
            self.tasks.refresh()
            self.tasks.executor.check_last(self._last_work)
            self._last_work = None

    def evaluate(self, batch: Batch, step: int | None = None) -> tuple[Figures, float, Trace]:
        """The values on `batch`, its weight in a mean, and the trace."""
        means = self.tasks.objective.new_means()
        results, way, trace = self._infer(Purpose.EVALUATION, batch, step, dict)
        if len(results) == 1:
            return *self.tasks.figures(results[0][1], batch.size), trace
        for part, values in results:
            self._add_figures(means, values, part, batch, way)
        return means.values(), means.weights["loss"], trace

    def predict(self, batch: Batch, read: Function) -> tuple[list[tuple[Batch, Any]], Trace]:
        """Each part of `batch` with what `read` makes of its output, and the trace."""
        results, _, trace = self._infer(Purpose.PREDICTION, batch, None, read)
        return results, trace

    def _infer(
        self, purpose: Purpose, batch: Batch, step: int | None, read: Function
    ) -> tuple[list[tuple[Batch, Any]], Way, Trace]:
        tasks, planner = self.tasks, self.planner
        task = tasks.evaluate if purpose is Purpose.EVALUATION else tasks.predict

        def run(way: Way) -> tuple[list[tuple[Batch, Any]], Way, Trace]:
            results = []
            for part in batch.in_parts(way.rows):
                work = planner.prepared(
                    tasks.work(task, part, step), purpose, batch, way, part.size
                )
                result, trace = tasks.executor.run(work)
                tasks.schedules.remember()  # Every array of the state has a new handle now.
                results.append((part, read(result)))
                del result
            return results, way, Trace.joined([trace, way.notes]) if way.notes else trace

        return planner.fitting(purpose, Step([], step), batch, run)

    def _launch_batch(self, step: Step, way: Way) -> Callable[[], Outcome]:
        tasks, (batch,) = self.tasks, step.batches
        if way.in_place or way.rows < batch.size:
            with tasks.state.undone_on_failure():
                return functools.partial(_given, self._in_stages(step, way))
        work = self._last_work = tasks.work_for(step, batch, None, tasks.segments(way.recomputed))
        work = self.planner.prepared(work, Purpose.STEP, batch, way, batch.size)
        return functools.partial(self._finish_batch, step, [tasks.executor.launch(work)], way)

    def _finish_batch(self, step: Step, launches: list[Launch], way: Way) -> Outcome:
        tasks, (batch,) = self.tasks, step.batches
        try:  # A launch that fails is held by nothing, so that its memory is free for the next.
            (values, report), trace = tasks.executor.finish(launches.pop())
        except (TooLarge, OutOfMemory) as error:
            failure = error
        else:
            traces = [trace, way.notes] if way.notes else [trace]
            figures = tasks.figures(values, batch.size)
            return Outcome(*figures, *read_report(report), traces, way.peak or math.nan)
        self.planner.cure(Purpose.STEP, step, batch, failure)
        return self._launch_alone(step)()

    def _in_stages(self, step: Step, way: Way) -> Outcome:
        """A step on one batch that first computes its gradients, and then applies them."""
        tasks, (batch,) = self.tasks, step.batches
        total = _Sum(tasks.objective.new_means(), batch.size)
        if way.rows < batch.size:
            self._add_batch(Purpose.STEP, step, batch, total, 1, way)
            return self._launch_update(step, total, total.means, total.gradients)()
        work = tasks.work_for(step, batch, tasks.differentiate, tasks.segments(way.recomputed))
        self._last_work = work
        work = self.planner.prepared(work, Purpose.STEP, batch, way, batch.size)
        (values, gradients), trace = tasks.executor.run(work)
        total.traces, total.ways = [trace], [way]
        update = tasks.update_work(step, gradients)
        return self._in_place_outcome(update, *tasks.figures(values, batch.size), total)

    def _launch_shares(self, step: Step, ranks: Ranks) -> Callable[[], Outcome]:
        tasks = self.tasks
        samples = sum(batch.size if batch.parts else ranks.size for batch in step.batches)
        total = _Sum(tasks.objective.new_means(), samples)
        for shard in map(ranks.shard, step.batches):
            if shard.size:
                add = functools.partial(
                    self._add_batch, Purpose.SHARE, step, shard, total, ranks.size
                )
                total.done = 0
                self.planner.fitting(Purpose.SHARE, step, shard, add)
        gradients, total.gradients = total.gradients, None
        if gradients is None:
            weights = tasks.model.trainable_parameters()
            with use_stream(streams.cpu):
                gradients = map_arrays(mx.zeros_like, cast(weights, HALF_TYPES, mx.float32))
        means, gradients = total.means.over(ranks), ranks.mean(gradients)
        return self._launch_update(step, total, means, gradients)

    def _add_batch(
        self, purpose: Purpose, step: Step, batch: Batch, total: _Sum, ranks: int, way: Way
    ) -> None:
        """Add the gradients of the rows of `batch` that an earlier way has not done."""
        tasks = self.tasks
        for part in batch.in_parts(way.rows, total.done):
            is_summed = way.split and "loss" in way.split.summed
            share = ranks * (batch if is_summed else part).size / total.samples
            work = tasks.work_for(step, part, None, tasks.segments(way.recomputed))
            work = tasks.adding_work(work, total.gradients, share, ranks / total.samples)
            if not total.traces:  # The later ones hold a copy of the gradients.
                self._last_work = work
            work = self.planner.prepared(work, purpose, batch, way, part.size)
            (values, total.gradients), trace = tasks.executor.run(work)
            del work
            self._add_figures(total.means, values, part, batch, way)
            total.traces.append(trace)
            total.done += part.size
        total.ways.append(way)

    def _add_figures(self, means: Means, values: Any, part: Batch, batch: Batch, way: Way) -> None:
        figures, count = self.tasks.figures(values, part.size)
        for name in way.split.summed if way.split else ():
            figures[name] *= batch.size / part.size  # The mean of these is the batch's sum.
        means.add(figures, count, part.size)

    def _launch_update(
        self, step: Step, total: _Sum, means: Means, gradients: Any
    ) -> Callable[[], Outcome]:
        tasks, count, total.gradients = self.tasks, means.weights["loss"], None
        # The shares were of the samples, as the total of the counts was not known yet.
        scale = None if count in (total.samples, 0) else mx.array(total.samples / count)
        work, figures = tasks.update_work(step, gradients, scale), means.values(empty=0.0)
        if any(way.in_place for way in total.ways):
            return functools.partial(_given, self._in_place_outcome(work, figures, count, total))
        launch = tasks.executor.launch(work)

        def finish() -> Outcome:
            (_, report), trace = tasks.executor.finish(launch)
            traces = [*total.traces, *total.notes(), trace]
            return Outcome(figures, count, *read_report(report), traces, _peak(total))

        return finish

    def _in_place_outcome(
        self, work: Work, figures: Figures, weight: float, total: _Sum
    ) -> Outcome:
        squares, rate, trace = self._in_place.prove(work)
        traces = [*total.traces, *total.notes(), trace]
        return Outcome(
            figures, weight, squares, rate, traces, _peak(total), self._in_place.stage(work)
        )


def _given(outcome: Outcome) -> Outcome:
    return outcome


def _peak(total: _Sum) -> float:
    return max((way.peak for way in total.ways if way.peak), default=math.nan)
