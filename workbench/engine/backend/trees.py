"""Arrays nested in tuples, lists and dicts."""

from collections.abc import Callable, Iterable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

HALF_TYPES = (mx.float16, mx.bfloat16)


def arrays_in(tree: Any) -> list[mx.array]:
    """The arrays of `tree`, in the order that `map_arrays` visits them."""
    if isinstance(tree, mx.array):
        return [tree]
    if isinstance(tree, dict):
        tree = tuple(tree.values())
    arrays = []
    for branch in tree if isinstance(tree, (tuple, list)) else ():
        if isinstance(branch, mx.array):
            arrays.append(branch)
        else:
            arrays += arrays_in(branch)
    return arrays


def map_arrays(function: Callable[[mx.array], Any], tree: Any) -> Any:
    """`tree` with `function` applied to each array. Other leaves are kept."""
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, mx.array) else leaf, tree)


def with_arrays(tree: Any, arrays: Iterable[mx.array]) -> Any:
    """`tree` with `arrays` in the places of its own."""
    remaining = iter(arrays)
    return map_arrays(lambda _: next(remaining), tree)


def like(sequence: tuple[Any, ...] | list[Any], items: Iterable[Any]) -> Any:
    """`items` in a sequence of the same type, which may be a named tuple."""
    return getattr(sequence, "_make", type(sequence))(items)


def is_float(array: mx.array) -> bool:
    return mx.issubdtype(array.dtype, mx.floating)


def cast(tree: Any, sources: tuple[mx.Dtype, ...], target: mx.Dtype) -> Any:
    """`tree` with its arrays of the `sources` types cast to `target`."""
    return map_arrays(lambda array: array.astype(target) if array.dtype in sources else array, tree)


def evaluate(tree: Any, compute: Callable[[Any], None] = mx.eval) -> None:
    """Compute the arrays of `tree`.

    One `mx.eval` of a GPU array beside a float64 array is refused, so those go separately.
    """
    arrays = arrays_in(tree)
    compute([array for array in arrays if array.dtype != mx.float64])
    compute([array for array in arrays if array.dtype == mx.float64])


def tap(tree: Any, on_gradient: Callable[[Any], object]) -> Any:
    """`tree` unchanged, except that its gradient is shown to `on_gradient` as it is built.

    MLX builds a backward pass depth first, so the tap on an op's outputs fires just before that
    op's gradient is built, and the taps on its inputs fire after. Tap each input by itself: the
    arrays of one tap all need a gradient as soon as one does.
    """
    inexact = [array for array in arrays_in(tree) if mx.issubdtype(array.dtype, mx.inexact)]
    if not inexact:
        return tree

    identity: Any = mx.custom_function(lambda *arrays: arrays)

    @identity.vjp
    def _(primals: Any, cotangents: Any, outputs: Any) -> Any:
        on_gradient(cotangents)
        return cotangents

    tapped = iter(identity(*inexact))
    return map_arrays(lambda a: next(tapped) if mx.issubdtype(a.dtype, mx.inexact) else a, tree)


def keeping_graphs(function: Callable[[], object]) -> None:
    """Call `function` so that the arrays it evaluates can still be differentiated.

    After an inner `mx.grad`, MLX forgets that the weights are being traced, and evaluating what is
    computed from them silently cuts the outer gradient. Inside a gradient's rule it cuts nothing.
    Call this unobserved.
    """
    one = mx.array(1.0)
    mx.vjp(lambda array: tap(array, lambda _: function()), [one], [one])
