"""Tries an op and its gradient on zeros, since a refusal at the script's `mx.eval` is too late."""

from collections.abc import Callable
from typing import Any

from workbench.engine.backend.assumptions import GRAPH, holds
from workbench.engine.backend.calls import Call
from workbench.engine.backend.graph import is_differentiated
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.mlx_errors import Refusal, is_refusal
from workbench.engine.devices.device import Device
from workbench.engine.tracing.tracer import Tracer
from workbench.engine.tracing.trial import Trial, error_on_zeros

# A larger op has no trial. Cutting its inputs short would put its indices out of range.
_MOST_BYTES = 2**26


class PlaceTrial(Trial):
    """Tries each place once more when the script first takes a gradient through it."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer, set())
        self._tried_by_gradient = {False: self._tried, True: set()}
        self.has_gradient = False

    def build(self, proceed: Function, call: Call, wanted: Device, reason: str) -> Any:
        self._tried = self._tried_by_gradient[self.has_gradient]
        return super().build(proceed, call, wanted, reason)

    def _refusal(self, call: Call, device: Device) -> Refusal | None:
        error = refusal_on_zeros(call, device.name, device.build, lambda _: self.has_gradient)
        if error and self.has_gradient and holds(GRAPH):
            # A gradient that the script never takes is no reason to move the op.
            error = refusal_on_zeros(call, device.name, device.build, is_differentiated)
        return Refusal.of(error, device.name) if error else None


def refusal_on_zeros(
    call: Call, device: str, build: Callable[[Call], Any], needs_gradient: Callable[[Any], bool]
) -> Exception | None:
    """The error with which `device` refuses the op, or its gradient for some of the inputs."""
    error = error_on_zeros(call, device, build, needs_gradient, _MOST_BYTES)
    return error if error and is_refusal(error) else None
