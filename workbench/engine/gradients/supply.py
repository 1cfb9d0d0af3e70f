"""Supplies the workbench's gradient where MLX has none, and reports when it is used."""

import dataclasses
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from workbench.engine import gradients
from workbench.engine.backend.calls import Call, layer_name
from workbench.engine.backend.trees import arrays_in, is_float, map_arrays, tap
from workbench.errors import DeviceError


def with_gradient(call: Call, on_use: Callable[[str], object]) -> Call:
    """`call`, made differentiable. `on_use` gets MLX's message if a backward pass needs that."""
    if not call.op.startswith("linalg."):
        return call

    def function(*args: Any, **kwargs: Any) -> Any:
        result = call.function(*args, **kwargs)
        missing = _missing_gradients(call.function, args, kwargs)
        if not missing:
            return result
        if call.op not in gradients.NAMES:
            return tap(result, lambda _: _refuse(call, next(iter(missing.values()))))

        def announced(array: mx.array) -> mx.array:
            message = missing.get(id(array))
            return tap(array, lambda _: on_use(message)) if message else array

        args, kwargs = map_arrays(announced, (args, kwargs))
        return gradients.differentiable(call.op, *args, **kwargs)

    return dataclasses.replace(call, function=function)


def _missing_gradients(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[int, str]:
    """MLX's message for each input that it cannot differentiate, by `id`. Nothing is evaluated."""
    missing = {}
    for array in filter(is_float, arrays_in((args, kwargs))):

        def total(probe: mx.array, array: mx.array = array) -> Any:
            swapped = map_arrays(lambda other: probe if other is array else other, (args, kwargs))
            outputs = arrays_in(function(*swapped[0], **swapped[1]))
            return sum(output.astype(mx.float32).sum() for output in outputs)

        try:
            mx.grad(total)(mx.zeros(array.shape, array.dtype))
        except (ValueError, RuntimeError) as error:
            missing[id(array)] = str(error)
    return missing


def _refuse(call: Call, message: str) -> None:
    raise DeviceError(
        f"No device has a gradient for {call.op} in {layer_name(call.layer)}, at "
        f"{call.source or call.site}. MLX says: {message} Use linalg.eigh, svd or solve instead, "
        "or wrap the input in mx.stop_gradient."
    )
