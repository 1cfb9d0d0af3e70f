"""One call of a task, and the graph that it builds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import mlx.core as mx

from workbench.engine.backend.hooks import Function
from workbench.engine.backend.trees import map_arrays
from workbench.engine.data.batch import TargetRange
from workbench.engine.data.columns import Column
from workbench.engine.execution.transaction import State
from workbench.engine.placement.routing import Routing
from workbench.engine.tracing.assertions import Assertion
from workbench.engine.tracing.ceiling import Ceiling
from workbench.engine.tracing.double_softmax import DoubleSoftmax
from workbench.engine.tracing.factorisations import Factorisations
from workbench.engine.tracing.forward import ForwardTape, Replay
from workbench.engine.tracing.indices import Indices
from workbench.engine.tracing.recompute import Recomputing, Segment
from workbench.engine.tracing.survey import Survey
from workbench.engine.tracing.trace import Trace
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.records.logs import Fallback, Finding


@dataclass(frozen=True)
class Work:
    """One call of a task. `task(tracer, *args)` gives a tree of arrays.

    Attributes:
        step: The training step under way, for messages.
        trains: Whether it is a part of that step, and not an evaluation after it.
        targets: The ranges of the targets, which are checked against the loss.
        columns: The user's whole arrays, from which the last arrays of `args` were cut.
        observers: Kinds of observer that change what the task computes.
        recomputed: What the backward pass computes again.
        surveys: Whether a new trace of it gets the `costs` of its layers.
        tapes: Whether a program of it keeps its forward pass, for the calls that are measured.
        measure: A function that is given that pass before this call is evaluated.
        ceiling: The active bytes that one op may not take the pass beyond.
        checks_indices: False for a timing of single ops, which a check would evaluate early.
        approve: A function that sees the trace before anything is evaluated, and may raise.
        admit: A function that sees the graph before anything is evaluated, and may raise.
        notify: A function that receives each finding.
        log_row: A function that receives each fallback that no trace holds, and its step.
    """

    task: Function
    args: tuple[Any, ...]
    step: int | None = None
    trains: bool = False
    targets: Sequence[TargetRange] = ()
    columns: Sequence[Column] = ()
    observers: tuple[type[Observer], ...] = ()
    recomputed: frozenset[Segment] = frozenset()
    surveys: bool = False
    tapes: bool = False
    measure: Callable[[Replay], object] | None = None
    ceiling: int | None = None
    checks_indices: bool = True
    approve: Callable[[Trace], object] = lambda trace: None
    admit: Callable[["Work", "Graph"], object] = lambda work, graph: None
    notify: Callable[[Finding], object] = lambda finding: None
    log_row: Callable[[Fallback, int | None], object] = lambda row, step: None

    def tracer(self, routing: Routing, *, compiled: bool = False, thorough: bool = False) -> Tracer:
        """With `thorough`, an uncompiled pass also checks the indices that the model computes."""
        tracer = Tracer(routing, compiled=compiled, step=self.step, targets=self.targets)
        if self.recomputed:
            tracer.attach(lambda tracer: Recomputing(tracer, self.recomputed))
        if self.surveys:
            tracer.attach(Survey)
        if ceiling := self.ceiling:
            tracer.attach(lambda tracer: Ceiling(tracer, ceiling))
        tracer.attach(DoubleSoftmax)
        tracer.attach(Factorisations)
        if self.checks_indices:
            tracer.attach(lambda tracer: Indices(tracer, thorough))
        for kind in self.observers:
            tracer.attach(kind)
        return tracer

    def quietly(self) -> "Work":
        """The same work for a dry run, which refuses nothing and reports nothing."""
        return replace(self, approve=Work.approve, notify=Work.notify, log_row=Work.log_row)

    def report(self, finding: Finding | None) -> None:
        if finding:
            self.notify(replace(finding, step=self.step or 0))


class Graph(NamedTuple):
    """What a task built and nothing has evaluated yet.

    Attributes:
        arrays: The state's new arrays.
        assertions: What must be checked in this call, each with the array that it judges.
        overwritten: The positions, among the state's old arrays, of those changed in place.
        replay: The forward pass, if the work is measured.
    """

    result: Any
    arrays: list[mx.array]
    trace: Trace
    assertions: Sequence[tuple[Assertion, mx.array]] = ()
    may_have_float64: bool = True
    overwritten: Sequence[int] = ()
    replay: Replay | None = None


def interpret(work: Work, state: State, tracer: Tracer) -> Graph:
    """Run the Python of `work`, on the arrays that `state` holds."""
    state.before_python()
    # The user's code can change an array in place, so it gets new handles on the same data. One
    # that is also held outside the layers must stay one, and the transaction has a copy of it.
    before, outside = state.read(), {id(node.value) for node in state.captured.buffers}
    handles = {id(a): a if id(a) in outside else a.__copy__() for a in before}
    state.write([handles[id(array)] for array in before])
    args = map_arrays(mx.array.__copy__, work.args)
    tracer.attach(state.leftovers.observer)
    tape = tracer.attach(ForwardTape) if work.measure else None
    result = tracer.run(work.task, args, state.captured.reach.functions)
    state.scan()
    # An array that was left alone gets its old handle back, which the user may have kept.
    originals = {id(handles[id(array)]): array for array in before}
    arrays = [a if id(a) in tracer.overwritten else originals.get(id(a), a) for a in state.read()]
    overwritten = [n for n, a in enumerate(before) if id(handles[id(a)]) in tracer.overwritten]
    replay = Replay(*tape.take()) if tape else None
    assertions = tracer.take_assertions()
    return Graph(result, arrays, tracer.trace, assertions, overwritten=overwritten, replay=replay)
