"""Decides how each shape of batch is run, so that it stays under the limit."""

import math
import traceback
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import mlx.core as mx

from workbench.engine.backend import blas
from workbench.engine.backend.assumptions import GRAPH, holds
from workbench.engine.data.batch import Batch
from workbench.engine.devices.failures import OutOfMemory
from workbench.engine.execution import why_uncompiled
from workbench.engine.execution.compiler import form_of
from workbench.engine.execution.work import Graph, Work
from workbench.engine.memory.limit import Limit, bytes_in, limit_for, waiting_above
from workbench.engine.memory.messages import Shortage, too_much_state
from workbench.engine.memory.need import NEAR, Need, Purpose, Sizes, on_cpu, weigh
from workbench.engine.memory.scales import Scales
from workbench.engine.memory.search import Cure, Runs, Search
from workbench.engine.memory.splitting import EmptyPart, Split, few_rows
from workbench.engine.step.tasks import Step, Tasks
from workbench.engine.tracing.ceiling import TooLarge
from workbench.engine.tracing.trace import Trace
from workbench.errors import DeviceError
from workbench.records.logs import Finding
from workbench.records.profile import size

T = TypeVar("T")

# What is left of a step's memory after the device has run out of it.
_AFTER_A_FAILURE = 0.7
# Where nothing fits and the step is tried anyway, it may take this much more than the least.
_NEAR_THE_LEAST = 1.2
_MOST_WAYS = 512
# The arithmetic that one core does in the time that Python spends on a step.
_PYTHONS_SHARE = 1.5e6


@dataclass(eq=False)
class Way:
    """How one shape of batch is run.

    Attributes:
        rows: How many go in one pass.
        recomputed: If there are any, they take in those of the rules.
        in_place: Whether the update replaces the state piece by piece.
        need: Once a pass was weighed, what the whole step needs.
        target: The bytes that MLX is made to stay under, where it would not by itself.
        notes: The rows for the cures, as a trace with no ops.
        traces: The pass that was weighed, by its number of rows and its phase.
        plain_rows: Where there is a cure, about how many rows would fit with none.
        shown_for: The Python values under which the batch was shown to split.
        overlaps: Whether it pays for Python to work on the next step while this one runs.
        spares_a_core: Whether the BLAS leaves a core for that.
    """

    rows: int
    recomputed: Runs = ()
    in_place: bool = False
    split: Split | None = None
    need: Need | None = None
    target: int | None = None
    notes: Trace | None = None
    traces: dict[tuple[int, int | None], Trace] = field(default_factory=dict)
    shown_for: object = None
    plain_rows: int | None = None
    overlaps: bool = True
    spares_a_core: bool = False

    @property
    def peak(self) -> int | None:
        if self.need is None or self.target is None:
            return self.need.peak if self.need else None
        return max(self.need.least, min(self.need.peak, self.target - self.need.largest))


