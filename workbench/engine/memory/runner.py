"""Runs steps, evaluations and predictions in the ways that the planner has for them."""

import functools
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx

from workbench.engine.backend import blas
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.trees import HALF_TYPES, cast, map_arrays
from workbench.engine.data.batch import Batch
from workbench.engine.devices.device import streams, use_stream
from workbench.engine.execution.ahead import Ahead
from workbench.engine.execution.work import Work
from workbench.engine.memory.in_place import InPlace
from workbench.engine.memory.need import Purpose
from workbench.engine.memory.planner import Planner, Way
from workbench.engine.memory.splitting import EmptyPart
from workbench.engine.step.distributed import Ranks
from workbench.engine.step.means import Means, Weight
from workbench.engine.step.tasks import Figures, Outcome, Step, Tasks
from workbench.engine.step.update import read_report
from workbench.engine.tracing.trace import Trace

Meanwhile = Callable[[], Step | None]


@dataclass
class _Sum:
    """The passes of a step so far.

    Attributes:
        samples: How many the whole step has.
        phase: The position of the one phase that they belong to, if the step has phases.
        done: How many of the present batch are in the sum.
    """

    means: Means
    samples: int
    meanwhile: Meanwhile
    phase: int | None = None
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
        self._ahead: Ahead | None = None

    def train(self, step: Step, ranks: Ranks, meanwhile: Meanwhile) -> Outcome:
        """One update, as if on all of the step's batches.

        Args:
            meanwhile: A function to call while the device works. It may give the next step, whose
                graph is then built for `start_next`.
        """
        self.tasks.note_step(step)
        while True:
            if step.sample:
                step.sample.forget_passes()
            with suppress(EmptyPart):
                if len(step.batches) > 1 or ranks.size > 1:
                    with self.tasks.state.undone_on_failure():
                        return self._in_shares(step, ranks, meanwhile)
                run = functools.partial(self._on_one_batch, step, meanwhile)
                return self.planner.fitting(Purpose.STEP, step, step.batches[0], run)

    @property
    def is_ahead(self) -> bool:
        """Whether the next step has been built already."""
        return self._ahead is not None

    def start_next(self, is_free: Callable[[], bool]) -> bool:
        """Start the step that was built ahead, if there is one and the state `is_free` for it."""
        if self._ahead is None or not is_free():
            self._ahead = None
            blas.spare_a_core(False)
            return False
        with self.tasks.executor.routing.devices.evaluating():
            self._ahead.start()
        return True

    def drop_next(self) -> None:
        """At the end of a run. A failure in a step that nobody wants must reach no other code."""
        if self._ahead:
            self._ahead = None
            self.tasks.executor.drain()
        blas.spare_a_core(False)

    def check_last_steps(self) -> None:
        """After a run, find out whether its last steps ran on a stale graph."""
        if self._last_work:
            self.tasks.refresh()
            self.tasks.executor.check_last(self._last_work)
            self._last_work = None

    def evaluate(
        self, batch: Batch, step: int | None = None
    ) -> tuple[Figures, Weight, Trace, list[tuple[Batch, Any]]]:
        """The values on `batch`, its weight in a mean, the trace, and each part with its output."""
        means = self.tasks.objective.new_means()
        results, way, trace = self._infer(Purpose.EVALUATION, batch, step, tuple)
        outputs = [(part, output) for part, (_, output) in results]
        if len(results) == 1:
            return *self.tasks.figures(results[0][1][0], batch.size), trace, outputs
        for part, (values, _) in results:
            self._add_figures(means, values, part, batch, way)
        return means.values(), means.weights["loss"], trace, outputs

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
                if purpose is Purpose.EVALUATION:
                    self._require_a_weight(result[0], part, batch, way)
                results.append((part, read(result)))
                del result
            return results, way, Trace.joined([trace, way.notes]) if way.notes else trace

        while True:
            with suppress(EmptyPart):
                return planner.fitting(purpose, Step([], step), batch, run)

    def _on_one_batch(self, step: Step, meanwhile: Meanwhile, way: Way) -> Outcome:
        tasks, (batch,) = self.tasks, step.batches
        if step.sample:
            step.sample.forget_passes()
        if way.in_place or way.rows < batch.size:
            self._ahead = None
            with tasks.state.undone_on_failure():
                return self._in_stages(step, meanwhile, way)
        work = self._last_work = tasks.work_for(step, batch, None, tasks.segments(way.recomputed))
        work = self.planner.prepared(work, Purpose.STEP, batch, way, batch.size)
        ahead, self._ahead = self._ahead, None
        launch = tasks.executor.launch(_measured(work, step), ahead)
        del ahead
        if way.target is None and (following := meanwhile()) and way.overlaps:
            self._build_ahead(following, way)
        (values, report), trace = tasks.executor.finish(launch)
        if launch.graph.result[0] is not values:  # It was run again, on which nothing is built.
            self._ahead = None
        if step.sample:
            step.sample.keep_pass()
        traces = [trace, way.notes] if way.notes else [trace]
        figures = tasks.figures(values, batch.size)
        return Outcome(*figures, *read_report(report), traces, way.peak or math.nan)

    def _build_ahead(self, step: Step, way: Way) -> None:
        tasks, (batch, *others) = self.tasks, step.batches
        if not others and self.planner.way(Purpose.STEP, batch) is way:
            work = tasks.work_for(step, batch, None, tasks.segments(way.recomputed))
            self._ahead = tasks.executor.build_ahead(work)

    def _in_stages(self, step: Step, meanwhile: Meanwhile, way: Way) -> Outcome:
        """A step on one batch that first computes its gradients, and then applies them."""
        tasks, (batch,) = self.tasks, step.batches
        total = _Sum(tasks.objective.new_means(), batch.size, meanwhile)
        if way.rows < batch.size:
            self._add_batch(Purpose.STEP, step, batch, total, 1, way)
            return self._update(step, total, total.means, total.gradients)
        work = tasks.work_for(step, batch, tasks.differentiate, tasks.segments(way.recomputed))
        self._last_work = work
        work = self.planner.prepared(work, Purpose.STEP, batch, way, batch.size)
        (values, gradients), trace = self._run(work, step, way, meanwhile)
        total.traces, total.ways = [trace], [way]
        update = tasks.update_work(step, gradients)
        return self._in_place_outcome(step, update, *tasks.figures(values, batch.size), total)

    def _in_shares(self, step: Step, ranks: Ranks, meanwhile: Meanwhile) -> Outcome:
        """Each phase goes through all of the batches before the next one begins."""
        tasks = self.tasks
        samples = sum(batch.size if batch.parts else ranks.size for batch in step.batches)
        outcomes = [
            self._pass(step, ranks, _Sum(tasks.objective.new_means(), samples, meanwhile, phase))
            for phase in range(len(tasks.phases)) or [None]
        ]
        return tasks.joined(outcomes, samples) if tasks.phases else outcomes[0]

    def _pass(self, step: Step, ranks: Ranks, total: _Sum) -> Outcome:
        tasks = self.tasks
        for shard in map(ranks.shard, step.batches):
            if shard.size:
                add = functools.partial(
                    self._add_batch, Purpose.SHARE, step, shard, total, ranks.size
                )
                total.done = 0
                self.planner.fitting(Purpose.SHARE, step, shard, add)
        gradients, total.gradients = total.gradients, None
        if gradients is None:
            phase = tasks.update.phases[total.phase or 0]
            weights = phase.select(tasks.model.trainable_parameters())
            with use_stream(streams.cpu):
                gradients = map_arrays(mx.zeros_like, cast(weights, HALF_TYPES, mx.float32))
        means, gradients = total.means.over(ranks), ranks.mean(gradients)
        return self._update(step, total, means, gradients)

    def _add_batch(
        self, purpose: Purpose, step: Step, batch: Batch, total: _Sum, ranks: int, way: Way
    ) -> None:
        """Add the gradients of the rows of `batch` that an earlier way has not done."""
        tasks = self.tasks
        for part in batch.in_parts(way.rows, total.done):
            is_summed = way.split and "loss" in way.split.summed
            share = ranks * (batch if is_summed else part).size / total.samples
            work = tasks.work_for(step, part, None, tasks.segments(way.recomputed))
            work = tasks.adding_work(
                work, total.gradients, share, ranks / total.samples, total.phase
            )
            if not total.traces:  # The later ones hold a copy of the gradients.
                self._last_work = work
            work = self.planner.prepared(work, purpose, batch, way, part.size, total.phase)
            (values, total.gradients), trace = self._run(work, step, way, total.meanwhile)
            del work
            self._require_a_weight(values, part, batch, way)
            self._add_figures(total.means, values, part, batch, way, total.phase)
            total.traces.append(trace)
            total.done += part.size
        total.ways.append(way)

    def _run(self, work: Work, step: Step, way: Way, meanwhile: Meanwhile) -> tuple[Any, Trace]:
        """Near the limit, there is no room for the next batch."""
        executor, work = self.tasks.executor, _measured(work, step)
        result = executor.run(work) if way.target else executor.run(work, meanwhile)
        if step.sample:
            step.sample.keep_pass()
        return result

    def _require_a_weight(self, values: Any, part: Batch, batch: Batch, way: Way) -> None:
        if way.split and part.size < batch.size:
            figures, count = self.tasks.figures(values, part.size)
            assert not isinstance(count, Mapping)  # A step with phases is never split.
            way.split.require_a_weight(figures["loss"], count)

    def _add_figures(
        self, means: Means, values: Any, part: Batch, batch: Batch, way: Way, phase: Any = None
    ) -> None:
        figures, count = self.tasks.figures(values, part.size, phase)
        for name in way.split.summed if way.split else ():
            figures[name] *= batch.size / part.size  # The mean of these is the batch's sum.
        means.add(figures, count, part.size)

    def _update(self, step: Step, total: _Sum, means: Means, gradients: Any) -> Outcome:
        tasks, count, total.gradients = self.tasks, means.weights["loss"], None
        # The shares were of the samples, as the total of the counts was not known yet.
        scale = None if count in (total.samples, 0) else mx.array(total.samples / count)
        work, figures = (
            tasks.update_work(step, gradients, scale, total.phase),
            means.values(empty=0.0),
        )
        if any(way.in_place for way in total.ways):
            return self._in_place_outcome(step, work, figures, count, total)
        (_, report), trace = tasks.executor.run(work)
        traces = [*total.traces, *total.notes(), trace]
        return Outcome(figures, count, *read_report(report), traces, _peak(total))

    def _in_place_outcome(
        self, step: Step, work: Work, figures: Figures, weight: Weight, total: _Sum
    ) -> Outcome:
        squares, rates, trace = self._in_place.prove(work, step.sample)
        traces = [*total.traces, *total.notes(), trace]
        return Outcome(
            figures, weight, squares, rates, traces, _peak(total), self._in_place.stage(work)
        )


def _measured(work: Work, step: Step) -> Work:
    return replace(work, measure=step.sample.measure_pass) if step.sample and work.tapes else work


def _peak(total: _Sum) -> float:
    return max((way.peak for way in total.ways if way.peak), default=math.nan)
