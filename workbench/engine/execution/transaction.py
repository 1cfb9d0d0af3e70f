"""Everything that a step changes, and how to put it back."""

from collections.abc import Iterable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from workbench.engine.backend.random_state import HostRandomState, set_key
from workbench.engine.backend.trees import arrays_in
from workbench.engine.execution.captured import Survey

_MAX_IDENTITIES = 32
_ABSENT = object()


class State:
    """The arrays of a model and its optimizer as one flat list, and the Python values around them.

    Attributes:
        identity: Equal between two moments if a step traced at one is valid at the other.
    """

    def __init__(self, roots: dict[str, Any], functions: Iterable[object]) -> None:
        self._roots, self._functions = roots, tuple(functions)
        self._identities: dict[frozenset[Any], frozenset[Any]] = {}
        self._open: list[Transaction] = []
        self._walk()

    def scan(self) -> None:
        """Look again, since code that is not the engine's may have run."""
        if not self.survey.still_holds():
            self._walk()

    def _walk(self) -> None:
        self.survey = Survey(self._roots, self._functions)
        identity = frozenset(self.survey.facts.items())
        if len(self._identities) > _MAX_IDENTITIES:
            self._identities.clear()
        # Reusing the equal set makes the comparison at each step one of identity.
        self.identity = self._identities.setdefault(identity, identity)

    def read(self) -> list[mx.array]:
        return [container[key] for container, key in self.survey.slots]

    def write(self, arrays: list[mx.array]) -> None:
        for (container, key), array in zip(self.survey.slots, arrays, strict=True):
            container[key] = array

    def before_python(self) -> None:
        """Call before the user's code runs. Unlike a compiled step, that can change anything."""
        unprepared = [transaction for transaction in self._open if transaction.python is None]
        if unprepared:
            python = _PythonSnapshot(self.survey)
            for transaction in unprepared:
                transaction.python = python


class _PythonSnapshot:
    def __init__(self, survey: Survey) -> None:
        self._containers: list[tuple[Any, Any]] = [
            (c, dict(c) if isinstance(c, dict) else list(c)) for c in survey.containers
        ]
        self._variables = survey.variables
        self.random = HostRandomState(survey.generators)

    def restore_all(self) -> None:
        for container, saved in self._containers:
            _refill(container, saved)
        for namespace, name, value in self._variables:
            namespace[name] = value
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
    this holds references and copies nothing.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self.python: _PythonSnapshot | None = None
        self._kept = False

    def __enter__(self) -> "Transaction":
        state = self._state
        self._survey, self._identity = state.survey, state.identity
        self.arrays = state.read()
        self._key = mx.random.state[0]  # type: ignore[index]
        state._open.append(self)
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
        state.survey, state.identity = self._survey, self._identity
        state.write(self.arrays)
        set_key(self._key.tolist())
        if self.python and not python_too:
            state.scan()
