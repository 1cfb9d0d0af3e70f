"""What a step carries beside the model's arrays: Python values, and arrays outside the model.

A checkpoint holds those that training has changed, whether the step or a callback changed them.
Each is named by its path from the model, the optimizer or the objective.
"""

import base64
import copy
import enum
import inspect
import itertools
from collections import deque
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from workbench.engine.backend.random_state import GENERATORS, set_state, state_of
from workbench.engine.backend.trees import host_view
from workbench.engine.backend.walk import CONTAINERS, Node, is_container
from workbench.engine.devices.device import logger
from workbench.engine.execution.captured import KeyPath
from workbench.engine.execution.reach import MAX_ITEMS
from workbench.engine.execution.transaction import State, overwrite, refill

_MOST_NUMPY_VALUES = 2**16
_COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "deque": deque, "set": set}
# A checkpoint holds these in other ways.
_STORED_ELSEWHERE = ("_no_grad", "_schedulers", "_initialized")


_ABSENT = object()


class _Unstorable(Exception):
    pass


class Carried:
    """Notices which of the values in a step's reach change during runs, and restores them."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._at_start: dict[str, Any] = {}
        self._facts_at_start: dict[KeyPath, Hashable] = {}
        self._first: dict[str, Any] = {}  # Of each value that has ever changed.
        self._lost: set[str] = set()

    def begin(self) -> None:
        """From now until `end`, a change is the run's doing."""
        self._at_start = {name: value for name, (_, value) in self._values().items()}
        self._facts_at_start = self._state.captured.facts

    def end(self) -> None:
        self.take()
        self._at_start, self._facts_at_start = {}, {}

    def take(self) -> dict[str, Any]:
        """The values that have changed, and the names of those that cannot be stored."""
        values, captured = self._values(), self._state.captured
        for name, (node, value) in values.items() if self._facts_at_start else ():
            if node.path[0] == "called":  # Such code is found during the run.
                self._at_start.setdefault(name, value)
            before = self._at_start.get(name, _ABSENT)
            if name not in self._first and not _is_same(before, value, _is_in_model(node)):
                self._first[name] = before
        changed = [
            node
            for path, node in captured.nodes.items()
            if self._facts_at_start.get(path, captured.facts[path]) != captured.facts[path]
            if _is_left_out(node) and not _is_elsewhere(node)
        ]
        iterators = [node for node in captured.restless if hasattr(node.value, "__next__")]
        self._lost |= {str(node.attribute.key) for node in (*changed, *iterators)}
        stored = {name: values[name][1] for name in values if name in self._first}
        return {"values": stored, "lost": sorted(self._lost)}

    def restore(self, stored: Mapping[str, Any]) -> None:
        """Put back what `take` gave. What changed only after that gets its first value again."""
        values, lost = self._values(), list(stored["lost"])
        nodes = {_name(node): node for node in self._state.captured.nodes.values()}
        for name, value in (self._first | stored["values"]).items():
            parent, _, key = name.rpartition(".")
            self._first.setdefault(name, values[name][1] if name in values else _ABSENT)
            if value is _ABSENT:
                if name in nodes and nodes[name].attribute is nodes[name]:
                    nodes[name].holder.pop(nodes[name].key)
            elif name in nodes:
                _put(nodes[name], value)
            elif parent in nodes and hasattr(nodes[parent].value, "__dict__"):
                setattr(nodes[parent].value, key, _decoded(value))  # It is made on first use.
            else:
                lost.append(key)
        self._state.scan()
        if lost:
            logger.warning(
                "The checkpoint cannot restore %s, which the run changed. Set that by hand, or the "
                "result may differ from that of an unbroken run.",
                ", ".join(map(repr, dict.fromkeys(lost))),
            )

    def _values(self) -> dict[str, tuple[Node, Any]]:
        """Each value that can be stored, as a whole container where that is possible."""
        self._state.scan()
        values, covered = {}, set[int]()
        for node in self._state.captured.nodes.values():
            if id(node.parent) in covered or _is_elsewhere(node):
                covered.add(id(node))
            elif node.parent:
                with suppress(_Unstorable, RecursionError):
                    values[_name(node)] = node, _encoded(node.value, room=[MAX_ITEMS * 16])
                    covered.add(id(node))
        return values


