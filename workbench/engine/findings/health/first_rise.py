"""Finds the layer whose figures rose first in a run that has blown up."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from workbench.engine.backend.calls import layer_name
from workbench.engine.findings.health.evidence import Fault
from workbench.engine.placement.layers import lineage
from workbench.records.layer_stats import Reading
from workbench.records.logs import Finding

_LEAST_RISE = 5
_LEAST_START = 0.01  # A layer that began near zero was meant to grow.


def traced_back(finding: Finding, culprit: Fault | None, readings: Sequence[Reading]) -> Finding:
    """`finding`, put down to the first layer at fault if one can be named.

    Args:
        culprit: The fault that the diagnosis blames.
        readings: They begin with the last at which the loss was calm.
    """
    if not (cause := (culprit.layer, culprit.message) if culprit else _first_rise(readings)):
        return finding
    layer, story = cause
    message = f"{finding.message} The trouble began in {layer_name(layer)}. {story}"
    return dataclasses.replace(finding, layer=layer, message=message)


def _first_rise(readings: Sequence[Reading]) -> tuple[str, str] | None:
    for before, reading in itertools.pairwise(readings):
        # Weights come first, since one layer's weights raise the outputs of all that follow.
        if rises := _rises(readings[0], reading, "weight_norm"):
            if len(rises) > 1 and reading.step > before.step + 1:
                return None  # No sample saw which of them was first.
            layer, what = max(rises, key=rises.__getitem__), "the norm of its weights"
        elif rises := _rises(readings[0], reading, "output_std"):
            layer, what = next(iter(rises)), "the spread of its outputs"
        else:
            continue
        steps = f"From step {readings[0].step} to {reading.step}"
        return layer, f"{steps}, {what} grew {rises[layer]:.3g} times."
    return None


def _rises(calm: Reading, reading: Reading, figure: str) -> dict[str, float]:
    """The factor for each innermost layer in which the figure has risen, in their order."""
    start, now = calm.column(figure), reading.column(figure)
    known = [layer for layer, value in now.items() if not math.isnan(value)]
    parents = {above for layer in known for above in lineage(layer)[:-1]}
    return {
        layer: now[layer] / start[layer]
        for layer in known
        if layer not in parents
        and now[layer] >= _LEAST_RISE * start.get(layer, 0) > _LEAST_RISE * _LEAST_START
    }
