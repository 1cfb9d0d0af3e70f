"""The dashboard of a trainer or a watched loop: its run, and the controls that act on its model."""

import math
import weakref
from typing import Any

from workbench.engine.parity import check
from workbench.engine.trainer import Trainer
from workbench.engine.training.placed_model import Bench
from workbench.errors import WorkbenchError
from workbench.profiler import autoplace, profile
from workbench.records.autoplacement import Autoplacement
from workbench.records.check import Check
from workbench.records.plain import plain
from workbench.records.plan import Plan
from workbench.records.run import Run
from workbench.widgets.controller import Actions
from workbench.widgets.live import RunPanel
from workbench.widgets.saved import rows_html
from workbench.widgets.state import State, autoplace_state, hardware_state, log_state, rules_state


class Dashboard(RunPanel):
    """A run's panel, with the toggles and buttons that need the model.

    Args:
        bench: The trainer or the session.
        run: Stay with this run, and give up the controls when a later one begins. By default the
            dashboard moves on to each new run.
    """

    def __init__(self, bench: Bench, run: Run | None = None) -> None:
        self._bench_link = weakref.ref(bench)
        self.stays = run is not None
        self._check: Check | None = None
        self._autoplacement: Autoplacement | None = None
        super().__init__(run or bench._run)
        bench._changed.connect(self._on_bench_change)

    @property
    def bench(self) -> Any:
        """The trainer or the session, for as long as this dashboard speaks for it."""
        bench = self._bench_link()
        return None if bench is None or (self.stays and bench._run is not self.run) else bench

    def _on_bench_change(self) -> None:
        bench = self._bench_link()
        if bench is None or bench._run is self.run:
            self._pacer.request()
            return
        if self.stays:
            bench._changed.disconnect(self._on_bench_change)
        else:
            self._watch(bench._run)
        self._pacer.now()

    def _current_plan(self) -> Plan | None:
        return self.bench._outline() if self.bench else super()._current_plan()

    def _sections(self) -> State:
        sections = super()._sections()
        if (bench := self.bench) is None:
            return sections | {"rules": None}
        if self.run is None:
            blank = bench._new_record(type(bench.model).__name__, {})
            sections |= {"title": blank.name, "hardware": hardware_state(blank.hardware)}
            sections |= log_state(bench.fallbacks, [], blank.settings)
        elif not self.stays:  # The model's own log also has what `evaluate` and `predict` met.
            record = self.run._record
            sections |= log_state(bench.fallbacks, record.findings, record.settings)
        return sections | {"rules": rules_state(bench.placement)}

    def _controls(self) -> State:
        controls = super()._controls()
        if (bench := self.bench) is None:
            return controls
        return controls | {
            "has_buttons": True,
            "place": not controls["hint"],
            "measures": isinstance(bench, Trainer),
            "can_apply": isinstance(bench, Trainer),
            "learning_rate": _learning_rate(getattr(bench, "optimizer", None)),
        }

    def _summary(self) -> tuple[str, str]:
        if self.run is not None or self.bench is None:
            return super()._summary()
        layers = self.bench._outline().layers
        return f"No run has begun.\n{layers[:50]}", rows_html(layers)

    def _actions(self) -> Actions:
        if self.bench is None:
            return super()._actions()
        return super()._actions() | {
            "place": self._place,
            "learning_rate": self._set_learning_rate,
            "profile": self._profile,
            "autoplace": self._autoplace,
            "undo": self._undo,
            "check": self._run_check,
            "apply": self._apply,
        }

    def _place(self, layer: str, op: str | None, device: str) -> None:
        self.bench.place(layer, device, op=op)

    def _profile(self) -> None:
        self.widget.update(self._result_sections("profile", profile(self.bench).to_dict()))

    def _autoplace(self) -> None:
        self._autoplacement = autoplace(self.bench)
        self.widget.autoplace = autoplace_state(self._autoplacement, undone=False)

    def _undo(self) -> None:
        if result := self._autoplacement:
            result.undo()
            self._autoplacement, self.widget.autoplace = None, autoplace_state(result, undone=True)

    def _run_check(self) -> None:
        self._check = check(self.bench)
        self.widget.update(self._result_sections("check", self._check.to_dict()))

    def _apply(self) -> None:
        result = self._check
        if result is None or plain(result.to_dict()) != self.widget.check:
            result = check(self.bench)  # The one on show came from a cell, as figures only.
        result.apply()
        self.widget.update(self._result_sections("check", result.to_dict()))

    def _set_learning_rate(self, value: str) -> None:
        try:
            rate = float(value)
        except ValueError:
            rate = math.nan
        if not 0 <= rate < 1e38:
            raise WorkbenchError(
                f"{value!r} is not a learning rate. Type a number that is 0 or more, "
                "such as 0.001 or 1e-3."
            )
        self.bench.optimizer.learning_rate = rate


def _learning_rate(optimizer: Any) -> float | None:
    try:
        return float(optimizer.learning_rate)
    except (AttributeError, KeyError):
        return None
