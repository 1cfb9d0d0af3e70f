"""Records one uncompiled step: its ops for replay, and the arrays that pass between layers."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path

from workbench.engine.backend.calls import Call, LayerCall
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.trees import fields_of, like, tap, with_arrays
from workbench.engine.devices.device import Device
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.records.plan import OPTIMIZER

# Of the calls that one line makes with the same shapes, as in a recurrent layer, the first few and
# the last are kept.
_CALLS_KEPT = 4


@dataclass(frozen=True)
class Crossing:
    """An array that enters or leaves a layer. `layer` is the one whose code produced it."""

    array: mx.array
    layer: str
    phase: str
    time: int


class Borders(Observer):
    """Keeps every array and gradient that enters or leaves a layer, and each weight's change.

    Args:
        given: An earlier pass's crossings, which then take the place of this pass's. So each
            layer has that pass's inputs and incoming gradients, and no difference spreads.
    """

    def __init__(self, tracer: Tracer, given: Mapping[Hashable, Crossing] | None = None) -> None:
        super().__init__(tracer)
        self.crossings: dict[Hashable, Crossing] = {}
        self.clock = itertools.count()
        self.depth = 0
        self._given = given or {}
        self._visits: Counter[Hashable] = Counter()

    def call_layer(self, proceed: Function, call: LayerCall) -> Any:
        def across(tree: Any, source: str, target: str) -> Any:
            return _replace_arrays(lambda a: self.cross(a, (source, target), source, target), tree)

        caller = self.tracer.path
        self.depth += 1
        try:
            if call.path == OPTIMIZER:
                return self._update(proceed, call)
            args, kwargs = across((call.args, call.kwargs), caller, call.path)
            return across(proceed(replace(call, args=args, kwargs=kwargs)), call.path, caller)
        finally:
            self.depth -= 1

    def _update(self, proceed: Function, call: LayerCall) -> None:
        layers = self.tracer.routing.placement.layers
        gradients = tree_map_with_path(
            lambda path, g: self.cross(g, path, layers.owner_of(path), OPTIMIZER, "backward"),
            call.args[0],
        )
        before = dict(tree_flatten(layers.model.trainable_parameters()))
        proceed(replace(call, args=(gradients,)))
        for path, weight in dict(tree_flatten(layers.model.trainable_parameters())).items():
            with self.tracer.unobserved(OPTIMIZER, weight):
                change = weight - before[path]
            self.cross(change, (OPTIMIZER, path), OPTIMIZER, OPTIMIZER)

    def cross(
        self, array: mx.array, name: Hashable, source: str, target: str, phase: str = "forward"
    ) -> mx.array:
        """Pass `array` from layer `source` to layer `target`, and later its gradient back."""
        self._visits[name] += 1
        key = (name, self._visits[name])
        self.crossings[key] = Crossing(array.__copy__(), source, phase, next(self.clock))
        given = self._given[key].array if key in self._given else None
        if given is not None and (given.shape, given.dtype) != (array.shape, array.dtype):
            given = None
        if not mx.issubdtype(array.dtype, mx.inexact):
            return array if given is None else given.__copy__()

        border: Any = mx.custom_function(lambda own: own if given is None else given)
        border.vjp(lambda _, gradient, __: self.cross(gradient, key, target, source, "backward"))
        border.jvp(lambda _, tangent: tangent)
        with self.tracer.unobserved(source, array):
            return border(array)


def _replace_arrays(function: Callable[[mx.array], mx.array], tree: Any) -> Any:
    """Like `map_arrays`, but in place, since a layer may fill a list or a dict for its caller."""
    if isinstance(tree, mx.array):
        return function(tree)
    if isinstance(tree, tuple):
        return like(tree, [_replace_arrays(function, branch) for branch in tree])
    if type(tree) in (list, dict):
        for key in list(tree) if type(tree) is dict else range(len(tree)):
            tree[key] = _replace_arrays(function, tree[key])
    elif not isinstance(tree, nn.Module):
        for name, value in list((fields_of(tree) or {}).items()):
            object.__setattr__(tree, name, _replace_arrays(function, value))  # It may be frozen.
    return tree


@dataclass
class Site:
    """The calls that one line makes in one layer with the same shapes.

    Attributes:
        phase: "backward" for the ops of a custom gradient.
        device: The one that the placement asks for, or "" in a branch that it does not take.
        pinned_to: The device that a stream in the user's code chose, if one did.
        gradient_times: For each input that needs a gradient, when that gradient was built.
    """

    phase: str
    time: int
    device: str
    pinned_to: str | None
    calls: list[Call] = field(default_factory=list)
    gradient_times: dict[int, int] = field(default_factory=dict)


class Recorder(Observer):
    """Keeps the ops, and learns which of their inputs get a gradient.

    Attributes:
        branching: The layers whose code asked for the default device.
    """

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self.borders = tracer.attach(Borders)
        self.clock = self.borders.clock
        self.sites: dict[Hashable, Site] = {}
        self.branching: set[str] = set()

    def default_device(self, proceed: Function, real: mx.Device) -> mx.Device:
        self.branching.add(self.tracer.path)
        return proceed(real)

    def build(self, proceed: Function, call: Call, wanted: Device, reason: str) -> Any:
        phase = "forward" if self.borders.depth else "backward"
        key = (call.place, phase, *((array.shape, array.dtype) for array in call.inputs))
        pinned_to = wanted.name if reason == "code" else None
        site = self.sites.setdefault(key, Site(phase, next(self.clock), wanted.name, pinned_to))
        # New handles, because the user's code may go on to change an array in place.
        site.calls[_CALLS_KEPT - 1 :] = [with_inputs(call, [a.__copy__() for a in call.inputs])]
        if call.layer == OPTIMIZER:
            return proceed(call, wanted, reason)

        def tapped(index: int, array: mx.array) -> mx.array:
            return tap(array, lambda _: site.gradient_times.setdefault(index, next(self.clock)))

        with self.tracer.unobserved(call.layer, call.inputs):
            inputs = [tapped(index, array) for index, array in enumerate(call.inputs)]
        return proceed(with_inputs(call, inputs), wanted, reason)


def with_inputs(call: Call, inputs: list[mx.array]) -> Call:
    """`call` on other arrays."""
    args, kwargs = with_arrays((call.args, call.kwargs), inputs)
    return replace(call, args=args, kwargs=kwargs)
