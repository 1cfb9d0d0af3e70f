"""The runs of a script: turns its events into their steps, and obeys their commands."""

import dataclasses
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

from workbench.engine.adoption.events import NO_MODEL, Event
from workbench.engine.adoption.models import Models
from workbench.engine.adoption.script_run import ScriptRun
from workbench.engine.adoption.steps import Loop, Report, Step, is_told_once
from workbench.engine.backend.lookout import lookout
from workbench.engine.backend.observer import current
from workbench.engine.devices.device import logger
from workbench.engine.training.interrupts import process_end
from workbench.engine.training.listener import POLL_SECONDS
from workbench.engine.training.placed_model import describe_fallback
from workbench.errors import StopTraining, WorkbenchError
from workbench.records.logs import Cause, Fallback, Finding

READ_SECONDS = 0.1
# Each has files open, and a sweep may keep all its models.
MOST_LIVE = 32
_ALL_ON_CPU = Fallback(
    *("*", "*", "crash", "gpu", "cpu", "No single op was found at fault."),
    remedy="The script's default device is now the CPU, so its steps run there too.",
    source="",
)


class _Loops(threading.local):
    def __init__(self) -> None:
        self.here = Loop()


class Runs:
    """What a compiled step leaves is only noted, and dealt with in batches, which is quicker."""

    def __init__(self, name: str, runs_dir: Path, models: Models) -> None:
        self._name, self._runs_dir, self.models = name, runs_dir, models
        self.loops, self.has_begun = _Loops(), False
        self._reports: deque[Report] = deque()
        self._live: list[ScriptRun] = []
        self._script_rows: dict[Cause, Fallback] = {}
        self._faults: set[str] = set()
        self._steps, self._is_stopping = 0, False
        self._lock, self._process = threading.RLock(), os.getpid()

    def guarded(self, method: Callable[..., Any], *args: Any) -> Any:
        """Call `method` unobserved. A fault of ours is reported, and the script goes on."""
        if os.getpid() != self._process:
            return None
        observer, current.observer = current.observer, None
        try:
            with self._lock:
                return method(*args)
        except Exception as fault:
            if is_told_once(fault):
                raise
            self._report(fault)
            return None
        finally:
            current.observer = observer

    def _report(self, fault: Exception) -> None:
        last = traceback.extract_tb(fault.__traceback__)[-1]
        if (where := f"{last.filename}:{last.lineno}") not in self._faults:
            self._faults.add(where)
            message = (
                f"The workbench failed to follow the script: {fault!r} at {where}. The training is "
                "not affected, but its stored run may lack steps. Please report this."
            )
            logger.warning("workbench: %s", message)
            for record in filter(None, (run.log.live for run in self._live)):
                record.findings.append(Finding("incomplete", "", record.step, message))

    def note_row(self, run: ScriptRun | None, row: Fallback) -> None:
        """A fallback outside the models belongs to every run."""
        known = [each.cause for each in run.rows] if run else self._script_rows
        if row.cause in known:
            return
        row = dataclasses.replace(row, remedy=row.remedy.partition(" To make that a rule")[0])
        logger.warning("Fallback: %s", describe_fallback(row))
        self._take_reports()
        if run:
            run.rows.append(row)
            run.traces_wanted = max(run.traces_wanted, 1)
        else:
            self._script_rows[row.cause] = row
        for each in [run] if run else self._live:
            each.note_row(row)

    # Steps

    def receive(self, events: Sequence[tuple[Any, ...]], is_urgent: bool) -> None:
        loop, now = self.loops.here, perf_counter()
        loop.latest = Report(events, loop, now)
        self._reports.append(loop.latest)
        for _, is_update, figures, *_ in events:
            loop.unevaluated.extend(figures.values())
            if is_update:
                loop.has_stepped, self._steps = True, self._steps + 1
        if is_urgent or now >= loop.due:
            self.guarded(self._take_reports)

    def _take_reports(self) -> None:
        while self._reports:
            report = self._reports.popleft()
            for event in map(Event._make, report.events):
                run = self.models.by_number.get(event.model)
                if event.is_update and run:
                    self._end_step(run, event, report)
                elif run or event.model == NO_MODEL:
                    (run or report.loop).losses.append(event)

    def _end_step(self, run: ScriptRun, update: Event, report: Report) -> None:
        losses = list(run.losses) or report.loop.take_losses(update.size)
        run.losses.clear()
        if losses:
            run.optimizer_id = update.optimizer
        elif run.optimizer_id not in (None, update.optimizer):
            return  # A second optimizer takes its share of the same gradient.
        if not run.has_begun:
            self._begin(run)
        run.add(Step(losses, update, report))

    def _begin(self, run: ScriptRun) -> None:
        self._end_freed()
        if len(self._live) >= MOST_LIVE:
            self._end(oldest := min(self._live, key=lambda each: each.last_active), None)
            logger.warning(
                "workbench: Only %d runs are followed at once, so the one in %s is closed.",
                *(MOST_LIVE, oldest.run and oldest.run.path),
            )
        if not self.has_begun:
            process_end.add(self.end)
        if lookout.orders.outside_on_cpu:
            self._script_rows[_ALL_ON_CPU.cause] = _ALL_ON_CPU
        self.has_begun, self._steps = True, 1
        try:
            run.begin(self._name, self._runs_dir, self._script_rows.values())
        except BaseException as error:
            run.end(error)
            raise
        self._live.append(run)

    def evaluated(self, loop: Loop) -> None:
        """The script's `mx.eval` has computed the figures of `loop` along with its own."""
        loop.evaluated_at = now = perf_counter()
        if loop.latest:
            loop.latest.ended, loop.latest = now, None
        if now >= loop.due:
            self.guarded(self._write)

    def _write(self, *, waits: bool = False) -> None:
        self.loops.here.due = perf_counter() + READ_SECONDS
        self._take_reports()
        for run in self._own():
            run.write_steps(waits=waits)
        self._end_freed()

    def _own(self) -> list[ScriptRun]:
        """Those of this thread, and of threads that have ended."""
        here = self.loops.here
        return [run for run in self._live if run.loop is here or not run.loop.thread.is_alive()]

    # Commands

    def between_steps(self, loop: Loop) -> None:
        """Called as a step begins, when the script is done with the last. It may wait or exit."""
        loop.has_stepped = False
        lookout.beat(self._steps + 1)
        is_wanted = self._is_stopping or perf_counter() >= loop.due
        for run in self._live:
            is_wanted = is_wanted or (run.loop is loop and run.has_command())
        if not is_wanted:
            return
        while self.guarded(self._serve):
            began = perf_counter()
            time.sleep(POLL_SECONDS)
            for run in self._own():
                run.log.leave_out(perf_counter() - began)
        if self._is_stopping:
            loop.has_stepped = True  # It comes again if the script swallows it.
            for run in self._own():
                self.guarded(run.save_weights)
                self.guarded(self._end, run, StopTraining())
            raise SystemExit(0)

    def _serve(self) -> bool:
        """Returns whether a run is paused."""
        self._write(waits=self._is_stopping or any(run.has_command() for run in self._own()))
        for run in (own := self._own()):
            run.listener.serve()
        if not self._is_stopping and any(run.is_stopping for run in own):
            self._is_stopping = True
            self._write(waits=True)
        return not self._is_stopping and any(run.is_paused for run in own)

    # Ends

    def _end_freed(self) -> None:
        for run in self.models.take_freed():
            self._end(run, None)

    def _end(self, run: ScriptRun, cause: BaseException | None) -> None:
        if run in self._live:
            self._live.remove(run)
            try:
                run.write_steps(waits=True)
            finally:
                run.end(cause)

    def end(self, cause: BaseException | None) -> None:
        self.guarded(self._take_reports)
        process_end.remove(self.end)
        if type(cause) is SystemExit:
            cause = WorkbenchError(f"The script exited with {cause.code!r}.")
        for run in list(self._live):
            try:
                self.guarded(
                    self._end, run, cause or (StopTraining() if self._is_stopping else None)
                )
            except (ValueError, RuntimeError) as error:
                logger.warning("workbench: The script's last step could not be computed: %s", error)
