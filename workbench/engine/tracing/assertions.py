"""Conditions on a step's values that MLX itself does not check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from workbench.engine.backend.trees import evaluate_if_allowed, host_view
from workbench.engine.data.batch import TargetRange
from workbench.engine.data.columns import Column
from workbench.records.logs import Finding


@dataclass(frozen=True)
class Assertion:
    """A condition on one array of the step.

    Attributes:
        judge: Takes the array's values, and raises or gives a finding if they are wrong.
        before: Whether it must be judged before the ops that use the array are evaluated.
        sources: The inputs of the task that the array is made from, counted from the end.
        is_whole: Whether the array holds just the values of its one source.
    """

    judge: Callable[[np.ndarray], Finding | None]
    before: bool = False
    sources: frozenset[int] = frozenset()
    is_whole: bool = False

    def check(self, array: mx.array, columns: Sequence[Column] = ()) -> Finding | None:
        """Judge `array`, and where `columns` tell its range in all of the data, that too."""
        if not array.size or not evaluate_if_allowed(array):
            return None
        finding = self.judge(host_view(array))
        if known := self.range_in(columns):
            return finding or self.judge(np.array([known.low, known.high]).astype(np.int64))
        return finding

    def range_in(self, columns: Sequence[Column]) -> TargetRange | None:
        if not (self.is_whole and columns) or -min(self.sources) > len(columns):
            return None
        known = columns[min(self.sources)].whole_range
        return known if known and known.whole else None
