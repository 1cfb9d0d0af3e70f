"""Ops and their gradients in NumPy's float64, for those that MLX cannot compute in it.

Each takes its op's arguments, and gives the result and a function. That function turns the result's
gradient into pairs of an input and its gradient.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Result = tuple[np.ndarray, Callable[[np.ndarray], list[tuple[np.ndarray, np.ndarray]]]]


def conv_general(
    x: np.ndarray,
    weight: np.ndarray,
    stride: Any = 1,
    padding: Any = 0,
    kernel_dilation: Any = 1,
    input_dilation: Any = 1,
    groups: int = 1,
    flip: bool = False,
) -> Result:
    """One matrix product for each position in the kernel."""
    sizes, kernel = np.array(x.shape[1:-1]), np.array(weight.shape[1:-1])
    low, high = np.broadcast_to(padding, (2, len(sizes)))
    stride, spread, gaps = np.broadcast_arrays(stride, kernel_dilation, input_dilation, sizes)[:3]
    counts = ((sizes - 1) * gaps + low + high - (kernel - 1) * spread) // stride + 1
    grouped = x.reshape(*x.shape[:-1], groups, -1)
    filters = weight.reshape(groups, -1, *weight.shape[1:])

    def taps() -> Iterator[tuple[Any, Any, Any]]:
        """For each position: its weights, the outputs that it reaches and the inputs it reads."""
        for position in np.ndindex(*kernel):
            offsets = (kernel - 1 - position if flip else np.array(position)) * spread - low
            outputs, inputs = [], []
            for count, step, offset, gap, size in zip(
                counts, stride, offsets, gaps, sizes, strict=True
            ):
                index, rest = np.divmod(np.arange(count) * step + offset, gap)
                is_real = (rest == 0) & (index >= 0) & (index < size)  # and neither padding nor gap
                outputs.append(np.flatnonzero(is_real))
                inputs.append(index[is_real])
            every = slice(None)
            yield (every, every, *position), (every, *np.ix_(*outputs)), (every, *np.ix_(*inputs))

    result = np.zeros((len(x), *counts, *filters.shape[:2]))
    for tap, outputs, inputs in taps():
        result[outputs] += np.einsum(
            "...gc,goc->...go", grouped[inputs], filters[tap], optimize=True
        )

    def backward(gradient: np.ndarray) -> Any:
        gradient = gradient.reshape(result.shape)
        of_x, of_filters = np.zeros(grouped.shape), np.zeros(filters.shape)
        for tap, outputs, inputs in taps():
            part = gradient[outputs]
            of_x[inputs] += np.einsum("...go,goc->...gc", part, filters[tap], optimize=True)
            rows = (a.reshape(-1, *a.shape[-2:]) for a in (part, grouped[inputs]))
            of_filters[tap] = np.einsum("ngo,ngc->goc", *rows, optimize=True)
        return [(x, of_x.reshape(x.shape)), (weight, of_filters.reshape(weight.shape))]

    return result.reshape(*result.shape[:-2], len(weight)), backward


def conv(
    x: Any, weight: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Result:
    return conv_general(x, weight, stride, padding, dilation, 1, groups)


def conv_transpose(
    x: np.ndarray,
    weight: np.ndarray,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    output_padding: Any = 0,
    groups: int = 1,
) -> Result:
    low = (np.array(weight.shape[1:-1]) - 1) * dilation - padding
    return conv_general(x, weight, 1, (low, low + output_padding), dilation, stride, groups, True)


def gather_mm(
    a: np.ndarray, b: np.ndarray, lhs_indices: Any = None, rhs_indices: Any = None, **_: Any
) -> Result:
    # A vector counts as a matrix of one row on the left, and of one column on the right.
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    stacks = [side.reshape(-1, *side.shape[-2:]) for side in (left, right)]
    chosen = [
        np.arange(len(stack)).reshape(side.shape[:-2]) if indices is None else indices
        for side, stack, indices in zip(
            (left, right), stacks, (lhs_indices, rhs_indices), strict=True
        )
    ]
    rows, columns = np.broadcast_arrays(*chosen)
    result = np.empty((*rows.shape, left.shape[-2], right.shape[-1]))
    # One product at a time, since gathering an expert's weights for each token would fill memory.
    for at in np.ndindex(rows.shape):
        result[at] = stacks[0][rows[at]] @ stacks[1][columns[at]]

    def backward(gradient: np.ndarray) -> Any:
        gradient = gradient.reshape(result.shape)
        of_left, of_right = map(np.zeros_like, stacks)
        for at in np.ndindex(rows.shape):
            of_left[rows[at]] += gradient[at] @ stacks[1][columns[at]].T
            of_right[columns[at]] += stacks[0][rows[at]].T @ gradient[at]
        return [(a, of_left.reshape(a.shape)), (b, of_right.reshape(b.shape))]

    return result.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)), backward


def cross_entropy(logits: np.ndarray, targets: np.ndarray) -> Result:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    log_shares = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    is_target = np.arange(logits.shape[-1]) == targets[..., None] % logits.shape[-1]
    losses = -np.where(is_target, log_shares, 0).sum(axis=-1)
    return losses, lambda gradient: [
        (logits, gradient[..., None] * (np.exp(log_shares) - is_target))
    ]
