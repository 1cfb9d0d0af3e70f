"""One pass over a run's validation data."""

from collections.abc import Iterator, Mapping

from workbench.engine.backend.random_state import RandomStream, current_key
from workbench.engine.data.batch import Batch, Feed
from workbench.engine.memory.runner import Runner
from workbench.engine.step.distributed import Ranks
from workbench.engine.tracing.trace import Trace
from workbench.engine.training.epoch_metrics import EpochMetrics
from workbench.errors import WorkbenchError


class Validation:
    def __init__(self, runner: Runner, epoch_metrics: EpochMetrics, ranks: Ranks) -> None:
        self._runner, self._ranks = runner, ranks
        self._means, self._collection = runner.tasks.objective.new_means(), epoch_metrics.begin()
        # A model that samples in evaluation must not shift the draws of the training after it.
        self._random = RandomStream(current_key())
        # An epoch metric needs every output in one place, so then each rank takes all the data.
        self._is_shared_out = not epoch_metrics.metrics

    def batches(self, feed: Feed) -> Iterator[Batch]:
        return map(self._ranks.shard, feed.batches(1)) if self._is_shared_out else feed.batches(1)

    def add(self, batch: Batch, step: int) -> Trace:
        with self._random.in_use(privately=True):
            values, weight, trace, outputs = self._runner.evaluate(batch, step)
        self._means.add(values, weight, batch.size)
        self._collection.add(outputs)
        return trace

    def values(self) -> dict[str, float]:
        """They are the same on every rank."""
        if self._is_shared_out:
            return self._means.over(self._ranks).values()
        means = self._means.values()
        with self._random.in_use(privately=True):
            return self._ranks.from_leader(means | self._collection.values(means))


def require_distinct_names(values: Mapping[str, float]) -> None:
    for name in values:
        if f"val_{name}" in values:
            raise WorkbenchError(
                f"A term or a metric is named 'val_{name}', which is also the name of {name!r} on "
                "the validation data. Rename it."
            )
