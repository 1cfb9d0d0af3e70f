"""Evaluation and prediction over all of some data."""

from collections.abc import Callable, Iterator
from typing import Any

from workbench.engine.backend.trees import map_leaves
from workbench.engine.data.batch import Batch, Feed
from workbench.engine.kernels.buffers import trim_cache
from workbench.engine.memory.runner import Runner
from workbench.engine.tracing.trace import Trace
from workbench.engine.training.epoch_metrics import EpochMetrics
from workbench.engine.training.outputs import joined, on_host


def evaluate(
    runner: Runner, feed: Feed, epoch_metrics: EpochMetrics, note: Callable[[Trace], None]
) -> dict[str, float]:
    means, collection = runner.tasks.objective.new_means(), epoch_metrics.begin()
    for batch in _batches(runner, feed):
        values, weight, trace, outputs = runner.evaluate(batch)
        note(trace)
        means.add(values, weight, batch.size)
        collection.add(outputs)
    return (values := means.values()) | collection.values(values)


def predict(runner: Runner, feed: Feed, note: Callable[[Trace], None]) -> Any:
    outputs = []
    for batch in _batches(runner, feed):
        parts, trace = runner.predict(batch, lambda output: map_leaves(on_host, output))
        note(trace)
        outputs += [(part.size, output) for part, output in parts]
    return joined(outputs)


def _batches(runner: Runner, feed: Feed) -> Iterator[Batch]:
    tasks = runner.tasks
    tasks.executor.compiler.look_again()
    for batch in feed.batches(1):
        if batch.rows is None:  # The user's iterator ran, and may have changed the model.
            tasks.refresh()
        yield batch
        trim_cache(runner.planner.limit.bytes)
