"""Follows the faults from one sample to the next, and tells a cause from its effects."""

from dataclasses import dataclass

from workbench.engine.findings.health import activations, scale, updates, vanishing
from workbench.engine.findings.health.evidence import Evidence, Fault
from workbench.engine.findings.health.history import HUGE_WEIGHTS, History
from workbench.engine.step.sample import Sample

# Where two rules find fault with one point, the earlier says it better.
_RULES = (
    scale.unscaled_input,
    scale.near_overflow,
    activations.dead_relu,
    activations.saturated,
    scale.exploding,
    vanishing.vanishing,
    updates.large_updates,
    updates.small_updates,
)
_LARGE_VALUES = ("unscaled-input", "near-overflow", "exploding")
# Each of these soon makes other layers unhealthy too, and can end in a loss that is not finite.
_UPSETTING = (*_LARGE_VALUES, "large-updates")
_FROZEN = "That layer is frozen, so training cannot change it until you unfreeze it."


@dataclass
class _Case:
    """A fault that `began` at that step and learning `rate`, and has stood for so many `samples`.

    Attributes:
        is_damage: Whether another fault brought it on.
        is_by_rate: Whether a raised rate did, so that no other fault can have.
    """

    fault: Fault
    began: int
    rate: float
    is_damage: bool
    is_by_rate: bool
    samples: int = 1
    steps: int = 0

    @property
    def is_sure(self) -> bool:
        return self.samples >= self.fault.patience and self.steps >= self.fault.steps

    @property
    def upsets(self) -> bool:
        return self.fault.code in _UPSETTING and not self.is_damage

    def hides(self, later: "_Case") -> bool:
        if (later.is_by_rate and not self.is_by_rate) or self.steps < self.fault.steps:
            return False
        return self.upsets or not later.upsets or self.fault.layer == later.fault.layer

    def lingers(self, evidence: Evidence, codes: set[str]) -> bool:
        """Whether it is still there, though the damage that it did hides it from its rule.

        Args:
            codes: Those of the faults that the rules have found.
        """
        code, layer = self.fault.key
        if not (self.upsets and self.is_sure):
            return False
        if code == "large-updates":
            is_lowered = 2 * (evidence.history.rate or 0) <= self.rate
            shows = evidence.is_troubled or evidence.weight_gain(layer) >= HUGE_WEIGHTS
            return shows and evidence.is_trained(layer) and not is_lowered
        # Of several layers that amplify, one batch may blame the first and the next the second.
        shares_in_it = code in codes and evidence.weight_gain(layer) > 1
        return code == "exploding" and (shares_in_it or scale.still_amplifies(evidence, layer))


class Diagnosis:
    """The health of one run.

    Faults are in the order in which they appeared, and then in that of the pass. One that an
    earlier one could explain is hidden until that is cured. One that appears while the run is upset
    is damage, and is never reported. A run stays upset until its loss has recovered.

    Args:
        is_fresh: Whether the run begins with an optimizer that has taken no step.
    """

    def __init__(self, is_fresh: bool) -> None:
        self.history = History(is_fresh)
        self._cases: list[_Case] = []
        self._is_upset = False
        self._upset_by: Fault | None = None

    @property
    def has_suspects(self) -> bool:
        """Whether the latest sample was the first to show a fault that more must confirm."""
        return any(case.samples == 1 < case.fault.patience for case in self._causes())

    def see(self, sample: Sample, loss: float) -> list[Fault]:
        """The faults that stand at this sample."""
        self.history.see_matrices(sample)
        evidence = Evidence(sample, loss, self.history)
        found = _faults(evidence)
        codes = {code for code, _ in found}
        self._cases = [c for c in self._cases if c.fault.key in found or c.lingers(evidence, codes)]
        for case in self._cases:
            latest = found.pop(case.fault.key, case.fault)
            case.fault, case.samples = case.fault if case.is_sure else latest, case.samples + 1
            case.steps = sample.step - case.began
        self._is_upset &= evidence.is_troubled
        self._is_upset |= any(case.upsets and case.is_sure for case in self._cases)
        for fault in found.values():
            if evidence.is_troubled or not fault.needs_trouble:
                self._open(fault, evidence)
        self.history.end_sample(sample.step, loss, evidence.gains)
        faults = [case.fault for case in self._causes() if case.is_sure]
        earlier = self._upset_by if self._is_upset else None
        self._upset_by = next((fault for fault in faults if fault.code in _UPSETTING), earlier)
        return faults

    def culprit(self) -> Fault | None:
        """The loss has blown up. Gives the fault that explains it; whatever follows is damage."""
        self._is_upset = bool(self.history.step)
        for case in self._cases:
            case.is_damage |= not case.is_sure
        suspects = sorted((c for c in self._cases if c.upsets), key=lambda c: not c.is_by_rate)
        # The damage may have hidden the fault, though the run has never recovered from it.
        return suspects[0].fault if suspects else self._upset_by

    def _open(self, fault: Fault, evidence: Evidence) -> None:
        is_by_rate = fault.code == "large-updates" and self.history.is_rate_raised
        is_damage = not is_by_rate and self._is_damage(fault, evidence)
        case = _Case(fault, evidence.sample.step, self.history.rate or 0, is_damage, is_by_rate)
        self._cases.append(case)
        self._is_upset |= case.upsets and case.is_sure

    def _is_damage(self, fault: Fault, evidence: Evidence) -> bool:
        """It is also taken for that if its cause may have come and gone between two samples."""
        if fault.code == "large-updates":
            # The layers of one sample stand in for each other, in case the first is frozen.
            for case in self._cases:
                if case.samples == 1 and case.fault.code == fault.code:
                    return case.is_damage
            return self._is_upset or (
                not evidence.follows_a_sample and updates.is_runaway(evidence)
            )
        if evidence.sample.step == 1:  # No update has had the chance to do any.
            return False
        if self._is_upset:
            return True
        others = evidence.blown_up - {fault.layer}
        return bool(others) and fault.layer not in updates.unmoved_layers(evidence)

    def _causes(self) -> list[_Case]:
        cases = [case for case in self._cases if not case.is_damage]
        return [c for n, c in enumerate(cases) if not any(e.hides(c) for e in cases[:n])]


def _faults(evidence: Evidence) -> dict[tuple[str, str], Fault]:
    """All that the rules find, with the likeliest cause first."""
    faults = [fault for rule in _RULES for fault in rule(evidence)]
    places = {point: place for place, point in enumerate(evidence.points)}
    faults.sort(key=lambda fault: places.get(fault.point or 0, len(places)))
    if evidence.sample.step > 1 and any(fault.code == "large-updates" for fault in faults):
        # They have made the outputs what they are, but not in a layer that they hardly touch.
        unmoved = set() if evidence.history.is_rate_raised else updates.unmoved_layers(evidence)
        unmoved &= {fault.layer for fault in faults if fault.code in _LARGE_VALUES}
        faults.sort(key=lambda f: 1 if f.code == "large-updates" else 2 * (f.layer not in unmoved))
    found: dict[tuple[str, str], Fault] = {}
    for fault in faults:
        if evidence.is_frozen(fault.layer):
            fault = fault._replace(message=f"{fault.message} {_FROZEN}")
        found.setdefault(fault.key, fault)
    return found
