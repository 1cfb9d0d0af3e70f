"""The memory that a step needs, from its graph and before anything is computed."""

import enum
from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.core as mx

from workbench.engine.backend.footprint import arithmetic, footprint
from workbench.engine.backend.graph import address_of, read_graph
from workbench.engine.backend.trees import arrays_in
from workbench.engine.execution.work import Graph, Work
from workbench.engine.memory.limit import bytes_in
from workbench.engine.step.tasks import Tasks

# Past this share of the limit, a step is near it.
NEAR = 0.85
# An update is made in place if it replaces this many bytes, and this share of the peak.
_LARGE_STATE, _LARGE_SHARE = 32 << 20, 0.2
# An update in place goes in about this many pieces, but in none that is very small.
_PIECES, _SMALLEST_PIECE = 24, 2 << 20


class Purpose(enum.Enum):
    """What a batch is run for. Each value is how a message names one such run."""

    STEP = "step"
    SHARE = "share of a step"  # Its gradients are added to those of other batches or processes.
    EVALUATION = "evaluation"
    PREDICTION = "prediction"

    @property
    def trains(self) -> bool:
        return self in (Purpose.STEP, Purpose.SHARE)


@dataclass(frozen=True)
class Need:
    """In bytes, with the state and the batch.

    Attributes:
        peak: The most that is held at once.
        least: The same, if MLX is made to wait for the device.
        largest: The most that one op allocates.
        arithmetic: A rough measure of the time.
        is_the_updates: Whether it is the optimizer's update that needs the `least`.
    """

    peak: int
    least: int
    largest: int = 0
    arithmetic: float = 0.0
    is_the_updates: bool = False

    def plus(self, more: int) -> "Need":
        return replace(self, peak=self.peak + more, least=self.least + more)

    def with_update(self, update: int) -> "Need":
        peak, least = max(self.peak, update), max(self.least, update)
        return replace(self, peak=peak, least=least, is_the_updates=least == update)


class Sizes(NamedTuple):
    """The bytes of a trainer's state.

    Attributes:
        optimizer: Its state, the master weights and the averaged ones.
        trainable: The weights that an update replaces, as it does the optimizer's state.
        gradients: One copy, in the type in which they are added up.
        has_phases: Whether a later part of a step may still undo an update, which therefore
            cannot be made in place.
    """

    weights: int
    optimizer: int
    trainable: int
    gradients: int
    has_phases: bool = False

    @classmethod
    def of(cls, tasks: Tasks) -> "Sizes":
        optimizer = bytes_in(tasks.update.state)
        trainable = arrays_in(tasks.model.trainable_parameters())
        return cls(
            max(bytes_in(tasks.state.read()) - optimizer, 0),
            optimizer,
            sum(array.nbytes for array in trainable),
            sum(array.size * max(array.itemsize, 4) for array in trainable),
            bool(tasks.phases),
        )

    @property
    def state(self) -> int:
        return self.weights + self.optimizer

    @property
    def updated(self) -> int:
        return self.trainable + self.optimizer

    @property
    def is_large(self) -> bool:
        """Whether an update replaces so much that holding it twice may matter."""
        return self.updated >= _LARGE_STATE and not self.has_phases

    def can_be_held_twice(self, in_place: Need, room: int) -> bool:
        """Whether a large state is still a small share of a step that needs `in_place`."""
        twice = in_place.peak + self.updated
        return self.updated < _LARGE_SHARE * twice and twice < NEAR * room

    @property
    def piece(self) -> int:
        """The bytes that an update in place replaces at a time."""
        return min(max(self.updated // _PIECES, _SMALLEST_PIECE), self.updated)


def weigh(tasks: Tasks, work: Work, graph: Graph) -> Need:
    """What evaluating `graph` takes beyond its arguments, and the state that it was built on."""
    ends = arrays_in((graph.result, graph.arrays))
    nodes = read_graph(ends, set(map(address_of, arrays_in((tasks.state.read(), work.args)))))
    peak, least, largest = footprint([nodes[address_of(end)] for end in ends], on_cpu=on_cpu(tasks))
    return Need(peak, least, largest, arithmetic(nodes.values()))


def on_cpu(tasks: Tasks) -> bool:
    """Whether the CPU's kernels do the work, whatever the device is called."""
    device = tasks.executor.routing.device_of("")
    has_gpu_kernels = mx.metal.is_available() or mx.cuda.is_available()
    return device.name == "cpu" or device.simulated or not has_gpu_kernels
