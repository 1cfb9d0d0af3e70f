"""What a trace built, in a form that can be compared with a later trace of the same step.

The hooks see each op's arguments, but not which array is which. MLX's own drawing of the graph has
the arrays and every primitive, hooked or not, but no values. A signature is made from both.
"""

import copy
import io
import itertools
import zlib
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from workbench.engine.backend.calls import Call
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
        lines, names = _draw([*outputs, *extras], [*results, *self._unknown, *inputs])
        positions = {names[id(array)]: position for position, array in enumerate(inputs)}
        nodes = _digests(lines, positions, {names[id(array)]: array for array in self._unknown})
        digests = {name: digest for name, (digest, _) in nodes.items()}
        ops = [
            Op(call.layer, call.op, str(call.args), digests.get(names[id(array)]), call.source)
            for call, array in self._calls
        ]
        self._calls, self._built, self._unknown = [], {}, []
        signature = Signature(ops, [digests[names[id(array)]] for array in outputs])
        return signature, [nodes[names[id(array)]][1] != _UNCOMPUTABLE for array in extras]


def _draw(ends: list[mx.array], others: list[mx.array]) -> tuple[list[str], dict[int, str]]:
    """The lines of MLX's drawing of all that leads to `ends`, and each array's name in it, by id.

    MLX lets a caller name only 1,024 arrays. So each list is made the inputs of one more node,
    behind an anchor, and there the drawing lists MLX's own names for them in order.
    """
    anchor, drawing = mx.stop_gradient(mx.array(0), stream=mx.cpu), io.StringIO()
    mx.export_to_dot(drawing, mx.depends(anchor, ends), mx.depends(anchor, others), anchor=anchor)
    graph, *lists = (part.splitlines()[1:] for part in drawing.getvalue().split('"anchor" -> '))
    return graph, {
        id(array): edge.split('"')[1]
        for arrays, edges in zip((ends, others), lists, strict=True)
        for array, edge in zip(arrays, edges, strict=False)
    }


def _text_of(argument: Any) -> Any:
    if isinstance(argument, mx.array):
        return argument.shape, argument.dtype
    return _checksum(argument) if isinstance(argument, np.ndarray) else repr(argument)


def _checksum(values: np.ndarray) -> int:
    return hash((values.shape, zlib.crc32(np.ascontiguousarray(values).data)))


def _digests(
    lines: list[str], inputs: dict[str, int], unknown: dict[str, mx.array]
) -> dict[str, tuple[int, int]]:
    """Each array's digest and kind, from a drawing that lists inputs before what uses them."""
    nodes: dict[str, tuple[int, int]] = {}

    def add(name: str, digest: int, kind: int) -> None:
        if name in inputs:
            digest, kind = hash(("input", inputs[name])), _VARIABLE
        elif name in unknown and kind == _CONSTANT:
            digest, kind = _digest_of_values(unknown[name])
        nodes[name] = digest, kind

    recipe: list[Any] = []
    kind = _CONSTANT
    for line in lines:
        before, text, after = line.split('"')
        if before == "{ rank=source; ":
            add(text, 0, _CONSTANT)
        elif before.endswith("label ="):  # A primitive. Its inputs follow, and then its outputs.
            recipe, kind = [text], _CONSTANT
        elif after.startswith(" -> "):
            recipe.append(nodes[text][0])
            kind = max(kind, nodes[text][1])
        elif before.endswith(" -> "):
            add(text, hash(tuple(recipe)), kind)
            recipe.append("next output")
    return nodes


def _digest_of_values(array: mx.array) -> tuple[int, int]:
    try:
        return _checksum(host_view(array)), _CONSTANT
    except (ValueError, RuntimeError) as error:
        if has_no_value(error):  # It is one of `mx.vmap`'s placeholders.
            return 0, _UNCOMPUTABLE
        raise
