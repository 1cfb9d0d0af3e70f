"""Finds the op that kills the process, by evaluating each after leaving a note of it."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import mlx.core as mx

from workbench.engine.backend.calls import Call, LayerCall, layer_name
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.lookout import lookout
from workbench.engine.backend.observer import observed_by
from workbench.engine.backend.random_state import current_key, key_arrays, set_key
from workbench.engine.backend.trees import evaluate_if_allowed, map_arrays, tap, with_arrays
from workbench.engine.devices.device import Device, use_stream
from workbench.engine.placement.routing import Route
from workbench.engine.tracing.compile_mode import inner_functions_uncompiled
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.records.job.pulse import Suspect
from workbench.records.plan import OPTIMIZER


class CrashProbe(Observer):
    """Whatever is evaluated belongs to one op, or else to the code in a layer that no hook sees.

    Attributes:
        has_gradient: If not, no graph is kept. Another thread could not use an array that has one.
    """

    can_retry, has_gradient = False, True

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self._suspect = Suspect()
        self._last_layer = ""
        self._with_a_gradient: dict[int, mx.array] = {}

    def run(self, proceed: Function, *arguments: Any) -> Any:
        result = proceed(*arguments)
        self._evaluate(result, self._unhooked(OPTIMIZER if self._last_layer == OPTIMIZER else ""))
        self._with_a_gradient.clear()
        return result

    def call_layer(self, proceed: Function, call: LayerCall) -> Any:
        def evaluated(*args: Any, **kwargs: Any) -> Any:
            result = call.function(*args, **kwargs)
            self._evaluate(result, self._unhooked(call.path))
            self._last_layer = call.path
            return result

        if call.path == OPTIMIZER:  # The backward pass is over.
            self._with_a_gradient.clear()
        self._evaluate((call.args, call.kwargs), self._unhooked(self.tracer.path))
        return proceed(replace(call, function=evaluated))

    def custom_function(self, proceed: Function, function: Function, args: Any, kwargs: Any) -> Any:
        suspect = replace(self._unhooked(self.tracer.path), is_backward=True)
        device = self.tracer.devices.named(suspect.device)
        with observed_by(None):
            args = map_arrays(lambda array: self._reading(array, suspect, device), args)
        return proceed(function, args, kwargs)

    def build(self, proceed: Function, call: Call, wanted: Device, reason: str) -> Any:
        self._evaluate(call.inputs, self._unhooked(call.layer))
        if call.op.startswith("random."):
            self._key = current_key()
        with lookout.noting(self._of(call, wanted)):  # An op may evaluate as it is built.
            return proceed(call, wanted, reason)

    def prepare(self, proceed: Function, call: Call, route: Route) -> Any:
        if call.op.startswith("random."):
            set_key(self._key)  # A refused draw leaves its split of the key on the device.
        self._suspect = self._of(call, route.device)
        if call.layer != OPTIMIZER and self.has_gradient:
            backward = replace(self._suspect, is_backward=True)
            inputs = [self._reading(array, backward, route.device) for array in call.inputs]
            self._evaluate(
                inputs, self._suspect
            )  # If the op is refused, nothing else is under way.
            args, kwargs = with_arrays((call.args, call.kwargs), inputs)
            call = replace(call, args=args, kwargs=kwargs)
        return proceed(call, route)

    def verify(self, proceed: Function, result: Any, device: Device) -> None:
        self._evaluate((result, key_arrays()), self._suspect)

    def _reading(self, array: mx.array, reader: Suspect, device: Device) -> mx.array:
        """`array` behind a tap, which evaluates the gradient that `reader` gives it."""
        if not mx.issubdtype(array.dtype, mx.inexact):
            return array

        def on_gradient(gradient: Any) -> None:
            self._evaluate(gradient, reader)
            if id(array) in self._with_a_gradient and array.dtype != mx.float64:
                # Without the tap, MLX would add it to the others on the reader's device.
                with observed_by(None), use_stream(device.stream):
                    self._evaluate(map_arrays(lambda each: each + each, gradient), reader)
            self._with_a_gradient[id(array)] = array

        # A tap runs where its input was made, so this view keeps it from crashing in the op's name.
        with use_stream(self.tracer.devices.cpu.stream):
            return tap(mx.expand_dims(array, 0).squeeze(0), on_gradient)

    def _of(self, call: Call, device: Device) -> Suspect:
        return Suspect(call.place, device.name, call.where)

    def _unhooked(self, path: str) -> Suspect:
        device = self.tracer.routing.device_of(path)
        return Suspect((path, "*"), device.name, f"an op in {layer_name(path)}")

    def _evaluate(self, tree: Any, suspect: Suspect) -> None:
        devices = self.tracer.devices
        with lookout.noting(suspect), devices.evaluating(), observed_by(None):
            if evaluate_if_allowed(tree, self.has_gradient) and devices.gpu:
                mx.synchronize(devices.gpu.stream)  # Metal aborts from a handler that runs later.


class LiveProbe:
    """For a loop of the user's own. It cannot be rehearsed, so its real steps go op by op."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._open = tracer, ExitStack()

    def begin_step(self, step: int) -> None:
        self.close()
        lookout.beat(step)
        if lookout.suspects(step):
            with observed_by(None):
                evaluate_if_allowed(self._tracer.routing.placement.layers.by_path[""].parameters())
                self._open.enter_context(inner_functions_uncompiled())
            self._open.callback(self._tracer.detach, self._tracer.attach(CrashProbe))

    def close(self) -> None:
        self._open.close()
