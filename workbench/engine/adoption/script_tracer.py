"""A tracer that leaves each op to the script's own call, unless there is a reason to move it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from workbench.engine.adoption.trials import PlaceTrial, refusal_on_zeros
from workbench.engine.backend.calls import Call, LayerCall, type_name
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.mlx_errors import Refusal, is_refusal
from workbench.engine.backend.observer import observed_by
from workbench.engine.backend.source_lines import call_site, callers
from workbench.engine.backend.trees import arrays_in
from workbench.engine.placement.routing import Route, Routing
from workbench.engine.tracing.compile_mode import inner_functions_uncompiled
from workbench.engine.tracing.crash_probe import CrashProbe
from workbench.engine.tracing.trace import Trace
from workbench.engine.tracing.tracer import Tracer
from workbench.errors import DeviceError
from workbench.records.logs import Fallback
from workbench.records.plan import PlannedOp

SCRIPT = "<script>"
# For each place in the code that has had its trial, whether it was refused, and that code.
Sites = dict[Any, tuple[bool, object]]
# From a hook to `_is_refused`. Walking past them would take longer than building the op.
_OUR_FRAMES = 5
_STREAMS = (mx.Stream, mx.ThreadLocalStream, mx.Device, mx.DeviceType)


class ScriptTracer(Tracer):
    """For one model in one thread, or for that thread's code outside any model.

    Attributes:
        is_recording: Whether the ops are wanted for the plan.
        is_steering: Whether every layer and op is routed, as under a trainer.
    """

    def __init__(
        self, routing: Routing, sites: Sites, on_fallback: Callable[[Fallback], object]
    ) -> None:
        super().__init__(routing)
        self.sites, self.path, self.trace = sites, SCRIPT, Trace(on_fallback=on_fallback)
        self.is_recording = self.is_steering = False
        self.trial = self.attach(PlaceTrial)

    @property
    def has_moves(self) -> bool:
        """Whether a rule or the supervisor has moved anything."""
        refusals = self.routing.refused.values()
        return bool(self.routing.placement.rules) or any(r.kind == "crash" for r in refusals)

    @contextmanager
    def steering(self, is_probing: bool, has_gradient: bool = True) -> Iterator[None]:
        with ExitStack() as stack:
            with observed_by(None):
                stack.enter_context(inner_functions_uncompiled())
            if is_probing:
                stack.callback(self.detach, probe := self.attach(CrashProbe))
                probe.has_gradient = has_gradient
            stack.callback(setattr, self, "is_steering", self.is_steering)
            self.is_steering = True
            yield

    def follow_default_device(self) -> None:
        """What no rule covers runs where the script would have run it."""
        self.routing.default = _device_of(None)

    def run_as(self, path: str, function: Function, args: Any, kwargs: Any) -> Any:
        """Call `function` as the layer at `path`."""
        if self.is_steering:
            return self.call_layer(LayerCall(path, function, args, kwargs))
        outer, self.path = self.path, path
        try:
            result = function(*args, **kwargs)
        finally:
            self.path = outer
        if self.is_recording and (outputs := arrays_in(result)):
            self.trace.shapes.setdefault(path, outputs[0].shape)
        return result

    def layer(self, module: nn.Module, method: Function, args: Any, kwargs: Any) -> Any:
        path = self.routing.placement.layers.path_under(module, self.path)
        if self.is_steering or path is None:
            return super().layer(module, method, args, kwargs)
        return self.run_as(path, method, (module, *args), kwargs)

    def op(self, name: str, function: Function, args: Any, kwargs: Any) -> Any:
        if self.is_steering or self._is_refused(name, function, args, kwargs):
            return self._routed(name, function, args, kwargs)
        try:
            result = function(*args, **kwargs)
        except (ValueError, RuntimeError) as error:
            if not is_refusal(error):
                raise
            try:
                return self._routed(name, function, args, kwargs)
            except DeviceError:
                raise error from None  # The script may be waiting to catch MLX's own.
        if self.is_recording:
            self._record(name, _stream_in(args, kwargs), result)
        return result

    def _is_refused(self, name: str, function: Function, args: Any, kwargs: Any) -> bool:
        refused = self.routing.refused
        if refused and any(place[1] in (name, "*") for place, _ in refused):
            return True
        if self.devices.gpu is None and not name.endswith("_mm"):
            return False  # The CPU refuses nothing else at evaluation.
        kind = args[0].dtype if args and isinstance(args[0], mx.array) else None
        device = _device_of(_stream_in(args, kwargs))
        (code, instruction), has_gradient = call_site(_OUR_FRAMES), self.trial.has_gradient
        key = name, id(code), instruction, device, has_gradient, kind  # Code is slow to hash.
        if (known := self.sites.get(key)) is None:
            call = Call(self.path, name, function, args, kwargs)
            error = refusal_on_zeros(call, device, Call.build, lambda _: has_gradient)
            known = self.sites[key] = error is not None, code
        return known[0]

    def _routed(self, name: str, function: Function, args: Any, kwargs: Any) -> Any:
        if self.path == SCRIPT or not self.is_steering:
            self.follow_default_device()
        result = super().op(name, function, args, dict(kwargs))
        if not self.is_recording:
            self.trace.ops.clear()
        return result

    def moved_to_cpu(self, op: str, error: Exception) -> None:
        refusal = Refusal.of(error, "gpu")
        self.trace.moved(self.path, op, callers()[1], refusal, Route(self.devices.cpu))

    def _record(self, name: str, stream: Any, result: Any) -> None:
        if outputs := arrays_in(result):
            device = _device_of(stream)
            reason = "code" if stream or device != self.routing.default else "default"
            kind, shape = type_name(outputs[0].dtype), outputs[0].shape
            self.trace.ops.append(
                PlannedOp(self.path, name, device, reason, kind, shape, callers()[1])
            )


def _stream_in(args: Any, kwargs: Any) -> Any:
    return args[-1] if args and isinstance(args[-1], _STREAMS) else kwargs.get("stream")


def _device_of(stream: Any) -> str:
    device = mx.default_device() if stream is None else getattr(stream, "device", stream)
    return "gpu" if getattr(device, "type", device) == mx.gpu else "cpu"
