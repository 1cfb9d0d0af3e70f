"""Keeps a step's memory for the next step, and no more than that.

MLX's CPU-only build caches 32 MB of freed buffers and returns the rest to the system, so every
step pays a page fault for each page of its activations: a tenth to a quarter of a CNN's step.
Its GPU builds cache up to nearly all of the memory, which batches of varying length soon fill.
"""

import mlx.core as mx

_MLX_DEFAULT = 32 << 20
_MOST = 2 << 30
_ALWAYS_ALLOWED = 128 << 20


def trim_cache(memory_limit: int | None) -> None:
    """Empty MLX's cache if it holds far more than a step can reuse. Lowering its limit would not.

    A freed buffer is reused only at about its own size, so each new shape leaves more behind.
    """
    if (cached := mx.get_cache_memory()) > _ALWAYS_ALLOWED:
        crowds = memory_limit is not None and cached + mx.get_active_memory() > memory_limit
        if crowds or cached > 2 * mx.get_peak_memory():
            mx.clear_cache()


class BufferCache:
    """Lets MLX's cache grow with the memory that steps need, until `release`.

    A limit that the user has set is left alone, as is the limit under `cpu_kernels="stock"`.

    Attributes:
        memory_limit: The bytes that the arrays and the cache should stay under together.
    """

    def __init__(self, mode: str, memory_limit: int | None = None) -> None:
        self.memory_limit = memory_limit
        self._may_grow = mode != "stock"
        self._limit = _MLX_DEFAULT

    def fit(self) -> None:
        """Call this after each step. It is nearly free unless the peak has risen."""
        trim_cache(self.memory_limit)
        # The sizes that one step frees add up to more than its peak.
        wanted = min(mx.get_peak_memory() * 3 // 2, _MOST, self.memory_limit or _MOST)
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
        mx.clear_cache()
