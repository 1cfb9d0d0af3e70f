"""One of the user's arrays, served by rows in a type that every device takes."""

import math
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.engine.backend.trees import like
from workbench.engine.data.batch import IGNORED, Batch, TargetRange
from workbench.engine.data.views import is_array, view_of

# Beyond this many values an array may be larger than memory, and is looked at by batch only.
SCAN_LIMIT = 2**27
_SCAN_CHUNK = _CHECKSUM_VALUES = 2**17
_INT32 = np.iinfo(np.int32)


class Column:
    """An array of samples. Only the rows that are asked for are ever copied.

    Args:
        value: The user's array.
        name: What messages call it.
        lone: Whether it is a whole input or target. Booleans are then numbers, not a mask.
    """

    def __init__(self, value: Any, name: str, lone: bool) -> None:
        self.name = name
        self._view = view_of(value, name)
        self.shape = self._view.shape
        self._lone = lone

    def take(self, rows: Any) -> mx.array:
        block = self._view.read(rows)
        if self._view.bfloat16:
            return mx.array(block, dtype=mx.bfloat16)
        dtype = self._dtype
        if dtype is None:
            dtype = self._integer_type(_range_of(block))
        if block.dtype != dtype:
            with np.errstate(over="ignore"):  # The engine names rows that are not finite.
                block = block.astype(dtype)
        return mx.array(np.asarray(block, order="C"))

    def range(self, rows: Any) -> TargetRange:
        return _range_of(self._view.read(rows))

    def checksum(self) -> int:
        """A checksum of the shape and the values. Of a large array it takes evenly spaced rows."""
        size = math.prod(self.shape)
        rows: Any = ...
        if size > _CHECKSUM_VALUES:
            count = max(_CHECKSUM_VALUES * self.shape[0] // size, 1)
            rows = np.linspace(0, self.shape[0] - 1, count).astype(int)
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(self._view.read(rows).real, np.float32)
        return zlib.crc32(values.tobytes(), zlib.crc32(repr(tuple(self.shape)).encode()))

    @cached_property
    def whole_range(self) -> TargetRange | None:
        """The range of every value, unless there are too many to read in advance."""
        size = math.prod(self.shape)
        if size > SCAN_LIMIT:
            return None
        if size <= _SCAN_CHUNK:
            return self.range(...)
        stride = max(_SCAN_CHUNK * self.shape[0] // size, 1)
        chunks = [self.range(slice(at, at + stride)) for at in range(0, self.shape[0], stride)]
        low = float(np.fmin.reduce([chunk.low for chunk in chunks]))
        labels = (
            chunk.low if chunk.lowest_label is None else chunk.lowest_label for chunk in chunks
        )
        return TargetRange(
            low,
            float(np.fmax.reduce([chunk.high for chunk in chunks])),
            all(chunk.whole for chunk in chunks),
            min(labels) if low == IGNORED else None,
        )

    @cached_property
    def _dtype(self) -> np.dtype | None:
        """The type of a batch, or `None` where each batch's values decide."""
        dtype = self._view.dtype.newbyteorder("=")
        if (dtype.kind == "b" and self._lone) or (dtype.kind == "f" and dtype.itemsize > 4):
            return np.dtype(np.float32)
        if dtype.kind == "c":
            return np.dtype(np.complex64)
        if dtype.kind in "iu" and dtype.itemsize == 8:
            return None if self.whole_range is None else self._integer_type(self.whole_range)
        return dtype

    def _integer_type(self, values: TargetRange) -> np.dtype:
        # Metal cannot scatter 8-byte integers, so they stay only where they are needed.
        if _INT32.min <= values.low and values.high <= _INT32.max:
            return np.dtype(np.int32)
        return self._view.dtype.newbyteorder("=")


def _range_of(block: np.ndarray) -> TargetRange:
    """The range of `block`. NaN is left out of the extremes, and makes `whole` false."""
    if not block.size:
        return TargetRange(0.0, 0.0, True)
    real = block.real
    low, high = float(np.fmin.reduce(real, axis=None)), float(np.fmax.reduce(real, axis=None))
    whole = block.dtype.kind in "biu" or (
        math.isfinite(high - low) and bool((np.floor(real) == block).all())
    )
    lowest_label = float(real[real != IGNORED].min(initial=0)) if low == IGNORED else None
    return TargetRange(low, high, whole, lowest_label)


def is_number(value: object) -> bool:
    return isinstance(value, int | float | complex | np.generic)


def is_group(value: object) -> bool:
    """Whether `value` is a tuple of separate arrays, rather than a row of numbers."""
    return isinstance(value, tuple) and any(
        isinstance(item, list | tuple | Mapping) or (is_array(item) and not is_number(item))
        for item in value
    )


def columns_of(value: Any, name: str, lone: bool = True, collated: bool = False) -> Any:
    """`value` with a `Column` in place of each array.

    In a `collated` batch a list of arrays is a group, since PyTorch turns tuples into lists.
    """
    if isinstance(value, Mapping):
        return {key: columns_of(value[key], f"{name}[{key!r}]", False, collated) for key in value}
    if is_group(value) or (collated and isinstance(value, list) and _starts_with_array(value)):
        items = (columns_of(item, f"{name}[{n}]", False, collated) for n, item in enumerate(value))
        return like(value, items) if isinstance(value, tuple) else tuple(items)
    return Column(value, name, lone)


def _starts_with_array(items: list[Any]) -> bool:
    return bool(items) and (isinstance(items[0], Mapping) or bool(getattr(items[0], "shape", ())))


def columns_in(parts: Any) -> list[Column]:
    if isinstance(parts, Column):
        return [parts]
    branches = parts.values() if isinstance(parts, dict) else parts
    return [column for branch in branches for column in columns_in(branch)]


def _take(parts: Any, index: Any) -> Any:
    """This runs for every batch, and `tree_map` takes several times as long."""
    if isinstance(parts, Column):
        return parts.take(index)
    if isinstance(parts, dict):
        return {key: _take(branch, index) for key, branch in parts.items()}
    return like(parts, [_take(branch, index) for branch in parts])


def target_column(parts: tuple[Any, ...]) -> Column | None:
    """The last part, if there are several and it is one array."""
    return parts[-1] if len(parts) > 1 and isinstance(parts[-1], Column) else None


def batch_of(
    parts: tuple[Any, ...],
    index: Any,
    size: int,
    rows: np.ndarray | None,
    columns: Sequence[Column] = (),
) -> Batch:
    """The samples at `index` in each column of `parts`. The other arguments are as in `Batch`."""
    target = target_column(parts)
    targets = (target.whole_range or target.range(index)) if target else None
    return Batch(_take(parts, index), size, rows, targets, columns)
