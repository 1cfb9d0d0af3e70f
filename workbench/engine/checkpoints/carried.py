"""What a step carries beside the model's arrays: Python values, and arrays outside the model.

A checkpoint holds those that training has changed, whether the step or a callback changed them.
Each is named by its path from the model, the optimizer or the objective. Of a changed value that
cannot be stored, it holds an outline, so that restoring can tell the user what is still missing.
"""

import copy
import functools
import inspect
import itertools
import types
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.optimizers import Optimizer

from workbench.engine.backend.internals import BOOKKEEPING, OPTIMIZER_STATE, frozen_keys
from workbench.engine.backend.random_state import GENERATORS
from workbench.engine.backend.trees import arrays_in, map_arrays
from workbench.engine.backend.walk import CONTAINERS, Node, is_container
from workbench.engine.checkpoints import encoding
from workbench.engine.checkpoints.handles import Handles
from workbench.engine.devices.device import logger
from workbench.engine.execution.captured import Captured, KeyPath, is_slot, names_in_use
from workbench.engine.execution.reach import MAX_ITEMS, PLAIN
from workbench.engine.execution.transaction import State, overwrite

# Restoring one of these either works or is reported, so it needs no outline.
_ALWAYS_STORED = (bool, int, float, str, type(None), mx.array, dict, list, tuple, deque)
_GONE = "gone"
_ABSENT = object()


