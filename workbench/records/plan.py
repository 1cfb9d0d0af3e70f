"""Where each layer and op of a step runs, and why."""

import itertools
from dataclasses import dataclass
from functools import cached_property

from workbench.display import HasPanel
from workbench.records.rows import Rows

# The parts of a step that are not layers of the model. They are placed like layers.
LOSS = "<loss>"
OPTIMIZER = "<optimizer>"

SIMULATED_NOTE = (
    '"gpu" is simulated: a second CPU stream that refuses what Metal refuses. '
    "Its timings say nothing about a Mac."
)


@dataclass(frozen=True)
class Hardware:
    """What "gpu" and "cpu" stood for. `gpu` is a name to show, or `None` where there is none."""

    cpu: str
    gpu: str | None = None
    simulated: bool = False

    @property
    def note(self) -> str:
        """The line that every table and panel carries when the GPU is the stand-in."""
        return SIMULATED_NOTE if self.simulated else ""


def device_label(device: str, hardware: Hardware) -> str:
    """The name of "gpu" or "cpu" in a sentence."""
    return "simulated GPU" if device == "gpu" and hardware.simulated else device.upper()


@dataclass(frozen=True)
class PlannedOp:
    """One call of an op. `reason` is "default", "rule", "code" or "fallback"."""

    layer: str
    op: str
    device: str
    reason: str
    dtype: str
    shape: tuple[int, ...]
    source: str
    kernel: str = "stock"


@dataclass(frozen=True)
class PlannedLayer:
    """One layer. The model itself has the path "", and `parent` is `None` at the top level.

    `parameters` includes the layer's children. `shape` is that of its first output, once seen.
    `kept` is the bytes that it and its children keep for the backward pass, once known.
    `recompute` is "rule" or "fallback" for a layer that is recomputed there, by itself or as part
    of one above it, and otherwise "".
    """

    layer: str
    parent: str | None
    type: str
    parameters: int
    trainable: int
    shape: tuple[int, ...] | None
    device: str
    reason: str
    kept: int | None = None
    recompute: str = ""


@dataclass(frozen=True)
class Segment:
    """`count` consecutive ops on one device, from `plan.ops[start]` on."""

    device: str
    start: int
    count: int
    first_layer: str
    last_layer: str


@dataclass(frozen=True, repr=False)
class Plan(HasPanel):
    """The ops of one step in the order they are built. Each gradient runs where its op does."""

    ops: Rows[PlannedOp]
    layers: Rows[PlannedLayer]
    hardware: Hardware

    @cached_property
    def segments(self) -> Rows[Segment]:
        """The runs of consecutive ops on one device."""
        segments, start = [], 0
        for device, group in itertools.groupby(self.ops, key=lambda op: op.device):
            ops = list(group)
            segments.append(Segment(device, start, len(ops), ops[0].layer, ops[-1].layer))
            start += len(ops)
        return Rows(Segment, segments, self.hardware.note)

    @property
    def crossings(self) -> int:
        """How often the step changes device."""
        return max(len(self.segments) - 1, 0)

    def __repr__(self) -> str:
        return f"{len(self.ops)} ops, {self.crossings} device crossings\n{self.ops}"
