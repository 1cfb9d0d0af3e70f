"""The x axis of a watched loop that gives its own `step=`."""

from typing import Any

import numpy as np

from workbench.records.record import RunRecord

_GAPS = "Calls of log without step= are spread between those with it."
_UNORDERED = "step= does not keep rising, so it has a curve, and the x axis counts calls of log."


class StepAxis:
    """Turns the record's count of steps into the loop's own, where that can serve as an axis.

    Attributes:
        is_own: Whether it does. Otherwise steps stay as they are.
        note: What a reader of the plots should know about the axis.
    """

    def __init__(self, record: RunRecord) -> None:
        self.is_own, self.note = False, ""
        if record.settings.get("loop") != "watch" or "step" not in record.values.latest:
            return
        given = record.values.column("step")
        known = np.flatnonzero(np.isfinite(given))
        if not len(known):
            return
        counts, labels = known + 1, given[known]
        if (np.diff(labels) < 0).any() or (len(labels) > 1 and labels[0] == labels[-1]):
            self.note = _UNORDERED
            return
        self.is_own, self.note = True, _GAPS if len(known) < len(given) else ""
        self._counts, self._labels = counts, labels
        self._pace = (labels[-1] - labels[0]) / (counts[-1] - counts[0]) if len(known) > 1 else 1

    def of(self, steps: Any) -> np.ndarray:
        steps = np.asarray(steps, float)
        if not self.is_own:
            return steps
        beyond = steps - steps.clip(self._counts[0], self._counts[-1])
        return np.interp(steps, self._counts, self._labels) + self._pace * beyond
