"""Samples a loop of the user's own, from what its Python shows between two calls of `log`.

A compiled step shows nothing, and then only the weights are compared.
"""

import math
from typing import Any

import mlx.core as mx
from mlx.optimizers import Optimizer

from workbench.engine.backend.calls import LayerCall
from workbench.engine.backend.graph import is_traced
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.observer import observed_by
from workbench.engine.backend.trees import arrays_in, evaluate_if_allowed
from workbench.engine.memory.limit import bytes_in, limit_for
from workbench.engine.step.phases import flat
from workbench.engine.step.sample import Sample
from workbench.engine.tracing.forward import ForwardTape, Replay
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.records.plan import LOSS

_MOST_PASSES = 16
# Nothing here plans the loop's memory, so old weights are held only within this share of it.
HELD_SHARE = 0.03


class WatchedSample(Observer):
    """Measures the first update of each weight, and the training passes that lead to those.

    Attributes:
        rate: The highest learning rate of those updates.
    """

    def __init__(self, tracer: Tracer, step: int, tapes: bool) -> None:
        super().__init__(tracer)
        self.rate: float | None = None
        self._sample, self._layers = Sample(step, tracer.routing), tracer.routing.placement.layers
        trained = _handles(self._layers.model.trainable_parameters())
        room = HELD_SHARE * limit_for(tracer.routing.devices).bytes
        self._copies = int(room // max(bytes_in(trained), 1))
        self._trained, self._first = list(trained), trained if self._copies else {}
        self._passes: list[Replay] = []
        self._most_passes = tapes * min(max(self._copies, 1), _MOST_PASSES)
        self._is_complete = False

    def call_layer(self, proceed: Function, call: LayerCall) -> Any:
        if self._is_complete or self.tracer.path != LOSS or call.module is None:
            return proceed(call)
        if isinstance(call.module, Optimizer):
            return self._update(proceed, call)
        if len(self._passes) >= self._most_passes:
            return proceed(call)
        tape = self.tracer.attach(ForwardTape)
        try:
            result = tape.call_layer(proceed, call)
        finally:
            self.tracer.detach(tape)
        with observed_by(None):
            if any(map(is_traced, arrays_in(result))):  # Otherwise it is an evaluation.
                self._passes.append(Replay(*tape.take()))
        return result

    def _update(self, proceed: Function, call: LayerCall) -> Any:
        given = dict(zip(("gradients", "parameters"), call.args, strict=False)) | call.kwargs
        root = next(iter(self._layers.paths_of(given["parameters"])), "")
        prefix, sample = f"{root}." * bool(root), self._sample
        gradients, before = (_handles(given[key], prefix) for key in ("gradients", "parameters"))
        own = [path for path in self._trained if path in gradients and path in before]
        self._is_complete = any(path in sample.weights for path in own)
        result = proceed(call)
        with observed_by(None):
            if self._is_complete or not (own and evaluate_if_allowed(gradients)):
                self._passes = []
                return result
            after = _handles(result, prefix) if self._copies else {}
            self._first = {}
            self._measure_passes()
            with sample.timed():
                for path in own:
                    sample.measure_gradient(path, gradients[path])
                    self._measure_weight(path, before[path], after.get(path))
            rates = arrays_in(call.module.state.get("learning_rate"))
            self.rate = max([*map(float, rates), self.rate or 0.0]) if rates else self.rate
        return result

    def finish(self) -> Sample | None:
        """The figures. There are none if the model holds only the remains of a trace."""
        sample, parameters = self._sample, flat(self._layers.model.parameters())
        if not evaluate_if_allowed([parameters, self._first]):
            return None
        with sample.timed():
            if not sample.weights:  # No optimizer was seen.
                self._measure_passes()
                for path in filter(parameters.__contains__, self._trained):
                    now = parameters[path]
                    self._measure_weight(path, self._first.get(path, now), now)
            sample.measure_other_weights(parameters)
        return sample

    def _measure_passes(self) -> None:
        while self._passes:
            self._sample.measure_pass(self._passes.pop(0))
            self._sample.keep_pass()

    def _measure_weight(self, path: str, before: mx.array, after: mx.array | None) -> None:
        weights = self._sample.weights
        self._sample.measure_weight(path, before, after if self._copies else None)
        if path in weights and not self._copies:
            weights[path] = weights[path]._replace(update=math.nan)


def _handles(tree: Any, prefix: str = "") -> dict[str, mx.array]:
    """The arrays of `tree` by path, safe from a change in place."""
    leaves = flat(tree).items()
    return {prefix + path: a.__copy__() for path, a in leaves if isinstance(a, mx.array)}
