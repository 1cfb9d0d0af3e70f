"""Reads rows of any library's array as NumPy arrays, without copying the whole array."""

import copy
import reprlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.errors import DataError

Index = slice | np.ndarray

_NUMERIC_KINDS = "biufc"
_ENCODE_TEXT = (
    "Turn labels or categories into numbers, as with "
    "`classes, codes = np.unique(values, return_inverse=True)`, and tokenise free text."
)


@dataclass(frozen=True)
class View:
    """Rows that are read on demand. NumPy has no bfloat16, so `read` widens that to float32."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Any], np.ndarray]
    bfloat16: bool = False


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for an optional library, which is never imported just to ask."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_array(value: object) -> bool:
    return hasattr(value, "__array__") or (hasattr(value, "shape") and hasattr(value, "dtype"))


def view_of(value: Any, name: str) -> View:
    """A view of `value`, which messages call `name`."""
    if type(value) is np.ndarray and value.dtype.kind in _NUMERIC_KINDS:  # As most batches are.
        return _array_view(value)
    if isinstance(value, mx.array):
        if value.dtype == mx.bfloat16:
            return _bfloat16_view(np.asarray(mx.view(value, mx.uint16, stream=mx.cpu)))
        # A handle of our own keeps the memory alive if the user assigns into their array.
        return _array_view(np.asarray(copy.copy(value)))
    if is_instance(value, "torch", "Tensor"):
        torch, tensor = sys.modules["torch"], value.detach().cpu().to_dense()
        if tensor.dtype == torch.bfloat16:
            return _bfloat16_view(tensor.view(torch.int16).numpy())
        return _array_view(tensor.numpy(force=True))
    if is_instance(value, "pandas", "DataFrame"):
        return _frame_view(value, name)
    if is_instance(value, "pandas", "Series"):
        return _array_view(_series_values(value, name))
    if hasattr(value, "tocsr"):
        sparse = value.tocsr()
        return View(sparse.shape, sparse.dtype, lambda rows: sparse[rows].toarray())
    if _is_on_disk(value):
        return View(tuple(value.shape), value.dtype, lambda rows: _read_in_order(value, rows))
    return _array_view(_numbers(value, name))


def _array_view(array: np.ndarray) -> View:
    return View(array.shape, array.dtype, array.__getitem__)


def _bfloat16_view(bits: np.ndarray) -> View:
    def read(rows: Index) -> np.ndarray:
        # A bfloat16 is the upper half of a float32.
        return np.asarray(bits[rows].astype(np.uint32) << 16).view(np.float32)

    return View(bits.shape, np.dtype(np.float32), read, bfloat16=True)


def _is_on_disk(value: Any) -> bool:
    """Whether this is an HDF5 or Zarr dataset, which `np.asarray` would read whole."""
    return hasattr(value, "chunks") and hasattr(value, "attrs") and value.dtype.kind in "biuf"


def _read_in_order(dataset: Any, rows: Index) -> np.ndarray:
    if not isinstance(rows, np.ndarray):
        return np.asarray(dataset[rows])
    ascending, places = np.unique(rows, return_inverse=True)
    return np.asarray(dataset[ascending])[places]


def _frame_view(frame: Any, name: str) -> View:
    if not frame.shape[1]:
        raise DataError(f"{name} has no columns. Select at least one.")
    columns = [
        _series_values(series, f"The column {label!r} of {name}") for label, series in frame.items()
    ]
    # A frame that is one block of memory is a matrix already. Any other is gathered by batch.
    if np.may_share_memory(frame.iloc[:1].to_numpy(), columns[0]):
        return _array_view(frame.to_numpy())
    dtype = np.result_type(*{column.dtype for column in columns})

    def gather(rows: Index) -> np.ndarray:
        return np.array([column[rows] for column in columns], dtype).T

    return View(frame.shape, dtype, gather)


def _series_values(series: Any, name: str) -> np.ndarray:
    missing = np.flatnonzero(series.isna())
    if len(missing):
        raise DataError(
            f"{name} has {len(missing)} missing of {len(series)} values, the first in row "
            f"{missing[0]}. Fill them with `fillna`, or drop those rows with `dropna`."
        )
    return _numbers(series.to_numpy(), name)


def _numbers(value: Any, name: str) -> np.ndarray:
    if np.ma.is_masked(value):
        raise DataError(f"{name} has masked values. Fill them with `filled`, or drop those rows.")
    if isinstance(value, list | tuple) and value and is_array(value[0]):
        value = [_as_numpy(row) for row in value]
    try:
        array = np.asarray(value)
        if array.dtype.kind == "O" and array.ndim:
            array = np.array(array.tolist())
    except ValueError as problem:
        raise DataError(
            f"{name} has rows of different shapes{_two_shapes(value)}. Pad them to one shape, or "
            "pass an iterable of batches, which may differ in shape."
        ) from problem
    if array.dtype.kind not in _NUMERIC_KINDS:
        raise DataError(f"{name} {_why_not_numbers(value, array)}")
    return array


def _as_numpy(row: Any) -> Any:
    is_tensor = isinstance(row, mx.array) or is_instance(row, "torch", "Tensor")
    return view_of(row, "").read(...) if is_tensor else row


def _two_shapes(rows: Any) -> str:
    try:
        first = np.shape(rows[0])
        index = next(index for index, row in enumerate(rows) if np.shape(row) != first)
    except (ValueError, StopIteration):  # The rows are themselves ragged.
        return ""
    return f": row 0 is {first} and row {index} is {np.shape(rows[index])}"


def _why_not_numbers(value: Any, array: np.ndarray) -> str:
    if array.dtype.kind in "mM":
        return "holds dates or durations. Turn them into numbers, such as days since the first."
    if array.dtype.names:
        return (
            f"is a record array with the fields {reprlib.repr(array.dtype.names)}. Convert it with "
            "`numpy.lib.recfunctions.structured_to_unstructured`."
        )
    # One stray word turns a whole list into text, so look at the original for the culprit.
    cells = np.asarray(value, dtype=object).flat if array.size < 1e6 else array.flat
    odd = next((cell for cell in cells if not isinstance(cell, int | float | np.number)), "")
    if isinstance(odd, str | bytes):
        return f"holds text, such as {reprlib.repr(odd)}, and a model takes numbers. {_ENCODE_TEXT}"
    if odd is None:
        return "has missing values (None). Fill them, or drop those rows."
    if hasattr(odd, "isoformat"):
        return "holds dates or times. Turn them into numbers, such as days since the first."
    return (
        f"holds {reprlib.repr(odd)}, of type {type(odd).__name__}, and a model takes numbers. "
        "Convert it to a NumPy array of numbers."
    )
