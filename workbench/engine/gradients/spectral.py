"""Gradients of eigenvalues, singular values and their vectors.

The textbook formulas divide by the gaps between values, and so give NaN where two are equal,
which is common: an identity at initialisation, or a covariance of few samples. These stay finite,
and exact for losses that are differentiable there through the values or one matrix function.
"""

from typing import Any

import mlx.core as mx

from workbench.engine.gradients.rules import identity, onto_triangle, transposed, with_gradient

# Values closer than this many roundings of the largest one count as equal.
_TIE_ROUNDINGS = 16
_UNDETERMINED_SHARE = 1e-3


def eigh(a: mx.array, UPLO: str = "L") -> tuple[mx.array, mx.array]:
    """`mx.linalg.eigh` of a real matrix, with a gradient."""

    def gradient(_: mx.array, cotangents: Any, outputs: Any) -> mx.array:
        (for_values, for_vectors), (values, vectors) = cotangents, outputs
        inner = _in_own_basis(values, for_values, transposed(vectors) @ for_vectors)
        return onto_triangle(vectors @ inner @ transposed(vectors), upper=UPLO != "L")

    return _real_only(lambda a: mx.linalg.eigh(a, UPLO), gradient, a)


def eigvalsh(a: mx.array, UPLO: str = "L") -> mx.array:
    """`mx.linalg.eigvalsh` of a real matrix, with a gradient."""

    def gradient(a: mx.array, cotangent: mx.array, _: mx.array) -> mx.array:
        vectors = eigh(a, UPLO)[1]
        scaled = vectors * cotangent[..., None, :]
        return onto_triangle(scaled @ transposed(vectors), upper=UPLO != "L")

    return _real_only(lambda a: mx.linalg.eigvalsh(a, UPLO), gradient, a)


def svd(a: mx.array, compute_uv: bool = True) -> Any:
    """`mx.linalg.svd` of a real matrix, with a gradient.

    The vectors past the shorter side have no defined directions, so a loss may depend only on the
    space that they span.
    """
    if compute_uv:
        return _real_only(mx.linalg.svd, _svd_gradient, a)

    def gradient(a: mx.array, cotangent: mx.array, _: mx.array) -> mx.array:
        (u, _, vt), rank = svd(a), min(a.shape[-2:])
        return (u[..., :rank] * cotangent[..., None, :]) @ vt[..., :rank, :]

    return _real_only(lambda a: mx.linalg.svd(a, compute_uv=False), gradient, a)


