"""Keeps a step's memory for the next step.

MLX's CPU-only build caches 32 MB of freed buffers and returns the rest to the system, so every
step pays a page fault for each page of its activations: a tenth to a quarter of a CNN's step.
Its GPU builds already cache everything.
"""

import mlx.core as mx

_MLX_DEFAULT = 32 << 20
_MOST = 2 << 30


class BufferCache:
    """Lets MLX's cache grow with the memory that steps need, until `release`.

    A limit that the user has set is left alone, as is everything under `cpu_kernels="stock"`.
    """

    def __init__(self, mode: str) -> None:
        self._may_grow = mode != "stock"
        self._limit = _MLX_DEFAULT

    def fit(self) -> None:
        """Call this after each step. It is nearly free unless the peak has risen."""
        # Freed buffers are reused only at their own size, so they add up to more than the peak.
        # Tying the limit to the peak keeps changing shapes from filling memory with odd sizes.
        wanted = min(mx.get_peak_memory() * 3 // 2, _MOST)
        if not self._may_grow or wanted <= self._limit:
            return
        previous = mx.set_cache_limit(wanted)
        if previous == self._limit:
            self._limit = wanted
        else:
            mx.set_cache_limit(previous)
            self._may_grow, self._limit = False, _MLX_DEFAULT

    def release(self) -> None:
        """Give the memory back. Call this when the run ends, however it ends."""
        if self._limit != _MLX_DEFAULT:
            previous = mx.set_cache_limit(_MLX_DEFAULT)
            if previous != self._limit:
                mx.set_cache_limit(previous)
            self._limit = _MLX_DEFAULT
