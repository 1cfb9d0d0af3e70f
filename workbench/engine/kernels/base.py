"""What a tuned kernel is, and how one is given its own gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from workbench.engine.observer import on_this_stream

HALVES = (mx.float16, mx.bfloat16)


@dataclass(frozen=True)
class Kernel:
    """A replacement for one call of an op.

    Attributes:
        name: What the plan and the profiler call it.
        run: Takes the arguments that the kernel was chosen for.
        worthwhile: Whether it beat the stock kernel at this type and size where that was measured.
    """

    name: str
    run: Callable[..., Any]
    worthwhile: bool = True


def custom(
    forward: Callable[..., mx.array],
    backward: Callable[..., Any],
    tangent: Callable[..., mx.array] | None = None,
) -> Callable[..., mx.array]:
    """`forward(*inputs)`, differentiated by `backward(*inputs, cotangent, output)`.

    Forward mode uses `tangent(inputs, tangents)` if given. Otherwise it differentiates the ops of
    `forward`, as does a gradient taken around `vmap`.
    """

    def gradient(inputs: Any, cotangent: mx.array, output: mx.array) -> Any:
        return backward(*([inputs] if isinstance(inputs, mx.array) else inputs), cotangent, output)

    function = mx.custom_function(on_this_stream(forward))
    function.vjp(on_this_stream(gradient))
    if tangent:
        function.jvp(on_this_stream(tangent))
    return function
