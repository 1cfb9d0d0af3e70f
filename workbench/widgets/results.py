"""The panels of a profile, a check and an automatic placement, each shown by itself."""

from typing import Any

from workbench.commands import Commands
from workbench.engine.training.front import Front, log_of
from workbench.records.autoplacement import Autoplacement
from workbench.records.check import Check
from workbench.records.profile import Profile, ProfilePair
from workbench.widgets import state
from workbench.widgets.controller import Controller
from workbench.widgets.pacing import Pacer
from workbench.widgets.panel import Panel
from workbench.widgets.saved import text_html

# Keeps each panel alive until its Apply or Undo is pressed, since its widget holds it only weakly.
_waiting: set[Controller] = set()


class CheckPanel(Controller):
    def __init__(self, check: Check) -> None:
        hardware = state.hardware_state(check.hardware)
        super().__init__(Panel("check", hardware=hardware), Commands(check=check))
        self._check = check
        self._refresh({})

    def _refresh(self, results: dict[str, Any]) -> None:
        check = self._check
        controls = {"place": True, "can_apply": check.can_apply}
        self.widget.update({"check": check.to_dict(), "controls": controls})
        if results:
            self.widget.save(repr(check), text_html(repr(check)))
        (_waiting.add if check.can_apply else _waiting.discard)(self)


class AutoplacePanel(Controller):
    def __init__(self, result: Autoplacement) -> None:
        hardware = state.hardware_state(result.hardware)
        widget = Panel("autoplace", hardware=hardware, controls={"place": True})
        super().__init__(widget, Commands(autoplacement=result))
        self._refresh({"autoplace": result.to_dict() | {"undone": False}})

    def _refresh(self, results: dict[str, Any]) -> None:
        self.widget.update(results)
        waits = self.commands.autoplacement and self.commands.autoplacement.changed
        (_waiting.add if waits else _waiting.discard)(self)


class ProfilePanel(Controller):
    """A profile's panel. Its device toggles work for as long as the profiled trainer exists."""

    def __init__(self, result: Profile | ProfilePair) -> None:
        pair = result if isinstance(result, ProfilePair) else None
        profiles: list[Any] = [pair.before, pair.after] if pair else [result]
        simulated = [profile for profile in profiles if profile.hardware.simulated]
        widget = Panel(
            "profile",
            hardware=state.hardware_state((simulated or profiles)[-1].hardware),
            profiles=[profile.to_dict() for profile in profiles],
            summary=pair and pair.summary,
        )
        super().__init__(widget)
        self._find_trainer = profiles[-1].find_trainer
        if trainer := self.front:
            log_of(trainer).changed.connect(Pacer(lambda: self._refresh({})).request)
            self._refresh({})

    @property
    def front(self) -> Front | None:
        return self._find_trainer()

    def _refresh(self, results: dict[str, Any]) -> None:
        if trainer := self.front:
            plan = state.plan_state(log_of(trainer).placed.plan())
            rules = state.rules_state(trainer.placement)
            self.widget.update({"plan": plan, "rules": rules, "controls": {"place": True}})
