"""The memory that the optimizer's part of a step takes, where it runs after the gradients."""

import weakref

from workbench.engine.backend.footprint import footprint
from workbench.engine.backend.graph import address_of, ancestors, read_graph
from workbench.engine.backend.trees import arrays_in
from workbench.engine.execution.work import Graph
from workbench.engine.memory.in_place import pieces_of
from workbench.engine.memory.need import Sizes, on_cpu, weigh
from workbench.engine.step.tasks import Step, Tasks

_known = weakref.WeakKeyDictionary[Tasks, tuple[object, dict[bool, int]]]()


def update_need(tasks: Tasks, sizes: Sizes, *, in_place: bool) -> int:
    """The most bytes that it holds beside the state and the gradients."""
    form = (tasks.executor.routing.placement, sizes)
    if _known.get(tasks, (None,))[0] != form:
        _known[tasks] = form, _weigh(tasks, sizes)
    return _known[tasks][1][in_place]


def _weigh(tasks: Tasks, sizes: Sizes) -> dict[bool, int]:
    # Only the shapes of the gradients matter, and the weights have those.
    work = tasks.update_work(Step([]), tasks.model.trainable_parameters()).quietly()

    def see(graph: Graph) -> dict[bool, int]:
        return {False: weigh(tasks, work, graph).peak, True: _largest_piece(tasks, graph, sizes)}

    return tasks.executor.fork().inspect(work, see)


def _largest_piece(tasks: Tasks, graph: Graph, sizes: Sizes) -> int:
    checks, most = graph.result[1]["checks"], 0
    sources = set(map(address_of, tasks.state.read()))
    nodes = read_graph(arrays_in((graph.arrays, checks)), sources)
    for piece in pieces_of(graph, sizes.piece):
        arrays = [graph.arrays[n] for n in piece.arrays], [checks[n] for n in piece.parameters]
        ends = [nodes[address_of(array)] for array in arrays_in(arrays)]
        most = max(most, footprint(ends, on_cpu=on_cpu(tasks)).peak)
        for node in ancestors(ends):  # The later pieces find these computed.
            node.primitive, node.inputs = "", []
    return most