class Carried:
    """Notices which of the values in a step's reach change during runs, and restores them."""

    def __init__(self, state: State) -> None:
        self._state, self.handles = state, Handles(state)
        self._start: Captured | None = None
        self._at_start: dict[str, Any] = {}
        self._large_at_start: dict[KeyPath, int] = {}
        self._first: dict[str, Any] = {}  # Of each value that has ever changed.
        self._changed: set[str] = set()
        self._replaced: set[str] = set()
        self._lost: set[str] = set()

    def begin(self) -> None:
        """From now until `end`, a change is the run's doing."""
        self._at_start = {
            # Only the shape of a weight is compared, and holding its values would cost memory.
            name: map_arrays(_placeholder, value) if _is_trainable(node) else value
            for name, (node, value) in self._values().items()
        }
        self._start = self._state.captured
        self.handles.begin()
        self._large_at_start = self._start.large_contents()

    def end(self) -> None:
        self.take()
        self._at_start, self._start = {}, None

    def take(self) -> dict[str, Any]:
        """What has changed: the values, the objects that were replaced, and what is not stored."""
        values, nodes = self._values(), self._nodes()
        if self._start:
            self._note_values(values)
            self._note_objects(self._start)
        outlines = {name: _outline(nodes.get(name)) for name in sorted(self._changed)}
        return {
            "values": {name: values[name][1] for name in values if name in self._first},
            "replaced": sorted(self._replaced),
            "outlines": {name: outline for name, outline in outlines.items() if outline},
            "handles": self.handles.take(),
            "lost": sorted(self._lost),
        }

    def _note_values(self, values: dict[str, tuple[Node, Any]]) -> None:
        for name, (node, value) in values.items():
            if node.path[0] == "called":  # Such code is found during the run.
                self._at_start.setdefault(name, value)
            before = self._at_start.get(name, _ABSENT)
            if name not in self._first and not encoding.is_same(before, value, _is_in_model(node)):
                self._first[name] = before

    def _note_objects(self, start: Captured) -> None:
        now = self._state.captured
        self._lost |= {str(node.attribute.key) for node in now.iterators}
        edited = now.large_contents().items() - self._large_at_start.items()
        large = (now.nodes[path] for path, _ in edited if path in self._large_at_start)
        for node in (*now.changes_since(start), *large):
            above = node.path[:-1]
            if above in start.nodes and above in now.nodes and above != ("called",):
                self._changed |= set() if _is_elsewhere(node) else {node.full_name}
        for path, node in now.nodes.items():
            old = start.nodes.get(path)
            if old and old.value is not node.value and _can_be_edited(node):
                self._replaced.add(node.full_name)

    def restore(
        self, stored: Mapping[str, Any], *, everything: bool, quietly: bool = False
    ) -> None:
        """Put back what `take` gave. What changed only after that gets its first value again.

        Args:
            everything: If false, restore only the arrays and layers' settings that a step reads.
            quietly: Do not say what that leaves as it is.
        """
        outlines, values = stored.get("outlines", {}), self._values()
        wanted = self._first | stored["values"]
        for name in wanted:
            self._first.setdefault(name, values[name][1] if name in values else _ABSENT)
        self._changed |= outlines.keys()
        self._replaced |= set(stored.get("replaced", ()))
        wanted |= {name: _ABSENT for name, outline in outlines.items() if outline == _GONE}
        left = [] if everything else self._leave_users_values(wanted, values)
        unfit = list(self._copy_replaced(wanted, outlines))
        nodes, missing = self._nodes(), set(unfit)
        for name, value in wanted.items():
            if not _lies_in(name, unfit) and not _put(nodes, name, value):
                missing.add(name)
        nodes = self._nodes()
        if everything:
            missing |= {name for name in outlines if _outline(nodes.get(name)) != outlines[name]}
        outermost = sorted(name for name in missing if not _lies_in(name, missing))
        if lost := [*stored["lost"], *map(_last_part, outermost)]:
            logger.warning(
                "The checkpoint cannot restore %s, which the run changed. Set that by hand, or the "
                "result may differ from that of an unbroken run.",
                _listed(lost),
            )
        if left and not quietly:
            logger.warning(
                "load() leaves %s as it is, since that is neither an array nor a layer's setting. "
                "To go on from the run's own value, use fit(resume=...).",
                _listed(map(_last_part, left)),
            )

    def _leave_users_values(
        self, wanted: dict[str, Any], values: dict[str, tuple[Node, Any]]
    ) -> list[str]:
        """Take out of `wanted` what is no part of a model. Gives the names that differ."""
        left, names = [], names_in_use(self._state.captured)
        for name in wanted.keys() & values.keys():
            node, now = values[name]
            has_arrays = bool(arrays_in([wanted[name], now]))
            is_setting = isinstance(node.value, (*PLAIN, tuple)) and wanted[name] is not _ABSENT
            way = [node, *node.ancestors()]
            layers = [n for n, o in enumerate(way) if isinstance(o.value, nn.Module | Optimizer)]
            # MLX's own layers read their arrays and settings without the user's code naming them.
            outside = way[layers[-1] :] if layers and (has_arrays or is_setting) else way
            if not all(_is_named(above, names) for above in outside):
                del wanted[name]
            elif not (has_arrays or (layers and is_setting)):
                left += [] if encoding.is_same(wanted.pop(name), now, False) else [name]
        return sorted(left)

    def _copy_replaced(self, wanted: dict[str, Any], outlines: dict[str, str]) -> Iterator[str]:
        """Where a run put another object in a place, leave the one that is there now untouched.

        The user may hold it, so a copy takes its place and the stored values. This gives the names
        for which no copy can stand in.
        """
        parts = {name: name.split(".") for name in wanted}
        holders = {".".join(p[:end]) for p in parts.values() for end in range(len(p) + 1)}
        names = [n for n in self._replaced if n in holders or _lies_in(n, wanted)]
        for _, level in itertools.groupby(sorted(names, key=_depth), key=_depth):
            nodes = self._nodes()
            for name in filter(nodes.__contains__, level):
                if not _can_be_edited(node := nodes[name]):
                    continue
                is_data = name in wanted or _lies_in(name, wanted)
                fits = is_data or outlines.get(name) in (None, _outline(node))
                if not (fits and _replace_by_a_copy(node)):
                    yield name

    def _nodes(self) -> dict[str, Node]:
        self._state.scan()
        return {node.full_name: node for node in self._state.captured.nodes.values()}

    def _values(self) -> dict[str, tuple[Node, Any]]:
        """Each value that can be stored, as a whole container where that is possible."""
        self._state.scan()
        values, covered = {}, set[int]()
        for node in self._state.captured.nodes.values():
            if id(node.parent) in covered or _is_elsewhere(node):
                covered.add(id(node))
            elif node.parent:
                with suppress(encoding.Unstorable, RecursionError):
                    values[node.full_name] = node, encoding.encoded(node.value)
                    covered.add(id(node))
        return values


