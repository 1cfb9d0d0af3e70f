"""When to send an update: a few times a second, and never at the cost of training."""

import asyncio
import time
from collections.abc import Callable

INTERVAL = 0.25
# An update is followed by a rest this many times its own length.
REST = 50


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class Pacer:
    """Calls `update` at a bounded rate, and once more after the last request."""

    def __init__(self, update: Callable[[], object]) -> None:
        self._update = update
        self._due = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def request(self) -> None:
        """Cheap enough to call at every step."""
        # A blocking cell starves the timer, so the clock is read here too.
        wait = self._due - time.monotonic()
        if wait <= 0:
            self.now()
        elif self._timer is None and (loop := running_loop()):
            self._timer = loop.call_later(wait, self.now)

    def now(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        # The thread's own time, since a busy machine's delays are not the update's cost.
        start = time.thread_time()
        self._update()
        rest = min(REST * (time.thread_time() - start), 2)
        self._due = time.monotonic() + max(INTERVAL, rest)
