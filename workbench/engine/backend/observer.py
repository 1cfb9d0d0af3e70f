"""Who is observing this thread's MLX calls, and how our own ops stay out of their sight."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import mlx.core as mx

P = ParamSpec("P")
T = TypeVar("T")


class _Current(threading.local):
    # The hooks are process-wide, so they must let other threads' calls straight through.
    observer: Any = None


current = _Current()


@contextmanager
def observed_by(observer: Any) -> Iterator[None]:
    """Send this thread's hooked calls to `observer`, or with `None` straight to MLX."""
    previous, current.observer = current.observer, observer
    try:
        yield
    finally:
        current.observer = previous


def present_stream() -> mx.Stream:
    """The stream on which MLX would build an op that no hook sees."""
    with observed_by(None):
        return mx.default_stream(mx.default_device())


def on_this_stream(function: Callable[P, T]) -> Callable[P, T]:
    """Make `function` run unobserved on the present default stream, whenever it is called.

    MLX calls a custom gradient long after its op returned, when another stream is the default.
    """
    stream = present_stream()

    @functools.wraps(function)
    def pinned(*args: P.args, **kwargs: P.kwargs) -> T:
        with observed_by(None), mx.stream(stream):
            return function(*args, **kwargs)

    return pinned
