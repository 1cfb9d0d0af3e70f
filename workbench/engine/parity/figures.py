"""The loss, gradients and updates of a whole step, and how far apart two steps' are."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from workbench.engine.backend.trees import is_float, map_arrays
from workbench.engine.execution.transaction import Transaction
from workbench.engine.parity import measure
from workbench.engine.step.dry_run import DryRun

# A figure's kind ("loss", "gradient" or "change") and the parameter's path.
Key = tuple[str, str]
Figures = dict[Key, np.ndarray]
LOSS = ("loss", "")


def of_pass(values: dict[str, mx.array], gradients: Any) -> Figures:
    by_path = dict(tree_flatten(gradients))
    figures = {("gradient", path): measure.to_numpy(array) for path, array in by_path.items()}
    return {LOSS: measure.to_numpy(values["loss"])} | figures


@contextmanager
def shaken_weights(step: DryRun, share: float, draw: int = 0) -> Iterator[None]:
    """Perturb each weight by up to `share` of itself, for the length of the block."""

    def shaken(weight: mx.array) -> mx.array:
        return measure.shaken(weight, share, draw) if is_float(weight) else weight

    with Transaction(step.executor.state):
        if share:
            step.tasks.model.update(map_arrays(shaken, step.tasks.model.parameters()))
        yield


def gradient_floors(step: DryRun, figures: Figures) -> dict[Key, float]:
    """The norm that each gradient is measured against, if its own is smaller.

    A bias before a normalisation has only rounding for a gradient, so that is its layer's largest.
    """
    owner_of, largest = step.routing.placement.layers.owner_of, dict[str, float]()
    owners = {key: owner_of(key[1]) for key in figures if key[0] == "gradient"}
    for key, layer in owners.items():
        largest[layer] = max(largest.get(layer, 0.0), norm(figures[key]))
    return {key: largest[layer] for key, layer in owners.items()}


def norm(values: np.ndarray) -> float:
    finite = np.abs(values[np.isfinite(values)]).astype(np.float64)
    return math.sqrt(finite @ finite)


def errors(values: Figures, truths: Figures, floors: dict[Key, float]) -> dict[Key, float]:
    """For each key of `floors`, the error in the L2 norm, which a flipped ReLU barely changes."""

    def error(value: np.ndarray, truth: np.ndarray, floor: float) -> float:
        if (largest := measure.error(value, truth)) in (0.0, math.inf):
            return largest
        with np.errstate(invalid="ignore"):
            return norm(value - truth) / max(norm(truth), floor, measure.NEGLIGIBLE)

    return {key: error(values[key], truths[key], floor) for key, floor in floors.items()}


def both_have_nan(first: Figures, second: Figures) -> bool:
    return any(measure.share_a_nan(first[key], second[key]) for key in first)
