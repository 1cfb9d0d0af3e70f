"""Hands each of a script's calls to the tracer of the model that is running, if one is."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from workbench.engine.adoption.runs import Runs
from workbench.engine.adoption.script_run import ScriptRun
from workbench.engine.adoption.script_tracer import SCRIPT, ScriptTracer, Sites
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.internals import assign
from workbench.engine.backend.lookout import lookout
from workbench.engine.backend.observer import current, observed_by
from workbench.engine.devices.device import Devices
from workbench.engine.placement.layers import Layers
from workbench.engine.placement.routing import Routing
from workbench.engine.placement.rules import Placement
from workbench.engine.tracing.trace import Trace
from workbench.records.plan import LOSS, OPTIMIZER

_stream = mx.stream
_dispatchers: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


class _Thread(threading.local):
    """`gradients` counts the transforms under way that will differentiate what is built."""

    def __init__(self, make_tracer: Callable[[], ScriptTracer]) -> None:
        self.outside = self.tracer = make_tracer()
        self.run: ScriptRun | None = None
        self.gradients = self.ops = 0
        self.is_compiling = False


class Dispatcher:
    """The observer of every thread. Once it is off, it passes all calls straight on."""

    def __init__(self, runs: Runs) -> None:
        self._runs, self.is_on = runs, True
        self._sites: Sites = {}
        self._is_searching = lookout.orders.window is not None
        devices = Devices(None)
        if devices.forced:
            mx.set_default_device(mx.cpu)
        nothing = Placement(Layers(nn.Module()))
        routing = Routing(devices, "auto", nothing, "stock", lookout.refusals())
        self.here = _Thread(lambda: self._new_tracer(routing, None))
        _dispatchers.add(self)

    def enter_thread(self) -> None:
        current.observer = self

    def leave_thread(self) -> None:
        current.observer = None

    def _new_tracer(self, routing: Routing, run: ScriptRun | None) -> ScriptTracer:
        note = functools.partial(self._runs.guarded, self._runs.note_row, run)
        return ScriptTracer(routing, self._sites, note)

    def _tracer_of(self, run: ScriptRun) -> ScriptTracer:
        if not hasattr(run.tracers, "tracer"):
            run.tracers.tracer, run.tracers.step = self._new_tracer(run.placed.routing, run), None
        return run.tracers.tracer

    def in_step(self, run: ScriptRun, path: str, function: Function, args: Any, kwargs: Any) -> Any:
        """Call `function` as the loss or the optimizer of `run`, whose plan it goes into."""
        tracer, local = self._tracer_of(run), run.tracers
        if path == LOSS and tracer.routing.placement.rules and self.here.run is None:
            self._runs.guarded(run.placed.notice_new_layers)  # A rule is for a path, not an object.
        if not (run.traces_wanted > 0 and self.here.run is None):
            return self._in_model(run, path, function, args, kwargs)
        aside = tracer.trace
        if path == LOSS or local.step is None:  # Of several batches, the plan shows the last.
            local.step = Trace(on_fallback=aside.on_fallback)
        tracer.trace, tracer.is_recording = local.step, True
        try:
            result = self._in_model(run, path, function, args, kwargs)
        finally:
            tracer.trace, tracer.is_recording = aside, False
        if path == OPTIMIZER:
            run.note_trace(local.step)
            local.step = None
        return result

    def _in_model(self, run: ScriptRun, path: str, call: Function, args: Any, kwargs: Any) -> Any:
        here, tracer = self.here, self._tracer_of(run)
        outer = here.run, here.tracer
        if here.run is None:
            tracer.follow_default_device()
        else:
            tracer.routing.default = here.tracer.routing.default
        here.run, here.tracer = run, tracer
        try:
            is_probing = self.is_suspected(is_new=not run.has_begun)
            if tracer.is_steering or not (is_probing or tracer.has_moves):
                return tracer.run_as(path, call, args, kwargs)
            with tracer.steering(is_probing):
                return tracer.run_as(path, call, args, kwargs)
        finally:
            here.run, here.tracer = outer

    # What the hooks call

    def op(self, name: str, function: Function, args: Any, kwargs: Any) -> Any:
        if not self.is_on:
            return function(*args, **kwargs)
        here = self.here
        tracer = here.tracer
        here.ops += 1
        tracer.trial.has_gradient = here.gradients > 0
        if self._is_searching and tracer.path == SCRIPT and self.is_suspected(is_new=False):
            with tracer.steering(is_probing=True, has_gradient=here.gradients > 0):
                return tracer.op(name, function, args, kwargs)
        return tracer.op(name, function, args, kwargs)

    def overwrite(self, array: mx.array, value: mx.array) -> None:
        if self.is_on and self.here.tracer.is_steering:
            self.here.tracer.overwrite(array, value)
        elif value.dtype == mx.float64:
            with _stream(mx.cpu):
                assign(array, value)
        else:
            assign(array, value)

    def layer(self, module: nn.Module, method: Function, args: Any, kwargs: Any) -> Any:
        here = self.here
        if self.is_on and here.run and here.run.has_layer(module):
            return here.tracer.layer(module, method, args, kwargs)
        if self.is_on and (run := self._runs.models.owner_of(module)):
            layer = self._tracer_of(run).layer
            return self._in_model(run, LOSS, layer, (module, method, args, kwargs), {})
        return method(module, *args, **kwargs)

    def stream(self, stream: Any) -> AbstractContextManager[Any]:
        """Inside a model, the script's own stream beats the rules. Outside, it is the default."""
        tracer = self.here.tracer
        return tracer.stream(stream) if tracer.is_steering else _stream(stream)

    def custom_function(self, function: Function, args: Any, kwargs: Any) -> Any:
        if (tracer := self.here.tracer).is_steering:
            return tracer.custom_function(function, args, kwargs)
        return function(*args, **kwargs)

    def in_this_layer(self, function: Function) -> Function:
        tracer = self.here.tracer
        return tracer.in_this_layer(function) if tracer.is_steering else function

    def note_float64(self, op: str, error: Exception) -> None:
        """For what is no op, and was moved to the CPU all the same."""
        with observed_by(None):
            self.here.tracer.moved_to_cpu(op, error)

    def is_suspected(self, *, is_new: bool) -> bool:
        """Whether an earlier worker crashed about here. What `is_new` may begin the next run."""
        if (window := lookout.orders.window) is None or self.here.is_compiling:
            return False
        return lookout.suspects(None) or (is_new and window.has(lookout.run + 1, 1))


def _turn_off() -> None:
    """A forked data loader runs as it would without us."""
    for dispatcher in _dispatchers:
        dispatcher.is_on = False


os.register_at_fork(after_in_child=_turn_off)
