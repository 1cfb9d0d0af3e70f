"""How much memory a step takes, and how much there is."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from workbench.engine.backend.trees import arrays_in
from workbench.engine.devices.device import Devices
from workbench.errors import WorkbenchError
from workbench.records.profile import size

_MOST_CACHED = 2 << 30


def bytes_in(tree: Any) -> int:
    """The size of the arrays in `tree`, counting a shared one once."""
    return sum({id(array): array.nbytes for array in arrays_in(tree)}.values())


def _total_memory(devices: Devices) -> int:
    """The memory that MLX's arrays are allocated from."""
    info = devices.gpu.info if devices.gpu else {}
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(info.get("memory_size") or info.get("total_memory") or machine)


def memory_limit(devices: Devices) -> tuple[int, str]:
    """The bytes that a step should stay under, and a phrase that names that limit."""
    info = devices.gpu.info if devices.gpu else {}
    if recommended := devices.named("auto").working_set:
        return int(recommended), "the GPU's recommended working set"
    is_real_gpu = devices.gpu is not None and not devices.gpu.simulated
    owner = "the GPU's" if is_real_gpu and "total_memory" in info else "this machine's"
    return _total_memory(devices), f"{owner} memory"


def refuse_past(ceiling: int) -> None:
    """Stop a pass before the system has to swap, or kills the process."""
    if (active := mx.get_active_memory()) > ceiling:
        raise WorkbenchError(
            f"Timing this step op by op has taken {size(active)} of memory, and may take "
            f"{size(ceiling)}. Pass a smaller batch. Nothing was changed."
        )


@contextmanager
def buffers_kept(cpu_kernels: str) -> Iterator[None]:
    """Let MLX reuse its buffers from pass to pass, as it does in training, then give them back.

    The passes need more memory than a step, so MLX's peak is reset afterwards.
    """
    previous = mx.set_cache_limit(_MOST_CACHED)
    if previous > _MOST_CACHED or cpu_kernels == "stock":
        mx.set_cache_limit(previous)
    try:
        yield
    finally:
        mx.set_cache_limit(previous)
        mx.clear_cache()
        mx.reset_peak_memory()
