"""Finds the cheapest way to run a batch in the memory that there is."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from workbench.engine.memory.need import Need
from workbench.engine.memory.segments import Run, partitions
from workbench.engine.memory.splitting import Split, SplitCheck
from workbench.engine.placement.rules import Placement
from workbench.engine.tracing.trace import LayerCost

Runs = tuple[tuple[str, ...], ...]

# A cure aims this far under the limit, for what the estimate misses.
_MARGIN = 0.95
_PARTITIONS_TRIED, _ROUNDS_OF_SPARING = 3, 2


@dataclass(frozen=True)
class Cure:
    """So many `rows` in each pass, with these runs of layers `recomputed`."""

    rows: int
    recomputed: Runs
    in_place: bool
    need: Need
    costs: dict[str, LayerCost]


class Search:
    """Weighs ways to run a batch of `size` rows, and remembers each.

    Args:
        weigh: A function from the rows of a pass, and the runs to recompute, to what that needs.
        costs_without_rules: A function from the rows of a pass to the costs of its layers.
        placement: Where layers can be recomputed, the rules on that.
    """

    def __init__(
        self,
        size: int,
        weigh: Callable[[int, Runs], Cure],
        check: SplitCheck,
        costs_without_rules: Callable[[int], dict[str, LayerCost]],
        placement: Placement | None,
    ) -> None:
        self._size, self._weigh, self._check, self._placement = size, weigh, check, placement
        self._costs_without_rules = costs_without_rules
        self._weighed: dict[tuple[int, Runs], Cure] = {}

    @property
    def split(self) -> Split:
        return self._check.verdict

    @property
    def whole(self) -> Cure:
        return self._cure(self._size)

    @property
    def leanest(self) -> Cure:
        """Of the ways that were weighed, the one that needs least."""
        return min(self._weighed.values(), key=lambda cure: cure.need.least)

    def within(self, room: float) -> Cure | None:
        """Splitting costs least, but one with a caveat comes after what is exact."""
        room *= _MARGIN
        if self.whole.need.least <= room:
            return self.whole
        # The comparison takes time, and may add a caveat.
        is_exact = not self.split.caveat and self._check.allows() and not self.split.caveat
        if is_exact and (cure := self._in_parts(room, ())):
            return cure
        if (cure := self._recomputing(room, self._size)) or not self._check.allows():
            return cure
        if cure := self._in_parts(room, ()):
            return cure
        of_one = self._recomputing(room, 1)
        return of_one and self._in_parts(room, of_one.recomputed)

    def too_large_a_sample(self, room: float) -> Cure | None:
        """The leanest way for one sample by itself, if even that does not fit."""
        if self.leanest.need.is_the_updates:
            return None
        try:
            if self._cure(1).need.least <= room or self._recomputing(room, 1):
                return None
        except Exception:  # The step takes no single sample.
            return None
        of_one = (cure for cure in self._weighed.values() if cure.rows == 1)
        return min(of_one, key=lambda cure: cure.need.least)

    def _cure(self, rows: int, recomputed: Runs = ()) -> Cure:
        if (rows, recomputed) not in self._weighed:
            self._weighed[rows, recomputed] = self._weigh(rows, recomputed)
        return self._weighed[rows, recomputed]

    def _in_parts(self, room: float, recomputed: Runs) -> Cure | None:
        one, large = self._cure(1, recomputed), self.whole
        if one.need.least > room:
            return None
        while large.need.least > room:
            share = (room - one.need.least) / (large.need.least - one.need.least)
            parts = math.ceil(self._size / (1 + int(share * (large.rows - 1))))
            large = self._cure(math.ceil(self._size / parts), recomputed)
        return large

    def _recomputing(self, room: float, rows: int) -> Cure | None:
        if self._placement is None:
            return None
        # A rule may have a layer recomputed in a piece that is too large, so that is cut anew.
        ruled = self._placement.recomputed
        costs = self._costs_without_rules(rows) if ruled else self._cure(rows).costs
        for runs in partitions(costs, self._placement)[:_PARTITIONS_TRIED]:
            if (cure := self._cure(rows, _layers_of(runs))).need.least <= room:
                return self._sparing(room, cure, runs)
        return None

    def _sparing(self, room: float, cure: Cure, runs: list[Run]) -> Cure:
        """`cure`, without the runs that the room left over makes needless."""
        for _ in range(_ROUNDS_OF_SPARING):
            spare, runs = room - cure.need.least, runs.copy()
            while runs[1:] and runs[-1].saving <= spare and not runs[-1].has_a_rule:
                spare -= runs.pop().saving
            if (fewer := self._cure(cure.rows, _layers_of(runs))).need.least > room:
                break
            cure = fewer
        return cure


def _layers_of(runs: list[Run]) -> Runs:
    return tuple(sorted(run.layers for run in runs))
