"""The referee: an op computed in float64, by NumPy or by MLX's stock CPU kernel."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.engine.backend.calls import Call
from workbench.engine.backend.trees import arrays_in, is_float, map_arrays, with_arrays
from workbench.engine.devices.device import streams, use_stream
from workbench.engine.parity import fourier, measure, references

IN_NUMPY: dict[str, Callable[..., references.Result]] = {
    **{f"conv{n}d": references.conv for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": references.conv_transpose for n in (1, 2, 3)},
    "conv_general": references.conv_general,
    "gather_mm": references.gather_mm,
    "fast.cross_entropy": references.cross_entropy,
    **fourier.TRANSFORMS,
}


def in_float64(call: Call) -> Call | None:
    """`call`, made to compute in float64, or `None` where it has no such form."""
    if call.op in IN_NUMPY:
        return dataclasses.replace(call, function=functools.partial(_in_numpy, IN_NUMPY[call.op]))
    if call.op.startswith("random."):
        return None  # a wider type takes other bits from the same key
    for function in _widenings(call.function):
        wide = dataclasses.replace(call, function=function)
        try:
            with use_stream(streams.cpu):
                outputs = arrays_in(wide.build())
        except (ValueError, RuntimeError, TypeError):
            continue
        if all(o.dtype == mx.float64 or not mx.issubdtype(o.dtype, mx.inexact) for o in outputs):
            return wide
    return None


def rounded(wide: Call, usual: Call) -> Call:
    """`wide`, with its results in the types that the `usual` call gives."""

    def function(*args: Any, **kwargs: Any) -> Any:
        types = iter(array.dtype for array in arrays_in(usual.function(*args, **kwargs)))
        return map_arrays(lambda a: a.astype(next(types)), wide.function(*args, **kwargs))

    return dataclasses.replace(wide, function=function)


def _in_numpy(reference: Callable[..., references.Result], *args: Any, **kwargs: Any) -> mx.array:
    """Call `reference` as an op of MLX's, with a first gradient. It evaluates its inputs."""
    inputs = arrays_in((args, kwargs))
    values = [_widened(measure.to_numpy(array)) for array in inputs]
    args, kwargs = with_arrays((args, kwargs), values)  # type: ignore[arg-type]
    with np.errstate(all="ignore"):
        result, backward = reference(*args, **kwargs)
    # MLX has no wider complex type, but rounding only the result costs next to nothing.
    output = measure.from_numpy(result, mx.complex64 if np.iscomplexobj(result) else mx.float64)
    op: Any = mx.custom_function(lambda *_: output)

    @op.vjp
    def _(primals: Any, cotangent: mx.array, outputs: Any) -> list[mx.array]:
        with np.errstate(all="ignore"):
            known = {id(a): grad for a, grad in backward(_widened(measure.to_numpy(cotangent)))}
        unknown = (np.full(a.shape, np.nan if a.dtype.kind in "fc" else 0) for a in values)
        gradients = map(known.get, map(id, values), unknown)
        return [measure.from_numpy(g, a.dtype) for g, a in zip(gradients, inputs, strict=True)]

    return op(*inputs)


def _widened(values: np.ndarray) -> np.ndarray:
    return values.astype({"f": np.float64, "c": np.complex128}.get(values.dtype.kind, np.int64))


def _widenings(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Three float64 forms to try: for ops on floats, on no array, and on integers."""

    def widening(takes: Callable[[mx.array], bool], **extra: Any) -> Callable[..., Any]:
        def widen(value: Any) -> Any:
            if isinstance(value, mx.Dtype):
                return mx.float64 if mx.issubdtype(value, mx.floating) else value
            return map_arrays(lambda a: a.astype(mx.float64) if takes(a) else a, value)

        return lambda *args, **kwargs: function(
            *map(widen, args), **{name: widen(value) for name, value in kwargs.items()} | extra
        )

    yield widening(is_float)
    yield widening(is_float, dtype=mx.float64)
    yield widening(lambda array: array.dtype != mx.complex64)
