"""Arrays nested in tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
import types
from collections.abc import Callable, Iterable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map

from workbench.engine.backend.mlx_errors import has_no_value
from workbench.engine.backend.observer import observed_by

HALF_TYPES = (mx.float16, mx.bfloat16)


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass instance or a namespace, which a model may return."""
    if hasattr(type(value), "__dataclass_fields__"):
        names = (field.name for field in dataclasses.fields(value))
        declared = {name: getattr(value, name) for name in names if hasattr(value, name)}
        return declared | getattr(value, "__dict__", {})  # `__post_init__` may add more.
    return vars(value) if isinstance(value, types.SimpleNamespace) else None


def arrays_in(tree: Any) -> list[mx.array]:
    """The arrays of `tree`, in the order that `map_arrays` visits them."""
    if isinstance(tree, mx.array):
        return [tree]
    if not isinstance(tree, tuple | list):
        fields = tree if type(tree) is dict else _branches(tree)
        if not fields:
            return []
        tree = fields.values()
    arrays = []
    for branch in tree:
        if isinstance(branch, mx.array):
            arrays.append(branch)
        else:
            arrays += arrays_in(branch)
    return arrays


def _branches(tree: Any) -> dict[Any, Any] | None:
    fields = None if isinstance(tree, nn.Module) else fields_of(tree)
    return tree if fields is None and isinstance(tree, dict) else fields


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """MLX's `tree_map`, extended to dataclasses, namespaces and subclasses of containers."""

    def visit(leaf: Any, *twins: Any) -> Any:
        if isinstance(leaf, tuple | list):
            return like(leaf, map_leaves(function, list(leaf), *map(list, twins)))
        if isinstance(leaf, mx.array) or (branches := _branches(leaf)) is None:
            return function(leaf, *twins)
        mapped = map_leaves(function, dict(branches), *(dict(_branches(t) or ()) for t in twins))
        if all(mapped[name] is branches[name] for name in branches):
            return leaf
        result = copy.copy(leaf)
        for name, value in mapped.items():
            if isinstance(leaf, dict) and name in leaf:
                result[name] = value
            if branches is not leaf:
                object.__setattr__(result, name, value)  # The dataclass may be frozen.
        return result

    return tree_map(visit, tree, *others, is_leaf=_is_not_plain)


def _is_not_plain(tree: Any) -> bool:
    return type(tree) not in (dict, list, tuple) and not isinstance(tree, nn.Module)


def map_arrays(function: Callable[[mx.array], Any], tree: Any) -> Any:
    """`tree` with `function` applied to each array. Other leaves are kept."""
    # Every step's result passes through here, and `tree_map` takes several times as long.
    if isinstance(tree, mx.array):
        return function(tree)
    if type(tree) is dict:
        return {key: map_arrays(function, branch) for key, branch in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)([map_arrays(function, branch) for branch in tree])
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, mx.array) else leaf, tree)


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


def host_view(array: mx.array) -> np.ndarray:
    """The memory of `array`, evaluated. NumPy has no bfloat16, so that comes as its bits."""
    if array.dtype == mx.bfloat16:
        array = mx.view(array, mx.uint16, stream=mx.cpu)
    mx.eval(array)
    return np.asarray(array) if array.size else np.zeros(array.shape)


def checksum(array: mx.array) -> int:
    """The sum of its bits as integers, which does not depend on their order in memory."""
    bits = host_view(array).ravel("K").view(f"u{min(array.itemsize, 8)}")
    return int(bits.sum(dtype=np.uint64))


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


def evaluate_if_allowed(tree: Any, keeps_graphs: bool = True) -> bool:
    """Evaluate `tree`, unless this is inside `mx.vmap` or `mx.compile`, where MLX cannot."""
    try:
        with observed_by(None):
            keeping_graphs(lambda: evaluate(tree)) if keeps_graphs else evaluate(tree)
    except (ValueError, RuntimeError) as error:
        if not has_no_value(error):
            raise
        return False
    return True
