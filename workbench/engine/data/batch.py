"""The batch that a step takes, and the interface of a source of batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np


@dataclass(frozen=True)
class TargetRange:
    """The extremes of the targets, and whether all are whole numbers, for checking labels."""

    low: float
    high: float
    whole: bool


@dataclass(frozen=True)
class Batch:
    """One batch.

    Attributes:
        parts: The objective's arguments after the model, such as `(x, y)`. Each is an MLX array,
            or a tuple or dict of them. Empty when there is no data.
        size: The number of samples, which weights the batch in an epoch's mean.
        rows: The samples' positions in the user's arrays, where they have any.
        targets: The range of the last part, if there are several parts and it is one array. It
            covers all of the data where that is known in advance, else this batch.
    """

    parts: tuple[Any, ...]
    size: int
    rows: np.ndarray | None = None
    targets: TargetRange | None = None


class Feed(Protocol):
    """A source of batches that can be gone through once for each epoch."""

    @property
    def length(self) -> int | None:
        """The batches in an epoch, where that is known in advance."""

    @property
    def targets(self) -> TargetRange | None:
        """The range of all the targets, where that is known in advance."""

    def batches(self, epoch: int, skip: int = 0) -> Iterator[Batch]:
        """The batches of `epoch` (from 1) after the first `skip`; the same at every call."""
