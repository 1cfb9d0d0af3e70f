"""Python values as JSON that can hold MLX arrays, and back."""

import base64
import copy
import enum
import itertools
from collections import deque
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from workbench.engine.backend.random_state import GENERATORS, set_state, state_of
from workbench.engine.backend.trees import host_view
from workbench.engine.backend.walk import CONTAINERS, is_container
from workbench.engine.execution.reach import MAX_ITEMS
from workbench.engine.execution.transaction import refill

_MOST_NUMPY_VALUES = 2**16
_COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "deque": deque, "set": set}


class Unstorable(Exception):
    pass


def is_same(before: Any, now: Any, in_model: bool) -> bool:
    """The model's own arrays are stored anyway, so of those only the shape and the type count."""
    if isinstance(before, mx.array) and isinstance(now, mx.array):
        if (before.shape, before.dtype) != (now.shape, now.dtype):
            return False
        if in_model:
            return True
        old, new = host_view(before), host_view(now)
        return old.__array_interface__ == new.__array_interface__ or np.array_equal(old, new)
    if type(before) is not type(now):
        return False
    if isinstance(now, dict):
        before, now = list(before.items()), list(now.items())
    if isinstance(now, list | tuple):
        return len(before) == len(now) and all(
            map(is_same, before, now, itertools.repeat(in_model))
        )
    return bool(before == now or (before != before and now != now))


def encoded(value: Any, room: list[int] | None = None) -> Any:
    """`value` as JSON with MLX arrays in it. `room` ends one that is huge or holds itself."""
    room = room or [MAX_ITEMS * 16]
    room[0] -= 1
    if room[0] < 0 or (isinstance(value, (*CONTAINERS, set)) and len(value) > MAX_ITEMS):
        raise Unstorable
    if type(value) in (bool, int, float, str, type(None)):
        return value
    if isinstance(value, mx.array):
        return copy.copy(value)
    if isinstance(value, enum.Enum):
        return {"enum": value.name}
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biufc" or value.size > _MOST_NUMPY_VALUES:
            raise Unstorable
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {
            "numpy": value.dtype.str,
            "shape": shape,
            "bytes": base64.b64encode(value.tobytes()).decode(),
        }
    if isinstance(value, GENERATORS):
        return {"generator": encoded(state_of(value), room)}
    if is_container(value) and isinstance(value, dict):
        return {"dict": [[encoded(part, room) for part in item] for item in value.items()]}
    if type(value) in _COLLECTIONS.values():
        return {type(value).__name__: [encoded(item, room) for item in value]}
    raise Unstorable


def decoded(stored: Any, old: Any = None) -> Any:
    """The value that `encoded` was given. A container or a generator is `old`, filled anew."""
    match stored:
        case {"enum": name}:
            return type(old)[name] if isinstance(old, enum.Enum) else old
        case {"numpy": dtype, "shape": shape, "bytes": text}:
            values = np.frombuffer(base64.b64decode(text), dtype).copy()
            return values[0] if shape is None else values.reshape(shape)
        case {"generator": state}:
            if isinstance(old, GENERATORS):
                set_state(old, decoded(state))
            return old
        case {"dict": items}:
            olds = old if isinstance(old, dict) else {}
            pairs = ((decoded(key), item) for key, item in items)
            return _refilled(old, {key: decoded(item, olds.get(key)) for key, item in pairs})
        case dict():
            ((kind, items),) = stored.items()
            known = itertools.chain(old if is_container(old) else (), itertools.repeat(None))
            return _refilled(old, _COLLECTIONS[kind](map(decoded, items, known)))
    return copy.copy(stored)


def _refilled(old: Any, new: Any) -> Any:
    """Keep an old container, since others may refer to it and it has its own type."""
    if isinstance(new, tuple) or not isinstance(old, type(new)) or isinstance(old, nn.Module):
        return new
    refill(old, new)
    return old
