"""Batches that the user makes: a list, a generator, a `DataLoader` or a function giving one."""

import inspect
import itertools
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from workbench.engine.backend.assumptions import GRAPH, holds
from workbench.engine.backend.graph import is_computed
from workbench.engine.backend.trees import arrays_in
from workbench.engine.data.array_feed import random_stream
from workbench.engine.data.batch import Batch
from workbench.engine.data.columns import (
    Column,
    batch_of,
    columns_in,
    columns_of,
    is_group,
    is_number,
)
from workbench.engine.data.views import is_array, is_instance
from workbench.errors import DataError


class NoData:
    """Endless empty batches, for an objective that makes its own samples."""

    length = None
    targets = None
    fingerprint = None

    def batches(self, epoch: int, skip: int = 0) -> Iterator[Batch]:
        return itertools.repeat(Batch((), 1))


class IterableFeed:
    """The user's own batches, in the user's own order.

    Args:
        source: An iterable, or a function of no arguments that returns one.
        name: What messages call it.
        seed: Fixes the order of a `DataLoader` that shuffles without a generator of its own.
        inputs_only: Keep only the first part of each batch.

    Attributes:
        uses_the_device: Whether a batch has come with arrays that were still to be computed.
    """

    targets = None

    def __init__(self, source: Any, name: str, seed: int = 0, inputs_only: bool = False) -> None:
        self.source = source
        self._name = name
        self._seed = seed
        self._inputs_only = inputs_only
        self._first: list[Any] = []
        self._taken, self.uses_the_device = 0, not holds(GRAPH)
        try:
            self.length: int | None = len(source)
        except TypeError:
            self.length = None
        if self.length == 0:
            raise self._empty()
        if not isinstance(source, Iterable):
            _require_no_arguments(source, name)

    @property
    def fingerprint(self) -> str | None:
        """Only a list can be read in advance. Anything else might lose a batch, or shuffle."""
        if self.length is None:
            return None
        if not isinstance(self.source, list):
            return f"{self.length} batches"
        columns = columns_in(self._parts(self.source[0], f"batch 1 of {self._name}"))
        checksum = zlib.crc32(repr([column.checksum() for column in columns]).encode())
        return f"{self.length} batches with the checksum {checksum:08x}"

    def batches(self, epoch: int, skip: int = 0) -> Iterator[Batch]:
        number = 0
        for number, item in enumerate(self._items(epoch), 1):
            if number > skip:
                yield self._batch(item, f"batch {number} of {self._name}")
        if not number:
            raise self._spent() if self._taken else self._empty()
        self._taken = max(self._taken, number)

    def _items(self, epoch: int) -> Iterable[Any]:
        if isinstance(self.source, Iterator):
            return self._only_pass()
        items = self.source if isinstance(self.source, Iterable) else self.source()
        if not isinstance(items, Iterable) or hasattr(items, "dtype") or _is_one_batch(items):
            raise DataError(
                f"The function given as {self._name} returned one {type(items).__name__}. It must "
                "return an iterable of batches: `yield` each batch."
            )
        if is_instance(items, "torch.utils.data", "DataLoader"):
            return _seeded_pass(items, int(random_stream(self._seed, epoch).integers(2**63)))
        return items

    def _only_pass(self) -> Iterator[Any]:
        """The iterator's items. If only the first is read, as in a dry run, it is given again."""
        yield from self._first
        self._first = []
        for item in self.source:
            self._taken += 1
            self._first = [item] if self._taken == 1 else []
            yield item
            self._first = []

    def _batch(self, item: Any, name: str) -> Batch:
        if not self.uses_the_device:
            self.uses_the_device = not all(map(is_computed, arrays_in(item)))
        parts = self._parts(item, name)
        return batch_of(parts, ..., _batch_size(parts, name), None)

    def _parts(self, item: Any, name: str) -> tuple[Any, ...]:
        if not _has_parts(item):
            return (columns_of(item, name[0].upper() + name[1:], collated=True),)
        return tuple(
            columns_of(part, f"Part {index + 1} of {name}", lone=index == 0, collated=True)
            for index, part in enumerate(item[:1] if self._inputs_only else item)
        )

    def _empty(self) -> DataError:
        return DataError(
            f"{self._name} is empty: it gave no batch. A generator can be gone through only once, "
            "so if this one was used before, pass the function that makes it."
        )

    def _spent(self) -> DataError:
        return DataError(
            f"{self._name} ran out after batch {self._taken} and gave none for the next pass: a "
            "generator or iterator can be gone through only once. Pass a function that returns a "
            "fresh one (`batches`, not `batches()`), or a list."
        )


def _has_parts(item: Any) -> bool:
    """Whether a batch has separate parts, such as x and y. A list of rows is one matrix."""
    if not isinstance(item, list):
        return is_group(item)
    rows = (isinstance(row, list | tuple) and all(map(is_number, row[:1])) for row in item)
    return is_group(tuple(item)) and not all(rows)


def _is_one_batch(items: object) -> bool:
    return isinstance(items, dict) or (isinstance(items, tuple) and any(map(is_array, items)))


def _require_no_arguments(function: Any, name: str) -> None:
    try:
        inspect.signature(function).bind()
    except TypeError as problem:
        raise DataError(
            f"The function given as {name} is called with no arguments, but it is {problem}. "
            "Wrap it, as in `lambda: batches(32)`."
        ) from None
    except ValueError:  # Built-in functions have no signature to check.
        pass


def _batch_size(parts: tuple[Any, ...], name: str) -> int:
    """The first array's length. Others may differ, as a graph's nodes and edges do."""
    first = next((column for column in columns_in(parts) if column.shape), None)
    is_labelled_sample = len(parts) == 2 and isinstance(parts[1], Column) and not parts[1].shape
    if first is None or is_labelled_sample:
        raise DataError(
            f"There is no axis of samples in {name}, so it looks like one sample. An iterable "
            "must give whole batches. Batch it, as a DataLoader does, or pass arrays as x and y."
        )
    if not first.shape[0]:
        raise DataError(f"{first.name} is empty: its shape is {first.shape}. Skip empty batches.")
    return first.shape[0]


def _seeded_pass(loader: Any, seed: int) -> Iterator[Any]:
    """Iterate a `DataLoader`, seeding PyTorch until the first batch has fixed the order."""
    torch = sys.modules["torch"]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        items = iter(loader)
        first = list(itertools.islice(items, 1))
    yield from first
    yield from items