def _name(node: Node) -> str:
    return ".".join(map(str, node.path))


def _is_elsewhere(node: Node) -> bool:
    is_optimizers = node.path[0] == "optimizer" and node.attribute.key == "_state"
    return node.path[0] == "masters" or is_optimizers or node.attribute.key in _STORED_ELSEWHERE


def _is_in_model(node: Node) -> bool:
    way = (above.value for above in node.ancestors())
    return node.path[0] == "model" and all(isinstance(value, CONTAINERS) for value in way)


def _is_left_out(node: Node) -> bool:
    """Whether neither the value nor its parts are stored: it is code, or it is too large."""
    value = node.value
    if isinstance(value, np.ndarray):
        return value.size > _MOST_NUMPY_VALUES
    return inspect.isroutine(value) or (is_container(value) and len(value) > MAX_ITEMS)


def _is_same(before: Any, now: Any, in_model: bool) -> bool:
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
            map(_is_same, before, now, itertools.repeat(in_model))
        )
    return bool(before == now or (before != before and now != now))


def _encoded(value: Any, room: list[int]) -> Any:
    """`value` as JSON with MLX arrays in it. `room` ends one that is huge or holds itself."""
    room[0] -= 1
    if room[0] < 0 or (isinstance(value, (*CONTAINERS, set)) and len(value) > MAX_ITEMS):
        raise _Unstorable
    if type(value) in (bool, int, float, str, type(None)):
        return value
    if isinstance(value, mx.array):
        return copy.copy(value)
    if isinstance(value, enum.Enum):
        return {"enum": value.name}
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biufc" or value.size > _MOST_NUMPY_VALUES:
            raise _Unstorable
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {
            "numpy": value.dtype.str,
            "shape": shape,
            "bytes": base64.b64encode(value.tobytes()).decode(),
        }
    if isinstance(value, GENERATORS):
        return {"generator": _encoded(state_of(value), room)}
    if is_container(value) and isinstance(value, dict):
        return {"dict": [[_encoded(part, room) for part in item] for item in value.items()]}
    if type(value) in _COLLECTIONS.values():
        return {type(value).__name__: [_encoded(item, room) for item in value]}
    raise _Unstorable


def _decoded(stored: Any, old: Any = None) -> Any:
    match stored:
        case {"enum": name}:
            return type(old)[name] if isinstance(old, enum.Enum) else old
        case {"numpy": dtype, "shape": shape, "bytes": text}:
            values = np.frombuffer(base64.b64decode(text), dtype).copy()
            return values[0] if shape is None else values.reshape(shape)
        case {"generator": state}:
            if isinstance(old, GENERATORS):
                set_state(old, _decoded(state))
            return old
        case {"dict": items}:
            olds = old if isinstance(old, dict) else {}
            pairs = ((_decoded(key), item) for key, item in items)
            return _refilled(old, {key: _decoded(item, olds.get(key)) for key, item in pairs})
        case dict():
            ((kind, items),) = stored.items()
            known = itertools.chain(old if is_container(old) else (), itertools.repeat(None))
            return _refilled(old, _COLLECTIONS[kind](map(_decoded, items, known)))
    return copy.copy(stored)


def _refilled(old: Any, new: Any) -> Any:
    """Keep an old container, since others may refer to it and it has its own type."""
    if isinstance(new, tuple) or not isinstance(old, type(new)) or isinstance(old, nn.Module):
        return new
    refill(old, new)
    return old


def _put(node: Node, stored: Any) -> None:
    value = _decoded(stored, node.value)
    if value is node.value:
        return
    if isinstance(node.owner, nn.Module) and node.attribute is node:
        setattr(node.owner, node.key, value)  # A layer keeps arrays apart from other attributes.
    else:
        overwrite(node, value)
