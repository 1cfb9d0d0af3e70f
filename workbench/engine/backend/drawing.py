"""Reads a lazy graph from MLX's drawing of it, which is the only view of every primitive."""

import io
from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx


class Drawn(NamedTuple):
    """An array of the graph: one of a primitive's outputs or, with no `primitive`, a source."""

    name: str
    primitive: str = ""
    inputs: tuple[str, ...] = ()
    output: int = 0


def draw(ends: list[mx.array], others: list[mx.array]) -> tuple[list[Drawn], dict[int, str]]:
    """All that leads to `ends`, with inputs first, and the name of each given array by its `id`.

    MLX lets a caller name only 1,024 arrays. So each list is made the inputs of one more node,
    behind an anchor, and there the drawing lists MLX's own names for them in order.
    """
    anchor, drawing = mx.stop_gradient(mx.array(0), stream=mx.cpu), io.StringIO()
    mx.export_to_dot(drawing, mx.depends(anchor, ends), mx.depends(anchor, others), anchor=anchor)
    graph, *lists = (part.splitlines()[1:] for part in drawing.getvalue().split('"anchor" -> '))
    return list(_parse(graph)), {
        id(array): edge.split('"')[1]
        for arrays, edges in zip((ends, others), lists, strict=True)
        for array, edge in zip(arrays, edges, strict=False)
    }


def _parse(lines: list[str]) -> Iterator[Drawn]:
    primitive, inputs, outputs = "", list[str](), 0
    for line in lines:
        before, text, after = line.split('"')
        if before == "{ rank=source; ":
            yield Drawn(text)
        elif before.endswith("label ="):  # A primitive. Its inputs follow, and then its outputs.
            primitive, inputs, outputs = text, [], 0
        elif after.startswith(" -> "):
            inputs.append(text)
        elif before.endswith(" -> "):
            yield Drawn(text, primitive, tuple(inputs), outputs)
            outputs += 1
