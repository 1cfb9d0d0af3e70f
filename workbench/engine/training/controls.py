"""Drives a loop to its end: at once for `fit`, or from an asyncio task for `start`."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import perf_counter

from workbench.engine.backend.random_state import RandomStream, set_key
from workbench.engine.devices.device import logger
from workbench.engine.tracing.error_notes import with_short_tracebacks
from workbench.engine.training.front import Front
from workbench.engine.training.interrupts import process_end
from workbench.engine.training.listener import POLL_SECONDS, Listener
from workbench.engine.training.loop import Loop
from workbench.errors import StopTraining, WorkbenchError

# Train for this long between turns of the event loop. With sleep(0), clicks take a second.
_SLICE_SECONDS = 0.05
_YIELD_SECONDS = 0.001

# The event loop holds its tasks only weakly.
_tasks: set[asyncio.Task[None]] = set()


class LoopControls:
    """The controls of a trainer's live run."""

    def __init__(self, loop: Loop, random: RandomStream, front: Front, in_background: bool) -> None:
        self.takes_clicks, self.leads = in_background, loop.ranks.rank == 0
        # The run keeps its trainer alive only while it trains.
        self._front, self._kept_front = weakref.ref(front), front
        self._thread = threading.get_ident()
        self._loop, self._record, self._random = loop, loop.record, random
        self._task: asyncio.Task[None] | None = None
        self._error: BaseException | None = None
        self._shares_mlx_state = random.key is None
        self._advancing = False
        self._unpaused = asyncio.Event()
        self._unpaused.set()

    @property
    def front(self) -> Front | None:
        return self._front()

    def listen(self) -> None:
        """Once the run has its folder."""
        self._listener = Listener(self._kept_front, self._loop.store)

    def run(self, show: Callable[[], object]) -> None:
        process_end.add(self._end_with_process)
        with self._loop.interrupts.installed():
            try:
                with self._random.in_use():
                    show()
                    self._serve()
                    for _ in self._loop.run(self._listener.has_news):
                        self._serve()
            except BaseException as cause:
                self._end(cause)
            else:
                self._end(None)

    def _serve(self) -> None:
        self._listener.serve_while_paused(self._unpaused.is_set)

    def start(self) -> None:
        process_end.add(self._end_with_process)
        self._task = asyncio.get_running_loop().create_task(self._run_in_slices())
        _tasks.add(self._task)
        self._task.add_done_callback(self._task_done)

    async def _run_in_slices(self) -> None:
        if not self._record.live:
            return
        log, slices = self._loop.log, self._loop.run(self._slice_is_over)
        try:
            while self._record.live:
                self._advance(slices)
                await asyncio.sleep(_YIELD_SECONDS)
                paused_at = perf_counter()
                while self._serve_between_slices() and not self._unpaused.is_set():
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._unpaused.wait(), POLL_SECONDS)
                if self._record.live:  # Otherwise the log may be timing the trainer's next run.
                    log.leave_out(perf_counter() - paused_at)
        except (Exception, KeyboardInterrupt) as error:
            # An interrupt that left the task would end the event loop, and the kernel with it.
            self._error = error
            if isinstance(error, Exception) and not self._record.is_on_show:
                logger.error("The run %r failed: %s", self._record.name, self._record.error)

    def _serve_between_slices(self) -> bool:
        """Gives whether the run is still live."""
        if self._record.live:
            self._listener.serve()
        return self._record.live

    @with_short_tracebacks
    def _advance(self, slices: Iterator[None]) -> None:
        """Train for one slice of time."""
        if not self._unpaused.is_set():
            return
        self._advancing, self._until = True, perf_counter() + _SLICE_SECONDS
        try:
            with self._loop.interrupts.installed(), self._random.in_use(privately=True):
                for _ in slices:
                    return
        except BaseException as cause:
            self._end(cause)
        else:
            self._end(None)
        finally:
            self._advancing = False

    def _slice_is_over(self) -> bool:
        is_wanted = not self._unpaused.is_set() or self._listener.has_news()
        return is_wanted or perf_counter() > self._until

    def _task_done(self, task: asyncio.Task[None]) -> None:
        _tasks.discard(task)
        if self._record.live:  # The task was cancelled, as by interrupting `await run`.
            with suppress(KeyboardInterrupt):
                self._end(KeyboardInterrupt())

    def _end(self, cause: BaseException | None) -> None:
        try:
            with self._loop.interrupts.installed():
                self._listener.close()
                self._loop.end(cause)
        finally:
            process_end.remove(self._end_with_process)
            if self._shares_mlx_state and self._random.key is not None:
                set_key(self._random.key)
                self._random.key = None
            # A Run that is kept for its curves must not keep the model's memory.
            del self._loop, self._kept_front, self._listener

    def _end_with_process(self, cause: BaseException) -> None:
        # A run on another thread is in the middle of a step, and only that thread may use MLX.
        if self._record.live and threading.get_ident() == self._thread:
            self._loop.undo_unfinished_work()
            self._end(cause)

    def pause(self) -> None:
        if not (self.takes_clicks or self._listener.is_serving):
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
        self._loop.stop()
        self._unpaused.set()
        if self.takes_clicks and not self._advancing and threading.get_ident() == self._thread:
            # The task is between steps, so the run can end now and leave the trainer free.
            self._end(StopTraining())

    async def wait(self) -> None:
        if self._task is not None and not self._task.done():
            await self._task
        if self._error is not None:
            raise self._error
