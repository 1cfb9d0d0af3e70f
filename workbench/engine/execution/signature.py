"""What a trace built, in a form that can be compared with a later trace of the same step.

The hooks see each op's arguments, but not which array is which. MLX's own drawing of the graph has
the arrays and every primitive, hooked or not, but no values. A signature is made from both.
"""

import copy
import itertools
import zlib
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from workbench.engine.backend.calls import Call
from workbench.engine.backend.drawing import Drawn, draw
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.mlx_errors import has_no_value
from workbench.engine.backend.trees import arrays_in, host_view
from workbench.engine.tracing.tracer import Observer, Tracer

_CONSTANT, _VARIABLE, _UNCOMPUTABLE = range(3)


@dataclass(frozen=True)
class Op:
    """One call. `digest` stands for its result, and so for everything that led to it."""

    layer: str
    op: str
    arguments: str
    digest: int | None
    source: str = field(compare=False)


@dataclass(frozen=True)
class Signature:
    ops: list[Op]
    outputs: list[int | None]

    def first_difference(self, other: "Signature") -> Op | None:
        """The first op at which the two part. There is none if only unhooked code differs."""
        pairs = itertools.zip_longest(self.ops, other.ops)
        return next((mine or theirs for mine, theirs in pairs if mine != theirs), None)


class Signer(Observer):
    """Keeps each op of a trace that is being compiled, until `sign` is called."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self._calls: list[tuple[Call, mx.array]] = []
        self._built: dict[int, mx.array] = {}  # It holds the handles, so that no `id` is reused.
        self._unknown: list[mx.array] = []

    def built(self, proceed: Function, call: Call, *outcome: Any) -> Any:
        results = arrays_in(result := proceed(call, *outcome))
        self._add_unknown(call.inputs)
        self._built |= {id(array): array for array in results}
        arguments = tree_map(_text_of, (call.args, call.kwargs))
        self._calls.append((replace(call, args=arguments, kwargs={}), copy.copy(results[0])))
        return result

    def _add_unknown(self, arrays: list[mx.array]) -> None:
        self._unknown += [copy.copy(array) for array in arrays if id(array) not in self._built]

    def sign(
        self, inputs: list[mx.array], outputs: list[mx.array], extras: list[mx.array]
    ) -> tuple[Signature, list[bool]]:
        """The signature, and for each of `extras` whether it can be computed outside `mx.vmap`."""
        self._add_unknown(outputs)
        results = [array for _, array in self._calls]
        graph, names = draw([*outputs, *extras], [*results, *self._unknown, *inputs])
        positions = {names[id(array)]: position for position, array in enumerate(inputs)}
        nodes = _digests(graph, positions, {names[id(array)]: array for array in self._unknown})
        digests = {name: digest for name, (digest, _) in nodes.items()}
        ops = [
            Op(call.layer, call.op, str(call.args), digests.get(names[id(array)]), call.source)
            for call, array in self._calls
        ]
        self._calls, self._built, self._unknown = [], {}, []
        signature = Signature(ops, [digests[names[id(array)]] for array in outputs])
        return signature, [nodes[names[id(array)]][1] != _UNCOMPUTABLE for array in extras]


def _text_of(argument: Any) -> Any:
    if isinstance(argument, mx.array):
        return argument.shape, argument.dtype
    return _checksum(argument) if isinstance(argument, np.ndarray) else repr(argument)


def _checksum(values: np.ndarray) -> int:
    return hash((values.shape, zlib.crc32(np.ascontiguousarray(values).data)))


def _digests(
    graph: list[Drawn], inputs: dict[str, int], unknown: dict[str, mx.array]
) -> dict[str, tuple[int, int]]:
    """Each array's digest and kind."""
    nodes: dict[str, tuple[int, int]] = {}
    for name, primitive, sources, output in graph:
        operands = tuple([nodes[source] for source in sources])
        kind = max([kind for _, kind in operands], default=_CONSTANT)
        if name in inputs:
            nodes[name] = hash(("input", inputs[name])), _VARIABLE
        elif name in unknown and kind == _CONSTANT:
            nodes[name] = _digest_of_values(unknown[name])
        else:
            nodes[name] = hash((primitive, operands, output)), kind
    return nodes


def _digest_of_values(array: mx.array) -> tuple[int, int]:
    try:
        return _checksum(host_view(array)), _CONSTANT
    except (ValueError, RuntimeError) as error:
        if has_no_value(error):  # It is one of `mx.vmap`'s placeholders.
            return 0, _UNCOMPUTABLE
        raise
