"""Arrays that are changed in place through a second name, which resuming must keep connected."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from workbench.engine.backend.internals import assign
from workbench.engine.execution.captured import FORM
from workbench.engine.execution.transaction import State


class Handles:
    """Notices which of the state's arrays keep their handle through a run, and which share one."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._at_start: dict[str, weakref.ref[mx.array]] = {}

    def begin(self) -> None:
        self._at_start = {name: weakref.ref(array) for name, array in self._arrays().items()}

    def take(self) -> dict[str, Any]:
        arrays, names = self._arrays(), defaultdict(list)
        kept = [name for name, first in self._at_start.items() if first() is arrays.get(name, ())]
        for name, array in arrays.items():
            names[id(array)].append(name)
        return {
            "kept": kept if len(kept) < len(self._at_start) else [],  # Before a step, all are.
            "shared": [group for group in names.values() if group[1:]],
        }

    @contextmanager
    def reconnecting(self, stored: Mapping[str, Any]) -> Iterator[None]:
        """Afterwards, put the arrays that the block restored into the handles that `take` gave."""
        before, shared = self._arrays(), stored.get("shared", ())
        handles = {name: before[name] for name in stored.get("kept", ()) if name in before}
        yield
        arrays = self._arrays()
        for name, handle in handles.items():
            if arrays.get(name, handle) is not handle and FORM(handle) == FORM(arrays[name]):
                assign(handle, arrays[name])
                arrays[name] = handle
        for first, *others in shared:
            arrays |= {name: arrays[first] for name in others if first in arrays}
        linked = {*handles, *(name for group in shared for name in group)}
        for slot in self._state.captured.slots:
            if slot.full_name in linked:
                slot.assign(arrays[slot.full_name])

    def _arrays(self) -> dict[str, mx.array]:
        self._state.scan()
        names = (slot.full_name for slot in self._state.captured.slots)
        return dict(zip(names, self._state.read(), strict=True))
