"""A signal that fades with depth, and the first layer that weakens it.

It goes by how much the samples of a batch differ, since a bias keeps an output large that tells
nothing.
"""

import itertools
import math
import operator
from collections.abc import Iterator

from workbench.engine.backend.calls import layer_name
from workbench.engine.findings.health.evidence import Evidence, Fault, Link

# The least that a sound start leaves of a signal: in a layer, in a table, and in a pooling.
_USUAL_GAIN, _USUAL_ENTRY, _USUAL_POOLING = 0.4, 0.02, 0.005
_FAINT = 3e-3
# A start is broken if one matrix, or all the layers together, keep less than this of what is usual.
_WEAK, _BROKEN = 0.02, 1e-4
# Of a signal that depth alone shrinks, less than these shares are lost and low.
_LOST, _LOW = 1e-7, 1e-2
# Adam soon heals a start that is only small, and in the end one that is only deep.
_STEPS_TO_HEAL, _STEPS_TO_HEAL_DEPTH = 15, 100


def vanishing(evidence: Evidence) -> Iterator[Fault]:
    faint = [point for point in evidence.inputs if evidence.variation(point) < _FAINT]
    causes = [(cause, point) for point in faint if (cause := _cause(evidence, point))]
    if not causes:
        return
    (layer, steps), point = min(causes, key=lambda pair: pair[0][1])
    reaches_the_end = faint[-1] == next(reversed(evidence.inputs))
    if evidence.may_be_blamed(layer) and (reaches_the_end or not steps):
        message = (
            f"The signal vanishes from {layer_name(layer)} on: where it reaches "
            f"{layer_name(evidence.inputs[point])}, the samples of a batch differ by only "
            f"{evidence.variation(point):.2g}. Give the layers between larger weights to start "
            "with, as nn.init.he_normal does, or add normalisation or residual connections. If it "
            "faded in training, lower the learning rate."
        )
        has_leapt = evidence.have_weights_leapt(layer)
        patience = 1 if evidence.is_first or has_leapt else 3
        yield Fault("vanishing", layer, message, point, patience, not has_leapt, steps)


def _cause(evidence: Evidence, point: int) -> tuple[str, int] | None:
    """The first layer that has made `point` faint, and the steps in which that may yet heal."""
    links = list(evidence.way_to(point, evidence.variation))
    shares = [_share_kept(evidence, link) for link in links]
    if not links or 0 in shares or any(_began_at_zero(evidence, link) for link in links):
        return None
    totals = list(itertools.accumulate(shares, operator.mul))
    if min(totals) < _WEAK:
        shares = shares[: totals.index(min(totals)) + 1]
        weak = [(k, s) for k, s in zip(links, shares, strict=False) if s * s <= min(shares)]
        is_one = any(share < _WEAK and _is_transform(evidence, link) for link, share in weak)
        return weak[-1][0].layer, 0 if is_one or min(totals) < _BROKEN else _STEPS_TO_HEAL
    weighted = [link for link in links if evidence.is_product(link.point)]
    if len(weighted) < 3:
        return None
    top = max(weighted, key=lambda link: evidence.variation(link.source))
    left, start = evidence.variation(point), evidence.variation(top.source)
    if not 0 < left < _LOW * start:
        return None
    return top.layer, 0 if left < _LOST * start else _STEPS_TO_HEAL_DEPTH


def _is_transform(evidence: Evidence, link: Link) -> bool:
    """A table may be meant to start tiny, as a hash grid does."""
    is_table = evidence.matrices(link.layer) and not evidence.is_product(link.point)
    return evidence.is_weighted(link.point) and not is_table


def _began_at_zero(evidence: Evidence, link: Link) -> bool:
    """Such a layer is meant to pass little at first."""
    firsts = map(evidence.history.first_gains.get, evidence.matrices(link.layer))
    return evidence.is_weighted(link.point) and 0 in firsts


def _share_kept(evidence: Evidence, link: Link) -> float:
    """What the link leaves of the signal, against the least that is usual."""
    after, before = evidence.variation(link.point), evidence.variation(link.source)
    if link.source is None:  # A table may well give every sample the same rows.
        return evidence.rms(link.point) / _USUAL_ENTRY
    if not before or not math.isfinite(before):
        return 1.0
    if not evidence.is_product(link.point):
        return after / before if after > before else min(after / before / _USUAL_POOLING, 1)
    if not after:  # Beside a bias, a tiny signal is rounded away altogether.
        return min(evidence.weight_gain(link.layer) / _USUAL_GAIN, 1)
    return after / before / _USUAL_GAIN
