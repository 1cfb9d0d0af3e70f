"""The dashboard of a trainer or a watched loop: its run, and the controls that act on its model."""

import weakref

from IPython import get_ipython

from workbench.commands import obstacles
from workbench.engine.step.rates import learning_rate_of
from workbench.engine.trainer import Trainer
from workbench.engine.training import live_runs
from workbench.engine.training.front import Front, log_of
from workbench.records.plan import Plan
from workbench.records.run import Run, record_of
from workbench.records.stamp import Stamp
from workbench.widgets import state
from workbench.widgets.live import RunPanel
from workbench.widgets.saved import rows_html
from workbench.widgets.state import State


class Dashboard(RunPanel):
    """A run's panel, with the toggles and buttons that need the model.

    Args:
        front: The trainer or the session.
        run: Stay with this run, and give up the controls when a later one begins. By default the
            dashboard moves on to each new run.
    """

    def __init__(self, front: Front, run: Run | None = None) -> None:
        self._front = weakref.ref(front)
        self.stays = run is not None
        super().__init__(run or front.run)
        log_of(front).changed.connect(self._on_model_change)
        refresh = weakref.WeakMethod(self._pacer.request)

        def on_other_runs() -> None:
            if request := refresh():
                request()
            else:
                live_runs.changed.disconnect(on_other_runs)

        live_runs.changed.connect(on_other_runs)
        _after_each_cell(weakref.WeakMethod(self._notice_freezing))

    @property
    def front(self) -> Front | None:
        """The trainer or the session, or `None` once this dashboard no longer controls it."""
        front = self._front()
        return None if front is None or (self.stays and front.run is not self.run) else front

    def _notice_freezing(self) -> None:
        """A cell may have frozen a layer, and a trainer that is not running would not look."""
        if front := self.front:
            log_of(front).placed.notice_freezing()

    def _on_model_change(self) -> None:
        front = self._front()
        if front is None or front.run is self.run:
            self._pacer.request()
            return
        if self.stays:
            log_of(front).changed.disconnect(self._on_model_change)
        else:
            self._watch(front.run)
        self._pacer.now()

    def _current_plan(self) -> Plan | None:
        return log_of(self.front).placed.plan() if self.front else super()._current_plan()

    def _sections(self) -> State:
        sections = super()._sections()
        if (front := self.front) is None:
            return sections | {"rules": None, "recompute_rules": None, "others": []}
        if self.run is None:
            blank = log_of(front).blank_record()
            sections |= {"title": blank.name, "hardware": state.hardware_state(blank.hardware)}
            sections |= state.log_state([], [], blank.settings, front.fallbacks)
        else:
            record, log = record_of(self.run), log_of(front)
            findings = [row for row in record.findings if row not in log.outdated_findings()]
            rows = record.fallbacks.rows()
            sections |= state.log_state(rows, findings, record.settings, log.fallbacks_since_run())
        others = [run for run in live_runs.by_id().values() if run is not self.run]
        placement = front.placement
        return sections | {
            "rules": state.rules_state(placement),
            "recompute_rules": state.recompute_rules_state(placement),
            "others": state.others_state(others),
        }

    def _results(self) -> tuple[dict[str, State], Stamp, list[str]]:
        if self.front is None:
            return super()._results()
        log = log_of(self.front)
        return log.results.attachments, log.stamp(), log.results.followed

    def _controls(self) -> State:
        controls = super()._controls()
        if (front := self.front) is None:
            return controls
        trainer = front if isinstance(front, Trainer) else None
        check = log_of(front).results.check
        return controls | {
            "has_buttons": True,
            "place": not controls["hint"],
            "measures": bool(trainer),
            "recomputes": bool(trainer),
            "freezes": bool(trainer),
            "obstacles": obstacles(trainer) if trainer else {},
            "can_apply": bool(check and check.can_apply),
            "can_undo": log_of(front).results.to_undo is not None,
            "learning_rate": trainer and learning_rate_of(trainer.optimizer),
        }

    def _summary(self) -> tuple[str, str]:
        if self.run is not None or self.front is None:
            return super()._summary()
        layers = log_of(self.front).placed.plan().layers
        return f"No run has begun.\n{layers[:50]}", rows_html(layers)


def _after_each_cell(method: weakref.WeakMethod) -> None:
    """Call `method` for as long as its object lives."""

    if (shell := get_ipython()) is None:
        return

    def call(result: object) -> None:
        if alive := method():
            alive()
        else:
            shell.events.unregister("post_run_cell", call)

    shell.events.register("post_run_cell", call)
