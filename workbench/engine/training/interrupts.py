"""Keeps Ctrl-C from landing between a step's weights and its record."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Interrupts:
    """Inside `installed()`, an interrupt that comes during `held()` waits for its end."""

    def __init__(self) -> None:
        self._holding = self._pending = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, self._handle)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGINT) == self._handle:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C goes through, in case what is being held has hung.
        if not self._holding or self._pending:
            raise KeyboardInterrupt
        self._pending = True

    def held(self) -> "Interrupts":
        return self

    def __enter__(self) -> None:
        self._holding = True

    def __exit__(self, *exception: object) -> None:
        pending, self._holding, self._pending = self._pending, False, False
        if pending:
            raise KeyboardInterrupt
