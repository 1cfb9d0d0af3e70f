"""A step's forward pass, in a form that can be computed apart from the step.

To read a layer's output inside the compiled step would change its kernels and its memory, and to
call the model again would repeat the effects of its Python. So the ops are taped as the step is
traced, and a sampled step replays the tape, one layer at a time. What the tape reads from code that
no hook sees is *borrowed*: it becomes an output of the step, which computes it anyway.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from workbench.engine.backend.calls import Call, LayerCall
from workbench.engine.backend.graph import Node, address_of, ancestors, read_graph
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.lookout import lookout
from workbench.engine.backend.observer import observed_by
from workbench.engine.backend.trees import arrays_in, is_float
from workbench.engine.devices.device import Device
from workbench.engine.placement.routing import Route
from workbench.engine.tracing.dataflow import Flow, Visit, flow_of
from workbench.engine.tracing.tape import PLACEHOLDER, Op, Taping, leading_to
from workbench.engine.tracing.tracer import Tracer
from workbench.records.plan import LOSS, OPTIMIZER

# One process must not wait for the others at a step that they do not sample.
_COLLECTIVES = ("AllReduce", "AllGather", "ReduceScatter", "Send", "Recv")
# What an array depends on: nothing, the inputs of the step, or something that has no value here.
_CONSTANT, _VARIABLE, _UNCOMPUTABLE = range(3)


@dataclass(frozen=True)
class Forward:
    """The tape of one pass.

    Attributes:
        given: For each array that a replay is given, its position among those.
    """

    ops: list[Op]
    given: dict[int, int]
    constants: dict[int, mx.array]
    flow: Flow
    cpu_kernels: str


class Replay:
    """A tape with the arrays of one call: the step's inputs, and then what is borrowed."""

    def __init__(self, forward: Forward, arrays: Sequence[mx.array]) -> None:
        self.flow, self._ops, self._kernels = forward.flow, forward.ops, forward.cpu_kernels
        if lookout.orders.statistics_on_cpu:
            cpu = Route(Device("cpu"))
            self._ops = [op._replace(route=op.route and cpu) for op in self._ops]
        self.arrays = forward.constants | {a: arrays[n] for a, n in forward.given.items()}

    def drop_uncomputed(self) -> None:
        """After the pass has been evaluated, leave out what it turned out not to need."""
        graph = read_graph(self.arrays.values())
        lost = {a for a, array in self.arrays.items() if not _is_at_hand(graph[address_of(array)])}
        self.arrays = {a: array for a, array in self.arrays.items() if a not in lost}
        self._ops = _computable(self._ops, lost)

    def __iter__(self) -> Iterator[tuple[int, mx.array]]:
        """Each point of the flow with its lazy value. No array is held longer than it is needed."""
        values, self.arrays, points = self.arrays, {}, self.flow.points
        uses = Counter(address for op in self._ops for address in op.inputs)
        yield from [(address, array) for address, array in values.items() if address in points]
        for op in self._ops:
            values |= zip(
                op.outputs, op.run([values[a] for a in op.inputs], self._prepare), strict=True
            )
            uses.subtract(op.inputs)
            for address in {*op.inputs}.difference(op.outputs):
                if not uses[address]:
                    del values[address]
            for address in dict.fromkeys(op.outputs):
                if address in points:
                    yield address, values[address]
                if not uses[address]:
                    del values[address]

    def _prepare(self, call: Call, route: Route) -> tuple[Call, str]:
        # The other tuned kernels are many ops, which take much memory unless they are fused.
        is_product = call.op.startswith(("conv", "matmul", "addmm"))
        return route.prepare(call, self._kernels if is_product else "stock")


