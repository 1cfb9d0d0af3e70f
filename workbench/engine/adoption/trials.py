"""Tries an op and its gradient on zeros, since a refusal at the script's `mx.eval` is too late."""

import dataclasses
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from workbench.engine.backend.assumptions import GRAPH, holds
from workbench.engine.backend.calls import Call
from workbench.engine.backend.graph import is_differentiated
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.mlx_errors import Refusal, is_refusal
from workbench.engine.backend.trees import HALF_TYPES, arrays_in, evaluate, with_arrays
from workbench.engine.devices.device import Device
from workbench.engine.placement.routing import Place
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.engine.tracing.trial import filling_for

# A larger op has no trial. Cutting its inputs short would put its indices out of range.
_MOST_BYTES = 2**26


class PlaceTrial(Observer):
    """Adds what is refused to `routing.refused`, in time for the op to be built elsewhere."""

    can_retry = False

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self._tried: set[tuple[Place, str, bool]] = set()
        self.has_gradient = False

    def build(self, proceed: Function, call: Call, wanted: Device, reason: str) -> Any:
        routing = self.tracer.routing
        for route in self.tracer.routes(call, wanted):
            key = call.place, route.device.name
            if (*key, self.has_gradient) not in self._tried and not routing.refusal_of(*key):
                self._tried.add((*key, self.has_gradient))
                if refusal := self._refusal(call, route.device):
                    routing.refused[key] = refusal
            if not routing.refusal_of(*key):
                break
        return proceed(call, wanted, reason)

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
    if device == "cpu" and not any(array.dtype in HALF_TYPES for array in call.inputs):
        return None
    # An FFT is refused for its length alone.
    most = float("inf") if call.op.startswith("fft.") else _MOST_BYTES
    if sum(array.nbytes for array in call.inputs) > most:
        return None
    fill = filling_for(call.op)
    inputs = [fill(array.shape, array.dtype, stream=mx.cpu) for array in call.inputs]
    varied = [n for n, array in enumerate(call.inputs) if _is_inexact(array)]
    varied = [n for n in varied if needs_gradient(call.inputs[n])]

    def outputs(*primals: mx.array) -> list[mx.array]:
        given = dict(enumerate(inputs)) | dict(zip(varied, primals, strict=False))
        args, kwargs = with_arrays((call.args, call.kwargs), given.values())
        if call.op.startswith("random.") and call.op not in ("random.split", "random.key"):
            kwargs["key"] = mx.random.key(0)  # The script's own draws must stay as they are.
        return arrays_in(build(dataclasses.replace(call, args=args, kwargs=kwargs)))

    def inexact_outputs(*primals: mx.array) -> list[mx.array]:
        return list(filter(_is_inexact, outputs(*primals)))

    try:
        results = outputs()
        if sum(array.nbytes for array in results) > most:
            return None
        evaluate(results)
        if varied and (cotangents := list(filter(_is_inexact, results))):
            evaluate(mx.vjp(inexact_outputs, [inputs[n] for n in varied], cotangents))
    except Exception as error:  # Anything but a refusal may be due to the zeros.
        return error if is_refusal(error) else None
    return None


def _is_inexact(array: mx.array) -> bool:
    return mx.issubdtype(array.dtype, mx.inexact)
