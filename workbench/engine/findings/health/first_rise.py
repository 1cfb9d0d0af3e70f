"""Finds the layer whose figures rose first in a run that has blown up."""

import dataclasses
import math
from collections.abc import Sequence

from workbench.engine.backend.calls import layer_name
from workbench.engine.findings.health.evidence import Fault
from workbench.engine.placement.layers import lineage
from workbench.records.layer_stats import Reading
from workbench.records.logs import Finding

_LEAST_RISE = 3
_NAMES = {"weight_norm": "the norm of its weights", "output_std": "the spread of its outputs"}


def traced_back(
    finding: Finding, cause: tuple[Fault, int] | None, readings: Sequence[Reading]
) -> Finding:
    """`finding`, put down to the first layer at fault.

    Args:
        cause: A fault that the diagnosis has found, and the step since which it stands.
        readings: They begin with the last at which the loss was calm.
    """
    earlier = [reading for reading in readings if not cause or reading.step < cause[1]]
    if rise := _first_rise(earlier):
        layer, story = rise
    elif cause:
        layer, story = cause[0].layer, cause[0].message
    else:
        return finding
    message = f"{finding.message} The trouble began in {layer_name(layer)}. {story}"
    return dataclasses.replace(finding, layer=layer, message=message)


def _first_rise(readings: Sequence[Reading]) -> tuple[str, str] | None:
    for reading in readings[1:]:
        # Weights come first, since one layer's weights raise the outputs of all that follow.
        for figure, name in _NAMES.items():
            calm, now = readings[0].column(figure), reading.column(figure)
            parents = {
                above
                for layer in now
                for above in lineage(layer)[:-1]
                if not math.isnan(now[layer])
            }
            rises = {
                layer: value / calm[layer]
                for layer, value in now.items()
                # A layer that began near zero was meant to grow.
                if calm.get(layer, 0) > 1e-2
                and layer not in parents
                and value >= _LEAST_RISE * calm[layer]
            }
            if rises:
                top = max(filter(math.isfinite, rises.values()), default=_LEAST_RISE)
                least = top / 2 if figure == "weight_norm" else _LEAST_RISE
                layer = next(layer for layer, rise in rises.items() if rise >= least)
                return layer, (
                    f"From step {readings[0].step} to {reading.step}, {name} rose from "
                    f"{calm[layer]:.3g} to {now[layer]:.3g}."
                )
    return None
