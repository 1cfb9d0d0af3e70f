"""The state of one run's dashboard, wherever it is drawn: in a notebook, or on the board."""

from workbench.records.plan import Plan
from workbench.records.record import RunRecord
from workbench.records.run import Run, controls_of, record_of
from workbench.records.stamp import Stamp
from workbench.widgets import state
from workbench.widgets.curves import Curves
from workbench.widgets.health import Health
from workbench.widgets.output import OutputTail
from workbench.widgets.remote import RemoteControls
from workbench.widgets.samples import SampleViews
from workbench.widgets.state import State

BLOCKED_HINT = (
    "This cell holds the kernel, so clicks cannot reach the run. For live controls use "
    "trainer.start(...) in place of fit, or await session.tick() in your own loop."
)


class RunSections:
    """Turns a run into sections. A large one that has not changed since the last is left out."""

    def __init__(self, run: Run | None) -> None:
        self._record: RunRecord | None = None
        self._plan: Plan | None = None
        self._inputs: list[object] = []
        self._against: object = None
        self._watch(run)

    def _watch(self, run: Run | None) -> None:
        # A `Run` moves on to its record's successor by itself, so the one on show is kept here.
        self.run, self._record = run, (record := record_of(run) if run else None)
        self._curves = Curves(record) if record else None
        self._samples = SampleViews(record.media) if record else None
        self._health = Health(record) if record else None
        self._remote = RemoteControls(record) if record and record.remote else None
        self._output = OutputTail(record.path) if record and record.remote and record.path else None

    def _catch_up(self) -> list[str]:
        """Read the folder of a run from elsewhere. Gives the answers to commands that have come."""
        if self.run is None or self._record is None or self._remote is None:
            return []
        answers = self._remote.collect()  # First, so that their effects are read too.
        _ = self.run.status
        if record_of(self.run) is not self._record:
            answers += self._remote.collect()
            self._watch(self.run)
        return answers

    def _sections(self) -> State:
        sections: State = {"controls": self._controls()}
        sections["samples"] = self._samples and self._samples.state()
        sections["health"] = self._health and self._health.state()
        sections["output"] = self._output and self._output.state()
        if (plan := self._current_plan()) is not self._plan:
            self._plan = plan
            sections["plan"] = plan and state.plan_state(plan)
        sections |= self._result_sections()
        if (record := self._record) is None or self._curves is None:
            return sections
        if self._remote:
            placement = record.placements[-1].placement if record.placements else None
            placement = placement if record.live else None  # The rules are there to be changed.
            sections["rules"] = placement and state.rules_state(placement)
            sections["recompute_rules"] = placement and state.recompute_rules_state(placement)
        return sections | state.run_state(record, self._curves)

    def _result_sections(self) -> State:
        """The results can be large, so they are converted only after a change."""
        results, present, followed = self._results()
        against = present.run_id, present.rules, followed
        if (
            list(map(id, results.values())) == list(map(id, self._inputs))
            and against == self._against
        ):
            return {}
        self._inputs, self._against = list(results.values()), against
        return state.results_state(results, present, followed)

    def _results(self) -> tuple[dict[str, State], Stamp, list[str]]:
        """The arguments of `results_state`."""
        if self._record is None:
            return {}, Stamp(), []
        offers = self._remote.offers if self._remote else None
        followed = offers.followed if offers else []
        return self._record.attachments, state.present_of(self._record), followed

    def _current_plan(self) -> Plan | None:
        return self._record.plan if self._record else None

    def _controls(self) -> State:
        """Which controls can work now, and why the others cannot."""
        if self._remote:
            return self._remote.state()
        controls = controls_of(self.run) if self.run else None
        live = controls is not None and self._record is not None and self._record.live
        hint = BLOCKED_HINT if live and controls and not controls.takes_clicks else ""
        return {"has_buttons": controls is not None, "run": live and not hint, "hint": hint}
