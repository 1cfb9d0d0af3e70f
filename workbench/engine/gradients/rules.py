"""How a gradient is attached to one of MLX's ops, and what the gradients have in common."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from workbench.engine.backend.observer import on_this_stream


def with_gradient(op: Callable[..., Any], gradient: Callable[..., Any], *arrays: mx.array) -> Any:
    """Call `op`, whose arrays may have batch axes, with `gradient(inputs, cotangent, output)`.

    A gradient that is itself written with differentiable ops gives second derivatives too.
    """

    def batched(inputs: Any, axes: Any) -> tuple[Any, Any]:
        # MLX's own rule would map the bare op, and so lose the gradient.
        pairs = list(zip(inputs, axes, strict=True)) if len(arrays) > 1 else [(inputs, axes)]
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        leading = [
            mx.broadcast_to(x, (size, *x.shape)) if axis is None else mx.moveaxis(x, axis, 0)
            for x, axis in pairs
        ]
        result = with_gradient(op, gradient, *leading)
        return result, 0 if isinstance(result, mx.array) else type(result)([0] * len(result))

    function = mx.custom_function(on_this_stream(op))
    function.vjp(on_this_stream(gradient))
    function.vmap(on_this_stream(batched))
    return function(*arrays)


def transposed(a: mx.array) -> mx.array:
    """Each matrix of a batch, transposed."""
    return a.swapaxes(-1, -2)


def identity(a: mx.array) -> mx.array:
    """A mask of the diagonal for a square matrix as wide as `a`."""
    index = mx.arange(a.shape[-1])
    return index[:, None] == index


def onto_triangle(gradient: mx.array, upper: bool) -> mx.array:
    """Turn a symmetric matrix's gradient into that of the one triangle it was read from."""
    both = mx.where(identity(gradient), gradient, gradient + transposed(gradient))
    return mx.triu(both) if upper else mx.tril(both)
