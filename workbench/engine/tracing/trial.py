"""Finds refusals at evaluation before they happen, by trying each new op on zeros."""

import dataclasses
from typing import Any

import mlx.core as mx

from workbench.engine.backend.calls import Call
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.mlx_errors import Refusal, is_incurable, is_refusal
from workbench.engine.backend.trees import HALF_TYPES, evaluate, map_arrays
from workbench.engine.devices.device import Device, streams, use_stream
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
                if refusal := _try_on_zeros(call, route.device):
                    routing.refused[key] = refusal
            if not routing.refusal_of(*key):
                break
        return proceed(call, wanted, reason)


def filling_for(op: str) -> Function:
    """Zeros are valid indices, but dividing integers by them in `divmod` ends the process."""
    return mx.ones if op == "divmod" else mx.zeros


def _try_on_zeros(call: Call, device: Device) -> Refusal | None:
    if device.name == "cpu" and not any(array.dtype in HALF_TYPES for array in call.inputs):
        return None
    fill = filling_for(call.op)
    with use_stream(streams.cpu):
        args, kwargs = map_arrays(lambda a: fill(a.shape, a.dtype), (call.args, call.kwargs))
    if call.op.startswith("random.") and call.op != "random.split":
        kwargs["key"] = mx.random.key(0)
    try:
        with device.evaluating():
            evaluate(device.build(dataclasses.replace(call, args=args, kwargs=kwargs)))
    except Exception as error:  # Anything but a refusal may be due to the zeros.
        if is_incurable(error):
            raise
        return Refusal.of(error, device.name) if is_refusal(error) else None
    return None
