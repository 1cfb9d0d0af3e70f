"""A model's outputs as NumPy arrays, joined over batches."""

import enum
import numbers
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from workbench.engine.backend.trees import fields_of, map_leaves
from workbench.errors import DataError

_PLAIN = (np.ndarray, numbers.Number, str, bytes, enum.Enum, type(None))


def joined(batches: Sequence[tuple[int, Any]]) -> Any:
    """From each batch's number of samples, and its output on the host."""
    sizes, outputs = zip(*batches, strict=True)
    forms = [
        map_leaves(lambda leaf: None if isinstance(leaf, np.ndarray) else leaf, o) for o in outputs
    ]
    if len(set(map(repr, forms))) > 1 or (
        outputs[1:] and _has_a_list_of_rows(outputs[0], sizes[0])
    ):
        raise DataError(
            "The model's output holds lists or Python values that belong to one batch, so the "
            "batches cannot be joined. Return arrays with one row for each sample, or pass one "
            "batch at a time."
        )
    return map_leaves(_joined, *outputs)


def on_host(leaf: Any) -> Any:
    if isinstance(leaf, mx.array):
        return np.array(leaf)
    if not isinstance(leaf, (*_PLAIN, np.generic)):
        raise DataError(
            f"The model's output holds a {type(leaf).__name__}, which cannot be taken apart. "
            "Return arrays, or a tuple, dict or dataclass of them."
        )
    return leaf


def _has_a_list_of_rows(output: Any, samples: int) -> bool:
    """Whether `output` has a list with one Python value for each sample, as `tolist` gives."""
    fields = output if isinstance(output, dict) else fields_of(output)
    items = list(fields.values()) if fields else output
    if not isinstance(items, tuple | list):
        return False
    if isinstance(output, list) and len(output) == samples > 1:
        return not any(isinstance(item[1], np.ndarray) for item in tree_flatten(output))
    return any(_has_a_list_of_rows(item, samples) for item in items)


def _joined(*outputs: Any) -> Any:
    """One of the model's outputs from every batch, end to end."""
    first = outputs[0]
    if not isinstance(first, np.ndarray):
        return first
    if other := next((o.shape for o in outputs if o.shape[1:] != first.shape[1:]), None):
        raise DataError(
            f"One batch's output has shape {first.shape} and another's {other}, so they cannot be "
            "joined. Pad the inputs to one length, or pass one batch at a time."
        )
    return np.concatenate([np.atleast_1d(output) for output in outputs])
