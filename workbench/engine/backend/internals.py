"""The private parts of MLX's layers, optimizers and scheduler that the engine needs.

If one is gone, its function does no harm, and `assumptions` says what is off.
"""

import ctypes
import functools
import itertools
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import MultiOptimizer, Optimizer

# The attributes in which a layer and an optimizer keep what a checkpoint stores in its own way.
BOOKKEEPING = ("_no_grad", "_schedulers", "_initialized")
OPTIMIZER_STATE = "_state"

_IS_IMMUTABLE, _IS_ON_THE_HEAP = 1 << 8, 1 << 9


def frozen_keys(module: nn.Module) -> set[str]:
    """The layer's own set of frozen attributes. Changing it freezes or unfreezes them."""
    return vars(module).get("_no_grad", set())


def set_training(module: nn.Module, training: bool) -> None:
    """Set one layer's mode, and not that of its children."""
    getattr(type(module), "_set_training_mode", nn.Module.train)(module, training)


def schedules_of(optimizer: Optimizer) -> dict[str, Any]:
    """The optimizer's own dict of schedules, by the name of the setting that each one drives."""
    return vars(optimizer).get("_schedulers", {})


def initialise(optimizer: Optimizer, parameters: Any) -> None:
    """`optimizer.init`, which by itself fails where a list's last layers have since been frozen."""
    split = getattr(optimizer, "_split_dictionary", None)
    if split and type(optimizer).init is MultiOptimizer.init:
        for part, own in zip(vars(optimizer)["optimizers"], split(parameters), strict=True):
            initialise(part, own)
    else:
        optimizer.init(_as_long_as(parameters, vars(optimizer).get(OPTIMIZER_STATE)))


def _as_long_as(tree: Any, state: Any) -> Any:
    if isinstance(tree, dict) and isinstance(state, dict):
        return {key: _as_long_as(branch, state.get(key)) for key, branch in tree.items()}
    if isinstance(tree, list) and isinstance(state, list):
        padded = tree + [{}] * (len(state) - len(tree))
        return [_as_long_as(*pair) for pair in itertools.zip_longest(padded, state)]
    return tree


def under_checkpoint(function: Any) -> Any:
    """What `nn.utils.checkpoint` has wrapped to make `function`, or else `None`."""
    name = getattr(getattr(function, "__code__", None), "co_name", "")
    return getattr(function, "__wrapped__", None) if name == "wrapped_checkpointed_fn" else None


def make_mutable(kind: type) -> None:
    """Let the attributes of one of MLX's classes be set. From Python 3.15 on, they are frozen."""
    # A type's flags are the twentieth word after the header of every object.
    address = id(kind) + object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)
    flags = ctypes.c_ulong.from_address(address)
    if flags.value == kind.__flags__ and flags.value & _IS_ON_THE_HEAP:
        flags.value &= ~_IS_IMMUTABLE


def assign(array: Any, value: Any) -> None:
    """Give a handle on an array of any shape a new value, which all who hold it then see."""
    array[()] = value


def is_in_mlxs_losses(site: str) -> bool:
    """Whether a file and line is inside `mlx.nn.losses`."""
    return site.startswith(nn.losses.__file__)


def failing_array() -> mx.array:
    """A scalar that builds, and on the CPU raises at every evaluation, compiled or not."""
    half = mx.ones((1, 1), mx.float16)
    return mx.block_masked_mm(half, half, 32, mx.ones((1, 1), mx.bool_)).reshape(())


def crashing_array() -> mx.array:
    """A scalar that lies outside any address space. MLX does not check an index."""
    return mx.take(mx.zeros((1,)), mx.array(2**58, mx.int64))


def forget_failed_tasks(streams: Iterable[mx.Stream]) -> None:
    """Call this after an op has failed on a CPU stream's own thread, as LAPACK's do.

    MLX may then count a task that it never queued. With a few of those, a later `mx.eval` waits
    for them for ever. Once the `streams` are idle, the true count is zero.
    """
    for stream in streams:
        with suppress(RuntimeError):  # The stream may report the same failure once more.
            mx.synchronize(stream)
    _task_count().value = 0


def counts_tasks() -> bool:
    """Whether MLX takes some work to be under way."""
    return _task_count().value != 0


@functools.cache
def _task_count() -> ctypes.c_int:
    # In this version, the count is the scheduler's first member.
    if mx.__version__ == "0.32.5":  # type: ignore[attr-defined]
        with suppress(AttributeError):
            scheduler = ctypes.CDLL(mx.__file__)["_ZN3mlx4core9scheduler9schedulerEv"]
            scheduler.restype = ctypes.POINTER(ctypes.c_int)
            return scheduler().contents
    return ctypes.c_int()
