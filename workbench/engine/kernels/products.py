"""Half-precision matrix products through float32, the narrowest type that BLAS has."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from workbench.engine.kernels.base import HALVES, Kernel


def through_float32(name: str) -> Callable[..., Kernel | None]:
    """Offer the op `name` in float32 wherever its result would be of half precision."""

    def offer(*args: Any, **kwargs: Any) -> Kernel | None:
        dtype = getattr(mx, name)(*args, **kwargs).dtype
        if dtype not in HALVES:
            return None

        def run(*args: Any, **kwargs: Any) -> mx.array:
            wide = [a.astype(mx.float32) if isinstance(a, mx.array) else a for a in args]
            return getattr(mx, name)(*wide, **kwargs).astype(dtype)

        return Kernel(f"{name} in float32", run)

    return offer
