"""Activation functions that pass no gradient, and the layer that feeds them."""

import math
from collections.abc import Iterator

import numpy as np

from workbench.engine.backend.calls import layer_name
from workbench.engine.findings.health.evidence import Evidence, Fault

# Over fewer rows than these, a unit that is only sparse looks dead.
_ROWS_FOR_ALL, _ROWS_FOR_MOST = 32, 128
_MOST, _FEWEST_UNITS = 0.95, 4
# Past these inputs, the slope of each is under a fiftieth of its steepest.
_FLAT_BEYOND = {"tanh": 2.65, "sigmoid": 5.3}
# A trained layer may saturate much. One that was given large weights need not saturate as much.
_NEARLY_ALL, _HALF, _SOME, _LARGE_WEIGHTS = 0.95, 0.5, 0.25, 4


def dead_relu(evidence: Evidence) -> Iterator[Fault]:
    for point, (_, _, activation, _) in evidence.points.items():
        moments, _, _, alive = evidence.signals[point]
        if activation != "relu" or alive is None or len(alive) < _FEWEST_UNITS:
            continue
        rows, dead = moments.count // len(alive), len(alive) - int(alive.sum())
        least = len(alive) * (_MOST if rows >= _ROWS_FOR_MOST else 1)
        if dead < least or not -math.inf < moments.mean < 0:  # One that starts at zero is meant to.
            continue
        if (layer := evidence.feeder_of(point)) is None or not evidence.may_be_blamed(layer):
            continue
        message = (
            f"The ReLU after {layer_name(layer)} is dead in {dead} of its {len(alive)} units: "
            "they are zero for every sample, and pass no gradient. Start that layer with a bias of "
            "zero, lower the learning rate, or use nn.LeakyReLU or nn.GELU."
        )
        # Units that are only just below zero often come back, as the layers before them change.
        is_deep = moments.mean < -1
        patience = max(2 if is_deep or evidence.is_first else 4, math.ceil(_ROWS_FOR_ALL / rows))
        yield Fault("dead-relu", layer, message, point, patience, needs_trouble=not is_deep)


def saturated(evidence: Evidence) -> Iterator[Fault]:
    for point, (_, _, activation, _) in evidence.points.items():
        # The model's own answer saturates when it is sure.
        if activation not in _FLAT_BEYOND or point not in evidence.hidden:
            continue
        values = evidence.signals[point].moments.sample
        share = float(np.mean(np.abs(values) > _FLAT_BEYOND[activation]))
        if share < _SOME or (layer := evidence.feeder_of(point)) is None:
            continue
        # A few rows may look random though they are learned, so they must be larger.
        least = _LARGE_WEIGHTS * (1 if evidence.rows(layer) >= 16 else 2)
        is_large = evidence.stands_out(layer) or (
            share >= _HALF
            and evidence.weight_gain(layer) >= least
            and not evidence.is_learned(layer)
        )
        # Learned units may work as switches. They are of no use if every sample sets them alike.
        are_switches = evidence.is_learned(layer) and 3 * evidence.variation(point) > evidence.rms(
            point
        )
        is_stuck = share >= _NEARLY_ALL and not are_switches
        if (is_large or is_stuck) and evidence.may_be_blamed(layer):
            message = (
                f"The {activation} after {layer_name(layer)} is saturated: {share:.0%} of its "
                f"inputs, which are about {evidence.rms(point):.3g} in size, lie where it is flat "
                "and passes almost no gradient. Start that layer with smaller weights, normalise "
                "its output, or lower the learning rate."
            )
            patience = 1 if is_large or (evidence.is_first and len(values) >= 64) else 3
            needs_trouble = not evidence.have_weights_leapt(layer)
            yield Fault("saturated", layer, message, point, patience, needs_trouble)
