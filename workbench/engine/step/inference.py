"""Evaluation and prediction over all of some data."""

from collections.abc import Callable
from typing import Any

import numpy as np
from mlx.utils import tree_map

from workbench.engine.backend.trees import map_arrays
from workbench.engine.data.batch import Feed
from workbench.engine.step.tasks import Means, Tasks
from workbench.engine.tracing.trace import Trace
from workbench.errors import DataError


def evaluate(tasks: Tasks, feed: Feed, note: Callable[[Trace], None]) -> dict[str, float]:
    means = Means()
    for batch in feed.batches(1):
        values, trace = tasks.evaluate(batch)
        note(trace)
        means.add(values, batch.size)
    return means.values()


def predict(tasks: Tasks, feed: Feed, note: Callable[[Trace], None]) -> Any:
    outputs = []
    for batch in feed.batches(1):
        output, trace = tasks.predict(batch)
        note(trace)
        outputs.append(map_arrays(np.array, output))
    return tree_map(_joined, *outputs)


def _joined(*outputs: Any) -> Any:
    """One of the model's outputs from every batch, end to end."""
    first = outputs[0]
    if not isinstance(first, np.ndarray):
        return first
    if other := next((o.shape for o in outputs if o.shape[1:] != first.shape[1:]), None):
        raise DataError(
            f"One batch's output has shape {first.shape} and another's {other}, so they cannot be "
            "joined. Pad the inputs to one length, or call predict on each batch."
        )
    return np.concatenate([np.atleast_1d(output) for output in outputs])