class Planner:
    """Weighs each new shape as it is first built, and finds a cure for one that does not fit.

    Attributes:
        limit: As it was when a run began, or a shape was last new.
    """

    def __init__(self, tasks: Tasks, memory_limit: int | None, may_cure: bool) -> None:
        self._tasks, self._given, self._may_cure = tasks, memory_limit, may_cure
        self._ways: dict[Hashable, Way] = {}
        self._planned_for: tuple[object, ...] = ()
        self._surveyed_bytes = self._high_water = 0
        self.begin_run()

    def fork(self, tasks: Tasks) -> "Planner":
        return Planner(tasks, self._given, self._may_cure)

    def begin_run(self) -> None:
        self.limit: Limit = limit_for(self._tasks.executor.routing.devices, self._given)
        self._planned_for, self._smallest_bytes = (), math.inf
        self._smallest: Batch | None = None  # a few rows that trained, to compare parts on
        self._least_others = math.inf
        self._obstacles: dict[Hashable, str] = {}  # to splitting, which only a part has shown
        self._safe: int | None = None  # the bytes that a failure of the device has left

    def require_room_for_state(self, *, trains: bool) -> None:
        """Raise if the state, which may not be computed yet, is too large by itself."""
        limit = limit_for(self._tasks.executor.routing.devices, self._given)
        most = limit.bytes if limit.is_given and trains else limit.impossible
        if bytes_in(self._tasks.state.read()) > most:
            reason = too_much_state(Sizes.of(self._tasks), most, trains)
            raise DeviceError(f"The model does not fit in {limit}. {reason}")

    def fitting(self, purpose: Purpose, step: Step, batch: Batch, run: Callable[[Way], T]) -> T:
        """What `run` gives on a way that fits. It is called again after each that does not."""
        while True:
            way = self.way(purpose, batch)
            try:
                if way.target is None:
                    return run(way)
                devices = self._tasks.executor.routing.devices
                with waiting_above(self._threshold(purpose, batch, way), devices):
                    return run(way)
            except EmptyPart as error:  # The parts before it are lost too, so all begins again.
                self._obstacles[key := (purpose, form_of(batch.parts))] = error.obstacle
                self._ways.pop(key, None)
                raise
            except (TooLarge, OutOfMemory) as error:
                failures = [error]  # A variable would form a cycle that holds the batch.
            self._cure(purpose, step, batch, failures.pop())

    def _threshold(self, purpose: Purpose, batch: Batch, way: Way) -> int:
        """The active bytes past which MLX must wait, so that no op takes it past the target."""
        assert way.need and way.target
        # What has come since the run began may be the trainer's own, such as another batch.
        self._least_others = others = min(self._others(purpose, batch), self._least_others)
        return int(others) + way.target - 2 * way.need.largest

    def way(self, purpose: Purpose, batch: Batch) -> Way:
        tasks, routing = self._tasks, self._tasks.executor.routing
        now = (routing.placement, tasks.update.parameters)
        if now != self._planned_for or len(self._ways) > _MOST_WAYS:
            self._ways, self._planned_for, self._surveyed_bytes = {}, now, 0
        way = self._ways.get(key := (purpose, form_of(batch.parts)))
        if way is None or way.shown_for not in (None, tasks.state.identity):
            # A large state may be much of the peak, and the first step must not hold it twice.
            is_large = purpose.trains and holds(GRAPH) and Sizes.of(tasks).is_large
            way = self._ways[key] = Way(batch.size, in_place=is_large)
        return way

    def prepared(
        self, work: Work, purpose: Purpose, batch: Batch, way: Way, rows: int, phase: Any = None
    ) -> Work:
        """`work`, which is on so many `rows` of `batch`, with its graph weighed if that is new."""
        if not holds(GRAPH):
            return work
        is_new, active, limit = not way.traces, mx.get_active_memory(), self.limit

        def admit(work: Work, graph: Graph) -> None:
            if way.traces.get((rows, phase)) is not graph.trace:
                self._weigh(purpose, batch, way, (rows, phase), active, work, graph)
            blas.spare_a_core(way.spares_a_core)

        return replace(
            work,
            surveys=is_new and purpose.trains and bytes_in(batch.parts) >= self._surveyed_bytes,
            ceiling=active + limit.bytes if limit.is_given and not way.notes else limit.impossible,
            admit=admit,
        )

    def in_trial_parts(self, batch: Batch) -> Iterator[Batch]:
        """`batch` in parts that need no cure, for the tools that take a step apart."""
        keys = ((purpose, form_of(batch.parts)) for purpose in (Purpose.STEP, Purpose.SHARE))
        known = (self._ways[key].plain_rows for key in keys if key in self._ways)
        return batch.in_parts(min(filter(None, known), default=batch.size))

    def begin_step(self) -> None:
        self._high_water = mx.get_peak_memory()

    def peak_of(self, step: Step, estimate: float) -> float:
        """The peak of the step that has just ended. MLX knows it only if it is a new record.

        If it was over a limit that the user set, the next steps aim lower.
        """
        if (high_water := mx.get_peak_memory()) <= self._high_water:
            return estimate
        held = bytes_in((self._tasks.state.read(), [batch.parts for batch in step.batches]))
        peak = high_water - max(mx.get_active_memory() - held, 0)
        if self.limit.is_given and peak > self.limit.bytes >= estimate:
            self._safe = int(estimate * self.limit.bytes / peak)
            self._ways.clear()
            message = (
                f"A step took {size(peak)} where {size(estimate)} was estimated, and the limit is "
                f"{self.limit}. The next steps aim lower. To be sure, lower the limit by as much."
            )
            self._tasks.notify(Finding("memory", "", step.number or 0, message))
        return peak

    def _others(self, purpose: Purpose, batch: Batch, active: int | None = None) -> int:
        """Of the bytes that are `active`, those of arrays that are not this step's."""
        own = bytes_in((self._tasks.state.read(), batch.parts))
        own += Sizes.of(self._tasks).gradients if purpose is Purpose.SHARE else 0
        return max((mx.get_active_memory() if active is None else active) - own, 0)

    def measure_room(self, purpose: Purpose, batch: Batch) -> int:
        """The bytes that a step on `batch` may take now."""
        self.limit = limit_for(self._tasks.executor.routing.devices, self._given)
        return self._room(self._others(purpose, batch))

    def _room(self, others: int) -> int:
        return self.limit.bytes - (0 if self.limit.is_given else others)

    def _weigh(
        self,
        purpose: Purpose,
        batch: Batch,
        way: Way,
        which: tuple[int, int | None],
        active: int,
        work: Work,
        graph: Graph,
    ) -> None:
        known, (rows, phase) = way.traces.get(which), which
        if known and way.shown_for is not None and _names(known) != _names(graph.trace):
            raise TooLarge(0)  # It is no longer the pass that was shown to split.
        way.traces[which] = graph.trace
        if work.surveys:
            self._surveyed_bytes = bytes_in(batch.parts)
        if (known and len(graph.trace.ops) <= len(known.ops)) or (way.notes and not known):
            way.traces[which] = known if known and way.shown_for is None else graph.trace
            return
        scales = Scales(self._tasks, purpose, Step([]), batch, self.limit)
        # An uncompiled pass may have computed a part of its graph already.
        own = weigh(self._tasks, work, graph).plus(max(mx.get_active_memory() - active, 0))
        need = scales.total(own, rows, in_place=way.in_place)
        room = min(self._room(self._others(purpose, batch, active)), self._safe or self.limit.bytes)
        way.need = need = way.need if phase and way.need and way.need.peak > need.peak else need
        if (need.least if way.notes else need.peak) > room:
            raise TooLarge(need.peak)
        self._settle(purpose, batch, way, scales.sizes, room)

    def _settle(self, purpose: Purpose, batch: Batch, way: Way, sizes: Sizes, room: int) -> None:
        """Make what is best of a way that fits."""
        assert way.need
        if purpose.trains and batch.size > 1 and bytes_in(batch.parts) < self._smallest_bytes:
            self._smallest, self._smallest_bytes = few_rows(batch), bytes_in(batch.parts)
        if purpose is Purpose.STEP and on_cpu(self._tasks) and (n := blas.threads_on_all_cores()):
            # It goes by the graph and not by a clock, since the threads change the rounding.
            way.overlaps = way.spares_a_core = way.need.arithmetic < _PYTHONS_SHARE * n * (n - 1)
        if way.need.peak > room * NEAR:
            way.target = room
        elif way.in_place and purpose is Purpose.SHARE:
            way.target = way.need.least  # Otherwise the old, the new and their sum are all held.
        if way.in_place and not way.notes and sizes.can_be_held_twice(way.need, room):
            self._ways[purpose, form_of(batch.parts)] = Way(batch.size)

    def _cure(self, purpose: Purpose, step: Step, batch: Batch, failure: BaseException) -> None:
        """Replace the way for `batch`, which has met `failure`, or raise if there is no other."""
        tasks, failed = self._tasks, self.way(purpose, batch)
        del self._ways[key := (purpose, form_of(batch.parts))]  # Another call must weigh it anew.
        for error in filter(None, (failure, failure.__cause__)):
            traceback.clear_frames(error.__traceback__)  # They hold the arrays of the attempt.
        if has_failed := isinstance(failure, OutOfMemory):
            if not failed.peak or not self._may_cure:
                raise failure
            self._safe = int(min(failed.peak, self._safe or failed.peak) * _AFTER_A_FAILURE)
            self._ways.clear()
        elif failed.notes and not failed.traces:
            raise DeviceError(
                f"The step needs more than its estimate, and the limit is {self.limit}. {_UNHARMED}"
            )
        for iterator in tasks.state.captured.iterators[:1]:
            tasks.notify(replace(why_uncompiled.repeated_step(iterator), step=step.number or 0))
        way, warning = self.plan(purpose, step, batch, None if failed.notes else failed.need)
        if has_failed and (way.peak or 0) >= (failed.peak or 0):
            raise failure
        if warning:
            tasks.notify(Finding("memory", "", step.number or 0, warning))
        tasks.approve(way.notes or Trace())
        self._ways[key] = way
        self.begin_step()

    def plan(
        self, purpose: Purpose, step: Step, batch: Batch, plain: Need | None = None
    ) -> tuple[Way, str]:
        """The way for a batch that does not fit as it is, and a warning if that does not either.

        Args:
            plain: What it needs as it is, if that is known.
        """
        room, others = self.measure_room(purpose, batch), self._others(purpose, batch)
        limit = self.limit
        scales = Scales(self._tasks, purpose, step, batch, limit, self._smallest)
        obstacle = self._obstacles.get((purpose, form_of(batch.parts)), "")
        search = scales.search(min(room, self._safe or room), obstacle)
        has_failed = self._safe is not None and not limit.is_given
        rows, plain = batch.size * bool(batch.parts), plain or scales.plain(room).need
        shortage = Shortage(purpose, rows, plain, limit, room, has_failed)
        room = min(room, self._safe or room)
        may_refuse = limit.is_given or others + search.whole.need.least > limit.impossible
        if not (self._may_cure or may_refuse):
            return self._way_of(search.whole, search, None, room), f"{shortage} {_TRIED}"
        if cure := search.within(room):
            return self._way_of(cure, search, shortage, room), ""
        leanest = search.leanest
        blamed = search.too_large_a_sample(room) or leanest
        reason = shortage.why_nothing_fits(
            blamed, search.split, scales.sizes, self._tasks.objective.bfloat16
        )
        if leanest.need.least > (limit.bytes if limit.is_given else limit.impossible - others):
            raise DeviceError(f"{reason} {_UNHARMED}" if purpose.trains else reason)
        if limit.is_given:  # It fits, but with no margin.
            return self._way_of(leanest, search, shortage, room), ""
        cure = search.within((leanest.need.least + others) * _NEAR_THE_LEAST - others) or leanest
        warning = "" if has_failed else f"{reason} {_TRIED}"
        return self._way_of(cure, search, shortage, room), warning

    def _way_of(self, cure: Cure, search: Search, shortage: Shortage | None, room: int) -> Way:
        tasks, is_split = self._tasks, cure.rows < search.whole.rows
        split = search.split if is_split or cure.recomputed else None
        notes = Trace(recomputed=frozenset(layer for run in cure.recomputed for layer in run))
        # An update in place is no cure, but what any large state gets.
        if shortage and (split or cure.need.peak > max(room, cure.need.least)):
            for row in shortage.fallbacks(cure, split, tasks.executor.routing.device_of("").name):
                notes.add(row)
        way = Way(cure.rows, cure.recomputed, cure.in_place, split, cure.need, room, notes)
        way.shown_for = tasks.state.identity if is_split else None
        if split:
            fitting = search.whole.rows * room // search.whole.need.peak // 2
            way.plain_rows = min(cure.rows, max(fitting, 2))
        return way


_TRIED = "It is tried all the same, and the machine may swap."
_UNHARMED = "The weights are those of the last whole step."


def _names(trace: Trace) -> list[Any]:
    return [(op.layer, op.op) for op in trace.ops]
