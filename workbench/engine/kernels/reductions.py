"""Max-pooling's gradient, and the ops that exponentiate along an axis."""

import math
from typing import Any

import mlx.core as mx

from workbench.engine.kernels import elementwise
from workbench.engine.kernels.base import Kernel, after, custom

# MLX's unfused kernels vectorise along the last axis once it is this long.
_WIDE = 16


def pooled_max(x: Any, /, axis: Any = None, keepdims: bool = False) -> Kernel | None:
    """For `max` as `nn.MaxPool` calls it, on (batch, *places, *window, channels)."""
    if not isinstance(x, mx.array) or not isinstance(axis, tuple | list) or keepdims:
        return None
    rank = len(axis)
    window = list(range(rank + 1, 2 * rank + 1))
    if not rank or x.ndim != 2 * rank + 2 or sorted(a % x.ndim for a in axis) != window:
        return None
    single = all(x.shape[a] == 1 for a in window)
    if single or not x.size or not mx.issubdtype(x.dtype, mx.floating):
        return None
    # Working in the image's own order of axes saves copying the gradient back into it.
    order = [0, *(a for within in window for a in (within - rank, within)), x.ndim - 1]
    within = tuple(range(2, x.ndim - 1, 2))

    def gradient(x: mx.array, cotangent: mx.array, largest: mx.array) -> mx.array:
        def spread(a: mx.array) -> mx.array:
            # Kept from fusing: a fused loop over a broadcast is not vectorised.
            return after(mx.broadcast_to(a, x.shape), cotangent)

        winning = mx.stop_gradient(x == spread(mx.expand_dims(largest, within)))
        winners = winning.view(mx.uint8).astype(x.dtype)  # Three times as fast as from bool.
        share = mx.expand_dims(cotangent, within) / winners.sum(within, keepdims=True)
        return winners * spread(share)

    def run(x: mx.array, /, *_: Any, **__: Any) -> mx.array:
        return custom(lambda x: x.max(within), gradient)(x.transpose(order))

    worthwhile = x.dtype == mx.float32 and x.shape[-1] >= _WIDE and x.size >= elementwise.WORTHWHILE
    return Kernel("max-pool", run, worthwhile)


def softmax(x: Any, /, axis: Any = None, precise: bool = False) -> Kernel | None:
    """For `softmax`."""
    return _exponential("softmax", lambda x, *_, **__: _softmax(x, axis), x)


def logsumexp(x: Any, /, axis: Any = None, keepdims: bool = False) -> Kernel | None:
    """For `logsumexp`, which is most of a cross-entropy over many classes."""

    def run(x: mx.array, /, *_: Any, **__: Any) -> mx.array:
        largest = mx.stop_gradient(x.max(axis, keepdims=True))
        largest = mx.where(mx.isinf(largest), 0, largest)
        result = mx.log(elementwise.exp(x - largest).sum(axis, keepdims=True)) + largest
        return result if keepdims else result.squeeze(axis)

    return _exponential("logsumexp", run, x)


def attention(
    q: mx.array, k: mx.array, v: mx.array, *, scale: float, mask: Any = None, **others: Any
) -> Kernel | None:
    """For `fast.scaled_dot_product_attention`, which on a CPU is two products and a softmax."""
    plain = all(value is None or value is False for value in others.values())
    if not plain or q.shape[1] != k.shape[1] or any(a.dtype != mx.float32 for a in (q, k, v)):
        return None
    if not (q.size and k.size):
        return None

    def run(q: mx.array, k: mx.array, v: mx.array, **settings: Any) -> mx.array:
        # The scores are keys by queries: MLX vectorises a sum over any axis but the last.
        q, k, v = map(mx.contiguous, (q, k, v))
        scores, mask = k @ (q * scale).swapaxes(-1, -2), settings.get("mask")
        keys, queries = scores.shape[-2:]
        if isinstance(mask, str) and mask == "causal":
            mask = mx.arange(keys - queries, keys)[:, None] >= mx.arange(keys)
        if isinstance(mask, mx.array):
            mask = mx.contiguous(mask.reshape(1, -1).T if mask.ndim < 2 else mask.swapaxes(-1, -2))
            hides = mask.dtype == mx.bool_
            scores = mx.where(mask, scores, mx.finfo(mx.float32).min) if hides else scores + mask
        return (v.swapaxes(-1, -2) @ _softmax(scores, -2)).swapaxes(-1, -2)

    scores = math.prod(q.shape[:-1]) * k.shape[-2]
    return Kernel("vectorised attention", run, worthwhile=scores >= elementwise.WORTHWHILE)


def _exponential(name: str, run: Any, x: Any) -> Kernel | None:
    if not isinstance(x, mx.array) or x.dtype != mx.float32 or not x.size or not x.ndim:
        return None
    return Kernel(f"vectorised {name}", run, worthwhile=x.size >= elementwise.WORTHWHILE)


def _softmax(x: mx.array, axis: Any) -> mx.array:
    def forward(x: mx.array) -> mx.array:
        weights = elementwise.exp(x - mx.stop_gradient(x.max(axis, keepdims=True)))
        return weights * (1 / weights.sum(axis, keepdims=True))

    def gradient(_: mx.array, cotangent: mx.array, y: mx.array) -> mx.array:
        return y * (cotangent - (y * cotangent).sum(axis, keepdims=True))

    return custom(forward, gradient)(x)
