"""The panel of one run, which follows it while it trains here or in another process."""

import asyncio
import logging
import time
import weakref
from typing import Any

from workbench.records.run import Run, record_of
from workbench.widgets.controller import Controller
from workbench.widgets.pacing import Pacer
from workbench.widgets.panel import Panel
from workbench.widgets.saved import run_summary
from workbench.widgets.sections import RunSections

logger = logging.getLogger("workbench")

ANSWER_POLL_SECONDS, POLL_SECONDS, IDLE_POLL_SECONDS = 0.1, 0.5, 2.0
SAVE_SECONDS = 20


class RunPanel(RunSections, Controller):
    """Keeps a `Panel` up to date with a run."""

    def __init__(self, run: Run | None) -> None:
        self._has_failed = False
        self._saved: tuple[object, float] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._pacer = Pacer(self._update)
        RunSections.__init__(self, run)
        self._status = self._standing()
        Controller.__init__(self, Panel("dashboard", **self._sections()))
        self._serve_samples()
        if self._remote:
            self._poll()

    def show(self) -> None:
        self._pacer.now()
        self.widget.show(*self._summary())
        self._saved = self._milestone(), time.monotonic()
        if self.run is not None:
            record_of(self.run).is_on_show = True

    def _watch(self, run: Run | None) -> None:
        if self._record:
            self._record.changed.disconnect(self._on_change)
        super()._watch(run)
        if self._record:
            self._record.changed.connect(self._on_change)

    def _serve_samples(self) -> None:
        """Jupyter keeps a widget for good, so it may hold only samples that are on disk."""
        if self._record is None or self._samples is None:
            return
        if self._record.path:
            self.widget.samples_at = self._samples.at
        else:
            link = weakref.WeakMethod(self._samples.at)
            self.widget.samples_at = lambda moment: (at := link()) and at(moment)

    def _standing(self) -> object:
        """What is shown at once when it changes."""
        record = self._record
        return record and (id(record), record.status, record.notice)

    def _on_change(self) -> None:
        if self._record and self._record.successor:
            return  # The next poll moves on to it.
        if self._standing() != self._status:
            self._pacer.now()
        else:
            self._pacer.request_for_step()

    def _carry_out(self, command: dict[str, Any]) -> None:
        if self._remote is None:
            super()._carry_out(command)
            return
        self._remote.send(command)
        self._poll_later()

    def _poll(self) -> None:
        """Poll a run that was opened from its folder, since its writer sends no signal here."""
        try:
            answers = self._catch_up()
            if errors := list(filter(None, answers)):
                self.widget.notify("\n".join(errors), "bad")
            if answers or self._standing() != self._status:
                self._pacer.now()
            elif self._controls() != self.widget.controls:
                self._pacer.request()
            elif self._output and self._output.state() != self.widget.output:
                self._pacer.request_for_step()
        finally:
            self._poll_later()

    def _poll_later(self) -> None:
        if self._remote is None or self._record is None or self._loop is None:
            return
        if self._timer:
            self._timer.cancel()
        if self._remote.is_waiting:
            self._timer = self._loop.call_later(ANSWER_POLL_SECONDS, self._poll)
        elif self._record.live:
            self._timer = self._loop.call_later(POLL_SECONDS, self._poll)
        else:  # It may be resumed, which is no reason to keep it in memory.
            poll = weakref.WeakMethod(self._poll)
            self._timer = self._loop.call_later(
                IDLE_POLL_SECONDS, lambda: (alive := poll()) and alive()
            )

    def _update(self) -> None:
        try:
            self._status = self._standing()
            self._serve_samples()
            self.widget.update(self._sections())
            self._save_if_due()
        except Exception:  # This runs inside the training loop, which must outlive any panel.
            if not self._has_failed:
                logger.exception("A panel could not be updated. The run is not affected.")
            self._has_failed = True

    def _summary(self) -> tuple[str, str]:
        assert self.run is not None
        return run_summary(record_of(self.run))

    def _milestone(self) -> object:
        """A run that has ended has no later update to carry what is logged to it."""
        if self.run is None or (record := record_of(self.run)).live:
            return id(self.run), self._status
        logged = sum(points.changes for points in record.logged.values())
        return id(self.run), self._status, logged, record.media.changes

    def _save_if_due(self) -> None:
        if self._saved is None:
            return
        milestone, when = self._saved
        # A young run changes most, so its view is renewed sooner.
        seconds = record_of(self.run).seconds if self.run else SAVE_SECONDS
        is_due = time.monotonic() > when + min(1 + seconds / 4, SAVE_SECONDS)
        if milestone != self._milestone() or is_due:
            self.widget.save(*self._summary())
            self._saved = self._milestone(), time.monotonic()

    def _refresh(self) -> None:
        self._pacer.now()
