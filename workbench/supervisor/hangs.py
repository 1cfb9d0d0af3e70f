"""Tells a worker that hangs from one that compiles, computes slowly, sleeps or waits for data."""

import os
import time
from contextlib import suppress

import psutil

from workbench.errors import WorkbenchError
from workbench.records.job.pulse import Pulse

_VARIABLE, _SECONDS = "WORKBENCH_HANG_SECONDS", 20.0
_IDLE_SHARE = 0.03
_TIMES_THE_SLOWEST = 10
# A worker that uses the CPU gets this many times as long.
_WHEN_BUSY = 90


def patience() -> float:
    """The seconds without a sign of life that make a hang."""
    text = os.environ.get(_VARIABLE, "").strip() or str(_SECONDS)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) or float("inf")
    raise WorkbenchError(
        f"{_VARIABLE}={text!r} is not a number of seconds. Set it to one such as 60, or to 0 to "
        "wait for ever."
    )


class HangWatch:
    """Call `has_hung` a few times a second.

    Attributes:
        seconds: How long the worker has waited for MLX without a beat or a change in its memory.
        family: The processes that it has started, as of the latest look.
        resident: The most memory that it was seen to take.
    """

    def __init__(self, pid: int, pulse: Pulse) -> None:
        self._pid, self._pulse, self._looked = pid, pulse, time.monotonic()
        self._signs: object = None
        self._ticks, self._cpu, self._listed = 0, 0.0, 0.0
        self.seconds = self._idle = self._slowest = 0.0
        self.family: list[psutil.Process] = []
        self.resident = 0

    def has_hung(self, patience: float) -> bool:
        # The time for which the machine slept or we were stopped does not count.
        now, pulse, vitals = time.monotonic(), self._pulse, self._pulse.vitals
        passed, self._looked = min(now - self._looked, 1.0), now
        # The thread falls silent in a call that holds Python's lock, which MLX's waits never do.
        waits = vitals.waits and vitals.ticks != self._ticks and not pulse.is_done
        signs, self._ticks = (pulse.beats, vitals.memory), vitals.ticks
        is_busy, is_stopped = self._look(now, passed)
        if signs != self._signs or not waits or is_stopped:
            self._slowest = max(self._slowest, self.seconds)
            self._signs, self.seconds, self._idle = signs, 0.0, 0.0
            return False
        self.seconds += passed
        self._idle = 0.0 if is_busy else self._idle + passed
        patience = max(patience, _TIMES_THE_SLOWEST * self._slowest)
        return self._idle > patience or self.seconds > _WHEN_BUSY * patience

    def _look(self, now: float, passed: float) -> tuple[bool, bool]:
        """Whether it or a compiler that it has started is at work, and whether it is stopped."""
        with suppress(psutil.Error):
            worker, known = psutil.Process(self._pid), self.family
            if self.seconds or now > self._listed + 2:
                self.family, self._listed = worker.children(recursive=True), now
            self.resident = max(self.resident, worker.memory_info().rss)
            before, self._cpu = (
                self._cpu,
                sum(sum(p.cpu_times()[:2]) for p in [worker, *self.family]),
            )
            # The clock counts in hundredths of a second, and our own thread takes one now and then.
            is_busy = self._cpu - before > max(_IDLE_SHARE * passed, 0.015) or self.family != known
            return is_busy, worker.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return True, False
