"""The private parts of MLX's layers, optimizers and scheduler that the engine needs."""

import ctypes
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Optimizer


def frozen_keys(module: nn.Module) -> set[str]:
    """The layer's own set of frozen attributes. Changing it freezes or unfreezes them."""
    return module._no_grad


def set_training(module: nn.Module, training: bool) -> None:
    """Set one layer's mode, and not that of its children."""
    module._set_training_mode(training)


def schedules_of(optimizer: Optimizer) -> dict[str, Any]:
    """The optimizer's own dict of schedules, by the name of the setting that each one drives."""
    return optimizer._schedulers


def forget_failed_tasks(streams: Iterable[mx.Stream]) -> None:
    """Call this after an op has failed on a CPU stream's own thread, as LAPACK's do.

    MLX may then count a task that it never queued. With a few of those, a later `mx.eval` waits
    for them for ever. Once the `streams` are idle, the true count is zero.
    """
    for stream in streams:
        with suppress(RuntimeError):  # The stream may report the same failure once more.
            mx.synchronize(stream)
    # In this version, the count is the scheduler's first member.
    if mx.__version__ == "0.32.5":  # type: ignore[attr-defined]
        with suppress(AttributeError):
            scheduler = ctypes.CDLL(mx.__file__)["_ZN3mlx4core9scheduler9schedulerEv"]
            scheduler.restype = ctypes.POINTER(ctypes.c_int)
            scheduler()[0] = 0
