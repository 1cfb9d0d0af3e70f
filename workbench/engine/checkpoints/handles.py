"""Arrays that are changed in place through a second name, which resuming must keep connected."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from workbench.engine.checkpoints.encoding import MOST_NUMPY_VALUES, is_same
from workbench.engine.execution.captured import FORM
from workbench.engine.execution.transaction import State


class Handles:
    """Notices which of the state's arrays keep their handle as they change, and which share one."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._at_start: dict[str, tuple[weakref.ref[mx.array], mx.array]] = {}
        self._edited: set[str] = set()

    def begin(self) -> None:
        self._at_start = {
            name: (weakref.ref(array), copy.copy(array))
            for name, array in self._arrays().items()
            if array.size <= MOST_NUMPY_VALUES
        }

    def take(self) -> dict[str, Any]:
        arrays, names = self._arrays(), defaultdict(list)
        for name, (handle, first) in list(self._at_start.items()):
            if handle() is not arrays.get(name):
                del self._at_start[name]
                self._edited.discard(name)
            elif name in arrays and not is_same(first, arrays[name], in_model=False):
                self._edited.add(name)
        for name, array in arrays.items():
            names[id(array)].append(name)
        return {"edited": sorted(self._edited), "shared": [n for n in names.values() if n[1:]]}

    @contextmanager
    def reconnecting(self, stored: Mapping[str, Any]) -> Iterator[None]:
        """Afterwards, put the arrays that the block restored into the handles that `take` gave."""
        self._edited = set(stored.get("edited", ()))
        handles = {name: array for name, array in self._arrays().items() if name in self._edited}
        yield
        arrays = self._arrays()
        for name, handle in handles.items():
            if name in arrays and FORM(handle) == FORM(arrays[name]):
                handle[...], arrays[name] = arrays[name], handle
        for first, *others in stored.get("shared", ()):
            arrays |= {name: arrays[first] for name in others if first in arrays}
        linked = {*handles, *(name for names in stored.get("shared", ()) for name in names)}
        for slot in self._state.captured.slots:
            if slot.full_name in linked:
                slot.assign(arrays[slot.full_name])

    def _arrays(self) -> dict[str, mx.array]:
        self._state.scan()
        names = (slot.full_name for slot in self._state.captured.slots)
        return dict(zip(names, self._state.read(), strict=True))
