"""The devices that ops run on. A device is an MLX stream with a name."""

import functools
import logging
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from workbench.engine.backend.calls import Call
from workbench.engine.backend.lookout import lookout
from workbench.errors import PlacementError, suggest
from workbench.records.plan import Hardware
from workbench.records.rows import Rows

logger = logging.getLogger("workbench")

# Bound here, because these are hooked while a step is traced.
_stream_context, _default_stream = mx.stream, mx.default_stream

_DEVICE_NAMES = {"gpu": "gpu", "cpu": "cpu", "auto": "auto", "any": "auto"}


@contextmanager
def use_stream(stream: Any) -> Iterator[None]:
    """As `mx.stream`, which would leave `stream` as its device's default if it changed device."""
    kept = _default_stream(stream.device)
    try:
        with _stream_context(stream):
            yield
    finally:
        mx.set_default_stream(kept)


def make_default(stream: mx.Stream) -> None:
    mx.set_default_device(stream.device)
    mx.set_default_stream(stream)


class _Streams(threading.local):
    """MLX's streams belong to the thread that made them."""

    def __init__(self) -> None:
        self.cpu = mx.default_stream(mx.cpu)

    @functools.cached_property
    def gpu(self) -> mx.Stream:
        return mx.default_stream(mx.gpu)

    @functools.cached_property
    def second_cpu(self) -> mx.Stream:
        return mx.new_stream(mx.cpu)


streams = _Streams()


class Device:
    """The CPU, or this machine's Metal or CUDA device."""

    simulated = False

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def stream(self) -> mx.Stream:
        return streams.gpu if self.name == "gpu" else streams.cpu

    @property
    def label(self) -> str:
        return str(self.info.get("device_name") or self.name.upper())

    @property
    def info(self) -> dict[str, Any]:
        """MLX's `device_info`."""
        return mx.device_info(self.stream.device)

    @property
    def working_set(self) -> int | None:
        """The bytes that Metal recommends staying under. Other devices name no such figure."""
        return self.info.get("max_recommended_working_set_size")

    def build(self, call: Call) -> Any:
        """Add one op to the graph, on this device."""
        with use_stream(self.stream):
            return call.build()

    def evaluating(self) -> AbstractContextManager[object]:
        """Surrounds code that may evaluate this device's ops."""
        return nullcontext()

    def __repr__(self) -> str:
        return f"{self.name} ({self.label})"


class Devices:
    """What "gpu" and "cpu" mean to one trainer.

    Attributes:
        gpu: `None` where there is none, or `WORKBENCH_DEVICE=cpu` hides it.
        forced: Whether the environment overrides every request for the GPU.
    """

    def __init__(self, gpu: Device | None) -> None:
        if gpu is not None and not isinstance(gpu, Device):
            raise PlacementError(
                f"gpu={gpu!r} is not a device. Pass None for this machine's GPU, or "
                "wb.SimulatedGPU() for the stand-in. To choose a device, pass device='gpu'."
            )
        self.forced = _forced_to_cpu()
        self.cpu = Device("cpu")
        self.gpu = None if self.forced else gpu or (Device("gpu") if has_gpu() else None)
        if self.gpu:
            lookout.note_gpu()
        simulated = self.gpu is not None and self.gpu.simulated
        self.hardware = Hardware(self.cpu.label, self.gpu.label if self.gpu else None, simulated)

    def named(self, name: str) -> Device:
        """The device for "cpu", "gpu" or "auto". With no GPU, that is always the CPU."""
        return self.cpu if name == "cpu" or self.gpu is None else self.gpu

    def name_of(self, stream: Any) -> str:
        """The device that a `stream=` argument in the user's code asks for."""
        if self.gpu and isinstance(stream, mx.Stream) and stream == self.gpu.stream:
            return "gpu"
        device = getattr(stream, "device", stream)
        return "gpu" if getattr(device, "type", device) == mx.gpu else "cpu"

    @property
    def streams(self) -> list[mx.Stream]:
        return [self.cpu.stream, self.named("gpu").stream]

    def other_than(self, device: Device) -> Device:
        return self.named("gpu" if device.name == "cpu" else "cpu")

    def evaluating(self) -> AbstractContextManager[object]:
        return self.gpu.evaluating() if self.gpu else nullcontext()


def device_name(value: object) -> str:
    """A user's word for a device as "gpu", "cpu" or "auto"."""
    if isinstance(value, mx.Device | mx.DeviceType):
        return "gpu" if getattr(value, "type", value) == mx.gpu else "cpu"
    word = value.strip().lower() if isinstance(value, str) else ""
    if word in _DEVICE_NAMES:
        return _DEVICE_NAMES[word]
    other_words_for_gpu = ("mps", "metal", "cuda")
    hint = "Did you mean 'gpu'?" if word in other_words_for_gpu else suggest(value, _DEVICE_NAMES)
    raise PlacementError(f"{value!r} is not a device: use 'gpu', 'cpu' or 'auto'. {hint}")


def _forced_to_cpu() -> bool:
    value = os.environ.get("WORKBENCH_DEVICE", "").strip().lower()
    if value not in ("", *_DEVICE_NAMES):
        raise PlacementError(
            f"WORKBENCH_DEVICE={value!r} is not a device. Set it to 'cpu' to keep everything on "
            "the CPU, or unset it."
        )
    return value == "cpu"


@functools.cache
def gpu_problem() -> str:
    """Why this process has no working GPU, or "" if it has one."""
    try:
        # `mx.metal.is_available()` is a constant of the build, so really compute something.
        if mx.device_count(mx.gpu):
            if not lookout.orders.outside_on_cpu:  # This very sum may be what crashed.
                mx.eval(mx.add(mx.array(1.0), 1.0, stream=mx.gpu))
            return ""
    except (RuntimeError, ValueError) as error:
        return f"MLX could not use the GPU: {error}"
    if mx.metal.is_available():
        return "Metal has no device here, as in a virtual machine, a sandbox or a headless session."
    if platform.system() == "Darwin":
        return "This MLX was built without Metal. Install the `mlx` wheel in an arm64 Python."
    return "This MLX has no GPU backend that finds a device. For NVIDIA, install the `cuda` extra."


def has_gpu() -> bool:
    """Whether a real Metal or CUDA device works in this process. The stand-in never counts."""
    return not gpu_problem()


@dataclass(frozen=True)
class DeviceInfo:
    device: str
    available: bool
    description: str
    memory_bytes: int | None


def devices() -> Rows[DeviceInfo]:
    """This machine's real devices, or why one is unavailable."""

    def describe(device: Device) -> DeviceInfo:
        memory = device.info.get("memory_size", device.info.get("total_memory"))
        return DeviceInfo(device.name, True, device.label, memory)

    gpu = describe(Device("gpu")) if has_gpu() else DeviceInfo("gpu", False, gpu_problem(), None)
    return Rows(DeviceInfo, [describe(Device("cpu")), gpu])
