"""One uncompiled step, with its ops kept for replay and the arrays at its layers' borders."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map_with_path

from workbench.engine.backend.calls import Call
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.mlx_errors import is_incurable
from workbench.engine.backend.trees import evaluate, like, map_arrays, tap
from workbench.engine.devices.device import Device
from workbench.engine.execution.executor import Runner, Task
from workbench.engine.placement.routing import Retry, Routing
from workbench.engine.step.tasks import Stepper
from workbench.engine.tracing import error_notes
from workbench.engine.tracing.tracer import Tracer
from workbench.errors import WorkbenchError
from workbench.records.plan import OPTIMIZER

# Of the calls that one line makes with the same shapes, as in a recurrent layer, the first few and
# the last are kept.
_CALLS_KEPT = 4


@dataclass(frozen=True)
class Crossing:
    """An array at a border, and the layer whose own code ran since the border before."""

    array: mx.array
    layer: str
    phase: str
    time: int


class Borders(Tracer):
    """Keeps every array and gradient that enters or leaves a layer.

    Args:
        given: An earlier pass's crossings, which then take the place of this pass's. So each
            layer has that pass's inputs and incoming gradients, and no difference spreads.
    """

    def __init__(self, routing: Routing, given: Mapping[Hashable, Crossing] | None = None) -> None:
        super().__init__(routing)
        self.crossings: dict[Hashable, Crossing] = {}
        self.clock = itertools.count()
        self.depth = 0
        self._given = given or {}
        self._visits: Counter[Hashable] = Counter()

    def call_in(self, path: str, function: Function, args: Any, kwargs: Any = None) -> Any:
        def across(tree: Any, source: str, target: str) -> Any:
            if path == OPTIMIZER:
                return tree
            return _replace_arrays(lambda a: self.cross(a, (source, target), source, target), tree)

        caller = self.path
        self.depth += 1
        try:
            result = super().call_in(path, function, *across((args, kwargs), caller, path))
        finally:
            self.depth -= 1
        return across(result, path, caller)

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
        with self.unobserved(source, array):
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
    return tree


@dataclass
class Site:
    """The calls that one line makes in one layer with the same shapes.

    Attributes:
        phase: "backward" for the ops of a custom gradient.
        pinned_to: The device that a stream in the user's code chose, if one did.
        gradient_times: For each input that the step needs a gradient for, when it did.
    """

    phase: str
    time: int
    pinned_to: str | None
    calls: list[Call] = field(default_factory=list)
    gradient_times: dict[int, int] = field(default_factory=dict)


class Recorder(Borders):
    """Also keeps the ops, and learns which of their inputs get a gradient."""

    def __init__(self, routing: Routing) -> None:
        super().__init__(routing)
        self.sites: dict[Hashable, Site] = {}

    def build(self, call: Call, wanted: Device, reason: str) -> Any:
        phase = "forward" if self.depth else "backward"
        key = (call.place, phase, *((array.shape, array.dtype) for array in call.inputs))
        pinned_to = wanted.name if reason == "code" else None
        site = self.sites.setdefault(key, Site(phase, next(self.clock), pinned_to))
        # New handles, because the user's code may go on to change an array in place.
        site.calls[_CALLS_KEPT - 1 :] = [with_inputs(call, [a.__copy__() for a in call.inputs])]
        if call.layer == OPTIMIZER:
            return super().build(call, wanted, reason)

        def tapped(index: int, array: mx.array) -> mx.array:
            return tap(array, lambda _: site.gradient_times.setdefault(index, next(self.clock)))

        with self.unobserved(call.layer, call.inputs):
            inputs = [tapped(index, array) for index, array in enumerate(call.inputs)]
        return super().build(with_inputs(call, inputs), wanted, reason)


def with_inputs(call: Call, inputs: list[mx.array]) -> Call:
    """`call` on other arrays."""
    remaining = iter(inputs)
    args, kwargs = map_arrays(lambda _: next(remaining), (call.args, call.kwargs))
    return dataclasses.replace(call, args=args, kwargs=kwargs)


Observer = TypeVar("Observer", bound=Borders)


@dataclass(frozen=True)
class Bed:
    """A trainer's step on one batch, to be tried under different tracers and placements."""

    stepper: Stepper
    runner: Runner
    parts: tuple[Any, ...]

    @property
    def routing(self) -> Routing:
        return self.runner.routing

    def under(self, routing: Routing) -> "Bed":
        return dataclasses.replace(self, runner=self.runner.fork(routing))

    def rehearse(self, make_tracer: Callable[[Routing], Observer]) -> Observer:
        """Run the step under a new tracer and undo it, moving whatever a device refuses."""
        task, probed = Task(self._step, self.stepper.objective.code), False
        while True:
            tracer = make_tracer(self.routing)
            try:
                self.runner.rehearse(task, self.parts, tracer)
                return tracer
            except Retry:
                continue
            except (ValueError, RuntimeError):
                if probed:
                    raise
            self.runner.probe(self.stepper.train_task, self.parts)
            probed = True

    def _step(self, tracer: Borders, *parts: Any) -> Any:
        model, layers = self.stepper.model, self.routing.placement.layers
        values, gradients = self.stepper.differentiate(tracer, *parts)
        gradients = tree_map_with_path(
            lambda path, g: tracer.cross(g, path, layers.owner_of(path), OPTIMIZER, "backward"),
            gradients,
        )
        before = dict(tree_flatten(model.trainable_parameters()))
        self.stepper.update.apply(tracer, gradients)
        changes = []
        for path, weight in dict(tree_flatten(model.trainable_parameters())).items():
            with tracer.unobserved(OPTIMIZER, weight):
                change = weight - before[path]
            changes.append(tracer.cross(change, (OPTIMIZER, path), OPTIMIZER, OPTIMIZER))
        return values, gradients, changes

    def attempt(self, function: Callable[[], Any]) -> Any:
        """What `function` gives, evaluated, or the error if MLX cannot compute that."""
        try:
            with self.routing.devices.evaluating():
                result = function()
                evaluate(result)
                return result
        except (ValueError, RuntimeError, WorkbenchError) as error:
            if is_incurable(error):
                raise error_notes.device_failure(error, self.routing.devices, None) from error
            return error

    def has_values(self, array: mx.array) -> bool:
        """Whether `array` can be read. One that was made inside `mx.vmap` cannot."""
        return not isinstance(self.attempt(lambda: array), Exception)
