"""A task compiled for one placement, one set of shapes and one state of the Python around it."""

import itertools
import weakref
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.engine.backend.random_state import key_arrays
from workbench.engine.backend.trees import arrays_in, host_view, map_arrays, with_arrays
from workbench.engine.execution.signature import Signature, Signer
from workbench.engine.execution.transaction import State
from workbench.engine.execution.work import Graph, Work, interpret
from workbench.engine.placement.routing import Routing
from workbench.engine.tracing.assertions import Assertion
from workbench.engine.tracing.forward import Forward, ForwardTape, Replay
from workbench.engine.tracing.trace import Trace

# The widest input whose range is followed for each column, as a table of several ids needs.
_MOST_COLUMNS = 64
_PLACEHOLDER = mx.array(0)


class Program:
    """Its first call runs the task's Python, and later calls replay the graph.

    MLX would silently reuse a stale graph for the same function, so each program is a new closure.

    Attributes:
        signature: What the Python built.
        looks_due: How many of the next calls must run the Python again, to compare.
        differences: How many of the latest such looks found another graph.
        is_first_trace: Whether no earlier program was made for the same call.
        unchecked: The first and the last step that replayed the graph since the latest look.
    """

    def __init__(self, work: Work, state: State, routing: Routing) -> None:
        self.trace = Trace()
        self.signature: Signature | None = None
        self.looks_due, self.differences, self.is_first_trace = 1, 0, True
        self.unchecked: tuple[int, int] | None = None
        self._assertions: list[Assertion] = []
        self._checked_ranges: dict[int, tuple[Any, Any]] = {}
        self._has_float64 = True
        self._forward: Forward | None = None
        # Only arrays can pass through `mx.compile`, so the structures around them stay here.
        args = map_arrays(lambda _: _PLACEHOLDER, work.args)
        # Those hold the batch.
        template = replace(work, args=args, columns=(), admit=Work.admit, measure=None)
        link = weakref.proxy(self)

        def function(arrays: list[mx.array], arguments: list[mx.array]) -> list[Any]:
            return link._trace(
                replace(template, args=with_arrays(template.args, arguments)),
                state,
                routing,
                arrays,
            )

        random_state = [mx.random.state]
        self._call = mx.compile(function, inputs=random_state, outputs=random_state)

    def _trace(
        self, work: Work, state: State, routing: Routing, arrays: list[mx.array]
    ) -> list[Any]:
        state.before_python()
        state.write(arrays)
        inputs = [*arrays, *arrays_in(work.args), *key_arrays()]
        tracer = work.tracer(routing, compiled=True)
        signer = tracer.attach(Signer)
        tape = tracer.attach(lambda tracer: ForwardTape(tracer, inputs)) if work.tapes else None
        graph = interpret(work, state, tracer)
        self._forward, borrowed = tape.take() if tape else (None, [])
        results, judged = arrays_in(graph.result), [array for _, array in graph.assertions]
        self.signature, computable = signer.sign(inputs, results + graph.arrays, judged)
        self.trace, self._result = graph.trace, map_arrays(lambda _: _PLACEHOLDER, graph.result)
        self._assertions = list(itertools.compress((a for a, _ in graph.assertions), computable))
        self._has_float64 = any(array.dtype == mx.float64 for array in results + graph.arrays)
        # MLX would give each output a new handle. Arrays that are kept or shared stay so.
        distinct = {id(array): array for array in (*arrays, *graph.arrays)}
        positions = {key: position for position, key in enumerate(distinct)}
        self._positions = [positions[id(array)] for array in graph.arrays]
        self._overwritten, new = graph.overwritten, list(distinct.values())[len(arrays) :]
        return [results, new, list(itertools.compress(judged, computable)), borrowed]

    def __call__(self, work: Work, state: State) -> Graph:
        is_look, arguments = self.signature is None, arrays_in(work.args)
        keys = [key.__copy__() for key in key_arrays()] if work.measure else []
        results, new, judged, borrowed = self._call(old := state.read(), arguments)
        arrays = list(map((old + new).__getitem__, self._positions))
        assertions = list(zip(self._assertions, judged, strict=True))
        # An assertion that is left out is never evaluated, and so costs the device nothing.
        if assertions and not self._has_new_indices(work, arguments) and not is_look:
            assertions = [pair for pair in assertions if not pair[0].before]
        result = with_arrays(self._result, results)
        graph = Graph(result, arrays, self.trace, assertions, self._has_float64, self._overwritten)
        if work.measure and self._forward:
            return graph._replace(replay=Replay(self._forward, old + arguments + keys + borrowed))
        return graph

    def replay_unless_checked(self, work: Work, state: State) -> Graph | None:
        """The graph, if it can be evaluated as it is, with no look at its indices first."""
        ranges, graph = dict(self._checked_ranges), self(work, state)
        if graph.may_have_float64 or any(assertion.before for assertion, _ in graph.assertions):
            self._checked_ranges = ranges
            return None
        return graph

    def _has_new_indices(self, work: Work, arguments: list[mx.array]) -> bool:
        """Whether an input that indices come from goes beyond the values that were checked."""
        early = [a.sources for a in self._assertions if not a.range_in(work.columns)]
        is_new = False
        for position in frozenset().union(*early):
            values = host_view(arguments[position])
            least, most = self._checked_ranges.get(position, (np.inf, -np.inf))
            if np.count_nonzero(values < least) or np.count_nonzero(values > most):
                axis = 0 if values.ndim == 2 and values.shape[1] <= _MOST_COLUMNS else None
                low, high = values.min(axis), values.max(axis)
                self._checked_ranges[position] = np.minimum(low, least), np.maximum(high, most)
                is_new = True
        return is_new
