"""The runs of a script: turns its events into their steps, and obeys their commands."""

import dataclasses
import itertools
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from time import perf_counter
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from workbench.engine.adoption.events import NO_MODEL, Event
from workbench.engine.adoption.script_run import MOST_LOSSES, ScriptRun
from workbench.engine.adoption.steps import Step, is_told_once
from workbench.engine.backend.hooks import Patch, layer_patches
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


class _Unread(threading.local):
    """What one thread has built since it last called `mx.eval`, and its losses of no model."""

    def __init__(self) -> None:
        self.arrays: deque[mx.array] = deque(maxlen=MOST_LOSSES)
        self.steps: deque[Step] = deque(maxlen=MOST_LOSSES)
        self.losses: deque[Event] = deque(maxlen=MOST_LOSSES)
        self.has_stepped, self.due = False, 0.0
        self.by_hand: ScriptRun | None = None
        self.differentiated: ScriptRun | None = None


class Runs:
    """The methods that the hooks call are to go through `guarded`.

    Args:
        install: Puts patches in place until the script ends.

    Attributes:
        version: Changes with any model's rules, when each compiled function must be traced anew.
    """

    def __init__(self, name: str, runs_dir: Path, install: Callable[[list[Patch]], object]) -> None:
        self._name, self._runs_dir, self._install = name, runs_dir, install
        self.version, self.has_begun, self.unread = 0, False, _Unread()
        self._runs: dict[int, ScriptRun] = {}
        self._live: list[ScriptRun] = []
        self._owners: dict[int, ScriptRun] = {}
        self._numbers, self._steps = itertools.count(), 0
        self._hooked: set[type] = set()
        self._script_rows: dict[Cause, Fallback] = {}
        self._faults: set[str] = set()
        self._is_stopping = False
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

    # Models

    def owner_of(self, module: object) -> ScriptRun | None:
        """The latest of the models that have `module` for a layer."""
        run = self._owners.get(id(module))
        return run if run and run.has_layer(module) else None

    def adopt(self, model: nn.Module) -> ScriptRun:
        known = (run for run in self._runs.values() if run.model is model)
        if run := next(known, None):
            return run
        self._end_freed()
        run = ScriptRun(model, next(self._numbers))
        self._runs[run.number], rules = run, run.placed.routing.placement.rules

        def follow() -> None:
            nonlocal rules
            placement = run.placed.routing.placement
            if placement.rules != rules:
                rules, self.version, run.traces_wanted = placement.rules, self.version + 1, 1
            for module in placement.layers.by_path.values():
                if self.owner_of(module) is None:
                    self._owners[id(module)] = run
                if type(module) not in self._hooked:
                    self._hooked.add(type(module))
                    self._install(layer_patches(type(module)))

        self._owners |= dict.fromkeys(map(id, model.modules()), run)
        run.placed.changed.connect(follow)
        follow()
        return run

    def updated(self, model: object) -> ScriptRun | None:
        """The run of an update of `model`, which may be a part of one or a mere tree of weights."""
        if not isinstance(model, nn.Module):
            return self.unread.differentiated
        if (latest := self.unread.differentiated) and latest.has_layer(model):
            return latest
        return self.owner_of(model) or self.adopt(model)

    def note_row(self, run: ScriptRun | None, row: Fallback) -> None:
        """A fallback outside the models belongs to every run."""
        known = [each.cause for each in run.rows] if run else self._script_rows
        if row.cause in known:
            return
        row = dataclasses.replace(row, remedy=row.remedy.partition(" To make that a rule")[0])
        logger.warning("Fallback: %s", describe_fallback(row))
        if run:
            run.rows.append(row)
            run.traces_wanted = max(run.traces_wanted, 1)
        else:
            self._script_rows[row.cause] = row
        for each in [run] if run else self._live:
            each.note_row(row)

    # Steps

    def receive(self, events: Iterable[Event]) -> None:
        unread = self.unread
        for event in events:
            run = self._runs.get(event.model)
            unread.arrays.extend(event.figures.values())
            if event.is_update and run:
                self._end_step(run, event)
            elif run or event.model == NO_MODEL:
                (run or unread).losses.append(event)

    def _end_step(self, run: ScriptRun, update: Event) -> None:
        unread = self.unread
        unread.by_hand = None if run.losses else run
        losses = list(run.losses or unread.losses)
        run.losses.clear()
        unread.losses.clear()
        if run.has_loss and not losses:  # A second optimizer takes its share of the same gradient.
            return
        if run.run is None:
            self._begin(run)
        self._steps += 1
        unread.has_stepped = True
        if run.log.live:
            run.add(step := Step(losses, update))
            unread.steps.append(step)

    def _begin(self, run: ScriptRun) -> None:
        if len(self._live) >= MOST_LIVE:
            self._end(oldest := min(self._live, key=lambda each: each.last_active), None)
            logger.warning(
                "workbench: Only %d runs are followed at once, so the one in %s is closed.",
                *(MOST_LIVE, oldest.run and oldest.run.path),
            )
        if not self.has_begun:
            process_end.add(self.end)
        self.has_begun, self._steps = True, 0
        try:
            run.begin(self._name, self._runs_dir, self._script_rows.values())
        except BaseException as error:
            run.end(error)
            raise
        self._live.append(run)

    def evaluated(self) -> None:
        """The script's `mx.eval` has computed this thread's figures along with its own."""
        steps, now = self.unread.steps, perf_counter()
        if steps:
            steps[-1].ended = now
        while steps:
            steps.pop().is_computed = True
        if now >= self.unread.due:
            self._write()

    def _write(self, *, waits: bool = False) -> None:
        self.unread.due = perf_counter() + READ_SECONDS
        for run in self._own():
            run.write_steps(waits=waits)
        self._end_freed()

    def _own(self) -> list[ScriptRun]:
        """Those of this thread, and of threads that have ended."""
        here = threading.current_thread()
        return [run for run in self._live if run.thread is here or not run.thread.is_alive()]

    # Commands

    def between_steps(self) -> None:
        """Called as a step begins, when the script is done with the last. It may wait or exit."""
        self.unread.has_stepped = False
        while self.guarded(self._serve):
            began = perf_counter()
            time.sleep(POLL_SECONDS)
            for run in self._own():
                run.log.leave_out(perf_counter() - began)
        if self._is_stopping:
            self.unread.has_stepped = True  # It comes again if the script swallows it.
            for run in self._own():
                self.guarded(run.save_weights)
                self.guarded(self._end, run, StopTraining())
            raise SystemExit(0)

    def _serve(self) -> bool:
        """Returns whether a run is paused."""
        lookout.beat(self._steps + 1)
        own = self._own()
        if self._is_stopping or any(run.listener.has_news() for run in own):
            self._write(waits=True)
            for run in self._own():
                run.listener.serve()
        elif perf_counter() >= self.unread.due:
            self._write()
        if not self._is_stopping and any(run.is_stopping for run in own):
            self._is_stopping = True
            self._write(waits=True)
        return not self._is_stopping and any(r.run and r.run.status == "paused" for r in own)

    # Ends

    def _end_freed(self) -> None:
        for run in [run for run in self._runs.values() if run.model is None]:
            del self._runs[run.number]
            self._owners = {key: owner for key, owner in self._owners.items() if owner is not run}
            self._end(run, None)

    def _end(self, run: ScriptRun, cause: BaseException | None) -> None:
        if run in self._live:
            self._live.remove(run)
            try:
                run.write_steps(waits=True)
            finally:
                run.end(cause)

    def end(self, cause: BaseException | None) -> None:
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
