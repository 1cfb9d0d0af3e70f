"""What a tuned kernel is, and how one is given its own gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from workbench.engine.backend.observer import on_this_stream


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
    *,
    jvp: Callable[..., Any] | None = None,
    vmap: Callable[..., Any] | None = None,
) -> Callable[..., mx.array]:
    """`forward(*inputs)`, differentiated by `backward(*inputs, cotangent, output)`.

    `jvp` and `vmap` are as for `mx.custom_function`. Without one, that transform works on the ops
    of `forward`, so those should be differentiable too.
    """

    def gradient(inputs: Any, cotangent: mx.array, output: mx.array) -> Any:
        return backward(*([inputs] if isinstance(inputs, mx.array) else inputs), cotangent, output)

    function: Any = mx.custom_function(on_this_stream(forward))
    function.vjp(on_this_stream(gradient))
    if jvp:
        function.jvp(on_this_stream(jvp))
    if vmap:
        function.vmap(on_this_stream(vmap))
    return function


def after(x: mx.array, *earlier: mx.array) -> mx.array:
    """Return `x` so that it is evaluated after `earlier`, and not fused with the ops that use it.

    `mx.depends` does the same, but has no rule for `vmap` or `jvp`.
    """

    def backward(*arguments: mx.array) -> tuple[mx.array, ...]:
        _, *others, cotangent, _ = arguments
        return cotangent, *map(mx.zeros_like, others)

    return custom(lambda x, *_: x, backward)(x, *map(mx.stop_gradient, earlier))
