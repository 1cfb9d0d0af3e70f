"""A script's compiled function, which runs no Python and so must return what it did."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import mlx.core as mx

from workbench.engine.adoption.dispatch import Dispatcher
from workbench.engine.adoption.runs import Runs
from workbench.engine.backend.assumptions import GRAPH, holds
from workbench.engine.backend.graph import read_graph
from workbench.engine.backend.hooks import Function, Proxy
from workbench.engine.backend.mlx_errors import reads_an_uncaptured_array
from workbench.engine.backend.observer import current, observed_by
from workbench.engine.backend.random_state import key_arrays, put_key
from workbench.engine.backend.trees import arrays_in, evaluate_if_allowed
from workbench.engine.devices.device import logger
from workbench.engine.execution.transaction import State, refill

_compile = mx.compile


class Nesting(threading.local):
    """The transforms that are under way in a thread. Their arrays must not get out of them.

    Attributes:
        traces: How often the Python of a compiled function has run.
    """

    def __init__(self, dispatcher: Dispatcher, runs: Runs) -> None:
        self.dispatcher, self.runs = dispatcher, runs
        self.frames: list[list[Any]] = []
        self.loop, self.traces = runs.loops.here, 0

    def is_on(self) -> bool:
        return current.observer is self.dispatcher and self.dispatcher.is_on

    @contextmanager
    def collecting(self) -> Iterator[list[Any]]:
        self.frames.append([])
        try:
            yield self.frames[-1]
        finally:
            self.frames.pop()

    def emit(self, events: list[Any], is_urgent: bool) -> None:
        if self.frames:
            self.frames[-1] += events
        else:
            self.runs.receive(events, is_urgent)

    def may_begin_step(self) -> None:
        if self.loop.has_stepped and not self.frames and self.dispatcher.here.run is None:
            self.runs.between_steps(self.loop)


class Compiled(Proxy):
    """What `mx.compile` gives a script. Like MLX's own, it does not bind as a method."""

    def __init__(
        self,
        nesting: Nesting,
        fun: Function,
        inputs: Any = None,
        outputs: Any = None,
        shapeless: bool = False,
    ) -> None:
        self.like, self._nesting = fun, nesting
        self._options = inputs, outputs, shapeless
        self._compiled = self._compile()
        self._version, self._is_new, self._trains = nesting.runs.models.version, True, False
        self.__doc__ = fun.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        nesting = self._nesting
        if not nesting.is_on():
            return self._compiled(*args, **kwargs)[0]
        if self._trains:  # Around any other, the script may have swapped its weights for a while.
            nesting.may_begin_step()
        traces = nesting.traces
        if nesting.dispatcher.is_suspected(is_new=self._is_new):
            result, events = self._probe_and_call(args, kwargs)
        else:
            result, events = self._call(args, kwargs)
        self._is_new = False
        if events:
            self._trains = True
            nesting.emit(events, is_urgent=nesting.traces != traces)
        return result

    def _call(self, args: Any, kwargs: Any) -> Any:
        if self._version != self._nesting.runs.models.version:
            return self._trace_anew(args, kwargs)
        return self._compiled(*args, **kwargs)

    def _probe_and_call(self, args: Any, kwargs: Any) -> Any:
        """Uncompiled it may compute something else, so that is only a rehearsal, and is undone."""
        nesting, here = self._nesting, self._nesting.dispatcher.here
        if nesting.frames or here.run:  # It is a part of what is being probed already.
            return _reporting(self.like, nesting)(*args, **kwargs)
        known = nesting.runs.models.refusals
        with suppress(Exception), observed_by(None):  # The real call raises that again.
            evaluate_if_allowed((args, kwargs, self._options[:2]), keeps_graphs=False)
            state = State({"objective": (self.like,), "state": (*self._options[:2], args, kwargs)})
            with state.borrowed(), nesting.collecting(), observed_by(nesting.dispatcher):
                self.like(*args, **kwargs)
        if nesting.runs.models.refusals != known and not self._is_new:
            self._version = -1  # Its graph has an op on a device that has turned out to refuse it.
        here.is_compiling = True
        try:
            return self._call(args, kwargs)
        finally:
            here.is_compiling = False

    def _compile(self) -> Function:
        """MLX keeps its graphs by function and knows nothing of our rules, so each is a new one."""
        return _compile(_reporting(self.like, self._nesting), *self._options)

    def _trace_anew(self, args: Any, kwargs: Any) -> Any:
        """State that the script forgot to capture is left as placeholders by the first trace."""
        self._version, compiled = self._nesting.runs.models.version, self._compile()
        state, key = self._options[1], [array.__copy__() for array in key_arrays()]
        saved = [
            (each, dict(each) if isinstance(each, dict) else list(each))
            for each in _containers(state)
        ]
        with suppress(_Stale):
            outputs = _unless_stale(compiled, args, kwargs, state, bool(self._nesting.frames))
            self._compiled = compiled
            return outputs
        with observed_by(None):
            for container, content in saved:
                refill(container, content)
            put_key(key)
        logger.warning(
            "workbench: The compiled function %r keeps its old placement. It changes state that "
            "is not among its `inputs` and `outputs`, so it cannot be traced again.",
            getattr(self.like, "__name__", self.like),
        )
        return self._compiled(*args, **kwargs)


class _Stale(Exception):
    """A graph reads a placeholder of an earlier trace."""


def _unless_stale(compiled: Function, args: Any, kwargs: Any, state: Any, is_nested: bool) -> Any:
    try:
        outputs = compiled(*args, **kwargs)
    except ValueError as error:
        if reads_an_uncaptured_array(error):
            raise _Stale from None
        raise
    with observed_by(None):
        nodes = read_graph(arrays_in((outputs, state))) if holds(GRAPH) and not is_nested else {}
    if any(node.is_placeholder for node in nodes.values()):
        raise _Stale
    return outputs


def _containers(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | list):
        yield tree
    if isinstance(tree, dict | list | tuple):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _containers(branch)


def _reporting(function: Function, nesting: Nesting) -> Function:
    @functools.wraps(function, updated=())
    def reporting(*args: Any, **kwargs: Any) -> Any:
        nesting.traces += 1
        with nesting.collecting() as events:
            return function(*args, **kwargs), [tuple(event) for event in events]

    return reporting
