"""Which layer feeds which in a taped pass, and where its activation functions are."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from workbench.engine.tracing.tape import Op
from workbench.records.plan import LOSS

# After anything else, a tanh or a sigmoid is a part of another function, such as GELU.
_AFFINE = ("add", "addmm", "matmul", "conv1d", "conv2d", "conv3d")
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
        activation: "relu", "tanh" or "sigmoid", if it goes into that and nowhere else.
    """

    layer: str
    sources: frozenset[int]
    activation: str = ""


@dataclass(frozen=True)
class Flow:
    """`points` are by address, and each is after its sources. `visits` are in order."""

    points: dict[int, Point]
    visits: list[Visit]


def flow_of(tape: list[Op], visits: list[Visit], lost: set[int]) -> Flow:
    """`visits` come in the order in which they ended. The `lost` arrays cannot be computed."""
    makers: dict[int | None, str] = {}
    for visit in visits:
        makers.setdefault(visit.input, visit.caller)
        makers.setdefault(visit.output, visit.layer)
    activations = _activations(tape, makers)
    points: dict[int, Point] = {}
    nearest: dict[int, frozenset[int]] = {}
    made = {address for op in tape for address in op.outputs}

    def note(address: int, sources: frozenset[int]) -> None:
        nearest[address] = sources
        if address in makers or address in activations:
            kind, layer = activations.get(address, ("", LOSS))
            points[address] = Point(makers.get(address, layer), sources, kind)
            nearest[address] = frozenset([address])

    for address in makers:
        if not (address is None or address in made or address in lost):
            note(address, frozenset())
    for op in tape:
        sources = frozenset().union(*(nearest.get(address, ()) for address in op.inputs))
        if len(sources) > _MOST_SOURCES:  # A sum over a long loop would collect them all.
            sources = frozenset(sorted(sources)[:_MOST_SOURCES])
        for address in op.outputs:
            if address not in nearest:
                note(address, sources)
    return Flow(points, sorted(visits))


def _activations(tape: list[Op], makers: dict[int | None, str]) -> dict[int, tuple[str, str]]:
    """By the address of its input, the kind of each activation and the layer that applies it."""
    uses = Counter(address for op in tape for address in op.inputs)
    names = {address: op.call.op for op in tape if op.call for address in op.outputs}
    found = {}
    for op in tape:
        if not op.call or op.call.layer == LOSS or len(op.inputs) != 1:
            continue
        (address,), call = op.inputs, op.call
        is_relu = call.op == "maximum" and any(type(a) in (int, float) and not a for a in call.args)
        is_direct = address in makers or names.get(address) in _AFFINE
        if (is_relu or call.op in ("tanh", "sigmoid")) and is_direct and uses[address] == 1:
            found[address] = "relu" if is_relu else call.op, call.layer
    return found
