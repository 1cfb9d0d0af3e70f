"""Records one step as a Metal capture, for Xcode."""

import os
from pathlib import Path
from typing import Any

import mlx.core as mx

from workbench.engine.devices.device import Device
from workbench.engine.trainer import Trainer
from workbench.errors import DeviceError, WorkbenchError
from workbench.profiler.timing import timer_for


def capture_step(
    trainer: Trainer, path: str | os.PathLike[str], x: Any = None, y: Any = None
) -> Path:
    """Record the GPU's work in one warmed-up step to a `.gputrace` that Xcode opens.

    It needs a Mac, and a process started with `MTL_CAPTURE_ENABLED=1`. Nothing is changed.

    Args:
        x: All of it is one batch. With none, the latest full batch trained on.
    """
    with timer_for(trainer, x, y) as timer:
        file = _new_file(path)
        _require_metal(timer.routing.devices.gpu)
        timer.warm_up()
        try:
            mx.metal.start_capture(str(file))
        except RuntimeError as error:
            raise DeviceError(
                f"Metal would not start a capture. MLX says: {error}\nMTL_CAPTURE_ENABLED=1 must "
                "be set before Python starts, and the folder must be writable."
            ) from error
        try:
            timer.time()
        finally:
            mx.metal.stop_capture()
    return file


def _require_metal(gpu: Device | None) -> None:
    if gpu is None or gpu.simulated or not mx.metal.is_available():
        raise DeviceError(
            f"An Xcode capture needs the Metal GPU, and this trainer has {gpu or 'no GPU'}. "
            "wb.profile(trainer).save_trace(path) works on any device."
        )
    if os.environ.get("MTL_CAPTURE_ENABLED") != "1":
        raise DeviceError(
            "Metal captures only in a process that was started with MTL_CAPTURE_ENABLED=1. Start "
            "again, as in `MTL_CAPTURE_ENABLED=1 workbench lab`."
        )


def _new_file(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or Path(path).suffix != ".gputrace":
        raise WorkbenchError(
            f"path={path!r} does not end in .gputrace, as Metal requires. Pass 'step.gputrace'."
        )
    file = Path(path).expanduser().absolute()
    if file.exists():
        raise WorkbenchError(f"{file} exists, and Metal overwrites nothing. Choose another name.")
    return file
