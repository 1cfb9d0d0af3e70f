"""Matrix products: half precision through float32, and the gradient of a large dense layer."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from workbench.engine.kernels.base import HALVES, Kernel, custom

# A smaller weight stays in the cache, where reading it across its rows costs little.
_WORTHWHILE_WEIGHTS = 100_000


def matmul(*args: Any) -> Kernel | None:
    """For `matmul`."""
    return _through_float32(mx.matmul, "matmul in float32", args, {})


def addmm(c: mx.array, a: mx.array, b: mx.array, /, *factors: Any, **named: Any) -> Kernel | None:
    """For `addmm`."""
    plain = all(isinstance(x, mx.array) and x.dtype == mx.float32 and x.size for x in (c, a, b))
    if plain and not (factors or named) and b.ndim == 2 and c.shape == b.shape[1:]:
        return Kernel("dense layer", _dense, worthwhile=b.size >= _WORTHWHILE_WEIGHTS)
    return _through_float32(mx.addmm, "addmm in float32", (c, a, b, *factors), named)


def _through_float32(
    op: Callable[..., mx.array], name: str, args: Any, kwargs: Any
) -> Kernel | None:
    """BLAS has no narrower type, and MLX's own loop is some forty times slower."""
    dtype = op(*args, **kwargs).dtype

    def run(*args: Any, **kwargs: Any) -> mx.array:
        wide = [a.astype(mx.float32) if isinstance(a, mx.array) else a for a in args]
        return op(*wide, **kwargs).astype(dtype)

    return Kernel(name, run) if dtype in HALVES else None


def _dense(bias: mx.array, x: mx.array, weight: mx.array) -> mx.array:
    """`nn.Linear` passes its weight transposed, so MLX's gradient lies across the weight in memory.

    This one lies along it, which halves the time of the optimizer's update.
    """

    def gradient(_: mx.array, x: mx.array, weight: mx.array, g: mx.array, __: Any) -> Any:
        return g.sum(0), g @ weight.T, (g.T @ x).T

    rows = x.reshape(-1, x.shape[-1])
    return custom(mx.addmm, gradient)(bias, rows, weight).reshape(*x.shape[:-1], -1)
