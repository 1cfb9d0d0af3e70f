"""From a sample's sums to a row of figures for each layer."""

import math
from collections.abc import Mapping

import numpy as np

from workbench.engine.backend.moments import Moments
from workbench.engine.placement.layers import Layers, lineage
from workbench.engine.step.sample import Sample
from workbench.records.layer_stats import BINS, FIGURES, Reading


@np.errstate(all="ignore")
def reading_of(sample: Sample, faults: Mapping[str, str], earlier: tuple[str, ...]) -> Reading:
    """Layers that were not seen to run keep their `earlier` order, or else that of the model."""
    layers = sample.routing.placement.layers
    sums = _sums_by_layer(sample, layers)
    ran = [visit.layer for visit in sample.main.flow.visits] if sample.main else earlier
    paths = (above for path in (*ran, *layers.by_path) for above in lineage(path))
    shown = {above for path in (*sums, *sample.outputs) for above in lineage(path)}
    order = tuple(path for path in dict.fromkeys(paths) if path in shown and path in layers.by_path)
    figures = np.full((len(order), len(FIGURES)), np.nan, np.float32)
    ranges = np.full((len(order), 2), np.nan, np.float32)
    histograms = np.zeros((len(order), BINS), np.uint8)
    for row, path in enumerate(order):
        if path in sums:
            gradient, weight, update = map(math.sqrt, sums[path])
            figures[row, :3] = gradient, weight, update / weight if weight else math.nan
        if output := next(
            filter(None, map(sample.outputs.get, (path, *layers.aliases(path)))), None
        ):
            figures[row, 3:] = output.mean, output.std, output.zeros / output.count
            ranges[row], histograms[row] = (output.low, output.high), _histogram(output)
    return Reading(
        sample.step, earlier if order == earlier else order, figures, ranges, histograms, faults
    )


def _sums_by_layer(sample: Sample, layers: Layers) -> dict[str, list[float]]:
    """The squared gradient, weights and update of each layer and its children."""
    # MLX lists a shared layer's parameters under each path, and gives one of those the gradient.
    distinct: dict[tuple[int, str], list[str]] = {}
    for path in sample.weights:
        owner = layers.owner_of(path)
        key = id(layers.by_path[owner]), path.removeprefix(owner)
        distinct.setdefault(key, []).append(path)
    sums: dict[str, list[float]] = {}
    for paths in distinct.values():
        weights = [sample.weights[path] for path in paths]
        gradients = [sample.gradients[path] for path in paths if path in sample.gradients]
        update = max(weight.update or 0.0 for weight in weights)
        for layer in {above for path in paths for above in lineage(layers.owner_of(path))}:
            total = sums.setdefault(layer, [math.nan, 0.0, 0.0])
            if gradients:
                total[0] = sum(gradients, 0.0 if math.isnan(total[0]) else total[0])
            total[1:] = total[1] + weights[0].square, total[2] + update
    return sums


def _histogram(output: Moments) -> np.ndarray:
    if not math.isfinite(width := output.high - output.low):
        return np.zeros(BINS)
    places = (output.sample - output.low) / width if width else np.full(1, 0.5)
    counts = np.bincount((places * BINS).astype(int).clip(0, BINS - 1), minlength=BINS)
    return np.ceil(counts * (255 / counts.max())).clip(max=255)
