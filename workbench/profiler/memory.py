"""Keeps the profiler's passes within memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from workbench.errors import WorkbenchError
from workbench.records.profile import size

_MOST_CACHED = 2 << 30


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
