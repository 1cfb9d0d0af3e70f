"""Whether `mx.compile` is on, and turning it off for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from workbench.engine.devices.device import has_gpu, streams, use_stream


def compile_is_enabled(*, on_cpu: bool = False) -> bool:
    """MLX cannot be asked, so see whether a compiled function's Python runs a second time.

    It also does on a CPU with no C++ compiler, which is why a GPU is asked where there is one.
    """
    calls: list[None] = []

    def count(array: mx.array) -> mx.array:
        calls.append(None)
        return array

    compiled, array = mx.compile(count), mx.array(0)
    with use_stream(streams.gpu if has_gpu() and not on_cpu else streams.cpu):
        compiled(array)
        compiled(array)
    return len(calls) == 1


@contextmanager
def inner_functions_uncompiled() -> Iterator[None]:
    """Let the ops inside compiled functions, such as MLX's activations, reach the hooks."""
    if not compile_is_enabled():
        yield
        return
    try:
        mx.disable_compile()
        yield
    finally:
        mx.enable_compile()
