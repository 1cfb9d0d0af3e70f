"""Ends a run between two steps when Ctrl-C comes, or when the process is told to end."""

import atexit
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_BRIEF_SECONDS = 2


class Terminated(SystemExit):
    """The process is ending, by a signal or an orderly exit."""


class Interrupts:
    """Inside `installed()`, an interrupt that comes after `hold()` waits for the `with` to end."""

    def __init__(self) -> None:
        self._holding = self._briefly = False
        self._pending: BaseException | None = None
        self._raised: BaseException | None = None
        self._timer: threading.Timer | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        if not _on_main_thread():
            yield
            return
        with ExitStack() as stack:
            stack.enter_context(process_end.unwinding(self))
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, self._on_ctrl_c)
                stack.callback(
                    _swap_handler, signal.SIGINT, self._on_ctrl_c, signal.default_int_handler
                )
            yield

    def _on_ctrl_c(self, number: int, frame: FrameType | None) -> None:
        if not self.defers(cause := KeyboardInterrupt(), number):
            raise cause

    def defers(self, cause: BaseException, number: int) -> bool:
        """Whether the signal `number` waits. If not, the caller raises `cause` at once."""
        # A second one goes through, in case what is being held has hung.
        if not self._holding or self._pending:
            if not self._holding or isinstance(cause, Terminated):
                self._raised = cause
            self._pending = None if self._briefly else self._pending
            return False
        self._pending = cause
        if self._briefly:
            arguments = threading.get_ident(), number
            self._timer = threading.Timer(_BRIEF_SECONDS, signal.pthread_kill, arguments)
            self._timer.start()
        return True

    def hold(self, *, briefly: bool = False) -> "Interrupts":
        """Use `briefly` where the user's code runs, which may take any time."""
        self._holding, self._briefly = True, briefly
        return self

    @contextmanager
    def may_be_caught(self) -> Iterator[None]:
        """For the user's data within a step, which may catch Ctrl-C on purpose."""
        earlier = self._raised
        yield
        if isinstance(self._raised, KeyboardInterrupt):
            self._raised = earlier

    def acknowledge(self) -> None:
        """The run is ending, so an interrupt that was raised need not be raised again."""
        self._raised = None

    def __enter__(self) -> None:
        # The user's data, like a callback, may catch Ctrl-C on purpose.
        if isinstance(self._raised, KeyboardInterrupt):
            self._raised = None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if timer := self._timer:
            self._timer = None
            timer.cancel()
            timer.join()
        pending, self._holding, self._pending = self._pending, False, None
        # Python swallows an exception that lands in a finalizer, and so does a bare `except`.
        if cause := pending or (None if error else self._raised):
            raise cause


class _ProcessEnd:
    """Closes every live run before the process ends, and then lets it end as it would have.

    A signal for which the user has a handler of their own is left to that.
    """

    def __init__(self) -> None:
        self._runs: list[Callable[[BaseException], object]] = []
        self._running: list[Interrupts] = []
        self._signal: int | None = None
        atexit.register(self._close_runs)
        os.register_at_fork(after_in_child=self._forget)

    def add(self, end_run: Callable[[BaseException], object]) -> None:
        self._runs.append(end_run)
        for number in _ENDING_SIGNALS if _on_main_thread() else ():
            _swap_handler(number, signal.SIG_DFL, self._on_signal)

    def remove(self, end_run: Callable[[BaseException], object]) -> None:
        self._runs = [other for other in self._runs if other != end_run]
        if not self._runs:
            self._uninstall()

    @contextmanager
    def unwinding(self, interrupts: Interrupts) -> Iterator[None]:
        """Within a loop, a signal becomes an exception, so that the step under way is undone."""
        self._running.append(interrupts)
        try:
            yield
        finally:
            self._running.pop()
            if self._signal and not self._running:
                self._die(self._signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._signal, cause = number, Terminated(128 + number)
        if self._running and self._running[-1].defers(cause, number):
            return
        self._uninstall()  # Another signal ends the process at once.
        if self._running:
            raise cause
        self._die(number)

    def _die(self, number: int) -> None:
        self._signal = None
        try:
            self._close_runs()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _close_runs(self) -> None:
        while self._runs:
            with suppress(Terminated):
                self._runs.pop()(Terminated())

    def _uninstall(self) -> None:
        for number in _ENDING_SIGNALS if _on_main_thread() else ():
            _swap_handler(number, self._on_signal, signal.SIG_DFL)

    def _forget(self) -> None:
        """A forked data loader must not write its parent's checkpoint."""
        self._runs, self._running = [], []
        self._uninstall()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _swap_handler(number: int, expected: Any, handler: Any) -> None:
    if signal.getsignal(number) == expected:
        signal.signal(number, handler)


process_end = _ProcessEnd()
