"""Gradients of the ops that make or take a triangular matrix."""

from typing import Any

import mlx.core as mx

from workbench.engine.gradients.rules import identity, onto_triangle, transposed, with_gradient


def tri_inv(a: mx.array, upper: bool = False) -> mx.array:
    """`mx.linalg.tri_inv`, with a gradient."""

    def gradient(_: mx.array, cotangent: mx.array, inverse: mx.array) -> mx.array:
        triangle = mx.triu if upper else mx.tril
        return triangle(-transposed(inverse) @ triangle(cotangent) @ transposed(inverse))

    return with_gradient(lambda a: mx.linalg.tri_inv(a, upper), gradient, a)


def solve_triangular(a: mx.array, b: mx.array, *, upper: bool = False) -> mx.array:
    """`mx.linalg.solve_triangular`, which MLX too computes through the inverse."""
    mx.linalg.solve_triangular(a, b, upper=upper)  # Never evaluated: it checks the arguments.
    return tri_inv(a, upper) @ b


def cholesky_inv(a: mx.array, upper: bool = False) -> mx.array:
    """`mx.linalg.cholesky_inv`, with a gradient."""
    inverse = tri_inv(a, upper)
    return inverse @ transposed(inverse) if upper else transposed(inverse) @ inverse


def cholesky(a: mx.array, upper: bool = False) -> mx.array:
    """`mx.linalg.cholesky`, with a gradient."""

    def gradient(_: mx.array, cotangent: mx.array, factor: mx.array) -> mx.array:
        if upper:
            cotangent, factor = transposed(cotangent), transposed(factor)
        inner = mx.tril(transposed(factor) @ mx.tril(cotangent))
        inner = mx.where(identity(inner), inner / 2, inner)
        inverse = tri_inv(factor)
        return onto_triangle(transposed(inverse) @ inner @ inverse, upper)

    return with_gradient(lambda a: mx.linalg.cholesky(a, upper), gradient, a)


def qr(a: mx.array) -> tuple[mx.array, mx.array]:
    """`mx.linalg.qr`, with a gradient. The leading columns of `a` must be independent."""

    def gradient(a: mx.array, cotangents: Any, outputs: Any) -> mx.array:
        (for_q, for_r), (q, r), rank = cotangents, outputs, min(a.shape[-2:])
        # In a wide matrix, the columns past the square only reach R, as Q's transpose times them.
        for_rest = for_r[..., rank:]
        for_q = for_q + a[..., rank:] @ transposed(for_rest)
        r, for_r = r[..., :rank], mx.triu(for_r[..., :rank])
        inner = r @ transposed(for_r) - transposed(for_q) @ q
        symmetric = mx.tril(inner) + transposed(mx.tril(inner, -1))
        for_square = (for_q + q @ symmetric) @ transposed(tri_inv(r, upper=True))
        return mx.concatenate([for_square, q @ for_rest], axis=-1)

    return with_gradient(mx.linalg.qr, gradient, a)
