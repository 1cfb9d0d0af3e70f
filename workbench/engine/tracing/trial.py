"""Finds refusals at evaluation before they happen, by trying each new op on zeros."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from workbench.engine.backend.calls import Call
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.mlx_errors import Refusal, is_incurable, is_refusal
from workbench.engine.backend.trees import HALF_TYPES, arrays_in, evaluate, with_arrays
from workbench.engine.devices.device import Device
from workbench.engine.placement.routing import Place
from workbench.engine.tracing.tracer import Observer, Tracer


class Trial(Observer):
    """Adds what is refused to `routing.refused`, in time for the op to be built elsewhere.

    Evaluating the real op would cost more the later it comes: under `mx.grad`, each evaluation
    walks the whole graph so far.

    Args:
        tried: The places and devices that need no trial. It is added to.
    """

    can_retry = False

    def __init__(self, tracer: Tracer, tried: set[tuple[Place, str]]) -> None:
        super().__init__(tracer)
        self._tried = tried

    def build(self, proceed: Function, call: Call, wanted: Device, reason: str) -> Any:
        routing = self.tracer.routing
        for route in self.tracer.routes(call, wanted):
            key = (call.place, route.device.name)
            if key not in self._tried and not routing.refusal_of(*key):
                self._tried.add(key)
                if refusal := self._refusal(call, route.device):
                    routing.refused[key] = refusal
            if not routing.refusal_of(*key):
                break
        return proceed(call, wanted, reason)

    def _refusal(self, call: Call, device: Device) -> Refusal | None:
        def build(call: Call) -> Any:
            with device.evaluating():
                evaluate(result := device.build(call))
            return result

        error = error_on_zeros(call, device.name, build)
        if error and is_incurable(error):
            raise error
        return Refusal.of(error, device.name) if error and is_refusal(error) else None


def error_on_zeros(
    call: Call,
    device: str,
    build: Callable[[Call], Any],
    needs_gradient: Callable[[Any], bool] = lambda _: False,
    most_bytes: float = math.inf,
) -> Exception | None:
    """What the op or its gradient raises. Anything but a refusal may be due to the zeros."""
    if device == "cpu" and not any(array.dtype in HALF_TYPES for array in call.inputs):
        return None
    # An FFT is refused for its length alone.
    most = math.inf if call.op.startswith("fft.") else most_bytes
    if sum(array.nbytes for array in call.inputs) > most:
        return None
    # Zeros are valid indices, but dividing integers by them in `divmod` ends the process.
    fill = mx.ones if call.op == "divmod" else mx.zeros
    inputs = [fill(array.shape, array.dtype, stream=mx.cpu) for array in call.inputs]
    varied = [n for n, array in enumerate(call.inputs) if _is_inexact(array)]
    varied = [n for n in varied if needs_gradient(call.inputs[n])]

    def outputs(*primals: mx.array) -> list[mx.array]:
        given = dict(enumerate(inputs)) | dict(zip(varied, primals, strict=False))
        args, kwargs = with_arrays((call.args, call.kwargs), given.values())
        if call.op.startswith("random.") and call.op not in ("random.split", "random.key"):
            kwargs["key"] = mx.random.key(0)  # The user's own draws must stay as they are.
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
    except Exception as error:
        return error
    return None


def _is_inexact(array: mx.array) -> bool:
    return mx.issubdtype(array.dtype, mx.inexact)
