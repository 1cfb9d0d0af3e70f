"""Builds one op on the device that wants it, or on the first that will take it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from workbench.engine import kernels
from workbench.engine.backend.calls import Call, layer_name
from workbench.engine.backend.mlx_errors import Refusal, is_incurable, is_refusal
from workbench.engine.backend.trees import HALF_TYPES, cast
from workbench.engine.devices.device import Device, Devices
from workbench.engine.placement.rules import Placement
from workbench.errors import DeviceError

# A `Call.place`, or a layer's path and "*" for the code in it that no hook sees.
Place = tuple[str, ...]
WHOLE_STEP = (("*", "*"), "gpu")


class Retry(BaseException):
    """The trace must start again. It is not an `Exception`, so that no model can swallow it."""


@dataclass
class Routing:
    """Everything that decides where ops run.

    Attributes:
        default: The user's word for the default device.
        refused: The refusals that cost a step to discover, by place and device name. Those at
            build time cost nothing, and are met afresh in every trace.
    """

    devices: Devices
    default: str
    placement: Placement
    cpu_kernels: str = "stock"
    refused: dict[tuple[Place, str], Refusal] = field(default_factory=dict)

    def wanted(self, layer: str, op: str | None = None) -> tuple[str, str]:
        """The device that the rules ask for, and the reason."""
        if WHOLE_STEP in self.refused:
            return "cpu", "fallback"
        rule = self.placement.rule_for(layer, op)
        return (rule.device, "rule") if rule else (self.default, "default")

    def device_of(self, layer: str, op: str | None = None) -> Device:
        """The device that the rules give a layer, or an op in it."""
        return self.devices.named(self.wanted(layer, op)[0])

    def refusal_of(self, place: Place, device: str) -> Refusal | None:
        """An op that has crashed in several places is refused in all."""
        return self.refused.get((place, device)) or self.refused.get((("*", place[1]), device))

    def leave_gpu(self, refusal: Refusal) -> bool:
        """As a last resort, put everything on the CPU. Returns whether that changes anything."""
        if self.devices.gpu is None or WHOLE_STEP in self.refused:
            return False
        self.refused[WHOLE_STEP] = refusal
        return True

    def copy(self, **changes: Any) -> "Routing":
        return dataclasses.replace(self, refused=dict(self.refused), **changes)


@dataclass(frozen=True)
class Route:
    """A way to run an op. A widened route computes a half-precision op in float32."""

    device: Device
    widened: bool = False

    def prepare(self, call: Call, cpu_kernels: str) -> tuple[Call, str]:
        """`call` as this route makes it, and the name of its kernel."""
        if self.widened:
            return dataclasses.replace(call, function=_in_float32(call)), "stock"
        if self.device.name == "cpu" and (
            kernel := kernels.choose(call.op, call.args, call.kwargs, cpu_kernels)
        ):
            return dataclasses.replace(call, function=kernel.run), kernel.name
        return call, "stock"


def _in_float32(call: Call) -> Callable[..., Any]:
    half = next(array.dtype for array in call.inputs if array.dtype in HALF_TYPES)
    mixed = any(array.dtype == mx.float32 for array in call.inputs)

    def widened(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast((args, kwargs), HALF_TYPES, mx.float32)
        result = call.function(*args, **kwargs)
        return result if mixed else cast(result, (mx.float32,), half)

    return widened


def routes_for(call: Call, wanted: Device, devices: Devices) -> list[Route]:
    """The ways to run `call`, best first."""
    other = devices.gpu if wanted.name == "cpu" else devices.cpu
    routes = [Route(wanted), *([Route(other)] if other else [])]
    if any(array.dtype in HALF_TYPES for array in call.inputs):
        routes.append(Route(devices.cpu, widened=True))
    return routes


def may_be_refusal(error: Exception, route: Route) -> bool:
    """Whether to try the next route.

    The GPU's messages are open-ended, so the CPU is asked about any of them. An op changes
    nothing, and if the fault is the user's the CPU raises it too.
    """
    if route.device.name == "gpu":
        return type(error) in (ValueError, RuntimeError) and not is_incurable(error)
    return is_refusal(error)


def no_device_error(layer: str, what: str, source: str, refusals: list[Refusal]) -> DeviceError:
    reasons = "".join(f"\n  {refusal.device}: {refusal.message}" for refusal in refusals)
    return DeviceError(
        f"No device here can run {what} in {layer_name(layer)}{source and f', at {source}'}."
        f"{reasons}\nUse another op or type there. The weights are those of the last whole step."
    )
