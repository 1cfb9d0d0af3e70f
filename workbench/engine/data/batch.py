"""The batch that a step takes, and the interface of a source of batches."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from workbench.engine.backend.trees import arrays_in, host_view

# The class label that the named cross-entropy leaves out, as PyTorch's does.
IGNORED = -100


@dataclass(frozen=True)
class TargetRange:
    """The extremes of the targets, and whether all are whole numbers, for checking labels.

    Attributes:
        lowest_label: Where the lowest is `IGNORED`, the lowest of the others.
    """

    low: float
    high: float
    whole: bool
    lowest_label: float | None = None

    @property
    def has_ignored(self) -> bool:
        return self.low == IGNORED and self.whole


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
        columns: Where the batch was cut from whole arrays, those, in the order of its own arrays.
    """

    parts: tuple[Any, ...]
    size: int
    rows: np.ndarray | None = None
    targets: TargetRange | None = None
    columns: Sequence[Any] = ()

    def checksum(self) -> int:
        """That of the last array, which is the least likely to have had noise added."""
        return sum(zlib.crc32(host_view(array).tobytes()) for array in arrays_in(self.parts)[-1:])


class Feed(Protocol):
    """A source of batches that can be gone through once for each epoch."""

    @property
    def length(self) -> int | None:
        """The batches in an epoch, where that is known in advance."""

    @property
    def targets(self) -> TargetRange | None:
        """The range of all the targets, where that is known in advance."""

    @property
    def fingerprint(self) -> str | None:
        """A short text that differs for other data, where that can be known in advance."""

    def batches(self, epoch: int, skip: int = 0) -> Iterator[Batch]:
        """The batches of `epoch` (from 1) after the first `skip`; the same at every call."""
