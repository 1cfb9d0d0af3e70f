"""Updates that are far too large or too small for the weights that they change.

Only matrices are judged. A bias, like a matrix that starts at zero, has no size to go by.
"""

import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

import mlx.core as mx

from workbench.engine.backend.calls import layer_name
from workbench.engine.findings.health.evidence import Evidence, Fault, gain_of

_LEAST_GAIN = 0.1
# One update of the first size wipes a layer out. The second is too much only if it goes on.
_HUGE, _LARGE, _SETTLING_STEPS = 4, 0.5, 16
_TINY, _TINY_RATE = 1e-6, 1e-6
PATIENCE_FOR_SMALL = 5


class Matrix(NamedTuple):
    """The norms of a trained matrix, of its update and of its gradient."""

    layer: str
    norm: float
    update: float
    gradient: float
    is_rounded: bool


def matrices_of(evidence: Evidence) -> dict[str, Matrix]:
    """By path, those that have an ordinary size, in the order in which their layers run."""
    sample = evidence.sample
    ran = [visit.layer for visit in sample.main.flow.visits] if sample.main else []
    return {
        path: Matrix(
            layer,
            math.sqrt(weight.square),
            math.sqrt(weight.update),
            math.sqrt(sample.gradients[path]),
            weight.dtype == mx.bfloat16,
        )
        for layer in dict.fromkeys([*ran, *evidence.weights])
        for path, weight in evidence.matrices(layer).items()
        if weight.update is not None and path in sample.gradients and gain_of(weight) >= _LEAST_GAIN
    }


def large_updates(
    evidence: Evidence, matrices: Mapping[str, Matrix], earlier: Mapping[str, Matrix]
) -> Fault | None:
    """A leap that no sample saw has made the weights large, so their `earlier` norms count too."""
    if sum(bool(evidence.matrices(layer)) for layer in evidence.weights) < 2:
        return None  # A linear model may be right to leap to its solution.
    ratios = {
        path: m.update / min(m.norm, earlier.get(path, m).norm) for path, m in matrices.items()
    }
    is_huge = max(ratios.values(), default=0) >= _HUGE * evidence.target_size
    if not is_huge:
        ratios = {path: matrix.update / matrix.norm for path, matrix in matrices.items()}
    top = max(filter(math.isfinite, ratios.values()), default=0)
    if top < _LARGE or not (is_huge or evidence.sample.step >= _SETTLING_STEPS):
        return None
    large = [path for path, ratio in ratios.items() if ratio >= max(_LARGE, top / 10)]
    layer, others = matrices[large[0]].layer, len({matrices[path].layer for path in large}) - 1
    message = (
        f"The updates of {layer_name(layer)} are too large: one step changes its weights by "
        f"{ratios[large[0]]:.2g} times their size{_too(others)}. A hundredth or less is usual. "
        "Lower the learning rate, or set clip_norm."
    )
    return Fault("large-updates", layer, message, 1 if is_huge else 3)


def small_updates(matrices: Mapping[str, Matrix], rate: float | None) -> Fault | None:
    """Where the optimizer is the cause. A small gradient may just mean that a layer has learned."""
    moving = [m for m in matrices.values() if m.gradient > 0 and m.update > 0 and not m.is_rounded]
    tiny = [matrix for matrix in moving if matrix.update < _TINY * matrix.norm]
    if others := [matrix for matrix in moving if matrix.update >= _TINY * matrix.norm]:
        usual = statistics.median(m.update / m.norm for m in others)
        pull = statistics.median(m.gradient / m.norm for m in others)
        tiny = [
            m
            for m in tiny
            if m.update < 1e-3 * usual * m.norm and m.gradient > 0.03 * pull * m.norm
        ]
    elif rate is None or rate > _TINY_RATE:
        return None
    if not tiny:
        return None
    layer, ratio = tiny[0].layer, tiny[0].update / tiny[0].norm
    message = (
        f"The updates of {layer_name(layer)} are too small to matter: one step changes its weights "
        f"by {ratio:.1g} of their size{_too(len({m.layer for m in tiny}) - 1)}. About a thousandth "
        f"is usual. Raise {'its' if others else 'the'} learning rate."
    )
    return Fault("small-updates", layer, message, PATIENCE_FOR_SMALL)


def _too(others: int) -> str:
    layers = "1 more layer" if others == 1 else f"{others} more layers"
    return f", and it is much the same in {layers}" if others else ""
