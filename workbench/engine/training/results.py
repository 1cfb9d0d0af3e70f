"""A trainer's latest profile, check and automatic placement, taken in a cell or by a button."""

from dataclasses import replace
from typing import Any

from workbench.records.autoplacement import Autoplacement
from workbench.records.check import Check
from workbench.records.profile import Profile
from workbench.records.record import EARLIER_PROFILE, RunRecord

_NAMES = {Profile: "profile", Check: "check", Autoplacement: "autoplace"}
_PROFILES = (EARLIER_PROFILE, "profile")


class Results:
    """They are attached to the latest run, so its report has what the dashboard shows.

    Attributes:
        attachments: The results as plain JSON, by the names that `RunRecord.attachments` uses.
    """

    def __init__(self) -> None:
        self.attachments: dict[str, dict[str, Any]] = {}
        self.check: Check | None = None
        self._autoplacements: list[Autoplacement] = []
        self._record: RunRecord | None = None

    @property
    def to_undo(self) -> Autoplacement | None:
        """The automatic placement that is in force, which need not be the latest one tried."""
        return next((each for each in self._autoplacements if each.can_undo), None)

    @property
    def followed(self) -> list[str]:
        """The attachments that follow the placement, unlike those that came with a stored run."""
        return ["check"] * bool(self.check) + ["autoplace"] * bool(self._autoplacements)

    def add(self, result: Profile | Check | Autoplacement) -> None:
        name = _NAMES[type(result)]
        if isinstance(result, Check):
            self.check = result
        elif isinstance(result, Autoplacement):
            self._autoplacements = [*(a for a in self._autoplacements if a.changed), result]
        elif name in self.attachments:
            self._publish(EARLIER_PROFILE, self.attachments[name])
        self._publish(name, result.to_dict())

    def begin(self, record: RunRecord) -> None:
        """Go on with `record`, and take in the results that it was stored with."""
        if self.check and self.check.stamp and not self.check.stamp.run_id:
            # A check before training speaks for the first run, and for no later one.
            self.check.stamp = replace(self.check.stamp, run_id=record.id)
            self.attachments["check"] = self.check.to_dict()
        stored, own = record.attachments, self.attachments
        profiles = [stored[name] for name in _PROFILES if name in stored]
        profiles += [own[name] for name in _PROFILES if name in own and own[name] not in profiles]
        latest = dict(zip(reversed(_PROFILES), reversed(profiles), strict=False))
        self._record = record
        for name, content in (stored | own | latest).items():
            self._publish(name, content)

    def follow_placement(self) -> None:
        """Whether a cure or an automatic placement is in force depends on the present rules."""
        if self.check and self.check.applied != self.attachments["check"]["applied"]:
            self._publish("check", self.check.to_dict())
        for latest in self._autoplacements[-1:]:
            if latest.state != self.attachments["autoplace"]["state"]:
                self._publish("autoplace", latest.to_dict())

    def _publish(self, name: str, content: dict[str, Any]) -> None:
        self.attachments[name] = content
        if self._record:
            self._record.attach(name, content)
