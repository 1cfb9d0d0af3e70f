"""The referee: an op computed in float64 by MLX's stock CPU kernel, as the reference result."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from workbench.engine.backend.calls import Call
from workbench.engine.backend.trees import arrays_in, is_float, map_arrays
from workbench.engine.devices.device import streams, use_stream


def in_float64(call: Call) -> Call | None:
    """`call`, made to widen its arguments, or `None` where MLX has no float64 form of it."""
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
