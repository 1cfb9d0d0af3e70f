"""An update that replaces the state piece by piece, so that it is never held twice.

Once a piece is replaced, the step cannot be undone. So the update is first computed and thrown
away, which finds any refusal, error or NaN, and only then computed for good.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import mlx.core as mx

from workbench.engine.backend.graph import Node, address_of, ancestors, read_graph
from workbench.engine.backend.trees import arrays_in
from workbench.engine.devices.failures import finished_on_cpu_row
from workbench.engine.execution.executor import Executor
from workbench.engine.execution.work import Graph, Work
from workbench.engine.memory.need import Sizes
from workbench.engine.placement.routing import Routing
from workbench.engine.placement.rules import Placement
from workbench.engine.step.sample import Sample
from workbench.engine.step.tasks import Figures, Tasks
from workbench.engine.step.update import read_report
from workbench.engine.tracing.trace import Trace


class Piece(NamedTuple):
    """Some parameters by their positions, and those of their arrays in the state."""

    parameters: list[int]
    arrays: list[int]


class InPlace:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._pieces: list[Piece] = []
        self._pieces_for: object = None
        self._on_cpu: Executor | None = None

    def prove(self, work: Work, sample: Sample | None) -> tuple[list[float], Figures, Trace]:
        """The squared norm of each gradient, the learning rates and the trace. Nothing changes."""
        executor, identity = self._tasks.executor, self._tasks.state.identity

        def see(graph: Graph) -> tuple[list[float], Figures, Trace]:
            if identity is not self._pieces_for:
                self._pieces = list(pieces_of(graph, Sizes.of(self._tasks).piece))
                self._pieces_for = identity
            for before in (True, False):
                executor.judge(work, graph, before=before)
            report, squares = graph.result[1], list[float]()
            arrays, checks = dict(enumerate(graph.arrays)), dict(enumerate(report.pop("checks")))
            graph.arrays.clear()
            report.pop("averages", None)
            weights = self._weights_by_position() if sample else {}
            for piece in self._pieces:
                report["checks"] = [checks.pop(n) for n in piece.parameters]
                executor.compute((new := {n: arrays.pop(n) for n in piece.arrays}, report))
                squares += (read := read_report(report))[0]
                if sample:
                    with sample.timed():
                        for position in filter(weights.__contains__, new):
                            sample.measure_weight(*weights[position], new[position])
                del new
            return squares, read[1], graph.trace

        return executor.inspect(work, see, will_evaluate=True)

    def _weights_by_position(self) -> dict[int, tuple[str, mx.array]]:
        """The trained parameters with their paths, by their positions in the state."""
        update, state = self._tasks.update, self._tasks.state.read()
        paths = dict(zip(map(id, update.weights()), update.parameters, strict=False))
        return {n: (paths[id(array)], array) for n, array in enumerate(state) if id(array) in paths}

    def stage(self, work: Work) -> Callable[[], None]:
        """Put the proven update in the state, lazily. The result computes it.

        Call that when nothing holds the old state. In case the GPU fails midway, the same update
        waits on the CPU. Each of its arrays holds on to just what it is computed from.
        """
        executor, spare = self._tasks.executor, {}
        if executor.routing.devices.gpu:
            spare = self._cpu_executor().inspect(
                work.quietly(), lambda g: dict(enumerate(g.arrays))
            )
        executor.stage(work)
        return functools.partial(self._commit, spare, work.step)

    def _commit(self, spare: dict[int, mx.array], step: int | None) -> None:
        executor, state = self._tasks.executor, self._tasks.state
        for piece in self._pieces:
            try:
                self._compute(piece)
            except RuntimeError as error:
                if not spare:
                    raise
                state.write([spare.pop(n, array) for n, array in enumerate(state.read())])
                executor.drain()
                self._tasks.log_row(finished_on_cpu_row(error), step)
                self._compute(piece)
            for position in piece.arrays:
                spare.pop(position, None)

    def _compute(self, piece: Piece) -> None:
        arrays = self._tasks.state.read()
        self._tasks.executor.compute([arrays[position] for position in piece.arrays])

    def _cpu_executor(self) -> Executor:
        routing = self._tasks.executor.routing
        layers = routing.placement.layers
        if self._on_cpu is None or self._on_cpu.routing.placement.layers is not layers:
            on_cpu = Routing(routing.devices, "cpu", Placement(layers))
            self._on_cpu = self._tasks.executor.fork(on_cpu)
        return self._on_cpu


def pieces_of(graph: Graph, piece_bytes: int) -> Iterator[Piece]:
    """Each parameter goes with the arrays of the state that are computed on the way to it."""
    report = graph.result[1]
    averages = report.get("averages") or [None] * len(report["checks"])
    checks = list(map(arrays_in, zip(report["checks"], averages, strict=True)))
    nodes = read_graph([*graph.arrays, *arrays_in(checks)])
    positions: dict[Node, list[int]] = {}
    for position, array in enumerate(graph.arrays):
        positions.setdefault(nodes[address_of(array)], []).append(position)
    seen, piece, size = set[Node](), Piece([], []), 0
    for parameter, check in enumerate(checks):
        seen |= (new := ancestors([nodes[address_of(array)] for array in check], seen))
        arrays = [node for node in new if node in positions]
        own = sum(node.nbytes for node in arrays if node.primitive)
        if size and size + own > piece_bytes:
            yield piece
            piece, size = Piece([], []), 0
        piece.parameters.append(parameter)
        piece.arrays.extend(position for node in arrays for position in positions.pop(node))
        size += own
    piece.arrays.extend(position for rest in positions.values() for position in rest)
    yield piece
