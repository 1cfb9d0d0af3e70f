"""The batch that a step takes, and the interface of a source of batches."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import mlx.core as mx
import numpy as np

from workbench.engine.backend.trees import arrays_in, evaluate, host_view, map_arrays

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

    def take(self, index: Any) -> "Batch":
        """The samples at a slice or at some positions, lazily. Other arrays stay whole."""
        positions = np.arange(self.size)[index]

        def take(array: mx.array) -> mx.array:
            if array.shape[:1] != (self.size,):
                return array
            return array[index if isinstance(index, slice) else mx.array(positions)]

        with mx.stream(mx.cpu):
            parts = map_arrays(take, self.parts)
        rows = None if self.rows is None else self.rows[positions]
        return replace(self, parts=parts, size=len(positions), rows=rows)

    def in_parts(self, size: int, start: int = 0) -> Iterator["Batch"]:
        """The samples from `start` on, so many at a time. The parts share the batch's memory."""
        if size >= self.size and not start:
            yield self
            return
        for first in range(start, self.size, size):
            evaluate((part := self.take(slice(first, first + size))).parts)
            yield part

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
