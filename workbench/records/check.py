"""Whether the two devices compute the same step, and where their results differ."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from workbench.display import HasPanel
from workbench.errors import WorkbenchError
from workbench.records.plain import plain
from workbench.records.plan import Hardware, device_label
from workbench.records.rows import Rows, counted
from workbench.records.stamp import Rules, Stamp

# Used in place of an op's name for the code in a layer that cannot be replayed op by op.
OWN_CODE = "*"
# Likewise, for the row that compares all of the step's gradients across the devices.
WHOLE_STEP = "(whole step)"

NAN_ON_BOTH = "It is NaN on both sides, so it could not be compared."

_MOST_FAULTS_PRINTED = 20


@dataclass(frozen=True)
class Compared:
    """The worst call of one op in one layer and phase.

    Attributes:
        error: The largest difference, as a share of the largest value.
        status: "agrees", "differs", "avoided" (it differs, and is kept off the wrong device),
            "imprecise" (a known loss of precision), or "skipped" (it could not be compared).
        device: The one at fault. `None` if they agree, or float64 could not decide.
        compiled: Whether this compares the compiled step with the uncompiled one.
    """

    layer: str
    op: str
    phase: str
    error: float | None
    tolerance: float | None
    status: str
    device: str | None = None
    compiled: bool = False
    source: str = ""
    note: str = ""

    @property
    def ok(self) -> bool:
        return self.status != "differs"

    @property
    def ratio(self) -> float:
        """The error in units of the tolerance, so that more than 1 is a disagreement."""
        if not self.error:
            return 0.0
        return self.error / self.tolerance if self.tolerance else math.inf

    @property
    def subject(self) -> str:
        """A phrase that names what was compared, for use in a sentence."""
        if self.op == WHOLE_STEP:
            return "the whole step"
        layer = {"": "the model", "*": "several layers"}.get(self.layer, f"layer {self.layer!r}")
        what = f"the code of {layer}" if self.op == OWN_CODE else f"{self.op} in {layer}"
        return f"{what}, once compiled" if self.compiled else what


@dataclass(frozen=True)
class CheckedLayer:
    """A layer's largest `ratio` in each phase, children excluded, or `None` if not compared."""

    layer: str
    forward: float | None
    backward: float | None
    status: str


class Cure(Protocol):
    """Changes and reads a trainer's placement for a check."""

    def move(self, faults: Sequence[Compared]) -> None: ...
    def holds(self, faults: Sequence[Compared]) -> bool: ...
    def rules(self, faults: Sequence[Compared]) -> Rules: ...


