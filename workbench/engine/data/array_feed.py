"""Batches cut from arrays: their order, and the split for validation."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.engine.data.batch import Batch, TargetRange
from workbench.engine.data.columns import batch_of, columns_in, target_column
from workbench.errors import DataError

_SPLIT = 0  # Epochs count from 1, so the split has a random stream to itself.


def random_stream(seed: int, epoch: int) -> np.random.Generator:
    return np.random.default_rng([epoch, seed % 2**64])


def count_samples(parts: tuple[Any, ...]) -> int:
    """The length that every array must share."""
    columns = columns_in(parts)
    if not columns:
        raise DataError("The data is empty: it holds no array. Pass at least one sample.")
    first = columns[0]
    for column in columns:
        if not column.shape:
            raise DataError(
                f"{column.name} is a single number. Pass an array with one row for each sample."
            )
        if 0 in column.shape:
            raise DataError(
                f"{column.name} is empty: its shape is {column.shape}. Pass at least one sample, "
                "with at least one value."
            )
        if column.shape[0] != first.shape[0]:
            raise DataError(
                f"{first.name} has {first.shape[0]} samples but {column.name} has "
                f"{column.shape[0]} (shapes {first.shape} and {column.shape}). Each needs one row "
                "for each sample, along its first axis. Pass several inputs as a tuple or a dict."
            )
    return first.shape[0]


@dataclass(frozen=True)
class ArrayFeed:
    """`samples` rows of `parts`: all of them, or those in `rows`. A `seed` shuffles them."""

    parts: tuple[Any, ...]
    samples: int
    batch_size: int
    seed: int | None = None
    rows: np.ndarray | None = None

    @property
    def length(self) -> int:
        return -(-self.samples // self.batch_size)

    @property
    def targets(self) -> TargetRange | None:
        column = target_column(self.parts)
        return column.whole_range if column else None

    @property
    def fingerprint(self) -> str:
        checksums = [column.checksum() for column in columns_in(self.parts)]
        return (
            f"{self.samples} samples with the checksum {zlib.crc32(repr(checksums).encode()):08x}"
        )

    def batches(self, epoch: int, skip: int = 0) -> Iterator[Batch]:
        order, columns = self.rows, columns_in(self.parts)
        if self.seed is not None:
            order = random_stream(self.seed, epoch).permutation(
                self.samples if order is None else order
            )
        for start in range(skip * self.batch_size, self.samples, self.batch_size):
            stop = min(start + self.batch_size, self.samples)
            rows = np.arange(start, stop) if order is None else order[start:stop]
            index = slice(start, stop) if order is None else rows  # A slice needs no gather.
            yield batch_of(self.parts, index, len(rows), rows, columns)

    def split(self, fraction: float, seed: int) -> tuple["ArrayFeed", "ArrayFeed"]:
        """Feeds for training and validation.

        One row is drawn from each of many equal stretches of the data. So data that is sorted by
        label is split in proportion, whatever form its labels have.
        """
        count = round(self.samples * fraction)
        if not 0 < count < self.samples:
            raise DataError(
                f"validation_split={fraction:g} of {self.samples} samples leaves none for "
                f"{'training' if count else 'validation'}. Choose a split nearer 0.5, or pass "
                "more data."
            )
        edges = np.arange(count + 1) * self.samples // count
        held_out = random_stream(seed, _SPLIT).integers(edges[:-1], edges[1:])
        kept = np.delete(np.arange(self.samples), held_out)
        return (
            replace(self, samples=len(kept), rows=kept),
            replace(self, samples=count, rows=held_out, seed=None),
        )