def _depth(name: str) -> int:
    return name.count(".")


def _last_part(name: str) -> str:
    return next((part for part in reversed(name.split(".")) if not part.isdigit()), name)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, dict.fromkeys(names)))


def _lies_in(name: str, others: Any) -> bool:
    parts = name.split(".")
    return any(".".join(parts[:end]) in others for end in range(1, len(parts)))


def _is_elsewhere(node: Node) -> bool:
    is_optimizers = node.path[0] == "optimizer" and node.attribute.key == OPTIMIZER_STATE
    is_updates = node.path[0] in ("masters", "averages", "averaged")
    return is_updates or is_optimizers or node.attribute.key in BOOKKEEPING


def _is_in_model(node: Node) -> bool:
    way = (above.value for above in node.ancestors())
    return node.path[0] == "model" and all(isinstance(value, CONTAINERS) for value in way)


def _is_trainable(node: Node) -> bool:
    layer, key = node.owner, node.attribute.key
    return _is_in_model(node) and not (str(key).startswith("_") or key in frozen_keys(layer))


def _placeholder(array: mx.array) -> mx.array:
    return mx.zeros(array.shape, array.dtype, stream=mx.cpu)


def _can_be_edited(node: Node) -> bool:
    """Whether restoring would write into this object, and so change it for all who hold it."""
    if isinstance(node.value, (*PLAIN, *GENERATORS, tuple, types.MethodType)) or is_slot(node):
        return False
    is_layers = _is_in_model(node) and isinstance(node.value, nn.Module)
    return bool(node.parent) and not (is_layers or _is_elsewhere(node))


def _is_named(node: Node, names: set[str]) -> bool:
    is_implicit = node.attribute is not node or not node.parent or str(node.key).startswith("__")
    return is_implicit or node.key in names or isinstance(node.owner, functools.partial)


def _outline(node: Node | None) -> str:
    """Text that is the same in another process if the value is, or none where none is needed."""
    if node is None:
        return _GONE
    value = node.value
    if isinstance(value, np.ndarray):
        return f"{value.shape} {zlib.crc32(value.tobytes())}"
    if is_container(value) and len(value) > MAX_ITEMS:
        items = value.values() if isinstance(value, dict) else value
        plain = repr([item for item in items if isinstance(item, PLAIN)])
        return f"{len(value)} {zlib.crc32(plain.encode())}"
    if type(value) in _ALWAYS_STORED:
        return ""
    if isinstance(value, (*PLAIN, slice)) or hasattr(type(value), "__float__"):
        return repr(value)
    line = value.__code__.co_firstlineno if inspect.isfunction(value) else ""
    return f"{type(value).__name__} {getattr(value, '__name__', '')} {line}"


def _replace_by_a_copy(node: Node) -> bool:
    """Functions and classes have no copies, and the parts of a wrapper cannot be set."""
    with suppress(Exception):  # It is the user's object, and so is its way of copying.
        if (twin := copy.copy(node.value)) is not node.value:
            node.assign(twin)
            return True
    return False


def _put(nodes: dict[str, Node], name: str, stored: Any) -> bool:
    """Give the place `name` its `stored` value. Returns whether there is such a place."""
    above, _, key = name.rpartition(".")
    node, parent = nodes.get(name), nodes[above].value if above in nodes else None
    if stored is _ABSENT:
        if node and node.attribute is node and isinstance(node.holder, dict):
            node.holder.pop(node.key, None)
    elif node is None:  # It is made on first use.
        if not hasattr(parent, "__dict__") or is_container(parent):
            return False
        is_cached = isinstance(getattr(type(parent), key, None), functools.cached_property)
        (object.__setattr__ if is_cached else setattr)(parent, key, encoding.decoded(stored))
    elif (value := encoding.decoded(stored, node.value)) is not node.value:
        if isinstance(parent, nn.Module) and type(value) is not type(node.value):
            setattr(parent, node.key, value)  # A layer keeps arrays apart from other attributes.
        elif is_slot(node):
            node.assign(value)
        else:
            overwrite(node, value)
    return True
