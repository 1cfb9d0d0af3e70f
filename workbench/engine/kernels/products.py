"""Matrix products: half precision through float32, and the gradient of a large dense layer."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from workbench.engine.backend.trees import HALF_TYPES
from workbench.engine.kernels.base import Kernel, after, custom

# A smaller weight stays in the cache, where reading it across its rows costs little.
_WORTHWHILE_WEIGHTS = 100_000
# A large half-precision weight is widened this many values at a time.
_BLOCK = 1 << 20


def matmul(a: mx.array, b: mx.array, /) -> Kernel | None:
    """For `matmul`."""
    is_weight = b.ndim == 2 and b.size >= _WORTHWHILE_WEIGHTS
    if is_weight and a.size and b.dtype in HALF_TYPES and a.dtype == b.dtype:
        return Kernel("matmul in float32", _in_blocks)
    return _through_float32(mx.matmul, "matmul in float32", (a, b), {})


def addmm(c: mx.array, a: mx.array, b: mx.array, /, *factors: Any, **named: Any) -> Kernel | None:
    """For `addmm`."""
    plain = all(isinstance(x, mx.array) and x.dtype == mx.float32 and x.size for x in (c, a, b))
    if plain and not (factors or named) and b.ndim == 2 and c.shape == b.shape[1:]:
        return Kernel("dense layer", _dense, worthwhile=b.size >= _WORTHWHILE_WEIGHTS)
    return _through_float32(mx.addmm, "addmm in float32", (c, a, b, *factors), named)


def _through_float32(
    op: Callable[..., mx.array], name: str, args: Any, kwargs: Any
) -> Kernel | None:
    """Run a half-precision product in float32 BLAS. MLX's own loop is some forty times slower."""
    dtype = op(*args, **kwargs).dtype

    def run(*args: Any, **kwargs: Any) -> mx.array:
        wide = [a.astype(mx.float32) if isinstance(a, mx.array) else a for a in args]
        return op(*wide, **kwargs).astype(dtype)

    return Kernel(name, run) if dtype in HALF_TYPES else None


def _in_blocks(x: mx.array, weight: mx.array) -> mx.array:
    """A product that casts the weight to float32 a block at a time, and again for the gradient.

    Keeping the float32 copies for the backward pass would take twice a frozen model's memory.
    """
    width = max(1, _BLOCK // len(weight))
    blocks = [slice(start, start + width) for start in range(0, weight.shape[1], width)]

    def forward(x: mx.array, weight: mx.array) -> mx.array:
        wide, pieces = x.astype(mx.float32), [x]
        for block in blocks:
            columns = after(weight[:, block], pieces[-1]).astype(mx.float32)
            pieces.append((wide @ columns).astype(x.dtype))
        return mx.concatenate(pieces[1:], axis=1)

    def gradient(x: mx.array, weight: mx.array, g: mx.array, _: mx.array) -> Any:
        total = mx.zeros(x.shape, mx.float32)
        for block in blocks:
            columns = after(weight[:, block], g, total).astype(mx.float32)
            total = total + g[:, block].astype(mx.float32) @ columns.T
        for_weight = (g.astype(mx.float32).T @ x.astype(mx.float32)).T
        return total.astype(x.dtype), for_weight.astype(weight.dtype)

    return custom(forward, gradient)(x.reshape(-1, len(weight)), weight).reshape(*x.shape[:-1], -1)


def _dense(bias: mx.array, x: mx.array, weight: mx.array) -> mx.array:
    """`addmm` with a weight gradient that has the same memory layout as `nn.Linear`'s weight.

    MLX's own gradient is transposed in memory, which doubles the time of the optimizer's update.
    """

    def gradient(_: mx.array, x: mx.array, weight: mx.array, g: mx.array, __: Any) -> Any:
        return g.sum(0), g @ weight.T, (g.T @ x).T

    rows = x.reshape(-1, x.shape[-1])
    return custom(mx.addmm, gradient)(bias, rows, weight).reshape(*x.shape[:-1], -1)
