"""Activation functions that pass no gradient, and the layer that feeds them."""

import math

import numpy as np

from workbench.engine.backend.calls import layer_name
from workbench.engine.findings.health.evidence import Evidence, Fault

# Over fewer rows than these, a unit that is only sparse looks dead.
_ROWS_FOR_ALL, _ROWS_FOR_MOST = 32, 128
_MOST = 0.9
# The inputs past which each is within a hundredth of its range's end, or half of that for sigmoid.
_FLAT_BEYOND = {"tanh": 2.65, "sigmoid": 5.3}
# A trained layer may saturate much. One that was given large weights need not saturate as much.
_NEARLY_ALL, _AT_FIRST, _LARGE_WEIGHTS = 0.95, 0.5, 4


def dead_relu(evidence: Evidence) -> Fault | None:
    for point, (_, _, activation) in evidence.points.items():
        moments, _, _, alive = evidence.signals[point]
        if activation != "relu" or alive is None or not math.isfinite(moments.mean):
            continue
        rows, dead = moments.count // len(alive), len(alive) - int(alive.sum())
        if dead < len(alive) * (_MOST if rows >= _ROWS_FOR_MOST else 1) or not moments.low:
            continue
        if (layer := evidence.feeder_of(point)) is None or not evidence.may_be_blamed(layer):
            continue
        message = (
            f"The ReLU after {layer_name(layer)} is dead in {dead} of its {len(alive)} units: "
            "they are zero for every sample, and pass no gradient. Start that layer with a bias of "
            "zero, lower the learning rate, or use nn.LeakyReLU or nn.GELU."
        )
        return Fault("dead-relu", layer, message, max(2, math.ceil(_ROWS_FOR_ALL / rows)))
    return None


def saturated(evidence: Evidence) -> Fault | None:
    for point, (_, _, activation) in evidence.points.items():
        # The model's own answer saturates when it is sure.
        if activation not in _FLAT_BEYOND or point not in evidence.hidden:
            continue
        values = evidence.signals[point].moments.sample
        share = float(np.mean(np.abs(values) > _FLAT_BEYOND[activation]))
        if share < _AT_FIRST or (layer := evidence.feeder_of(point)) is None:
            continue
        is_large = evidence.is_fresh and (evidence.weight_gain(layer) or 0) >= _LARGE_WEIGHTS
        if (is_large or share >= _NEARLY_ALL) and evidence.may_be_blamed(layer):
            message = (
                f"The {activation} after {layer_name(layer)} is saturated: {share:.0%} of its "
                f"inputs, which are about {evidence.rms(point):.3g} in size, lie where it is flat "
                "and passes almost no gradient. Start that layer with smaller weights, normalise "
                "its output, or lower the learning rate."
            )
            return Fault(
                "saturated", layer, message, 1 if evidence.is_first and len(values) >= 64 else 3
            )
    return None
