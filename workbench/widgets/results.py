"""The panels of a profile, a check and an automatic placement, each shown by itself.

The trainer's signal holds each of them, so they last as long as the trainer and follow it.
"""

from abc import abstractmethod
from typing import Any

from workbench.engine.training.front import Front, log_of
from workbench.records.autoplacement import Autoplacement
from workbench.records.check import Check
from workbench.records.profile import Profile, ProfilePair
from workbench.widgets import state
from workbench.widgets.controller import Controller
from workbench.widgets.pacing import Pacer
from workbench.widgets.panel import Panel
from workbench.widgets.saved import text_html
from workbench.widgets.state import State


class _ResultPanel(Controller):
    def __init__(self, result: Any, widget: Panel) -> None:
        super().__init__(widget)
        self._result, self._saved_text = result, ""
        if trainer := self.front:
            log_of(trainer).changed.connect(Pacer(self._refresh).request)
        self._refresh()

    @property
    def front(self) -> Front | None:
        return self._result.find_trainer()

    def _refresh(self) -> None:
        sections = self._sections()
        controls = {"place": self.front is not None} | sections.pop("controls", {})
        self.widget.update(sections | {"controls": controls})

    @abstractmethod
    def _sections(self) -> State:
        """The parts of the widget's state that follow the trainer."""

    def _save(self) -> None:
        if (text := repr(self._result)) != self._saved_text:
            self._saved_text = text
            self.widget.save(text, text_html(text))


class CheckPanel(_ResultPanel):
    def __init__(self, check: Check) -> None:
        super().__init__(check, Panel("check", hardware=state.hardware_state(check.hardware)))

    def _carry_out(self, command: dict[str, Any]) -> None:
        if command.get("action") == "apply":
            self._result.apply()

    def _sections(self) -> State:
        self._save()
        check = self._result.to_dict() | {"outdated": self._result.outdated}
        return {"check": check, "controls": {"can_apply": self._result.can_apply}}


class AutoplacePanel(_ResultPanel):
    def __init__(self, result: Autoplacement) -> None:
        super().__init__(result, Panel("autoplace", hardware=state.hardware_state(result.hardware)))

    def _carry_out(self, command: dict[str, Any]) -> None:
        if command.get("action") == "undo":
            self._result.undo()

    def _sections(self) -> State:
        self._save()
        controls = {"can_undo": self._result.can_undo}
        return {"autoplace": self._result.to_dict(), "controls": controls}


class ProfilePanel(_ResultPanel):
    """A profile's panel. Its device toggles work for as long as the profiled trainer exists."""

    def __init__(self, result: Profile | ProfilePair) -> None:
        pair = result if isinstance(result, ProfilePair) else None
        profiles: list[Any] = [pair.before, pair.after] if pair else [result]
        simulated = [profile for profile in profiles if profile.hardware.simulated]
        widget = Panel(
            "profile",
            hardware=state.hardware_state((simulated or profiles)[-1].hardware),
            **state.profiles_state([profile.to_dict() for profile in profiles]),
        )
        super().__init__(profiles[-1], widget)

    def _sections(self) -> State:
        if (trainer := self.front) is None:
            return {}
        plan = state.plan_state(log_of(trainer).placed.plan())
        return {"plan": plan, "rules": state.rules_state(trainer.placement)}
