"""Everything that a step changes, and how to put it back."""

import copy
import operator
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from workbench.engine.backend.internals import assign
from workbench.engine.backend.random_state import HostRandomState, key_arrays, key_of, set_key
from workbench.engine.backend.trees import arrays_in
from workbench.engine.backend.walk import Node
from workbench.engine.devices.failures import OutOfMemory
from workbench.engine.execution.captured import FORM, Captured
from workbench.engine.execution.reach import MAX_ITEMS
from workbench.engine.tracing.ceiling import TooLarge
from workbench.engine.tracing.leftovers import Leftovers

_MAX_ITEMS_SAVED = 100_000
_ABSENT = object()


class State:
    """The arrays of a model and its optimizer as one flat list, and the Python values around them.

    Attributes:
        identity: Equal between two moments if a step traced at one is valid at the other.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        self._roots: dict[str, Any] = roots | {"called": {}}
        self._identities = weakref.WeakValueDictionary[int, frozenset[Any]]()
        self._open: list[Transaction] = []
        self.leftovers = Leftovers()
        self._walk()

    def scan(self) -> None:
        """Look again, since code that is not the engine's may have run."""
        if not self.captured.still_holds():
            self._walk()

    def _walk(self) -> None:
        self.captured = Captured(self._roots)
        identity = frozenset(self.captured.facts.items())
        # Reusing an equal set that is still in use makes each step's comparison one of identity.
        known = self._identities.setdefault(hash(identity), identity)
        self.identity = known if known == identity else identity

    def follow(self, functions: list[types.FunctionType]) -> None:
        """From now on, also watch what these `functions` can read."""
        called = dict(self._roots["called"])
        for function in functions:
            # A checkpoint uses the name, so it must be the same in another process.
            code = function.__code__
            name = f"{function.__module__}.{code.co_qualname}:{code.co_firstlineno}"
            called[f"{name}:{sum(other.startswith(name) for other in called)}"] = function
        if functions:
            self._roots["called"] = called
            self._walk()

    def read(self) -> list[mx.array]:
        return self.captured.read()

    def write(self, arrays: list[mx.array]) -> None:
        self.captured.write(arrays)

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

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """For several pieces of work that are all run again if one of them fails for memory."""
        with Transaction(self) as transaction:
            try:
                yield
            except (TooLarge, OutOfMemory):
                transaction.undo(python_too=True)
                raise
            transaction.keep()

    def undo_open_transactions(self) -> None:
        """For a process that is about to end in the middle of an evaluation or a dry run."""
        if self._open:
            self._open[0].undo(python_too=True)

    def large_containers_given_arrays(self) -> list[Any]:
        """Of the containers too large to walk, those in which the latest pass stored an array."""
        python = self._open[-1].python
        return python.large_containers_given_arrays() if python else []

    def before_python(self) -> None:
        """Call before the user's code runs. Unlike a compiled step, that can change anything."""
        unprepared = [transaction for transaction in self._open if transaction.python is None]
        if unprepared:
            python = _PythonSnapshot(self.captured)
            for transaction in unprepared:
                transaction.python = python


class _PythonSnapshot:
    """The Python values in reach at one moment, to put back before the code runs again."""

    def __init__(self, captured: Captured) -> None:
        self._captured = captured
        self._containers: list[tuple[Any, Any]] = [
            (c, dict(c) if isinstance(c, dict) else list(c))
            for c in captured.reach.containers
            if isinstance(c, dict | list | deque) and len(c) <= _MAX_ITEMS_SAVED
        ]
        self._variables = [(node, _value_at(node)) for node in captured.reach.variables]
        self._buffers = [
            (node, copy.copy(node.value))
            for node in captured.buffers
            if not isinstance(node.value, np.ndarray) or node.value.size <= MAX_ITEMS
        ]
        self._random = HostRandomState([node.value for node in captured.generators])

    def large_containers_given_arrays(self) -> list[Any]:
        found = []
        for container, saved in self._containers:
            now, before = (c.values() if isinstance(c, dict) else c for c in (container, saved))
            if len(now) > MAX_ITEMS and not (
                len(now) == len(before) and all(map(operator.is_, now, before))
            ):
                known = set(map(id, before))
                found += [container] * _holds_arrays(v for v in now if id(v) not in known)
        return found

    def restore(self, *, arrays_only: bool) -> None:
        """With `arrays_only`, take out the arrays that a failed pass stored, and keep the rest."""

        def matters(*values: Any) -> bool:
            return not arrays_only or _holds_arrays(values)

        for container, saved in self._containers:
            if not isinstance(container, dict):
                if matters(*container, *saved):
                    refill(container, saved)
            elif not arrays_only:
                refill(container, saved)
            else:
                for key in {*container, *saved}:
                    now, before = dict.get(container, key, _ABSENT), saved.get(key, _ABSENT)
                    if now is before or not matters(now, before):
                        continue
                    if before is _ABSENT:
                        del container[key]
                    else:
                        dict.__setitem__(container, key, before)
        for node, before in self._variables:
            now = _value_at(node)
            if before is not _ABSENT and now is not before and matters(now, before):
                node.assign(before)
        for node, saved in self._buffers:
            if matters(saved) and self._captured.has_changed(node):
                overwrite(node, saved)
        if not arrays_only:
            self._random.restore()


def _value_at(node: Node) -> Any:
    try:
        return node.holder[node.key]
    except KeyError:
        return _ABSENT


def overwrite(node: Node, value: Any) -> None:
    """Give `node` this value: in place where that is possible, since others may refer to it."""
    old = node.value
    if type(old) is not type(value):
        node.assign(value)
    elif isinstance(old, dict | list | deque | set):
        refill(old, value)
    elif isinstance(old, mx.array | np.ndarray) and FORM(old) == FORM(value):
        with mx.stream(mx.cpu):
            assign(old, value)
    else:
        node.assign(value)


def refill(container: Any, saved: Any) -> None:
    """Another thread may be using a container that the step left alone, so that is not touched."""
    if isinstance(container, dict):
        if list(container) != list(saved) or any(
            map(operator.is_not, dict.values(container), saved.values())
        ):
            container.clear()
            for key, value in saved.items():
                container[key] = value
    elif len(container) != len(saved) or any(map(operator.is_not, container, saved)):
        container.clear()
        container.update(saved) if isinstance(container, set) else container.extend(saved)


def _holds_arrays(values: Iterable[Any]) -> bool:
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
        self._key = key_arrays()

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
        if self.python:
            self.python.restore(arrays_only=not python_too)
        state = self._state
        state.captured, state.identity = self._captured, self._identity
        state.write(self.arrays)
        set_key(key_of(self._key))
        if self.python:
            state.scan()
