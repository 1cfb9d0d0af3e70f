"""The panels of a profile, a check and an automatic placement, each shown by itself."""

import weakref
from typing import Any

from workbench.records.autoplacement import Autoplacement
from workbench.records.check import Check
from workbench.records.plain import plain
from workbench.records.profile import Profile, ProfilePair
from workbench.widgets import state
from workbench.widgets.controller import Actions, Controller
from workbench.widgets.pacing import Pacer
from workbench.widgets.panel import Panel
from workbench.widgets.saved import text_html

# The panels whose button has not been pressed yet. Nothing else may be holding their result.
_waiting: set[Controller] = set()


class CheckPanel(Controller):
    def __init__(self, check: Check) -> None:
        super().__init__(Panel("check", hardware=state.hardware_state(check.hardware)))
        self._check = check
        self._refresh()

    def _actions(self) -> Actions:
        return {"apply": self._apply}

    def _apply(self) -> None:
        self._check.apply()
        self.widget.save(repr(self._check), text_html(repr(self._check)))

    def _refresh(self) -> None:
        check = self._check
        controls = {"place": True, "can_apply": check.can_apply}
        self.widget.update({"check": plain(check.to_dict()), "controls": controls})
        (_waiting.add if check.can_apply else _waiting.discard)(self)


class AutoplacePanel(Controller):
    def __init__(self, result: Autoplacement) -> None:
        hardware = state.hardware_state(result.hardware)
        super().__init__(Panel("autoplace", hardware=hardware, controls={"place": True}))
        self._result, self._undone = result, False
        self._refresh()

    def _actions(self) -> Actions:
        return {"undo": self._undo}

    def _undo(self) -> None:
        self._result.undo()
        self._undone = True

    def _refresh(self) -> None:
        self.widget.autoplace = state.autoplace_state(self._result, self._undone)
        (_waiting.add if self._result.changed and not self._undone else _waiting.discard)(self)


class ProfilePanel(Controller):
    """Its toggles work for as long as the profiled trainer exists."""

    def __init__(self, result: Profile | ProfilePair, trainer: Any) -> None:
        pair = result if isinstance(result, ProfilePair) else None
        profiles: list[Any] = [pair.before, pair.after] if pair else [result]
        simulated = [profile for profile in profiles if profile.hardware.simulated]
        widget = Panel(
            "profile",
            hardware=state.hardware_state((simulated or profiles)[-1].hardware),
            profiles=plain([profile.to_dict() for profile in profiles]),
            summary=pair and pair.summary,
        )
        super().__init__(widget)
        if trainer is not None:
            self._trainer = weakref.ref(trainer)
            self._pacer = Pacer(self._refresh)
            trainer._changed.connect(self._pacer.request)
            self._refresh()

    def _actions(self) -> Actions:
        return {"place": self._place}

    def _place(self, layer: str, op: str | None, device: str) -> None:
        if trainer := self._trainer():
            trainer.place(layer, device, op=op)

    def _refresh(self) -> None:
        if trainer := self._trainer():
            plan, rules = state.plan_state(trainer._outline()), state.rules_state(trainer.placement)
            self.widget.update({"plan": plan, "rules": rules, "controls": {"place": True}})
