"""Follows the faults from one sample to the next, and tells a cause from its effects."""

import math
from dataclasses import dataclass

from workbench.engine.findings.health import activations, scale, updates
from workbench.engine.findings.health.evidence import Evidence, Fault
from workbench.engine.step.sample import Sample

# Each of these soon makes other layers unhealthy too, and can end in a loss that is not finite.
UPSETTING = ("unscaled-input", "exploding", "near-overflow", "large-updates")


@dataclass
class _Case:
    """A fault that every sample has shown `since` some step, at which the rate was `rate`."""

    fault: Fault
    since: int
    rate: float | None
    samples: int = 0

    @property
    def is_sure(self) -> bool:
        return self.samples >= self.fault.patience


class Diagnosis:
    """The health of one run.

    Args:
        is_fresh: Whether the run begins with an optimizer that has taken no step.
    """

    def __init__(self, is_fresh: bool) -> None:
        self._is_fresh, self._is_first = is_fresh, True
        self._has_blown_up = False
        self._cases: dict[tuple[str, str], _Case] = {}
        self._matrices: dict[str, updates.Matrix] = {}
        self._rate: float | None = None
        self._first_loss, self._best_loss = math.nan, math.inf

    @property
    def has_suspects(self) -> bool:
        """Whether the latest sample was the first to show a fault that more must confirm."""
        return any(case.samples == 1 and not case.is_sure for case in self._cases.values())

    def blame(self) -> tuple[Fault, int] | None:
        """The run has blown up. Gives the standing fault that explains it, and its first step.

        Until the loss has recovered, any new fault is taken for an effect.
        """
        self._has_blown_up = True
        return (case.fault, case.since) if (case := self._root()) else None

    def see(self, sample: Sample, loss: float, rate: float | None) -> list[Fault]:
        """The faults that stand at this sample."""
        if self._is_first:
            self._first_loss = loss
        self._best_loss = min(self._best_loss, loss)
        is_troubled = not loss < (self._first_loss + self._best_loss) / 2
        # What may be learned later on is a fault only if it has been there from the start.
        has_stood = any(
            code in ("vanishing", "saturated", "exploding", "unscaled-input")
            for code, _ in self._cases
        )
        is_fresh = self._is_fresh and (self._is_first or has_stood)
        evidence = Evidence(sample, self._is_first, is_fresh, is_troubled)
        matrices = updates.matrices_of(evidence)
        found = self._forward_faults(evidence)
        has_risen = bool(rate and self._rate is not None and rate > self._rate)
        large = updates.large_updates(evidence, matrices, self._matrices)
        if large and is_troubled and (not found or (has_risen and not self._cases)):
            found = [large]
        elif not found and not has_risen and (small := updates.small_updates(matrices, rate)):
            found = [small]
        self._has_blown_up &= is_troubled
        if self._has_blown_up:
            found = [fault for fault in found if fault[:2] in self._cases]
        self._follow(found, evidence, rate)
        self._matrices, self._rate, self._is_first = matrices, rate, False
        return [case.fault for case in self._cases.values() if case.is_sure]

    def _forward_faults(self, evidence: Evidence) -> list[Fault]:
        def standing_or_troubled(fault: Fault | None) -> Fault | None:
            return fault if fault and (evidence.is_troubled or fault[:2] in self._cases) else None

        unscaled, dead = scale.unscaled_input(evidence), activations.dead_relu(evidence)
        exploding = standing_or_troubled(scale.exploding(evidence))
        saturated = standing_or_troubled(activations.saturated(evidence))
        overflow = scale.near_overflow(evidence)
        if unscaled or overflow or (exploding and saturated and exploding.layer != saturated.layer):
            saturated = None
        if saturated or (exploding and overflow and exploding.layer == overflow.layer):
            exploding = None
        may_vanish = evidence.is_fresh and not (dead or saturated or unscaled)
        vanishing = scale.vanishing(evidence) if may_vanish else None
        return list(filter(None, (unscaled, exploding, overflow, saturated, dead, vanishing)))

    def _follow(self, found: list[Fault], evidence: Evidence, rate: float | None) -> None:
        cases, root = {}, self._root()
        if root and root.fault[:2] not in (fault[:2] for fault in found):
            root = root if found and _still_upsets(root, evidence, rate) else None
        for fault in found:
            case = self._cases.get(fault[:2]) or _Case(fault, evidence.sample.step, rate)
            if not (root and case.since > root.since):  # Otherwise it is only an effect.
                case.fault, case.samples = case.fault if case.is_sure else fault, case.samples + 1
                cases[fault[:2]] = case
        self._cases = ({root.fault[:2]: root} if root else {}) | cases

    def _root(self) -> _Case | None:
        sure = (c for c in self._cases.values() if c.is_sure and c.fault.code in UPSETTING)
        return min(sure, key=lambda case: case.since, default=None)


def _still_upsets(case: _Case, evidence: Evidence, rate: float | None) -> bool:
    """Whether a cause is still there, though its effects have come to hide it."""
    code, layer, *_ = case.fault
    if code == "large-updates":
        is_lowered = rate is not None and case.rate is not None and rate <= case.rate / 2
        return evidence.is_trained(layer) and not is_lowered
    return code != "unscaled-input" and scale.amplifies(evidence, layer)
