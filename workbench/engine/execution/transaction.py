"""Everything that a step changes, and how to put it back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from workbench.engine.backend.random_state import HostRandomState, set_key
from workbench.engine.backend.trees import arrays_in
from workbench.engine.execution.captured import Captured

_MAX_IDENTITIES = 32
_ABSENT = object()


class State:
    """The arrays of a model and its optimizer as one flat list, and the Python values around them.

    Attributes:
        identity: Equal between two moments if a step traced at one is valid at the other.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        self._roots = roots
        self._identities: dict[frozenset[Any], frozenset[Any]] = {}
        self._open: list[Transaction] = []
        self._walk()

    def scan(self) -> None:
        """Look again, since code that is not the engine's may have run."""
        if not self.captured.still_holds():
            self._walk()

    def _walk(self) -> None:
        self.captured = Captured(self._roots)
        identity = frozenset(self.captured.facts.items())
        if len(self._identities) > _MAX_IDENTITIES:
            self._identities.clear()
        # Reusing the equal set makes the comparison at each step one of identity.
        self.identity = self._identities.setdefault(identity, identity)

    def read(self) -> list[mx.array]:
        return [container[key] for container, key in self.captured.slots]

    def write(self, arrays: list[mx.array]) -> None:
        for (container, key), array in zip(self.captured.slots, arrays, strict=True):
            container[key] = array

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Undo all that the block changes, Python values included, however it ends."""
        with Transaction(self) as transaction:
            self.before_python()
            try:
                yield
            finally:
                transaction.undo(python_too=True)
                transaction.keep()

    def before_python(self) -> None:
        """Call before the user's code runs. Unlike a compiled step, that can change anything."""
        unprepared = [transaction for transaction in self._open if transaction.python is None]
        if unprepared:
            python = _PythonSnapshot(self.captured)
            for transaction in unprepared:
                transaction.python = python


class _PythonSnapshot:
    def __init__(self, captured: Captured) -> None:
        self._containers: list[tuple[Any, Any]] = [
            (c, dict(c) if isinstance(c, dict) else list(c)) for c in captured.containers
        ]
        self._variables = captured.variables
        self.random = HostRandomState(captured.generators)

    def restore_all(self) -> None:
        for container, saved in self._containers:
            _refill(container, saved)
        for node in self._variables:
            node.holder[node.key] = node.value
        self.random.restore()

    def restore_arrays(self) -> None:
        """Take out what a failed trace stored, whose arrays have no values. Keep plain values."""
        for container, saved in self._containers:
            if not isinstance(container, dict):
                if _holds_arrays([*container, *saved]):
                    _refill(container, saved)
                continue
            for key in {*container, *saved}:
                now, before = dict.get(container, key, _ABSENT), saved.get(key, _ABSENT)
                if now is not before and _holds_arrays([now, before]):
                    if before is _ABSENT:
                        del container[key]
                    else:
                        container[key] = before


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in saved.items():
            container[key] = value
    else:
        container.extend(saved)


def _holds_arrays(values: list[Any]) -> bool:
    return bool(arrays_in([value for value in values if not isinstance(value, nn.Module)]))


class Transaction:
    """Weights, optimizer state, buffers and random state all advance, or are all put back.

    Leaving the `with` block undoes its changes unless `keep` was called. Arrays are immutable, so
    this holds references and copies nothing. One that was kept can be entered again, and then
    undoes everything since it was made.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self.python: _PythonSnapshot | None = None
        self._captured, self._identity = state.captured, state.identity
        self.arrays = state.read()
        self._key = mx.random.state[0]  # type: ignore[index]

    def __enter__(self) -> "Transaction":
        self._kept = False
        self._state._open.append(self)
        return self

    def keep(self) -> None:
        self._kept = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._state._open.remove(self)
        if not self._kept:
            self.undo(python_too=error is None)

    def undo(self, *, python_too: bool) -> None:
        """Put the state back.

        Args:
            python_too: Also restore plain Python values, because the code will run again. After
                a final error they stay, as they would in a plain loop.
        """
        if self.python and python_too:
            self.python.restore_all()
        elif self.python:
            self.python.restore_arrays()
        state = self._state
        state.captured, state.identity = self._captured, self._identity
        state.write(self.arrays)
        set_key(self._key.tolist())
        if self.python and not python_too:
            state.scan()
