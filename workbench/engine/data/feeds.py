"""From the arguments of `fit`, `evaluate` and `predict` to a feed of batches."""

import os
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.engine.arguments import real_number, whole_number
from workbench.engine.data.array_feed import ArrayFeed, count_samples
from workbench.engine.data.batch import Batch, Feed
from workbench.engine.data.columns import columns_of, is_group, is_number
from workbench.engine.data.iterable_feed import IterableFeed, NoData
from workbench.engine.data.views import is_array
from workbench.errors import DataError


def training_feeds(
    x: Any,
    y: Any,
    *,
    batch_size: Any,
    shuffle: Any,
    validation_data: Any,
    validation_split: Any,
    seed: int,
) -> tuple[Feed, Feed | None]:
    """The feeds to train and to validate on. Their order depends on `seed` and the epoch alone."""
    batch_size = _batch_size(batch_size)
    fraction = real_number(
        "validation_split", validation_split, minimum=0, below=1, error=DataError
    )
    if not isinstance(shuffle, int | np.bool_) or shuffle not in (False, True):
        raise DataError(f"shuffle={reprlib.repr(shuffle)} is not allowed. Give True or False.")
    if fraction and validation_data is not None:
        raise DataError(
            f"validation_split={fraction:g} and validation_data were both given. Keep one of them."
        )
    feed = _feed(x, y, batch_size, seed=seed)
    if isinstance(feed, ArrayFeed) and shuffle:
        feed = replace(feed, seed=seed)
    if validation_data is not None:
        return feed, _validation_feed(validation_data, y is not None, batch_size)
    if not fraction:
        return feed, None
    if not isinstance(feed, ArrayFeed):
        raise DataError(
            f"validation_split={fraction:g} needs arrays to split, and x is "
            f"{'None' if x is None else 'an iterable of batches'}. Pass validation_data instead."
        )
    return feed.split(fraction, seed)


def evaluation_feed(x: Any, y: Any, batch_size: Any) -> Feed:
    """The data in its own order."""
    _require_data(x)
    return _feed(x, y, _batch_size(batch_size))


def prediction_feed(x: Any, batch_size: Any) -> Feed:
    """Batches whose one part is the model's whole input."""
    _require_data(x)
    batch_size = _batch_size(batch_size)
    if _is_batches(x, "x"):
        return IterableFeed(x, "x", inputs_only=True)
    parts = (columns_of(x, "x"),)
    return ArrayFeed(parts, count_samples(parts), batch_size)


def single_batch(x: Any, y: Any, takes: Callable[[int], bool] = lambda parts: True) -> Batch:
    """All of the arrays as one batch, the first batch of an iterable, or one item of an iterable.

    Args:
        takes: Says whether the objective can take a batch of that many parts.
    """
    own_batch = IterableFeed([x if y is None else (x, y)], "the batch given")
    try:
        feed = _feed(x, y, batch_size=1)
        if isinstance(feed, ArrayFeed):
            feed = replace(feed, batch_size=feed.samples)
        batch = next(feed.batches(1))
    except DataError as error:
        # An iterable's batch may hold arrays of several lengths, as a graph does.
        if not (isinstance(x, tuple | list | Mapping) or is_array(x)):
            raise
        try:
            return next(own_batch.batches(1))
        except DataError:
            raise error from None
    # A DataLoader gives a batch as a list, which looks like a list of batches.
    if isinstance(x, list) and y is None and not takes(len(batch.parts)) and takes(len(x)):
        return next(own_batch.batches(1))
    return batch


def _batch_size(value: Any) -> int:
    return whole_number("batch_size", value, error=DataError)


def _require_data(x: Any) -> None:
    if x is None:
        raise DataError("x is None. Pass arrays, or an iterable of batches.")


def _feed(
    x: Any, y: Any, batch_size: int, names: tuple[str, str] = ("x", "y"), seed: int = 0
) -> Feed:
    x_name, y_name = names
    if x is None:
        if y is not None:
            raise DataError(f"{y_name} was given but {x_name} is None. Pass the inputs too.")
        return NoData()
    parts: tuple[Any, ...]
    if y is None:
        if _is_batches(x, x_name):
            return IterableFeed(x, x_name, seed)
        parts = columns_of(x, x_name) if is_group(x) else (columns_of(x, x_name),)
    else:
        for value, name in ((x, x_name), (y, y_name)):
            if not isinstance(value, list) and _is_batches(value, name):
                raise DataError(
                    f"{name} is an iterable ({type(value).__name__}), so there can be no separate "
                    f"{y_name}. Pass two arrays, or one iterable that gives (x, y) batches."
                )
        parts = (columns_of(x, x_name), columns_of(y, y_name))
    return ArrayFeed(parts, count_samples(parts), batch_size)


def _validation_feed(data: Any, has_targets: bool, batch_size: int) -> Feed:
    name = "validation_data"
    if has_targets and isinstance(data, list) and len(data) == 2 and not _is_batch(data[0]):
        data = tuple(data)  # Two arrays in a list are a pair too: R has no tuples.
    if isinstance(data, tuple) and len(data) == 2 and has_targets:
        if data[0] is None or data[1] is None:
            raise DataError(f"{name} holds None. Pass validation_data=(x, y), with both.")
        return _feed(data[0], data[1], batch_size, (f"{name}[0]", f"{name}[1]"))
    if has_targets and not _is_batches(data, name):
        raise DataError(
            f"{name} is {_describe(data)}, but the training data has x and y. Pass "
            "validation_data=(x, y), or an iterable of (x, y) batches."
        )
    return _feed(data, None, batch_size, (name, "y"))


def _describe(data: Any) -> str:
    if isinstance(data, tuple | list):
        return f"a {type(data).__name__} of {len(data)}"
    return f"one {type(data).__name__}"


def _is_batches(value: Any, name: str) -> bool:
    """Whether `value` gives batches, rather than being arrays of samples."""
    if isinstance(value, str | bytes | os.PathLike):
        raise DataError(
            f"{name} is the text or path {reprlib.repr(value)}. Load the data first, as with "
            "`np.load` or `pandas.read_csv`, and pass the arrays."
        )
    if isinstance(value, list):
        return bool(value) and (_is_batch(value[0]) or len(getattr(value[0], "shape", ())) > 1)
    if is_array(value) or is_number(value) or isinstance(value, tuple | Mapping | range):
        return False
    if isinstance(value, Iterable) or callable(value):
        return True
    if hasattr(value, "__getitem__"):
        raise DataError(
            f"{name} is a {type(value).__name__}, which gives single samples. Wrap it in a "
            "DataLoader, or in a function that yields batches."
        )
    raise DataError(
        f"{name} is a {type(value).__name__}, which is not data. Pass arrays, a data frame or an "
        "iterable of batches."
    )


def _is_batch(item: Any) -> bool:
    """Whether an item of a list holds several arrays. Nested lists of numbers are one row."""
    if isinstance(item, list):
        return any(_is_batch(part) or getattr(part, "shape", ()) for part in item[:1])
    return isinstance(item, Mapping) or is_group(item)
