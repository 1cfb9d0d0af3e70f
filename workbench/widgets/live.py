"""The panel of one run, which follows it while it trains here or in another process."""

import logging
import time
import weakref

from workbench.records.plan import Plan
from workbench.records.record import LIVE_STATUSES
from workbench.records.run import Run, controls_of, record_of
from workbench.records.stamp import Stamp
from workbench.widgets import state
from workbench.widgets.controller import Controller
from workbench.widgets.curves import Curves
from workbench.widgets.health import Health
from workbench.widgets.pacing import Pacer
from workbench.widgets.panel import Panel
from workbench.widgets.samples import SampleViews
from workbench.widgets.saved import run_summary
from workbench.widgets.state import State

logger = logging.getLogger("workbench")

POLL_SECONDS, IDLE_POLL_SECONDS = 0.5, 2.0
SAVE_SECONDS = 20

BLOCKED_HINT = (
    "This cell holds the kernel, so clicks cannot reach the run. For live controls use "
    "trainer.start(...) in place of fit, or await session.tick() in your own loop."
)
FOREIGN_HINT = (
    "This run was opened from its folder. Only the trainer that is running it can control it."
)


class RunPanel(Controller):
    """Keeps a `Panel` up to date with a run."""

    def __init__(self, run: Run | None) -> None:
        self._curves: Curves | None = None
        self._samples: SampleViews | None = None
        self._health: Health | None = None
        self._status = ""
        self._has_failed = False
        self._plan: Plan | None = None
        self._inputs: list[object] = []
        self._against: object = None
        self._saved: tuple[object, float] | None = None
        self._pacer = Pacer(self._update)
        self._watch(run)
        super().__init__(Panel("dashboard", **self._sections()))
        self._serve_samples()
        self._poll()

    def show(self) -> None:
        self._pacer.now()
        self.widget.show(*self._summary())
        self._saved = self._milestone(), time.monotonic()
        if self.run is not None:
            record_of(self.run).is_on_show = True

    def _watch(self, run: Run | None) -> None:
        if self.run is not None:
            record_of(self.run).changed.disconnect(self._on_change)
        self.run, self._curves, self._samples, self._health = run, None, None, None
        if run is not None:
            self._curves = Curves(record_of(run))
            self._samples = SampleViews(record_of(run).media)
            self._health = Health(record_of(run))
            record_of(run).changed.connect(self._on_change)

    def _serve_samples(self) -> None:
        """Jupyter keeps a widget for good, so it may hold only samples that are on disk."""
        if self.run is None or self._samples is None:
            return
        if record_of(self.run).path:
            self.widget.samples_at = self._samples.at
        else:
            link = weakref.WeakMethod(self._samples.at)
            self.widget.samples_at = lambda moment: (at := link()) and at(moment)

    def _on_change(self) -> None:
        if self.run is not None and record_of(self.run).status != self._status:
            self._pacer.now()
        else:
            self._pacer.request_for_step()

    def _poll(self) -> None:
        """Poll a run that was opened from its folder, since its writer sends no signal here."""
        if self.run is None or controls_of(self.run) or self._loop is None:
            return
        if self.run.status in LIVE_STATUSES:
            self._loop.call_later(POLL_SECONDS, self._poll)
        else:  # It may be resumed, which is no reason to keep it in memory.
            poll = weakref.WeakMethod(self._poll)
            self._loop.call_later(IDLE_POLL_SECONDS, lambda: (alive := poll()) and alive())

    def _update(self) -> None:
        try:
            self._serve_samples()
            self.widget.update(self._sections())
            self._save_if_due()
        except Exception:  # This runs inside the training loop, which must outlive any panel.
            if not self._has_failed:
                logger.exception("A panel could not be updated. The run is not affected.")
            self._has_failed = True

    def _sections(self) -> State:
        sections: State = {"controls": self._controls()}
        sections["samples"] = self._samples and self._samples.state()
        sections["health"] = self._health and self._health.state()
        if (plan := self._current_plan()) is not self._plan:
            self._plan = plan
            sections["plan"] = plan and state.plan_state(plan)
        sections |= self._result_sections()
        if self.run is None or self._curves is None:
            return sections
        record = record_of(self.run)
        self._status = record.status
        return sections | state.run_state(record, self._curves)

    def _result_sections(self) -> State:
        """The results can be large, so they are converted only after a change."""
        results, present, followed = self._results()
        against = present.run_id, present.rules
        if (
            list(map(id, results.values())) == list(map(id, self._inputs))
            and against == self._against
        ):
            return {}
        self._inputs, self._against = list(results.values()), against
        return state.results_state(results, present, followed)

    def _results(self) -> tuple[dict[str, State], Stamp, list[str]]:
        """The arguments of `results_state`."""
        if self.run is None:
            return {}, Stamp(), []
        return record_of(self.run).attachments, state.present_of(record_of(self.run)), []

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
