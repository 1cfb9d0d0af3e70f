"""Updates that are far too large or too small for the weights that they change.

Only matrices are judged. A bias, like a matrix that starts at zero, has no size to go by.
"""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx

from workbench.engine.backend.calls import layer_name
from workbench.engine.findings.health.evidence import Evidence, Fault
from workbench.engine.findings.health.history import gain_of

_LEAST_GAIN = 0.1
# One update of the first size wipes a layer out. The second is too much if the loss shows it.
_HUGE, _LARGE = 10, 2
# Fine-tuning goes down to rates of about 5e-7.
_TINY, _TINY_RATE, _AT_A_TINY_RATE = 1e-6, 2e-7, 1e-4
_TINY_SHARE_OF_GRADIENT = 5e-6


class Matrix(NamedTuple):
    """A trained matrix.

    Attributes:
        ratio: The norm of its update, over its own.
        pull: The same for its gradient. It is NaN if that was not seen.
        growth: How many times larger it is than it began, and at least one.
    """

    layer: str
    ratio: float
    pull: float
    growth: float
    dtype: mx.Dtype


def _matrices(evidence: Evidence) -> Iterator[Matrix]:
    """Those that began with an ordinary size, in the order in which their layers run."""
    ran = [point.layer for a, point in evidence.points.items() if evidence.is_weighted(a)]
    for layer in dict.fromkeys([*ran, *evidence.weights]):
        for path, weight in evidence.matrices(layer).items():
            first = evidence.history.first_gains[path]
            if weight.update is not None and min(first, gain_of(weight)) >= _LEAST_GAIN:
                squares = weight.update, evidence.sample.gradients.get(path, math.nan)
                ratio, pull = (math.sqrt(square / weight.square) for square in squares)
                yield Matrix(layer, ratio, pull, max(gain_of(weight) / first, 1), weight.dtype)


def large_updates(evidence: Evidence) -> Iterator[Fault]:
    """They are held against the weights as those began, since they soon make them large too."""
    if sum(bool(evidence.matrices(layer)) for layer in evidence.weights) < 2:
        return  # A linear model may be right to leap to its solution.
    if not evidence.sample.gradients:
        return  # The optimizer was not seen, so the change may be that of many steps.
    ratios: dict[str, float] = {}
    for matrix in _matrices(evidence):
        ratios[matrix.layer] = max(ratios.get(matrix.layer, 0), matrix.ratio * matrix.growth)
    top, first_loss = max(ratios.values(), default=0), evidence.history.first_loss
    is_huge = top >= _HUGE * evidence.target_size
    if not (is_huge or evidence.loss > first_loss + abs(first_loss)):
        return
    large = [layer for layer, ratio in ratios.items() if ratio >= max(_LARGE, top / 30)]
    for layer in large:
        message = (
            f"The updates of {layer_name(layer)} are too large: one step changes its weights by "
            f"{ratios[layer]:.3g} times their first size{_too(len(large) - 1)}. A hundredth or "
            "less is usual. Lower the learning rate. Under SGD, clip_norm helps too."
        )
        yield Fault("large-updates", layer, message, patience=1 if is_huge else 3)


def unmoved_layers(evidence: Evidence) -> set[str]:
    """Those that learn, but whose updates are as nothing beside the largest."""
    matrices = list(_matrices(evidence))
    top = max((matrix.ratio for matrix in matrices), default=0)
    return {matrix.layer for matrix in matrices if 0 < matrix.ratio < top / 1000}


def is_runaway(evidence: Evidence) -> bool:
    """Whether updates outgrow weights that have blown up. No adaptive optimizer's can do that."""
    return bool(evidence.blown_up) and any(m.ratio > _LARGE for m in _matrices(evidence))


def small_updates(evidence: Evidence) -> Iterator[Fault]:
    """Where the optimizer is the cause. A small gradient may just mean that a layer has learned."""
    # Updates that 16 bits round away, or that move nothing at all, have findings of their own.
    matrices = [m for m in _matrices(evidence) if m.pull > 0 and m.dtype != mx.bfloat16]
    if not (moving := [matrix for matrix in matrices if matrix.ratio]):
        return
    usual = statistics.median(matrix.ratio for matrix in moving)
    pull = statistics.median(matrix.pull for matrix in moving)
    history = evidence.history
    # A decay ends with tiny updates, so they are judged as they would be at its peak.
    at_peak = usual * history.peak_rate / history.rate if history.rate else math.inf
    is_tiny_rate = history.peak_rate <= _TINY_RATE and at_peak < _AT_A_TINY_RATE
    if is_global := is_tiny_rate or at_peak < min(_TINY, _TINY_SHARE_OF_GRADIENT * pull):
        tiny = [] if history.is_warming_up else matrices
    else:  # A layer stands still, though its gradient is like the others'.
        tiny = [m for m in moving if m.ratio < min(_TINY, usual / 1000) and m.pull > pull / 30]
    layers = {matrix.layer: matrix.ratio for matrix in tiny}
    for layer, ratio in layers.items():
        message = (
            f"The updates of {layer_name(layer)} are too small to matter: one step changes its "
            f"weights by {ratio:.1g} of their size{_too(len(layers) - 1)}. About a thousandth is "
            f"usual. Raise {'the' if is_global else 'its'} learning rate, unless a warm-up will."
        )
        yield Fault("small-updates", layer, message, patience=3)


def _too(others: int) -> str:
    layers = "1 more layer" if others == 1 else f"{others} more layers"
    return f", and it is much the same in {layers}" if others else ""
