"""What the panels' controls do. A command and its result are plain JSON.

Example:
    >>> Commands().carry_out({"action": "place", "layer": "head", "device": "cpu"}, front=trainer)
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from workbench.engine.parity import check
from workbench.errors import WorkbenchError
from workbench.profiler import autoplace, profile
from workbench.records.autoplacement import Autoplacement
from workbench.records.check import Check
from workbench.records.run import Run, record_of


@dataclass
class Commands:
    """Carries out one panel's commands, and keeps the results that Apply and Undo act on."""

    check: Check | None = None
    autoplacement: Autoplacement | None = None

    def carry_out(
        self, command: Mapping[str, Any], run: Run | None = None, front: Any = None
    ) -> dict[str, Any]:
        """Apply `command` to a run, or to a trainer or session. Returns any new result by name.

        A click can arrive after the end of what it was for, and then it does nothing.
        """
        match command:
            case {"action": "pause" | "resume" | "stop" as action} if run:
                getattr(run, action)()
            case {"action": "place", "layer": layer, "device": device} if front:
                front.place(layer, device, op=command.get("op"))
            case {"action": "learning_rate", "value": text} if front:
                front.optimizer.learning_rate = _parse_rate(text)
            case {"action": "profile"} if front:
                return {"profile": profile(front).to_dict()}
            case {"action": "autoplace"} if front:
                self.autoplacement = autoplace(front)
                return {"autoplace": self.autoplacement.to_dict() | {"undone": False}}
            case {"action": "undo"} if self.autoplacement and (front or not run):
                result, self.autoplacement = self.autoplacement, None
                result.undo()
                return {"autoplace": result.to_dict() | {"undone": True}}
            case {"action": "check"} if front:
                self.check = check(front)
                return {"check": self.check.to_dict()}
            case {"action": "apply"} if front or (self.check and not run):
                stored = record_of(run).attachments.get("check") if run else None
                if self.check is None or stored not in (None, self.check.to_dict()):
                    self.check = check(front)  # The one on show came from a cell, as figures only.
                self.check.apply()
                return {"check": self.check.to_dict()}
        return {}


def _parse_rate(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < 1e38:
            return float(text)
    raise WorkbenchError(
        f"{text!r} is not a learning rate. Type a number that is 0 or more, such as 0.001 or 1e-3."
    )
