"""How much memory there is, and how much a trainer may use."""

import functools
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from workbench.engine.backend.internals import counts_tasks, forget_failed_tasks
from workbench.engine.backend.lookout import lookout
from workbench.engine.backend.trees import arrays_in
from workbench.engine.devices.device import Devices
from workbench.records.profile import size

# An estimate may be this much too high, and a system can compress or swap a little.
_CLEARLY = 1.2


class Limit(NamedTuple):
    """The bytes that a step should stay under.

    Attributes:
        name: A phrase that says where the limit comes from.
        is_given: Whether the user set it. Such a limit is on the trainer's own arrays, and is
            never passed. The default one is shared with the process's other arrays.
        machine: The memory that arrays are allocated from.
    """

    bytes: int
    name: str
    is_given: bool
    machine: int

    @property
    def impossible(self) -> int:
        """The bytes past which a step is not even tried."""
        return int(self.machine * _CLEARLY)

    def __str__(self) -> str:
        return f"{size(self.bytes)} ({self.name})"


def limit_for(devices: Devices, given: int | None = None) -> Limit:
    info = devices.gpu.info if devices.gpu and not devices.gpu.simulated else {}
    machine = int(info.get("memory_size") or info.get("total_memory") or _host_memory())
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:
        machine = min(machine, address_space)
    if (lowered := lookout.orders.memory_limit) and lowered < (given or machine):
        return Limit(lowered, "lowered after the system ended the process", False, machine)
    if given is not None:
        return Limit(given, "memory_limit", True, max(machine, given))
    if recommended := devices.named("auto").working_set:
        return Limit(min(recommended, machine), "the GPU's recommended working set", False, machine)
    owner = "the GPU's" if "total_memory" in info else "this machine's"
    return Limit(machine, f"{owner} memory", False, machine)


@functools.cache
def _host_memory() -> int:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # A container may be given less.
        return min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory


def bytes_in(tree: Any) -> int:
    """The size of the arrays in `tree`, counting a shared one once."""
    return sum({id(array): array.nbytes for array in arrays_in(tree)}.values())


@contextmanager
def waiting_above(active: int | None, devices: Devices) -> Iterator[None]:
    """Past so many `active` bytes, make MLX wait for the device instead of allocating ahead."""
    if active is None:
        yield
        return
    if counts_tasks():  # One that any earlier failure has left would be waited for for ever.
        forget_failed_tasks(devices.streams)
    previous = mx.set_memory_limit(active := max(active, 1))
    try:
        mx.set_memory_limit(min(previous, active))
        yield
    finally:
        mx.set_memory_limit(previous)
