"""Which layer feeds which in a taped pass."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from workbench.engine.tracing.roles import activations_in, derived_from, products_in, targets_in
from workbench.engine.tracing.tape import Op
from workbench.records.plan import LOSS

_MOST_SOURCES = 16


class Visit(NamedTuple):
    """One call of a layer, with the addresses of its first input and output that hold floats.

    Attributes:
        order: Its place among the calls, by when they began.
        is_main: Whether it is a call of the layer itself, and not of another of its methods.
    """

    order: int
    layer: str
    caller: str
    input: int | None
    output: int | None
    is_main: bool


class Point(NamedTuple):
    """An array that is measured.

    Attributes:
        layer: The one whose own code made it.
        sources: The nearest points that it was computed from.
        activation: "relu", "tanh" or "sigmoid", if it goes into that and nowhere else, or
            "periodic" if it goes into a sine or a cosine.
        is_product: Whether a matrix has multiplied it since its sources.
    """

    layer: str
    sources: frozenset[int]
    activation: str
    is_product: bool


@dataclass(frozen=True)
class Flow:
    """`points` are by address, and each is after its sources. `visits` are in order.

    Attributes:
        multiplied: For each point that a matrix multiplies, the first layer that does so.
        multipliers: All the layers that multiply with a matrix. A table is not one.
        targets: The points that the loss compares the model's answer with.
    """

    points: dict[int, Point]
    visits: list[Visit]
    multiplied: dict[int, str]
    multipliers: frozenset[str]
    targets: frozenset[int]


def flow_of(
    tape: list[Op], visits: list[Visit], arrays: Mapping[int, mx.array], lost: set[int]
) -> Flow:
    """`visits` come in the order in which they ended. The `lost` arrays cannot be computed."""
    makers = _makers(visits)
    activations = activations_in(tape, makers)
    products = products_in(tape, derived_from(tape, makers), arrays)
    answers = derived_from(tape, [visit.output for visit in visits if visit.output is not None])
    targets = frozenset(targets_in(tape, answers))
    # A layer may prepare its input before it multiplies. A recurrent one then does so many times.
    firsts = {product.layer: product.signal for product in reversed(products)}
    owners = dict.fromkeys(targets, LOSS) | {signal: layer for layer, signal in firsts.items()}
    owners |= {address: layer for address, (_, layer) in activations.items()} | makers

    points: dict[int, Point] = {}
    nearest: dict[int, frozenset[int]] = {}
    multiplied = {product.output for product in products}

    def note(address: int, sources: frozenset[int]) -> None:
        nearest[address], array = sources, arrays[address]
        if address in owners and array.size and array.dtype != mx.complex64:
            kind, _ = activations.get(address, ("", ""))
            points[address] = Point(owners[address], sources, kind, address in multiplied)
            nearest[address] = frozenset([address])
            multiplied.discard(address)

    made = {address for op in tape for address in op.outputs}
    for address in owners:
        if not (address in made or address in lost):
            note(address, frozenset())
    for op in tape:
        sources = frozenset().union(*(nearest.get(address, ()) for address in op.inputs))
        if len(sources) > _MOST_SOURCES:  # A sum over a long loop would collect them all.
            sources = frozenset(sorted(sources)[:_MOST_SOURCES])
        if not multiplied.isdisjoint(op.inputs):
            multiplied.update(op.outputs)
        for address in op.outputs:
            if address not in nearest:
                note(address, sources)
    takers = {p.signal: p.layer for p in reversed(products) if p.signal in points}
    return Flow(points, sorted(visits), takers, frozenset(firsts), targets)


def _makers(visits: list[Visit]) -> dict[int, str]:
    """For each input and output of a layer, the layer whose own code made it."""
    makers: dict[int, str] = {}
    handed_down: set[int] = set()
    for visit in visits:
        if visit.input is not None and visit.input not in makers:
            handed_down.add(visit.input)
        if visit.input in handed_down and makers.get(visit.input, visit.layer) == visit.layer:
            makers[visit.input] = visit.caller
        if visit.output is not None:
            makers.setdefault(visit.output, visit.layer)
    return makers
