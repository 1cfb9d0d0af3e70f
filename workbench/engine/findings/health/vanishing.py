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
# A faint signal is a fault if layers have shrunk it that much more than is usual, or it is lost.
_FAINT, _SHRINKAGE, _LOST = 3e-3, 0.02, 1e-7


def vanishing(evidence: Evidence) -> Iterator[Fault]:
    for point, taker in evidence.inputs.items():
        left = evidence.variation(point)
        if not left < _FAINT or (layer := _weakener(evidence, point)) is None:
            continue
        has_leapt = evidence.have_weights_leapt(layer)
        if evidence.may_be_blamed(layer):
            message = (
                f"The signal vanishes from {layer_name(layer)} on: where it reaches "
                f"{layer_name(taker)}, the samples of a batch differ by only {left:.2g}. Give the "
                "layers between larger weights to start with, as nn.init.he_normal does, or add "
                "normalisation or residual connections."
            )
            patience = 1 if evidence.is_first or has_leapt else 3
            yield Fault("vanishing", layer, message, point, patience, needs_trouble=not has_leapt)
        return  # All that follows is faint for the same reason.


def _weakener(evidence: Evidence, point: int) -> str | None:
    """The first layer on the way to `point` that has made it faint, if that is a fault."""
    links = list(evidence.way_to(point, evidence.variation))
    shares = [_share_kept(evidence, link) for link in links]
    if not links or 0 in shares:  # A layer that starts at zero is meant to.
        return None
    totals = list(itertools.accumulate(shares, operator.mul))
    if min(totals) < _SHRINKAGE:
        shares = shares[: totals.index(min(totals)) + 1]
        return [k for k, s in zip(links, shares, strict=False) if s * s <= min(shares)][-1].layer
    weighted = (link for link in links if link.layer in evidence.weights)
    top = max(weighted, key=lambda link: evidence.variation(link.source), default=links[0])
    return (
        top.layer
        if 0 < evidence.variation(point) < _LOST * evidence.variation(top.source)
        else None
    )


def _share_kept(evidence: Evidence, link: Link) -> float:
    """What the link leaves of the signal, against the least that is usual."""
    after, before = evidence.variation(link.point), evidence.variation(link.source)
    if link.source is None:  # A table may well give every sample the same rows.
        return evidence.rms(link.point) / _USUAL_ENTRY
    if not before or not math.isfinite(before):
        return 1.0
    if not evidence.matrices(link.layer):
        return after / before if after > before else min(after / before / _USUAL_POOLING, 1)
    if not after:  # Beside a bias, a tiny signal is rounded away altogether.
        return min(evidence.weight_gain(link.layer) / _USUAL_GAIN, 1)
    return after / before / _USUAL_GAIN
