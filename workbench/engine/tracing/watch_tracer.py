"""Tracing a loop of the user's own, where no step can be undone or run again."""

from collections.abc import Callable
from typing import Any

import mlx.nn as nn

from workbench.engine.backend.calls import Call, LayerCall
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.trees import arrays_in
from workbench.engine.devices.device import Device
from workbench.engine.tracing.compile_mode import inner_functions_uncompiled
from workbench.engine.tracing.double_softmax import DoubleSoftmax
from workbench.engine.tracing.indices import Indices
from workbench.engine.tracing.trace import Trace
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.engine.tracing.trial import Trial
from workbench.records.logs import Fallback
from workbench.records.plan import LOSS

# A loop that never logs would otherwise collect ops for ever.
_MAX_OPS = 50_000
# Checking indices makes the loop wait for the device, so only the first steps pay for it.
_STEPS_CHECKED = 4


class WatchedLoop(Observer):
    """Stays attached for many steps. Code outside the model and the optimizer counts as the loss.

    Attributes:
        samples: The length of the model's latest input.
    """

    can_retry = False

    def __init__(self, tracer: Tracer, on_fallback: Callable[[Fallback], object]) -> None:
        super().__init__(tracer)
        self.samples = 0
        self._on_fallback = on_fallback
        # The loop's own `mx.eval` would be too late to meet a refusal.
        tracer.attach(lambda tracer: Trial(tracer, set()))
        self._of_this_step: list[Observer] = []
        self.take_trace(1)

    def take_trace(self, next_step: int) -> Trace:
        """What has run since the last call."""
        for observer in self._of_this_step:
            self.tracer.detach(observer)
        self._of_this_step = [self.tracer.attach(DoubleSoftmax)]
        if next_step <= _STEPS_CHECKED:
            self._of_this_step.append(self.tracer.attach(lambda tracer: Indices(tracer, True)))
        return self.tracer.restart(Trace(on_fallback=self._on_fallback), next_step)

    def call_layer(self, proceed: Function, call: LayerCall) -> Any:
        if self.tracer.path != LOSS or not isinstance(call.module, nn.Module):
            return proceed(call)
        if (inputs := arrays_in((call.args, call.kwargs))) and inputs[0].ndim:
            self.samples = len(inputs[0])
        # Only inside the model, so that the user's own compiled step stays compiled.
        with inner_functions_uncompiled():
            return proceed(call)

    def build(self, proceed: Function, call: Call, wanted: Device, reason: str) -> Any:
        if len(self.tracer.trace.ops) > _MAX_OPS:
            self.take_trace(self.tracer.step or 1)
        return proceed(call, wanted, reason)
