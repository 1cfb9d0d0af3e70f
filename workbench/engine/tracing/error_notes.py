"""Puts the user's layer, line and step on an error."""

import functools
import logging
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from workbench.engine.backend.calls import Call, layer_name, type_name
from workbench.engine.backend.internals import forget_failed_tasks
from workbench.engine.backend.mlx_errors import is_failed_factorisation
from workbench.engine.backend.source_lines import is_engine, last_user_line
from workbench.engine.backend.trees import arrays_in
from workbench.engine.devices.device import Devices, logger
from workbench.errors import DataError, WorkbenchError

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Origin:
    """The innermost layer that an exception came out of, and that layer's device."""

    layer: str
    device: str
    source: str


class ChannelsFirstError(DataError, ValueError):
    """Also a `ValueError`, as MLX's own error for it is."""


class FactorisationError(WorkbenchError, RuntimeError):
    """Also a `RuntimeError`, as MLX's own error for it is."""


def origin_of(error: BaseException) -> Origin | None:
    return vars(error).get("_workbench_origin")


def annotate(error: Exception, layer: str, device: str, inputs: Any, step: int | None) -> None:
    """Note where `error` arose, unless a deeper layer already has."""
    if origin_of(error) is not None or isinstance(error, WorkbenchError):
        return
    source = last_user_line(traceback.walk_tb(error.__traceback__))
    vars(error)["_workbench_origin"] = Origin(layer, device, source)
    shapes = [f"{array.shape} {type_name(array.dtype)}" for array in arrays_in(inputs)[:6]]
    error.add_note(
        f"Raised in {layer_name(layer)}"
        + (f", on inputs of shape {', '.join(shapes)}" if shapes else "")
        + (f", at step {step}." if step else ".")
    )


def with_short_tracebacks(function: Callable[P, T]) -> Callable[P, T]:
    """Take the engine's frames out of the traceback of an error that is not its own fault.

    Hooks put several between each pair of the user's. `WORKBENCH_LOG=debug` keeps them.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            explained = isinstance(error, WorkbenchError) or origin_of(error) is not None
            if explained and not logger.isEnabledFor(logging.DEBUG):
                error.__traceback__ = _without_engine(error.__traceback__)
            raise

    return call


def _without_engine(entry: TracebackType | None) -> TracebackType | None:
    kept = []
    while entry is not None:
        if not is_engine(entry.tb_frame.f_code.co_filename):
            kept.append(entry)
        entry = entry.tb_next
    first = None
    for entry in reversed(kept):
        first = TracebackType(first, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return first


def check_image_layout(call: Call, error: Exception) -> None:
    """Explain a convolution's `error` if its images are laid out as PyTorch's are."""
    if not call.op.startswith("conv") or len(call.inputs) < 2:
        return
    images, weight = call.inputs[:2]
    groups = call.kwargs.get("groups", call.args[5] if len(call.args) == 6 else 1)
    if weight.ndim < 3 or not isinstance(groups, int):
        return
    channels = weight.shape[-1] * groups
    if images.ndim == weight.ndim and images.shape[1] == channels != images.shape[-1]:
        order = ", ".join(map(str, (0, *range(2, images.ndim), 1)))
        raise ChannelsFirstError(
            f"The input of {layer_name(call.layer)} has shape {images.shape}, with its channels "
            f"first, and MLX's convolutions take channels last. Pass x.transpose({order})."
        ) from error
    if images.ndim == weight.ndim - 1 and channels == 1:
        error.add_note("MLX's convolutions need a last axis of channels. Pass x[..., None].")


def check_factorisation(
    error: Exception, places: Iterable[tuple[str, ...]], step: int | None, devices: Devices
) -> None:
    """Explain `error` if it is LAPACK's, by the linear algebra among the `Call.place`s given."""
    if not is_failed_factorisation(error):
        return
    forget_failed_tasks(devices.streams)
    ops = [
        f"{op} in {layer_name(layer)} ({rest[1] or rest[0]})"
        for layer, op, *rest in places
        if op.startswith("linalg.")
    ]
    raise FactorisationError(
        f"{' or '.join(ops[:4]) or 'A factorisation'} failed{f' at step {step}' if step else ''}, "
        f"because its matrix is singular or not finite. MLX says: {error}\nAdd a small multiple of "
        "the identity to the matrix, or use linalg.pinv. The weights are those of the last whole "
        "step."
    ) from error