class Check(HasPanel):
    """The result of `wb.check`.

    Attributes:
        rows: One for each layer, op and phase, in the order that a step computes them.
        faults: The rows that differ. None inherits its error: both devices had the same inputs.
        reason: Why the step could not be compared, or "".
        stamp: The run, step and batch that it came from.
        find_trainer: Gives the trainer while it lives.
        find_present: Gives the stamp that a check would get now, likewise.
    """

    def __init__(
        self,
        rows: Iterable[Compared],
        hardware: Hardware,
        reason: str = "",
        cure: Cure | None = None,
        stamp: Stamp | None = None,
    ) -> None:
        self.rows = Rows(Compared, rows, hardware.note)
        self.faults = Rows(Compared, (row for row in self.rows if not row.ok), hardware.note)
        self.hardware = hardware
        self.reason = reason
        self.stamp = stamp
        self.find_trainer: Callable[[], Any] = lambda: None
        self.find_present: Callable[[], Stamp | None] = lambda: None
        self._cure, self._was_applied = cure, False

    @property
    def applied(self) -> bool:
        """Whether `apply` has been called, and its rules are still in force."""
        return self._was_applied and (self._cure is None or self._cure.holds(self._decided))

    @property
    def outdated(self) -> str:
        """Why it does not speak for the trainer as that is now, or ""."""
        present = self.find_present()
        return why_outdated(self.stamp, self.applied, present) if self.stamp and present else ""

    @property
    def _decided(self) -> list[Compared]:
        return [row for row in self.faults if row.device]

    @property
    def ok(self) -> bool | None:
        """Whether no fault remains. `None` if there is no second device, or the step gives NaN."""
        return None if self.reason and not self.faults else not self.faults

    @property
    def first(self) -> Compared | None:
        """The earliest fault in the step."""
        return self.faults[0] if self.faults else None

    @property
    def layers(self) -> Rows[CheckedLayer]:
        """The rows, summed up by layer."""
        by_layer: dict[str, list[Compared]] = {}
        for row in self.rows:
            by_layer.setdefault(row.layer, []).append(row)
        summaries = (_summary(layer, rows) for layer, rows in by_layer.items())
        return Rows(CheckedLayer, summaries, self.hardware.note)

    @property
    def can_apply(self) -> bool:
        """Whether `apply` has something left to move."""
        return bool(self._cure and not self.applied and self._decided)

    def apply(self) -> None:
        """Place each faulty part on the other device. Undecided ones stay where they are."""
        if not self._decided:
            return
        if self._cure is None:
            raise WorkbenchError(
                "This check was read from a stored run, so it has no trainer to change. "
                "Call wb.check(trainer).apply() instead."
            )
        self._was_applied = True
        self._cure.move(self._decided)

    @property
    def verdict(self) -> str:
        """The result in a few sentences."""
        if self.ok is None:
            what = "The step could not be compared" if self.rows else "Nothing was compared"
            return f"{what}. {self.reason}"
        if self.first is None:
            return self._agreement()
        sentences = [self._describe_fault(self.first), self.first.note]
        if others := len(self.faults) - 1:
            sentences.append(f"{counted(others, 'more fault')} found.")
        if self.applied:
            sentences.append("The faulty parts have been placed on the other device.")
        elif self.can_apply:
            sentences.append("apply() places the faulty parts on the other device.")
        return " ".join(filter(None, sentences))

    def _describe_fault(self, row: Compared) -> str:
        what = "gradient" if row.phase == "backward" else "value"
        where = row.subject + (f" ({row.source})" if row.source else "")
        size = f"off by {_percent(row.error)}, where {_percent(row.tolerance)} is allowed"
        if row.error == math.inf:
            size = "the shapes differ, or only one result is finite"
        if row.device is None:
            return f"The {what} of {where} differs: {size}. Which device is wrong is undecided."
        device = device_label(row.device, self.hardware)
        return f"The {device} computes a wrong {what} for {where}: {size}."

    def _agreement(self) -> str:
        def ops(status: str) -> int:
            rows = (row for row in self.rows if row.status == status)
            return len({(row.layer, row.op) for row in rows})

        gpu = device_label("gpu", self.hardware)
        sentence = f"The CPU and the {gpu} agree, forward and backward"
        if avoided := ops("avoided"):
            sentence += f", but for {counted(avoided, 'op')} already kept off the wrong device"
        if skipped := ops("skipped"):
            sentence += f". {counted(skipped, 'op')} could not be compared"
        if imprecise := [row for row in self.rows if row.status == "imprecise"]:
            worst = max(imprecise, key=lambda row: row.error or 0)
            sentence += (
                f". There is a known loss of precision in {counted(ops('imprecise'), 'op')}, of up "
                f"to {_percent(worst.error)} for {worst.subject}. {worst.note.rstrip('.')}"
            )
        return f"{sentence}."

    def to_pandas(self) -> Any:
        """The rows as a `pandas.DataFrame`."""
        return self.rows.to_pandas()

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON, in which an infinite figure is the string "inf"."""
        names = ("ok", "verdict", "reason", "applied", "hardware", "first", "rows", "layers")
        fields = {name: getattr(self, name) for name in names}
        fields |= {"stamp": self.stamp, "taken": str(self.stamp or "")}
        fields["cure"] = self._cure.rules(self._decided) if self._cure and self.applied else []
        return plain(fields, lambda text: str(float(text)))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Check":
        """Rebuild a check from the result of `to_dict`. It can be read, but not applied."""
        rows = msgspec.convert(stored["rows"], list[Compared], strict=False)
        check = cls(rows, msgspec.convert(stored["hardware"], Hardware), stored["reason"])
        check._was_applied = stored["applied"]
        check.stamp = msgspec.convert(stored.get("stamp"), Stamp | None)
        return check

    def __repr__(self) -> str:
        if self.ok is None:
            return self.verdict
        table = f"Each layer's error, where 1 is its tolerance:\n{self.layers}"
        if self.faults:
            table = repr(self.faults[:_MOST_FAULTS_PRINTED])
        return "\n".join(filter(None, [self.outdated, self.verdict, str(self.stamp or ""), table]))


def why_outdated(stamp: Stamp, applied: bool, present: Stamp) -> str:
    """Why a check does not speak for the run and the rules of `present`, or ""."""
    if stamp.run_id != present.run_id:
        return "This check is from an earlier run."
    if stamp.rules != present.rules and not applied:
        return "This check was taken under another placement."
    return ""


def stored_check_under(stored: dict[str, Any], rules: Rules) -> dict[str, Any]:
    """The result of `to_dict`, without its claim of a cure unless `rules` have that cure."""
    if not stored["applied"] or ("cure" in stored and all(r in rules for r in stored["cure"])):
        return stored
    return Check.from_dict(stored | {"applied": False}).to_dict()


def _summary(layer: str, rows: list[Compared]) -> CheckedLayer:
    compared = [row for row in rows if row.error is not None]
    forward, backward = (
        max((row.ratio for row in compared if row.phase == phase), default=None)
        for phase in ("forward", "backward")
    )
    statuses = {row.status for row in rows}
    status = next(
        s for s in ("differs", "avoided", "imprecise", "agrees", "skipped") if s in statuses
    )
    if status == "agrees" and any(row.note == NAN_ON_BOTH for row in rows):
        status = "skipped"
    return CheckedLayer(layer, forward, backward, status)


def _percent(share: float | None) -> str:
    percent = 100 * (share or 0.0)
    return f"{percent:,.0f}%" if 99.5 <= percent < 1e9 else f"{percent:.2g}%"