def norm(a: mx.array, /, ord: Any = None, axis: Any = None, keepdims: bool = False) -> mx.array:
    """`mx.linalg.norm`, with a gradient for the nuclear and spectral norms too."""
    stock = mx.linalg.norm(a, ord, axis, keepdims)  # This also checks the arguments.
    axes = range(a.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
    if len(axes) != 2 or ord not in ("nuc", 2, -2):
        return stock
    axes = [axis % a.ndim for axis in axes]
    matrices = a.transpose([axis for axis in range(a.ndim) if axis not in axes] + axes)
    reduce = mx.sum if ord == "nuc" else mx.max if ord == 2 else mx.min
    return reduce(svd(matrices, compute_uv=False), -1).reshape(stock.shape)


def _real_only(op: Any, gradient: Any, a: mx.array) -> Any:
    # These formulas would be silently wrong for complex input. MLX's own refusal is better.
    return op(a) if a.dtype == mx.complex64 else with_gradient(op, gradient, a)


def _svd_gradient(a: mx.array, cotangents: Any, outputs: Any) -> mx.array:
    (for_u, for_values, for_vt), (u, values, vt) = cotangents, outputs
    if a.shape[-2] < a.shape[-1]:
        flipped = (transposed(for_vt), for_values, transposed(for_u))
        return transposed(
            _svd_gradient(transposed(a), flipped, (transposed(vt), values, transposed(u)))
        )
    rank, noise = a.shape[-1], _noise(values)
    u, spare, for_u, for_spare = u[..., :rank], u[..., rank:], for_u[..., :rank], for_u[..., rank:]
    left, right = transposed(u) @ for_u, vt @ transposed(for_vt)
    sums = values[..., None, :] + values[..., :, None]
    turning = _divide((left - right) - transposed(left - right), 2 * sums, sums > noise)
    inner = _in_own_basis(values, for_values, left + right) + turning
    outside = spare @ (transposed(spare) @ for_u - transposed(for_spare) @ u)
    return (u @ inner + _divide(outside, values[..., None, :], values[..., None, :] > noise)) @ vt


def _in_own_basis(values: mx.array, for_values: mx.array, mixing: mx.array) -> mx.array:
    """A symmetric matrix's gradient in its eigenbasis. `mixing` is the vectors' cotangent there."""
    gaps = values[..., None, :] - values[..., :, None]
    tied = mx.abs(gaps) <= _noise(values)
    apart = _divide(mixing - transposed(mixing), 2 * gaps, ~tied)
    within = _tie_slopes(tied, for_values, mixing) * (mixing + transposed(mixing)) / 2
    return mx.where(identity(values), for_values[..., None, :], mx.where(tied, within, apart))


def _tie_slopes(tied: mx.array, for_values: mx.array, mixing: mx.array) -> mx.array:
    """Per row, the factor that turns `mixing` into the gradient among equal values.

    For a matrix function V f(values) V', that block of the gradient is `mixing` times f' / 2f. We
    cannot see f, but the block's diagonal is `for_values`, so a line fitted to the diagonal gives
    the factor. Its intercept absorbs any term of the loss that uses the values alone.
    """

    def mean(terms: mx.array) -> mx.array:
        return mx.where(tied, terms, 0).sum(-1, keepdims=True) / tied.sum(-1, keepdims=True)

    x = mx.where(identity(mixing), mixing, 0).sum(-2, keepdims=True)
    y = for_values[..., None, :]
    negligible = 1e3 * mx.finfo(x.dtype).eps ** 1.5 * mean(transposed(mean(mixing * mixing)))
    centred = x - mean(x)
    spread, size = mean(centred * centred), mean(x * x)
    through_origin = _divide(mean(x * y), size, size > negligible)
    fitted = _divide(mean(centred * (y - mean(y))), spread, spread > negligible)
    return mx.where(spread > negligible, fitted, through_origin)


def is_undetermined(outputs: Any, cotangents: Any) -> mx.array:
    """Whether equal values of `eigh` or `svd` leave a part of the gradient unknown.

    That is so where the loss tells the vectors of equal values apart, and where it is a matrix
    function that is zero there, as the logarithm is at the identity.
    """
    if len(outputs) == 2:
        (values, vectors), (for_values, for_vectors) = outputs, cotangents
        mixing = transposed(vectors) @ for_vectors
    else:
        (u, values, vt), (for_u, for_values, for_vt) = outputs, cotangents
        rank = values.shape[-1]
        mixing = transposed(u[..., :rank]) @ for_u[..., :rank]
        mixing = mixing + vt[..., :rank, :] @ transposed(for_vt[..., :rank, :])
    tied = mx.abs(values[..., None, :] - values[..., :, None]) <= _noise(values)
    pairs = tied & ~identity(values)

    def largest(terms: mx.array, where: Any = True) -> mx.array:
        return mx.where(where, mx.abs(terms), 0).max(-1, keepdims=True)

    # Each figure below has one value for each row, which stands for that row's set of ties.
    scale = largest(mixing).max(-2, keepdims=True)
    turns = largest(mixing - transposed(mixing), pairs) > _UNDETERMINED_SHARE * scale
    vanishes = largest(transposed(largest(mixing, tied)), tied) <= _TIE_ROUNDINGS * 1e-7 * scale
    spread = largest(for_values[..., None, :] - for_values[..., :, None], pairs)
    differ = spread > _UNDETERMINED_SHARE * largest(for_values[..., None, :])
    blank = (scale == 0) & tied.all(-1, keepdims=True) & pairs.any(-1, keepdims=True)
    return (turns | (vanishes & differ) | blank).any()


def _noise(values: mx.array) -> mx.array:
    largest = mx.abs(mx.stop_gradient(values)).max(-1)[..., None, None]
    return _TIE_ROUNDINGS * mx.finfo(values.dtype).eps * largest


def _divide(top: mx.array, bottom: mx.array, where: mx.array) -> mx.array:
    """The quotient, and zero elsewhere, with no NaN in its own gradient either."""
    return mx.where(where, top / mx.where(where, bottom, 1), 0)
