"""Finds what each layer keeps for the backward pass, and what computing it again would cost."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import mlx.core as mx

from workbench.engine.backend.calls import Call, LayerCall
from workbench.engine.backend.footprint import VIEWS, arithmetic, viewed_input
from workbench.engine.backend.graph import Node, address_of, ancestors, read_graph
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.trees import arrays_in
from workbench.engine.tracing.trace import LayerCost
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.records.plan import LOSS, OPTIMIZER

_NO_LAYER = "<backward>"


class Survey(Observer):
    """Fills in the `costs` of a training pass's trace."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self._made: list[tuple[mx.array, str]] = []
        self._outputs: dict[str, int] = {}  # in the order in which the layers first ended
        self._values: list[mx.array] = []
        self._passes: list[tuple[list[mx.array], list[mx.array]]] = []  # values, and gradients

    def run(self, proceed: Function, *args: Any) -> Any:
        result = proceed(*args)
        self._survey(self._passes or [(self._values, arrays_in(result))])
        self._made, self._values, self._passes = [], [], []
        return result

    def call_layer(self, proceed: Function, call: LayerCall) -> Any:
        result = proceed(call)
        if call.path == OPTIMIZER:
            self._passes.append((self._values, arrays_in(call.args)))
            self._values = []
        elif call.path == LOSS:
            self._values += arrays_in(result)
        size = sum(array.nbytes for array in arrays_in(result))
        self._outputs[call.path] = self._outputs.get(call.path, 0) + size
        return result

    def built(self, proceed: Function, call: Call, *outcome: Any) -> Any:
        result = proceed(call, *outcome)
        self._made += [(array.__copy__(), call.layer) for array in arrays_in(result)]
        return result

    def _survey(self, passes: list[tuple[list[mx.array], list[mx.array]]]) -> None:
        """Each phase is a pass of its own, and a layer keeps what it keeps in the worst of them."""
        graph = read_graph(arrays_in(passes))
        layers: dict[Node, str] = {}
        kept, ops, earlier = Counter[str](), dict[str, list[Node]](), set[Node]()
        for values, gradients in passes:
            forward = ancestors((graph[address_of(value)] for value in values), earlier)
            earlier |= forward
            backward = ancestors((graph[address_of(array)] for array in gradients), earlier)
            earlier |= backward
            for array, layer in self._made:
                if (node := graph.get(address_of(array))) in forward:
                    layers |= dict.fromkeys(ancestors([node], known=layers) & forward, layer)
            own = Counter[str]()
            for node in _buffers(n for op in backward for n in op.inputs if n in forward):
                own[layers.get(node, LOSS)] += node.nbytes
            kept |= own
            layers |= dict.fromkeys(backward, _NO_LAYER)
        for node, layer in layers.items():
            ops.setdefault(layer, []).append(node)
        self.tracer.trace.costs = {
            layer: LayerCost(kept[layer], output, arithmetic(ops.get(layer, ())))
            for layer, output in self._outputs.items()
        }


def _buffers(nodes: Iterable[Node]) -> set[Node]:
    """The computed arrays whose memory `nodes` use."""
    found = set()
    for node in nodes:
        while node.primitive in VIEWS:
            node = viewed_input(node)
        if node.primitive:
            found.add(node)
    return found
