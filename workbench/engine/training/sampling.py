"""Chooses the steps at which the layers are measured, and writes what that shows into the run."""

import math
from collections.abc import Mapping
from time import perf_counter

from workbench.engine.arguments import whole_number
from workbench.engine.backend.assumptions import GRAPH, RANDOM_STATE, holds
from workbench.engine.findings.health.diagnosis import Diagnosis
from workbench.engine.findings.health.first_rise import traced_back
from workbench.engine.step.reading import reading_of
from workbench.engine.step.sample import Sample
from workbench.records.layer_stats import Reading
from workbench.records.logs import Finding
from workbench.records.record import RunRecord

# The share of the time that samples take by the clock, and the most that those after changes add.
SHARE, _SHARE_AFTER_CHANGES = 0.01, 0.005
_FREE_SAMPLES = 24


def checked_interval(every: object) -> int | None:
    return None if every is None else whole_number("stats_every", every, minimum=0)


def can_tape(every: int | None) -> bool:
    """Whether the layers' outputs are measured, beside their weights."""
    return every != 0 and holds(GRAPH) and holds(RANDOM_STATE)


class Schedule:
    """Samples every step at first and ever more rarely, until the clock allows more than that.

    Args:
        every: A fixed interval, 0 for none, or `None` to choose.
        done: The steps that the run has behind it.

    Attributes:
        last: The run's last step, if that is known.
    """

    def __init__(self, every: int | None, done: int) -> None:
        self.last: int | None = None
        self._every, self._began = every, perf_counter()
        self._origin, self._next_step, self._next_time = done, done + 1, math.inf
        self._doublings, self._cost = 0, 0.0

    def is_due(self, step: int) -> bool:
        if self._every is not None:
            return bool(self._every) and step % self._every == 0
        return step >= self._next_step or step == self.last or perf_counter() > self._next_time

    def charge(self, step: int, seconds: float) -> None:
        self._cost, self._next_time = seconds, perf_counter() + seconds / SHARE
        if step >= self._next_step:
            since = step - self._origin
            self._next_step, self._doublings = (
                step + (1 if since < 4 else since),
                self._doublings + 1,
            )

    def begin_again(self, done: int) -> None:
        """Something has changed after that many steps, which the next samples should show."""
        affordable = _SHARE_AFTER_CHANGES * (perf_counter() - self._began)
        if (self._doublings - _FREE_SAMPLES) * self._cost < affordable and done > self._origin + 2:
            self._origin, self._next_step = done, done + 1


class Health:
    """The samples of one run, and their diagnosis."""

    def __init__(self, record: RunRecord, every: int | None, is_fresh: bool) -> None:
        self.schedule = Schedule(every, record.step)
        self._record, self._diagnosis = record, Diagnosis(is_fresh)
        self._rate: float | None = None

    def see_rate(self, step: int, rate: float | None) -> None:
        self._diagnosis.history.see_rate(rate)
        before, self._rate = self._rate, rate
        if rate is not None and before is not None and not before / 2 <= rate <= before * 2:
            self.schedule.begin_again(step)

    def add(self, sample: Sample, loss: float, rate: float | None) -> list[Finding]:
        """Keep a sample's reading, and give a finding for each fault that stands."""
        began = perf_counter()
        self._diagnosis.history.see_rate(rate)
        faults = self._diagnosis.see(sample, loss)
        marks = {fault.layer: fault.code for fault in reversed(faults)}
        self._record.layer_stats.add(self._reading(sample, marks))
        self.schedule.charge(sample.step, sample.seconds + perf_counter() - began)
        if self._diagnosis.has_suspects:
            self.schedule.begin_again(sample.step)
        return [Finding(fault.code, fault.layer, sample.step, fault.message) for fault in faults]

    def traced_back(
        self, finding: Finding, calm_step: int, failed: Sample | None = None
    ) -> Finding:
        """`finding`, with the layer in which the trouble began after `calm_step`.

        Args:
            failed: A sample of a step that was undone, and so is in no record.
        """
        readings = self._record.layer_stats.readings
        start = max(sum(reading.step <= calm_step for reading in readings) - 1, 0)
        if failed:
            self._diagnosis.see(failed, math.nan)
        readings = readings[start:] + ([self._reading(failed, {})] if failed else [])
        # Figures rise in a healthy run too, so they prove nothing if the loss was calm to the last.
        is_sudden = finding.step <= calm_step + 1
        return traced_back(finding, self._diagnosis.culprit(), [] if is_sudden else readings)

    def _reading(self, sample: Sample, faults: Mapping[str, str]) -> Reading:
        latest = self._record.layer_stats.readings[-1:]
        return reading_of(sample, faults, latest[0].layers if latest else ())
