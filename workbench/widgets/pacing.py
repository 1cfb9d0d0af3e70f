"""When to send an update: quickly after a change, and never at the cost of training."""

import asyncio
import time
from collections.abc import Callable

INTERVAL = 0.25
# The browser competes with training for a core at each redraw, so the interval grows while only
# steps arrive. Any other change resets it.
SLOWING, LONGEST_INTERVAL = 1.6, 2.0
# After an update, wait this many times as long as it took.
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
        self._interval = INTERVAL
        self._earliest = self._due = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def request(self) -> None:
        """Update soon."""
        self._interval, self._due = INTERVAL, self._earliest
        self._cancel_timer()
        self.request_for_step()

    def request_for_step(self) -> None:
        """Update when it is next due. Cheap enough to call at every step."""
        # The timer cannot fire while a cell blocks the event loop, so check the clock here too.
        wait = self._due - time.monotonic()
        if wait <= 0:
            self._send()
        elif self._timer is None and (loop := running_loop()):
            self._timer = loop.call_later(wait, self._send)

    def now(self) -> None:
        self._interval = INTERVAL
        self._send()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _send(self) -> None:
        self._cancel_timer()
        # The thread's own time, since a busy machine's delays are not the update's cost.
        start = time.thread_time()
        self._update()
        rest = min(REST * (time.thread_time() - start), LONGEST_INTERVAL)
        sent = time.monotonic()
        self._earliest, self._due = sent + max(INTERVAL, rest), sent + max(self._interval, rest)
        self._interval = min(self._interval * SLOWING, LONGEST_INTERVAL)
