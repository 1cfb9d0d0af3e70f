"""What the supervisor has learned from the workers that died, and the runs that they began."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from workbench.records.logs import Fallback
from workbench.records.store.files import replace_file

_ORDERS, _ENTRIES = "orders.json", "runs.json"
# The step of all that comes after a run, until the next one begins.
AFTERWARDS = 2**62


class Position(NamedTuple):
    """How far a worker has come: the number of the run, the step, and the call in that."""

    run: int = 0
    step: int = AFTERWARDS
    call: int = 0


@dataclass(frozen=True)
class Window:
    """Where the next worker goes op by op."""

    around: Position
    width: int

    def has(self, run: int, step: int, margin: int = 0) -> bool:
        return run == self.around.run and abs(step - self.around.step) <= self.width + margin

    def has_call(self, position: Position) -> bool:
        """A validation may have thousands, of which only a few are worth the time."""
        distance = min(position.call, abs(position.call - self.around.call))
        return self.has(position.run, position.step) and distance <= 2 * self.width


@dataclass(frozen=True)
class Move:
    """An op must leave `device`. `place` is a key of the engine's routing."""

    place: tuple[str, ...]
    device: str
    message: str


@dataclass
class Orders:
    """For the next worker.

    Attributes:
        placeholder: The folder that stands for a detached job until its first run begins.
        rows: What no trace will show, each with the number of its run, or 0 for every run.
    """

    placeholder: str | None = None
    window: Window | None = None
    moves: list[Move] = field(default_factory=list)
    is_uncompiled: bool = False
    outside_on_cpu: bool = False
    statistics_on_cpu: bool = False
    memory_limit: int | None = None
    rows: list[tuple[int, Fallback]] = field(default_factory=list)


@dataclass
class Entry:
    """A run of the job.

    Attributes:
        number: Counts the runs in the order in which they were first begun.
        signature: With some of its first `weights`, tells a later worker which call began it.
        copy: Its folder as it ended, if a later call has gone on in the folder itself.
    """

    number: int
    signature: str
    weights: list[float]
    path: str
    status: str = "running"
    copy: str | None = None


def read_orders(job: Path) -> Orders:
    return msgspec.json.decode((job / _ORDERS).read_bytes(), type=Orders)


def write_orders(job: Path, orders: Orders) -> None:
    replace_file(job / _ORDERS, [msgspec.json.encode(orders).decode()])


def read_entries(job: Path) -> list[Entry]:
    path = job / _ENTRIES
    return msgspec.json.decode(path.read_bytes(), type=list[Entry]) if path.exists() else []


def write_entries(job: Path, entries: list[Entry]) -> None:
    replace_file(job / _ENTRIES, [msgspec.json.encode(entries).decode()])
