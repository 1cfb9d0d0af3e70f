"""The placements that `wb.autoplace` tried, and the one that it kept."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from workbench.display import HasPanel
from workbench.records.plain import plain
from workbench.records.plan import Hardware
from workbench.records.profile import ms
from workbench.records.rows import Rows
from workbench.records.stamp import Rules, Stamp

BEFORE, ALL_GPU, ALL_CPU, PROPOSAL = "before", "all GPU", "all CPU", "proposal"
IN_FORCE, EDITED, UNDONE, REPLACED = "in force", "edited", "undone", "replaced"
REMOVED, ADOPTED, ABSENT = "removed", "adopted", "absent"

_CAVEATS = {
    EDITED: "The placement differs from the one that was timed, so these times may not hold.",
    UNDONE: "It has been undone.",
    REPLACED: "A later automatic placement has replaced it.",
    REMOVED: "Its rules have since been removed.",
    ADOPTED: "You have since made its rules your own, so there is nothing to undo.",
    ABSENT: "Its rules are not in the run's latest placement.",
}


@dataclass(frozen=True)
class Trial:
    """The whole step under one placement. `step_ms` is `None` if it could not run."""

    placement: str
    step_ms: float | None
    spread_ms: float | None
    kept: bool
    remark: str = ""


@dataclass(frozen=True)
class ChosenRule:
    """A rule that `wb.autoplace` made. The model itself has the path ""."""

    layers: str
    device: str


@dataclass(frozen=True)
class LayerCost:
    """A layer's own time on each device, and the device proposed. `None` is not measured."""

    layer: str
    gpu_ms: float | None
    cpu_ms: float | None
    device: str


@dataclass(frozen=True, repr=False)
class Autoplacement(HasPanel):
    """The result of `wb.autoplace`.

    Attributes:
        after_ms: The step under the placement that was kept; `before_ms` if nothing changed.
        rules: The rules that this call added. The user's own rules stand beside them.
        reason: Why nothing changed, or "" if something did.
        moved: The layers that changed device, each with the device that it went to.
        stamp: The run, step and batch that it came from, and the rules that it left.
    """

    hardware: Hardware
    before_ms: float
    after_ms: float
    rules: Rows[ChosenRule]
    trials: Rows[Trial]
    layers: Rows[LayerCost]
    crossing_ms: float
    reason: str
    take_back: Callable[[], object] = field(default=lambda: None, compare=False)
    moved: Rows[LayerCost] = field(default_factory=lambda: Rows(LayerCost))
    stamp: Stamp | None = None
    find_state: Callable[[], str] = field(default=lambda: IN_FORCE, compare=False)
    find_trainer: Callable[[], Any] = field(default=lambda: None, compare=False)

    @property
    def changed(self) -> bool:
        return not self.reason

    @property
    def state(self) -> str:
        """What has become of its rules, such as "in force". If nothing changed, it is ""."""
        return self.find_state() if self.changed else ""

    @property
    def can_undo(self) -> bool:
        return self.state in (IN_FORCE, EDITED)

    def undo(self) -> None:
        """Take this call's rules back. Rules that the user has added since are kept."""
        self.take_back()

    @property
    def summary(self) -> list[str]:
        if not self.changed:
            return [f"The placement is unchanged, at {ms(self.before_ms)} a step. {self.reason}"]
        name = next(trial.placement for trial in self.trials if trial.kept)
        return [
            f"Kept the placement {name!r}: a step went from {ms(self.before_ms)} to "
            f"{ms(self.after_ms)}, {1 - self.after_ms / self.before_ms:.0%} less.",
            *filter(None, [_CAVEATS.get(self.state)]),
        ]

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON."""
        fields = {k: v for k, v in vars(self).items() if k != "reason" and not callable(v)}
        fields |= {"state": self.state, "taken": str(self.stamp or "")}
        fields |= {"changed": self.changed, "summary": self.summary, "note": self.hardware.note}
        return plain(fields)

    def __repr__(self) -> str:
        rules = [f"{rule.layers or 'the model'} on {rule.device}" for rule in self.rules]
        added = [f"Rules: {', '.join(rules)}."] if rules else []
        return "\n".join([*self.summary, *added, str(self.stamp or ""), "", repr(self.trials)])


def stored_autoplacement_under(stored: dict[str, Any], rules: Rules) -> dict[str, Any]:
    """The result of `to_dict`, with the state that it has under `rules`."""
    if not stored["changed"]:
        return stored
    made = [rule | {"op": None} for rule in stored["rules"]]
    if rules == stored["stamp"]["rules"]:
        state = IN_FORCE
    else:
        state = EDITED if any(rule in rules for rule in made) else ABSENT
    summary = [stored["summary"][0], *filter(None, [_CAVEATS.get(state)])]
    return stored | {"state": state, "summary": summary}
