"""Follows one pass through the user's code, and puts each layer and op on its device."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Optimizer

from workbench.engine.backend.calls import Call, LayerCall, type_name
from workbench.engine.backend.hooks import Function, intercepting
from workbench.engine.backend.internals import assign
from workbench.engine.backend.mlx_errors import Refusal
from workbench.engine.backend.observer import observed_by, present_stream
from workbench.engine.backend.source_lines import callers
from workbench.engine.backend.trees import arrays_in, map_arrays, tap
from workbench.engine.data.batch import TargetRange
from workbench.engine.devices.device import Device, logger, make_default, use_stream
from workbench.engine.gradients.supply import with_gradient
from workbench.engine.placement.routing import (
    WHOLE_STEP,
    Place,
    Retry,
    Route,
    Routing,
    may_be_refusal,
    no_device_error,
    routes_for,
)
from workbench.engine.tracing import error_notes
from workbench.engine.tracing.assertions import Assertion
from workbench.engine.tracing.compile_mode import inner_functions_uncompiled
from workbench.engine.tracing.trace import Trace
from workbench.records.plan import LOSS, OPTIMIZER, PlannedOp

_STREAM_TYPES = (mx.Stream, mx.ThreadLocalStream, mx.Device, mx.DeviceType)


class _OwnStream(Device):
    """A stream that the user's code made for itself."""

    def __init__(self, name: str, stream: Any) -> None:
        super().__init__(name)
        self._stream = stream

    @property
    def stream(self) -> mx.Stream:
        return self._stream


class Observer:
    """Watches or alters a trace. Any number of observers can be attached to one tracer.

    An observer defines a method for each `@stage` of `Tracer` that it wants to surround. The
    method takes `proceed` and then the stage's own arguments, and `proceed` runs the stage.

    Example:
        >>> class CountsOps(Observer):
        ...     count = 0
        ...     def build(self, proceed, call, wanted, reason):
        ...         self.count += 1
        ...         return proceed(call, wanted, reason)
    """

    # Whether the pass may be abandoned and started again when a refusal is learned.
    can_retry = True

    def __init__(self, tracer: "Tracer") -> None:
        self.tracer = tracer


Attached = TypeVar("Attached", bound=Observer)


def stage(method: Function) -> Function:
    """Let observers surround a method of `Tracer`. The one attached last is the outermost."""

    @functools.wraps(method)
    def surrounded(tracer: "Tracer", *args: Any) -> Any:
        proceed = functools.partial(method, tracer)
        for observer in tracer._observers:
            if around := getattr(observer, method.__name__, None):
                proceed = functools.partial(around, proceed)
        return proceed(*args)

    return surrounded


