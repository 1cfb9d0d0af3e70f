"""Gradients of inverses, linear systems and determinants."""

from typing import Any

import mlx.core as mx

from workbench.engine.gradients.rules import identity, transposed, with_gradient
from workbench.engine.gradients.spectral import svd


def inv(a: mx.array) -> mx.array:
    """`mx.linalg.inv`, with a gradient."""

    def gradient(_: mx.array, cotangent: mx.array, inverse: mx.array) -> mx.array:
        return -transposed(inverse) @ cotangent @ transposed(inverse)

    return with_gradient(mx.linalg.inv, gradient, a)


def pinv(a: mx.array) -> mx.array:
    """`mx.linalg.pinv`, with the gradient that holds while the rank stays the same."""

    def gradient(a: mx.array, cotangent: mx.array, p: mx.array) -> mx.array:
        if a.shape[-2] < a.shape[-1]:
            # The products below are square in the columns, so make those the shorter side.
            return transposed(gradient(transposed(a), transposed(cotangent), transposed(p)))
        pt, gt = transposed(p), transposed(cotangent)
        outside_columns, outside_rows = gt @ (p @ pt), pt @ (p @ gt)
        return (
            (outside_columns - a @ (p @ outside_columns))
            + (outside_rows - outside_rows @ (p @ a))
            - pt @ (cotangent @ pt)
        )

    return with_gradient(mx.linalg.pinv, gradient, a)


def solve(a: mx.array, b: mx.array) -> mx.array:
    """`mx.linalg.solve`, with gradients for both arguments."""

    def gradient(inputs: Any, cotangent: mx.array, x: mx.array) -> tuple[mx.array, mx.array]:
        a, b = inputs
        for_b = solve(transposed(a), cotangent)
        return _summed_to(a, -for_b @ transposed(x)), _summed_to(b, for_b)

    if a.ndim == 2 and b.ndim == 1:
        return solve(a, b[:, None])[:, 0]
    return with_gradient(mx.linalg.solve, gradient, a, b)


def _summed_to(like: mx.array, gradient: mx.array) -> mx.array:
    broadcast = [axis for axis, size in enumerate(like.shape) if size != gradient.shape[axis]]
    return gradient.sum(broadcast, keepdims=True).astype(like.dtype)


def det(a: mx.array) -> mx.array:
    """`mx.linalg.det`, with a gradient that is right for singular matrices too."""

    def gradient(a: mx.array, cotangent: mx.array, _: mx.array) -> mx.array:
        # The cofactors, found without an inverse. LAPACK raises on NaN where det gives NaN.
        finite = mx.isfinite(a)
        u, values, vt = svd(mx.where(finite, a, 0))
        others = mx.where(identity(a), 1, values[..., None, :]).prod(-1)
        sign = mx.sign(mx.linalg.det(mx.stop_gradient(u @ vt)))
        cofactors = (u * others[..., None, :]) @ vt
        return (sign * cotangent)[..., None, None] * mx.where(finite, cofactors, mx.nan)

    return with_gradient(mx.linalg.det, gradient, a)


def slogdet(a: mx.array) -> tuple[mx.array, mx.array]:
    """`mx.linalg.slogdet`, with a gradient."""

    def gradient(a: mx.array, cotangents: Any, outputs: Any) -> mx.array:
        # inv raises on a singular matrix. Its logarithm is -inf, so give a gradient to match.
        regular = mx.isfinite(outputs[1])[..., None, None]
        inverse = inv(mx.where(regular, a, identity(a)))
        return cotangents[1][..., None, None] * mx.where(regular, transposed(inverse), mx.nan)

    return with_gradient(mx.linalg.slogdet, gradient, a)
