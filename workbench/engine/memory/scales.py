"""Weighs a batch's step in any of its forms, without running it."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import mlx.core as mx

from workbench.engine.data.batch import Batch
from workbench.engine.execution.executor import Executor
from workbench.engine.execution.work import Graph, Work
from workbench.engine.memory.limit import Limit, bytes_in, waiting_above
from workbench.engine.memory.need import NEAR, Need, Purpose, Sizes, weigh
from workbench.engine.memory.search import Cure, Runs, Search
from workbench.engine.memory.splitting import Split, SplitCheck
from workbench.engine.memory.update_need import update_need
from workbench.engine.step.tasks import Step, Tasks
from workbench.engine.tracing.ceiling import TooLarge
from workbench.engine.tracing.trace import LayerCost

# No update is taken to hold more copies of what it replaces, so a small one need not be weighed.
_UPDATE_COPIES = 6


class Scales:
    """For one batch. Afterwards the trainer is as if nothing had run.

    Args:
        smaller: An earlier batch of the same data, for a comparison that `batch` is too large for.

    Attributes:
        held: The bytes of the state and the batch.
    """

    def __init__(
        self,
        tasks: Tasks,
        purpose: Purpose,
        step: Step,
        batch: Batch,
        limit: Limit,
        smaller: Batch | None = None,
    ) -> None:
        self._tasks, self._purpose, self._step, self._batch = tasks, purpose, step, batch
        self._limit, self._smaller = limit, smaller if purpose.trains else None
        self.sizes = Sizes.of(tasks)
        self.held = self.sizes.state + bytes_in(batch.parts)

    @cached_property
    def _executor(self) -> Executor:
        return self._tasks.executor.fork()

    def total(self, need: Need, rows: int, *, in_place: bool) -> Need:
        """What the whole step needs, if its pass on so many `rows` has that `need`."""
        adds = self._purpose is Purpose.SHARE or rows < self._batch.size
        if not (self._purpose.trains and (adds or in_place)):
            return need.plus(self.held)
        sizes, earlier = self.sizes, self.sizes.gradients * adds  # held while a pass adds to them
        need, before_update = (
            need.plus(self.held + earlier),
            self.held + (earlier or sizes.trainable),
        )
        if before_update + _UPDATE_COPIES * sizes.updated < need.least:
            return need
        return need.with_update(before_update + update_need(self._tasks, sizes, in_place=in_place))

    def plain(self, room: int, surveys: bool = True) -> Cure:
        """The step as it runs where it needs no cure."""
        if self._purpose.trains and self.sizes.is_large:
            cure = self.cure(self._batch.size, (), in_place=True, surveys=surveys)
            if not self.sizes.can_be_held_twice(cure.need, room):
                return cure
        return self.cure(self._batch.size, (), in_place=False, surveys=surveys)

    def cure(self, rows: int, recomputed: Runs, *, in_place: bool, surveys: bool = True) -> Cure:
        tasks, purpose, batch = self._tasks, self._purpose, self._batch
        part = next(batch.in_parts(rows))
        if purpose.trains:
            task = tasks.differentiate if in_place else None
            work = tasks.work_for(self._step, part, task, tasks.segments(recomputed))
            work = replace(work, surveys=surveys and not recomputed)
            if purpose is Purpose.SHARE or rows < batch.size:
                work = tasks.adding_work(work, None, 1.0, 1.0)
        else:
            work = tasks.work(
                tasks.predict if purpose is Purpose.PREDICTION else tasks.evaluate, part
            )
        need, costs = self._weigh(work)
        return Cure(rows, recomputed, in_place, self.total(need, rows, in_place=in_place), costs)

    def costs_without_rules(self, rows: int) -> dict[str, LayerCost]:
        part = next(self._batch.in_parts(rows))
        work = self._tasks.work_for(self._step, part, self._tasks.differentiate)
        return self._weigh(replace(work, surveys=True))[1]

    def search(self, room: int, obstacle: str = "") -> Search:
        """`obstacle` is one to splitting that is known already."""
        tasks, trains = self._tasks, self._purpose.trains
        in_place = trains and not tasks.phases and self.sizes.updated - self.sizes.piece > room / 50
        batches = [self._batch, *filter(None, [self._smaller])]
        check = SplitCheck(
            tasks,
            self._purpose,
            batches,
            lambda work: self._run(work, room),
            self._limit.impossible,
        )
        if tasks.phases and self._purpose is not Purpose.PREDICTION:
            obstacle = "its step has phases"
        if obstacle:
            check.verdict = Split(obstacle)
        return Search(
            self._batch.size,
            lambda rows, recomputed: self.cure(rows, recomputed, in_place=in_place),
            check,
            self.costs_without_rules,
            tasks.executor.routing.placement if trains else None,
        )

    def _ceiling(self) -> int:
        limit = self._limit
        return mx.get_active_memory() + limit.bytes if limit.is_given else limit.impossible

    def _weigh(self, work: Work) -> tuple[Need, dict[str, LayerCost]]:
        active = mx.get_active_memory()
        work = replace(work.quietly(), checks_indices=False, ceiling=self._ceiling())

        def see(graph: Graph) -> tuple[Need, dict[str, LayerCost]]:
            computed = max(mx.get_active_memory() - active, 0)
            return weigh(self._tasks, work, graph).plus(computed), graph.trace.costs

        try:
            return self._executor.inspect(work, see)
        except TooLarge as error:
            return Need(error.peak - active, error.peak - active), {}

    def _run(self, work: Work, room: int) -> Any:
        """The result of a small `work`, if it fits. A comparison of parts is made of these."""
        executor = self._executor.fork(compile=False)

        def see(graph: Graph) -> Any:
            if (need := weigh(self._tasks, work, graph).plus(self.held)).least > room:
                raise TooLarge(need.least)
            with waiting_above(0 if need.peak > room * NEAR else None, executor.routing.devices):
                executor.judge(work, graph, before=True)  # An index may name a row that is gone.
                executor.compute(graph.result)
            return graph.result

        return executor.inspect(replace(work, ceiling=self._ceiling()), see)
