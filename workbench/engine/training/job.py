"""What one run was asked to do."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from workbench.engine.data.batch import Feed
from workbench.engine.training.callbacks import EarlyStopping
from workbench.engine.training.epoch_metrics import EpochMetrics
from workbench.records.events import Callback


@dataclass(frozen=True)
class Job:
    """What `fit` was asked for. `epochs` and `steps` are totals; at least one is set.

    Attributes:
        callbacks: Each `EarlyStopping` comes last, so that it sees what the others log.
        is_over: Whether the run that it resumes has already reached that length.
        ended_as: Its status, if it is over because an earlier worker saw it to its end.
    """

    train: Feed
    validation: Feed | None
    epochs: int | None
    steps: int | None
    accumulate: int
    callbacks: Sequence[Callback]
    epoch_metrics: EpochMetrics
    validate_every: int | None = None
    is_over: bool = False
    ended_as: str | None = None

    def closes_a_row(self, step: int) -> bool:
        """Whether `validate_every` calls for a validation after this step."""
        return self.validate_every is not None and step % self.validate_every == 0

    @functools.cached_property
    def has_users_callbacks(self) -> bool:
        return any(type(callback) is not EarlyStopping for callback in self.callbacks)

    @functools.cached_property
    def total_steps(self) -> int | None:
        if self.steps is not None or self.epochs is None or self.train.length is None:
            return self.steps
        return self.epochs * math.ceil(self.train.length / self.accumulate)