class Tracer:
    """Receives the hooked calls of one pass.

    Args:
        compiled: Whether the pass is being compiled.
        step: The training step, for messages.
        targets: The ranges of the targets that the loss is about to see.

    Attributes:
        trace: What the pass has shown so far.
        path: The layer that is running.
        overwritten: The `id` of each array that was changed in place.
    """

    def __init__(
        self,
        routing: Routing,
        *,
        compiled: bool = False,
        step: int | None = None,
        targets: Sequence[TargetRange] = (),
    ) -> None:
        self.routing, self.devices, self.targets = routing, routing.devices, targets
        self.trace = Trace()
        self.path = LOSS
        self.overwritten: set[int] = set()
        self.step, self.compiled = step, compiled
        self._assertions: list[tuple[Assertion, mx.array]] = []
        self._observers: list[Observer] = []
        self._code_stream: Any = None
        self._boundary: FrameType | None = None

    def attach(self, make_observer: Callable[["Tracer"], Attached]) -> Attached:
        self._observers.append(observer := make_observer(self))
        return observer

    def detach(self, observer: Observer) -> None:
        self._observers.remove(observer)

    def expect(self, assertion: Assertion, array: mx.array) -> None:
        """Leave an assertion for the executor to judge."""
        self._assertions.append((assertion, array.__copy__()))

    def take_assertions(self) -> list[tuple[Assertion, mx.array]]:
        assertions, self._assertions = self._assertions, []
        return assertions

    def restart(self, trace: Trace, step: int | None) -> Trace:
        """Go on in a new `trace`, as a watched loop does at each step. Returns the old one."""
        earlier, self.trace, self.step = self.trace, trace, step
        return earlier

    @stage
    def run(self, function: Function, args: tuple[Any, ...], code: Iterable[object]) -> Any:
        """Trace `function(self, *args)`. `code` is the user's functions that it will call."""
        modules = self.routing.placement.layers.by_path.values()
        self._boundary = inspect.currentframe()
        if refusal := self.routing.refused.get(WHOLE_STEP):
            self.trace.moved("*", "*", "", refusal, Route(self.devices.cpu))
        try:
            with inner_functions_uncompiled(), intercepting(self, modules, code):
                return function(self, *args)
        finally:
            # Neither the frame nor the arrays that observers hold should outlive the pass.
            self._boundary, self._observers = None, []

    # Layers

    def layer(self, module: nn.Module, method: Function, args: Any, kwargs: Any) -> Any:
        layers = self.routing.placement.layers
        path = OPTIMIZER if isinstance(module, Optimizer) else layers.path_under(module, self.path)
        if path is None or path == self.path:
            return method(module, *args, **kwargs)
        function = functools.partial(method, module)
        return self.call_layer(LayerCall(path, function, args, kwargs, module, method.__name__))

    @stage
    def call_layer(self, call: LayerCall) -> Any:
        """Run a layer with its device's stream as MLX's default."""
        device = self._device_of_layer(call.path)
        outer, self.path = self.path, call.path
        try:
            with use_stream(device.stream):
                result = call.function(*call.args, **call.kwargs)
        except Exception as error:
            inputs = (call.args, call.kwargs)
            error_notes.annotate(error, call.path, device.name, inputs, self.step)
            raise
        finally:
            self.path = outer
        if outputs := arrays_in(result):
            self.trace.shapes.setdefault(call.path, outputs[0].shape)
        return result

    def _device_of_layer(self, path: str) -> Device:
        return self._unless_refused(path, self._wanted(path, None, self._code_stream)[0])

    def _unless_refused(self, path: str, device: Device) -> Device:
        other = self.devices.other_than(device)
        if refusal := self.routing.refused.get(((path, "*"), device.name)):
            self.trace.moved(path, "*", refusal.source, refusal, Route(other))
            return other
        return other if self.prefers_elsewhere((path, "*"), device) else device

    @contextmanager
    def unobserved(self, path: str, arrays: Any = ()) -> Iterator[None]:
        """For the workbench's own arithmetic on `arrays`, which is no part of the user's step."""
        float64 = any(array.dtype == mx.float64 for array in arrays_in(arrays))
        device = self._unless_refused(path, self.routing.device_of(path))
        with observed_by(None), use_stream((self.devices.cpu if float64 else device).stream):
            yield

    def in_this_layer(self, function: Function) -> Function:
        """`function`, tied to the running layer, for MLX to call again in the backward pass."""
        path = self.path
        return lambda *args, **kwargs: self.call_layer(LayerCall(path, function, args, kwargs))

    @stage
    def custom_function(self, function: Function, args: Any, kwargs: Any) -> Any:
        """Call an `mx.custom_function`, so that its gradient's ops belong to this layer too."""
        path, outer = self.path, []
        stream = self._device_of_layer(path).stream

        def enter(_: Any) -> None:
            # The layer's stream is the default again, for a kernel that no hook sees.
            outer.append((self.path, context := use_stream(stream)))
            context.__enter__()
            self.path = path

        def leave(_: Any) -> None:
            if outer:
                self.path, context = outer.pop()
                context.__exit__(None, None, None)

        with self.unobserved(path, args):
            args = map_arrays(lambda array: tap(array, leave), args)
        result = function(*args, **kwargs)
        with self.unobserved(path, result):
            return tap(result, enter)

    # Streams in the user's code

    @property
    def is_under_users_stream(self) -> bool:
        return self._code_stream is not None

    @contextmanager
    def stream(self, stream: Any) -> Iterator[None]:
        device, _ = self._wanted(self.path, None, stream)
        outer, self._code_stream = self._code_stream, stream
        try:
            with use_stream(device.stream):
                yield
        finally:
            self._code_stream = outer

    @stage
    def default_device(self, real: mx.Device) -> mx.Device:
        """The answer to `mx.default_device()`. On the stand-in it is the GPU, as on a Mac."""
        gpu = self.devices.gpu
        if gpu is None or not gpu.simulated or present_stream() == self.devices.cpu.stream:
            return real
        return mx.Device(mx.gpu) if self._device_of_layer(self.path).name == "gpu" else real

    def set_default_device(self, device: Any) -> None:
        stream = self._wanted(self.path, None, device)[0].stream
        with observed_by(None):
            make_default(stream)

    def gpu_stream(self) -> mx.Stream:
        return self._wanted(self.path, None, mx.gpu)[0].stream

    def _wanted(self, path: str, op: str | None, stream: Any) -> tuple[Device, str]:
        if stream is None:
            name, reason = self.routing.wanted(path, op)
        else:
            name, reason = self.devices.name_of(stream), "code"
        device = self.devices.named(name)
        if name == "gpu" and device.name == "cpu" and not self.devices.forced:
            self.trace.no_gpu()
            return device, "fallback"
        is_stream = isinstance(stream, mx.Stream | mx.ThreadLocalStream)
        if is_stream and name == device.name and stream != device.stream:
            return _OwnStream(name, stream), reason
        return device, reason

    # Ops

    def op(self, name: str, function: Function, args: Any, kwargs: Any) -> Any:
        stream = kwargs.pop("stream", None)
        if args and isinstance(args[-1], _STREAM_TYPES):
            args, stream = args[:-1], args[-1]
        site, source = callers(self._boundary)
        call = Call(self.path, name, function, args, kwargs, source, site, self.compiled)
        device, reason = self._wanted(self.path, name, stream or self._code_stream)
        return self.build(call, device, reason)

    @stage
    def overwrite(self, array: mx.array, value: mx.array) -> None:
        self.overwritten.add(id(array))
        with self.unobserved(self.path, value):
            assign(array, value)

    def routes(self, call: Call, wanted: Device) -> list[Route]:
        routes = routes_for(call, wanted, self.devices)
        return sorted(routes, key=lambda route: self.prefers_elsewhere(call.place, route.device))

    @stage
    def build(self, call: Call, wanted: Device, reason: str) -> Any:
        """Build `call` on the first route that takes it."""
        refused: list[Refusal] = []
        learned = {}
        for route in self.routes(call, wanted):
            key = (call.place, route.device.name)
            if not route.widened and (known := self.routing.refusal_of(*key)):
                refused.append(known)
                continue
            prepared, kernel = self.prepare(call, route)
            evaluating = False
            try:
                result = route.device.build(prepared)
                evaluating = True
                self.verify(result, route.device)
                break
            except Exception as error:
                if not may_be_refusal(error, route):
                    error_notes.check_image_layout(call, error)
                    error_notes.check_factorisation(error, [call.place], self.step, self.devices)
                    raise
                refused.append(Refusal.of(error, route.device.name))
                if evaluating or call.op.startswith("random."):
                    learned[key] = refused[-1]
        else:
            raise no_device_error(call.layer, call.op, call.source or call.site, refused)
        self.routing.refused.update(learned)
        if learned and all(observer.can_retry for observer in self._observers):
            raise Retry
        if not (outputs := arrays_in(result)):
            return result
        self.trace.op_moved(call, refused, route)
        planned = PlannedOp(
            call.layer,
            call.op,
            route.device.name,
            "fallback" if refused else reason,
            type_name(outputs[0].dtype),
            outputs[0].shape,
            call.source,
            kernel,
        )
        return self.built(call, route, planned, result)

    @stage
    def prepare(self, call: Call, route: Route) -> tuple[Call, str]:
        """`call` with the gradient and the kernel that it has on `route`, and the kernel's name."""
        on_use = functools.partial(self.trace.gradient_supplied, call, route.device.name)
        return route.prepare(with_gradient(call, on_use), self.routing.cpu_kernels)

    @stage
    def built(self, call: Call, route: Route, planned: PlannedOp, result: Any) -> Any:
        """Record an op. Returns the result that the user's code will see."""
        self.trace.ops.append(planned)
        logger.debug(
            "%s: %s on %s (%s)", call.layer or "model", call.op, planned.device, planned.reason
        )
        return result

    @stage
    def verify(self, result: Any, device: Device) -> None:
        """Raise if `device` cannot compute `result`. An ordinary pass leaves that to `mx.eval`."""

    @stage
    def prefers_elsewhere(self, place: Place, device: Device) -> bool:
        """Whether to try another device first. Only a search for a refusal does."""
        return False
