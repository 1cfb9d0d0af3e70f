"""What tells one `fit` of a supervised script from the others, each time that it is run."""

from typing import Any

import mlx.core as mx
import numpy as np

from workbench.engine.backend.trees import arrays_in, host_view, is_float
from workbench.engine.checkpoints.contents import on_cpu
from workbench.engine.step.rates import parts_of
from workbench.engine.step.tasks import Tasks
from workbench.engine.training import settings
from workbench.engine.training.job import Job
from workbench.engine.training.supervised import Turn

_ARRAYS, _VALUES = 16, 4


def turn_of(tasks: Tasks, job: Job, given: dict[str, Any]) -> Turn:
    """`given` is the settings of the trainer and of the call."""
    updates = [part.step.item() for part in parts_of(tasks.update.optimizer)]
    data = [feed and feed.fingerprint for feed in (job.train, job.validation)]
    # Such as a weight in the loss's closure. A text may well be a folder named after the time.
    numbers = {
        node.full_name: node.value
        for node in tasks.state.captured.nodes.values()
        if node.path[0] == "objective" and type(node.value) in (bool, int, float)
        if node.attribute is node
    }
    how = settings.optimizer_settings(tasks, 1), repr(tasks.model), numbers
    return Turn([given, how, updates, data, job.epochs, job.steps], _some_weights(tasks))


def _some_weights(tasks: Tasks) -> list[float]:
    arrays = [a for a in arrays_in(tasks.model.trainable_parameters()) if is_float(a) and a.size]
    with on_cpu():
        chosen = arrays[:: len(arrays) // _ARRAYS + 1]
        firsts = [host_view(a.reshape(-1)[:_VALUES].astype(mx.float32)) for a in chosen]
    return [float(value) for values in firsts for value in np.nan_to_num(values)]
