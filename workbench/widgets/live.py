"""The panel of one run, which follows it while it trains here or in another process."""

import logging
import time

from workbench.records.plain import plain
from workbench.records.plan import Plan
from workbench.records.record import LIVE_STATUSES
from workbench.records.run import Run, controls_of, record_of
from workbench.widgets import state
from workbench.widgets.controller import Controller
from workbench.widgets.curves import Curves
from workbench.widgets.pacing import Pacer
from workbench.widgets.panel import Panel
from workbench.widgets.saved import run_summary
from workbench.widgets.state import State

logger = logging.getLogger("workbench")

POLL_SECONDS = 0.5
SAVE_SECONDS = 20

BLOCKED_HINT = (
    "This cell holds the kernel, so clicks cannot reach the run. For live controls use "
    "trainer.start(...) in place of fit, or await session.tick() in your own loop."
)
FOREIGN_HINT = "Another process is training this run. Only that process can control it."


class RunPanel(Controller):
    """Keeps a `Panel` up to date with a run."""

    def __init__(self, run: Run | None) -> None:
        self._curves: Curves | None = None
        self._status = ""
        self._has_failed = False
        self._plan: Plan | None = None
        self._attachments: dict[str, object] = {}
        self._profiles: list[State] = []
        self._saved: tuple[object, float] | None = None
        self._pacer = Pacer(self._update)
        self._watch(run)
        super().__init__(Panel("dashboard", **self._sections()))
        self._poll()

    def show(self) -> None:
        self._pacer.now()
        self.widget.show(*self._summary())
        self._saved = self._milestone(), time.monotonic()

    def _watch(self, run: Run | None) -> None:
        if self.run is not None:
            record_of(self.run).changed.disconnect(self._on_change)
        self.run, self._curves = run, None
        if run is not None:
            self._curves = Curves(record_of(run))
            record_of(run).changed.connect(self._on_change)

    def _on_change(self) -> None:
        if self.run is not None and record_of(self.run).status != self._status:
            self._pacer.now()
        else:
            self._pacer.request_for_step()

    def _poll(self) -> None:
        """Poll a run that another process is training, since it sends no signal to this one."""
        run = self.run
        if run and not controls_of(run) and run.status in LIVE_STATUSES and self._loop:
            self._loop.call_later(POLL_SECONDS, self._poll)

    def _update(self) -> None:
        try:
            self.widget.update(self._sections())
            self._save_if_due()
        except Exception:  # This runs inside the training loop, which must outlive any panel.
            if not self._has_failed:
                logger.exception("A panel could not be updated. The run is not affected.")
            self._has_failed = True

    def _sections(self) -> State:
        sections: State = {"controls": self._controls()}
        if (plan := self._current_plan()) is not self._plan:
            self._plan = plan
            sections["plan"] = plan and state.plan_state(plan)
        if self.run is None or self._curves is None:
            return sections
        record = record_of(self.run)
        self._status = record.status
        for name, content in record.attachments.items():
            if content is not self._attachments.get(name):
                self._attachments[name] = content
                sections |= self._result_sections(name, content)
        return sections | state.run_state(record, self._curves)

    def _result_sections(self, name: str, content: State) -> State:
        """A result replaces the last one. A profile is shown beside the one before it."""
        content = plain(content)
        if name == "profile" and [content] != self._profiles[-1:]:
            self._profiles = [*self._profiles[-1:], content]
            return {"profiles": self._profiles}
        return {name: content} if name in ("check", "autoplace") else {}

    def _current_plan(self) -> Plan | None:
        return record_of(self.run).plan if self.run else None

    def _controls(self) -> State:
        """Which controls can work now, and why the others cannot."""
        controls = controls_of(self.run) if self.run else None
        live = self.run is not None and record_of(self.run).live
        hint = ""
        if live and not (controls and controls.takes_clicks):
            hint = BLOCKED_HINT if controls else FOREIGN_HINT
        return {"has_buttons": controls is not None, "run": live and not hint, "hint": hint}

    def _summary(self) -> tuple[str, str]:
        assert self.run is not None
        return run_summary(record_of(self.run))

    def _milestone(self) -> object:
        return id(self.run), self._status

    def _save_if_due(self) -> None:
        if self._saved is None:
            return
        milestone, when = self._saved
        if milestone != self._milestone() or time.monotonic() > when + SAVE_SECONDS:
            self.widget.save(*self._summary())
            self._saved = self._milestone(), time.monotonic()

    def _refresh(self, results: State) -> None:
        for name, content in results.items():
            self.widget.update(self._result_sections(name, content))
        self._pacer.now()