class ForwardTape(Taping):
    """Tapes all that runs inside a layer or the loss.

    Args:
        inputs: The placeholders of a pass that is being compiled.
    """

    def __init__(self, tracer: Tracer, inputs: Sequence[mx.array] = ()) -> None:
        super().__init__(tracer)
        self._inputs = [self.address(array) for array in inputs]
        self._visits: list[Visit] = []
        self._results: list[int] = []
        self._begun = 0

    def call_layer(self, proceed: Function, call: LayerCall) -> Any:
        # Outside the loss, a layer is only called again by `mx.checkpoint`, for its gradient.
        is_forward = call.path == LOSS or (self.is_taping and call.path != OPTIMIZER)
        return self.of_layer(proceed, call) if is_forward else proceed(call)

    def of_layer(self, proceed: Function, call: LayerCall) -> Any:
        """Tape this call."""
        was_taping, self.is_taping, is_layer = self.is_taping, True, call.module is not None
        caller, order = self.tracer.path, self._begun
        given = self._first_float((call.args, call.kwargs)) if is_layer else None
        self._begun += 1
        try:
            result = proceed(call)
        finally:
            self.is_taping = was_taping
        if not was_taping:
            self._results += map(self.address, arrays_in(result))
        if is_layer:
            made, is_main = self._first_float(result), call.method == "__call__"
            self._visits.append(Visit(order, call.path, caller, given, made, is_main))
        return result

    def _first_float(self, tree: Any) -> int | None:
        floats = (array for array in arrays_in(tree) if is_float(array) and array.size)
        return next(map(self.address, floats), None)

    def take(self) -> tuple[Forward, list[mx.array]]:
        """What was taped, and the arrays that it borrows. This keeps none of them."""
        tape, arrays, visits = self.tape, self.arrays, self._visits
        self.tape, self.arrays, self._visits = [], {}, []
        made = {address for op in tape for address in op.outputs}
        inputs = set(self._inputs)
        unknown = [address for address in arrays if not (address in made or address in inputs)]
        with observed_by(None):
            graph = read_graph(arrays[address] for address in unknown)
        kinds = _kinds(graph, inputs)
        repeated = {a for a in unknown if any(map(_begins_a_repeat, _chain(graph[a])))}
        aliases = {
            a: op for a in unknown if a not in repeated and (op := self._alias(graph[a], arrays))
        }
        ends = [a for visit in visits for a in (visit.input, visit.output) if a is not None]
        tape = _with_aliases(tape, aliases, [*ends, *self._results])
        # MLX never computes what the loss ignores, so that may fail or be larger than the memory.
        used = _used(tape, self._results, graph)
        largest = max((arrays[address].nbytes for address in used & arrays.keys()), default=0)
        lost = repeated | {address for address, array in arrays.items() if array.nbytes > largest}
        for address in set(unknown) - aliases.keys():
            if kinds[address] == _UNCOMPUTABLE or not (
                address in used or _is_at_hand(graph[address])
            ):
                lost.add(address)
        tape = _computable(tape, lost)
        flow = flow_of(tape, visits, arrays, lost)
        ops, read = leading_to(tape, flow.points)
        borrowed = [a for a in read if a not in inputs and kinds[a] == _VARIABLE]
        positions = {address: n for n, address in enumerate((*self._inputs, *borrowed))}
        given = {address: positions[address] for address in read if address in positions}
        constants = {address: arrays[address] for address in read if address not in given}
        forward = Forward(ops, given, constants, flow, self.tracer.routing.cpu_kernels)
        return forward, [arrays[address] for address in borrowed]

    def _alias(self, node: Node, arrays: dict[int, mx.array]) -> Op | None:
        """The op that makes `node` from a known array, if MLX or the engine only passed that on."""
        array, casts = arrays[address := node.address], 0
        while (source := _passed_on(node)) and (casts := casts + (node.primitive == "AsType")) < 2:
            if (known := arrays.get((node := source).address)) is None:
                continue
            if not casts:
                return Op([node.address], [address])
            if mx.float64 in (known.dtype, array.dtype):
                return None
            call = Call("", "astype", _cast, (PLACEHOLDER, array.dtype), {})
            return Op([node.address], [address], call, Route(self.tracer.routing.device_of("")))
        return None


def _cast(array: mx.array, dtype: mx.Dtype) -> mx.array:
    return array.astype(dtype)


def _passed_on(node: Node) -> Node | None:
    if node.primitive in ("Copy", "StopGradient", "AsType"):
        return node.inputs[0]
    if node.primitive == "Depends":
        return node.inputs[node.outputs.index(node)]
    if node.primitive == "CustomTransforms":  # Its inputs end with the results of its function.
        return node.inputs[node.outputs.index(node) - len(node.outputs)]
    return None


def _chain(node: Node | None) -> Iterator[Node]:
    """`node`, and all that it was passed on from."""
    while node:
        yield node
        node = _passed_on(node)


def _is_at_hand(node: Node) -> bool:
    """Whether nothing need be computed for it."""
    return any(not each.primitive for each in _chain(node))


def _begins_a_repeat(node: Node) -> bool:
    """`mx.checkpoint` calls its function again on inputs that wait for its first results."""
    awaited = node.inputs[len(node.outputs) :] if node.primitive == "Depends" else ()
    return any(each.primitive == "CustomTransforms" for each in awaited)


def _kinds(graph: dict[int, Node], inputs: set[int]) -> dict[int, int]:
    kinds: dict[int, int] = {}
    for address, node in graph.items():
        if address in inputs:
            kinds[address] = _VARIABLE
        elif node.is_placeholder or node.primitive in _COLLECTIVES:
            kinds[address] = _UNCOMPUTABLE
        else:
            kinds[address] = max((kinds[each.address] for each in node.inputs), default=_CONSTANT)
    return kinds


def _with_aliases(tape: list[Op], aliases: dict[int, Op], ends: list[int]) -> list[Op]:
    """`tape` with each alias just before its first use."""
    ops: list[Op] = []
    pending = dict(aliases)

    def add_aliases(addresses: list[int]) -> None:
        for address in addresses:
            if op := pending.pop(address, None):
                add_aliases(op.inputs)
                ops.append(op)

    for op in tape:
        add_aliases(op.inputs)
        ops.append(op)
    add_aliases(ends)
    return ops


def _used(tape: list[Op], results: list[int], graph: dict[int, Node]) -> set[int]:
    """The arrays that `results` are computed from, by the tape or by code that it lacks."""
    _, sources = leading_to(tape, results)
    untaped = ancestors(graph[address] for address in sources if address in graph)
    ops, _ = leading_to(tape, [*results, *(node.address for node in untaped)])
    taped = (address for op in ops for address in (*op.inputs, *op.outputs))
    return {*sources, *taped, *(node.address for node in untaped)}


def _computable(tape: list[Op], lost: set[int]) -> list[Op]:
    """The ops that need nothing `lost`. What the others make is added to that."""
    ops = []
    for op in tape:
        if lost.isdisjoint((*op.inputs, *op.outputs)):
            ops.append(op)
        else:
            lost.update(op.outputs)
    return ops
