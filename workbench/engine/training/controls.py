"""Drives a loop to its end: at once for `fit`, or from an asyncio task for `start`."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from time import perf_counter

from workbench.engine.backend.random_state import RandomStream, set_key
from workbench.engine.devices.device import logger
from workbench.engine.tracing.error_notes import with_short_tracebacks
from workbench.engine.training.loop import Loop
from workbench.engine.training.placed_model import Bench
from workbench.errors import StopTraining, WorkbenchError

# Train for this long between turns of the event loop. With sleep(0), clicks take a second.
_SLICE_SECONDS = 0.05
_YIELD_SECONDS = 0.001

# The event loop holds its tasks only weakly.
_tasks: set[asyncio.Task[None]] = set()


class Driver:
    """The controls of a live run."""

    def __init__(self, loop: Loop, random: RandomStream, *, in_background: bool) -> None:
        self.takes_clicks = in_background
        self._bench = weakref.ref(loop.bench)
        self._thread = threading.get_ident()
        self._loop, self._record, self._random = loop, loop.record, random
        self._task: asyncio.Task[None] | None = None
        self._error: BaseException | None = None
        self._shares_mlx_state = random.key is None
        self._advancing = False
        self._unpaused = asyncio.Event()
        self._unpaused.set()

    @property
    def bench(self) -> Bench | None:
        """The trainer, while it is in use elsewhere."""
        return self._bench()

    def run(self, show: Callable[[], object]) -> None:
        with self._loop.interrupts.installed():
            try:
                with self._random.in_use():
                    show()
                    for _ in self._loop.steps():
                        pass
            except BaseException as cause:
                self._end(cause)
            else:
                self._end(None)

    def start(self) -> None:
        self._task = asyncio.get_running_loop().create_task(self._run_in_slices())
        _tasks.add(self._task)
        self._task.add_done_callback(self._task_done)

    async def _run_in_slices(self) -> None:
        if not self._record.live:
            return
        loop, steps = self._loop, self._loop.steps()
        try:
            while self._record.live:
                self._advance(steps)
                await asyncio.sleep(_YIELD_SECONDS)
                paused_at = perf_counter()
                await self._unpaused.wait()
                loop.leave_out(perf_counter() - paused_at)
        except (Exception, KeyboardInterrupt) as error:
            # An interrupt that left the task would end the event loop, and the kernel with it.
            self._error = error
            if isinstance(error, Exception):
                logger.error("The run %r failed: %s", self._record.name, self._record.error)

    @with_short_tracebacks
    def _advance(self, steps: Iterator[None]) -> None:
        """Train for one slice of time."""
        if not self._unpaused.is_set():
            return
        self._loop.stale = self._advancing = True
        until = perf_counter() + _SLICE_SECONDS
        try:
            with self._loop.interrupts.installed(), self._random.in_use(privately=True):
                if any(perf_counter() > until or not self._unpaused.is_set() for _ in steps):
                    return
        except BaseException as cause:
            self._end(cause)
        else:
            self._end(None)
        finally:
            self._advancing = False

    def _task_done(self, task: asyncio.Task[None]) -> None:
        _tasks.discard(task)
        if self._record.live:  # The task was cancelled, as by interrupting `await run`.
            with suppress(KeyboardInterrupt):
                self._end(KeyboardInterrupt())

    def _end(self, cause: BaseException | None) -> None:
        """Give the run its final status, and raise `cause` again unless it was a plain stop."""
        status = status_after(cause)
        try:
            self._loop.team.leave(failed=status == "failed")
            if status != "failed":
                self._loop.finish()
        except WorkbenchError as error:  # another rank failed
            cause, status = error, "failed"
        finally:
            if cause is not None and status == "failed":
                self._record.error = describe_failure(cause)
            self._close(status)
        if cause is not None and status != "stopped":
            raise cause

    def _close(self, status: str) -> None:
        self._loop.buffers.release()
        with ExitStack() as last_things:
            if keeper := self._loop.keeper:
                last_things.callback(keeper.close)
            last_things.callback(self._record.set_status, status)
            if keeper:
                keeper.checkpoint("end")
        if self._shares_mlx_state and self._random.key is not None:
            set_key(self._random.key)
            self._random.key = None
        del self._loop  # A Run that is kept for its curves must not keep the model's memory.

    def pause(self) -> None:
        if not self.takes_clicks:
            raise WorkbenchError(
                "Cannot pause a run of fit(), which blocks, so that nothing could resume it. "
                "Use trainer.start(...) instead."
            )
        self._unpaused.clear()
        self._record.set_status("paused")

    def resume(self) -> None:
        self._unpaused.set()
        self._record.set_status("running")

    def stop(self) -> None:
        self._loop.stopping = True
        self._unpaused.set()
        if self.takes_clicks and not self._advancing and threading.get_ident() == self._thread:
            # The task is between steps, so the run can end now and leave the trainer free.
            self._end(StopTraining())

    async def wait(self) -> None:
        if self._task is not None and not self._task.done():
            await self._task
        if self._error is not None:
            raise self._error


def status_after(cause: BaseException | None) -> str:
    if cause is None:
        return "finished"
    if isinstance(cause, StopTraining):
        return "stopped"
    return (
        "interrupted" if isinstance(cause, KeyboardInterrupt | asyncio.CancelledError) else "failed"
    )


def describe_failure(error: BaseException) -> str:
    return "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])
