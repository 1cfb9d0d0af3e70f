"""A trainer's latest profile, check and automatic placement, taken in a cell or by a button."""

from typing import Any

from workbench.records.autoplacement import IN_FORCE, Autoplacement
from workbench.records.check import Check
from workbench.records.profile import Profile
from workbench.records.record import EARLIER_PROFILE, RunRecord

_NAMES = {Profile: "profile", Check: "check", Autoplacement: "autoplace"}


class Results:
    """Each is attached to the latest run, or to the first run if it comes before that.

    Attributes:
        attachments: The results as plain JSON, by the names that `RunRecord.attachments` uses.
    """

    def __init__(self) -> None:
        self.attachments: dict[str, dict[str, Any]] = {}
        self.check: Check | None = None
        self._autoplacements: list[Autoplacement] = []
        self._records: dict[str, RunRecord | None] = {}

    @property
    def to_undo(self) -> Autoplacement | None:
        """The automatic placement that is in force, which need not be the latest one tried."""
        return next((each for each in self._autoplacements if each.state == IN_FORCE), None)

    def add(self, result: Profile | Check | Autoplacement, record: RunRecord | None) -> None:
        name = _NAMES[type(result)]
        if isinstance(result, Check):
            self.check = result
        elif isinstance(result, Autoplacement):
            self._autoplacements = [*(a for a in self._autoplacements if a.changed), result]
        elif name in self.attachments:
            self._records[EARLIER_PROFILE] = record
            self._publish(EARLIER_PROFILE, self.attachments[name])
        self._records[name] = record
        self._publish(name, result.to_dict())

    def begin(self, record: RunRecord) -> None:
        for name in [name for name, home in self._records.items() if home is None]:
            self._records[name] = record
            record.attach(name, self.attachments[name])

    def follow_placement(self) -> None:
        """Whether a cure or an automatic placement is in force depends on the present rules."""
        if self.check and self.check.applied != self.attachments["check"]["applied"]:
            self._publish("check", self.check.to_dict())
        for latest in self._autoplacements[-1:]:
            if latest.state != self.attachments["autoplace"]["state"]:
                self._publish("autoplace", latest.to_dict())

    def _publish(self, name: str, content: dict[str, Any]) -> None:
        self.attachments[name] = content
        if record := self._records[name]:
            record.attach(name, content)
