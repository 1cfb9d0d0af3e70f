"""Builds a task's graph: from a compiled program where that is safe, or else from its Python."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import mlx.core as mx

from workbench.engine.backend.hooks import Function
from workbench.engine.backend.random_state import HostRandomState
from workbench.engine.backend.trees import arrays_in, map_arrays
from workbench.engine.data.batch import TargetRange
from workbench.engine.execution import why_uncompiled
from workbench.engine.execution.captured import Captured
from workbench.engine.execution.transaction import State
from workbench.engine.placement.routing import Retry, Routing
from workbench.engine.tracing.double_softmax import DoubleSoftmax
from workbench.engine.tracing.trace import Trace
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.records.logs import Fallback, Finding

# Compiled graphs that are kept. Each set of input shapes needs its own.
MAX_PROGRAMS = 32
# A task whose Python values change before this many calls in a row stops being compiled.
MAX_CHANGES_IN_A_ROW = 3
_RECENT_CALLS, _TOO_MANY_COMPILATIONS = 16, 14

_RECOMPILING = Finding(
    "recompiling",
    "",
    0,
    "The shape of the batch changes at nearly every step, and each new shape is compiled again. "
    "Pad the batches to a few fixed lengths, or pass compile=False.",
)


@dataclass(frozen=True)
class Work:
    """One call of a task. `task(tracer, *args)` gives a tree of arrays.

    Attributes:
        step: The training step under way, for messages.
        targets: The ranges of the targets, which are checked against the loss.
        observers: Kinds of observer that change what the task computes.
        approve: A function that sees the trace before anything is evaluated, and may raise.
    """

    task: Function
    args: tuple[Any, ...]
    step: int | None = None
    targets: Sequence[TargetRange] = ()
    observers: tuple[type[Observer], ...] = ()
    approve: Callable[[Trace], object] = lambda trace: None

    def tracer(self, routing: Routing, compiled: bool = False) -> Tracer:
        tracer = Tracer(routing, compiled=compiled, step=self.step, targets=self.targets)
        tracer.attach(DoubleSoftmax)
        for kind in self.observers:
            tracer.attach(kind)
        return tracer


class Graph(NamedTuple):
    """What a task built and nothing has evaluated yet: its result, and the state's new arrays."""

    result: Any
    arrays: list[mx.array]
    trace: Trace
    may_have_float64: bool = True


@dataclass
class _History:
    """What a task's earlier calls say about compiling it."""

    uncompiled: Fallback | None = None
    captured: Captured | None = None
    identity: object = None
    changes_in_a_row: int = 0
    compilations: deque[bool] = field(default_factory=lambda: deque(maxlen=_RECENT_CALLS))


class _Program:
    """A task compiled for one placement, one set of shapes and one state of the Python around it.

    MLX would silently reuse a stale graph for the same function, so each program is a new closure.
    """

    def __init__(self, work: Work, state: State, routing: Routing) -> None:
        self.trace = trace = Trace()
        work = replace(work, args=())  # A program must not keep its first batch alive.

        def function(arrays: list[mx.array], args: tuple[Any, ...]) -> Any:
            # This runs at every call where the user has turned MLX's compilation off.
            tracer = work.tracer(routing, compiled=True)
            result = _run_python(work.task, args, arrays, state, tracer)
            vars(trace).update(vars(tracer.trace))
            return result, state.read()

        random_state = [mx.random.state]
        self.call = mx.compile(function, inputs=random_state, outputs=random_state)
        self.has_float64 = True


def _run_python(task: Function, args: Any, arrays: Any, state: State, tracer: Tracer) -> Any:
    state.before_python()
    state.write(arrays)
    result = tracer.run(task, args, state.captured.functions)
    state.scan()
    return result


def interpret(work: Work, state: State, tracer: Tracer) -> Graph:
    """Build the graph of `work` uncompiled."""
    # The user's code can change an array in place, so it gets new handles on the same data.
    args, arrays = map_arrays(mx.array.__copy__, (work.args, state.read()))
    return Graph(_run_python(work.task, args, arrays, state, tracer), state.read(), tracer.trace)


class Compiler:
    """Keeps the programs of one model's tasks, and knows which tasks cannot be compiled."""

    def __init__(self, routing: Routing, state: State, enabled: bool) -> None:
        self.enabled = enabled
        self._routing, self._state = routing, state
        self._programs: OrderedDict[Hashable, _Program] = OrderedDict()
        self._compiled_for: tuple[object, ...] = ()
        self._histories: defaultdict[Function, _History] = defaultdict(_History)

    def fork(self, routing: Routing, enabled: bool) -> "Compiler":
        compiler = Compiler(routing, self._state, enabled)
        for task, history in self._histories.items():
            compiler.give_up(task, history.uncompiled)
        return compiler

    def compiles(self, task: Function) -> bool:
        return self.enabled and self._histories[task].uncompiled is None

    def give_up(self, task: Function, reason: Fallback | None) -> None:
        self._histories[task].uncompiled = reason

    def build(self, work: Work) -> Graph:
        """The graph of `work`. Raises `Retry` if it turns out that it cannot be compiled."""
        state, history = self._state, self._histories[work.task]
        if not self.compiles(work.task):
            graph = interpret(work, state, work.tracer(self._routing))
            if history.uncompiled:
                graph.trace.add(history.uncompiled)
            return graph
        compiled_for = (self._routing.placement, len(self._routing.refused))
        if compiled_for != self._compiled_for:
            self._programs.clear()
            self._compiled_for = compiled_for
        forms = [(array.shape, array.dtype) for array in arrays_in(work.args)]
        key = (work.task, work.observers, state.identity, *forms)
        program = self._programs.get(key)
        if program is None:
            return self._compile(work, key)
        self._programs.move_to_end(key)
        history.compilations.append(False)
        history.captured, history.identity = state.captured, state.identity
        history.changes_in_a_row = 0
        result, arrays = program.call(state.read(), work.args)
        return Graph(result, arrays, program.trace, program.has_float64)

    def _compile(self, work: Work, key: Hashable) -> Graph:
        state, history, routing = self._state, self._histories[work.task], self._routing
        captured, identity = state.captured, state.identity
        changed = history.captured is not None and history.identity != identity
        history.changes_in_a_row = history.changes_in_a_row + 1 if changed else 0
        if history.captured and history.changes_in_a_row >= MAX_CHANGES_IN_A_ROW:
            history.uncompiled = why_uncompiled.for_changing_values(
                history.captured, captured, routing
            )
            raise Retry
        history.captured, history.identity = captured, identity

        host_random = HostRandomState(captured.generators)
        program = _Program(work, state, routing)
        with host_random.noticing_new_generators():
            result, arrays = program.call(state.read(), work.args)
        if host_random.was_drawn_from():
            history.uncompiled = why_uncompiled.for_random_draws(captured, routing)
        elif why_uncompiled.stores_arrays_outside(captured, state.captured):
            history.uncompiled = why_uncompiled.for_changing_values(
                captured, state.captured, routing
            )
        if history.uncompiled:
            raise Retry

        program.has_float64 = any(a.dtype == mx.float64 for a in arrays_in((result, arrays)))
        # A trace that changed the Python around it would not do the same again.
        if state.identity == identity:
            self._programs[key] = program
        if len(self._programs) > MAX_PROGRAMS:
            self._programs.popitem(last=False)
            mx.clear_cache()
        history.compilations.append(not changed)
        if sum(history.compilations) >= _TOO_MANY_COMPILATIONS and len(self._programs) > 8:
            program.trace.findings.append(_RECOMPILING)
        return Graph(result, arrays, program.trace, program.has_float64)
