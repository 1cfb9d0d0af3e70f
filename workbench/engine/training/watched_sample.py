"""Samples a loop of the user's own, from what its Python shows between two calls of `log`.

A compiled step shows nothing, and then only the weights are compared.
"""

import math
from typing import Any

import mlx.core as mx
from mlx.optimizers import Optimizer

from workbench.engine.backend.assumptions import GRAPH, holds
from workbench.engine.backend.calls import LayerCall
from workbench.engine.backend.graph import address_of, is_traced
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.observer import observed_by
from workbench.engine.backend.trees import arrays_in, evaluate_if_allowed, host_view
from workbench.engine.memory.limit import bytes_in, limit_for
from workbench.engine.step.phases import flat
from workbench.engine.step.sample import Sample
from workbench.engine.tracing.forward import ForwardTape, Replay
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.records.plan import LOSS

_MOST_PASSES = 256
# Nothing here plans the loop's memory, so old weights are held only within this share of it.
HELD_SHARE = 0.03


class WatchedSample(Observer):
    """Measures the first update of each weight, and the training passes that lead to those.

    Attributes:
        rate: The highest learning rate of those updates.
    """

    def __init__(self, tracer: Tracer, step: int) -> None:
        super().__init__(tracer)
        self.rate: float | None = None
        self._sample = Sample(step, tracer.routing)
        self._model = model = tracer.routing.placement.layers.model
        room = HELD_SHARE * limit_for(tracer.routing.devices).bytes
        self._copies = int(room // max(bytes_in(model.trainable_parameters()), 1))
        self._first = _handles(model.parameters()) if self._copies else {}
        self._passes: list[Replay] = []
        self._is_complete = False

    def call_layer(self, proceed: Function, call: LayerCall) -> Any:
        if self._is_complete or self.tracer.path != LOSS or call.module is None or not holds(GRAPH):
            return proceed(call)
        if isinstance(call.module, Optimizer):
            return self._update(proceed, call)
        if len(self._passes) >= min(max(self._copies, 1), _MOST_PASSES):
            return proceed(call)
        tape = self.tracer.attach(ForwardTape)
        try:
            result = tape.of_layer(proceed, call)
        finally:
            self.tracer.detach(tape)
        with observed_by(None):
            if any(map(is_traced, arrays_in(result))):  # Otherwise it is an evaluation.
                self._passes.append(Replay(*tape.take()))
        return result

    def _update(self, proceed: Function, call: LayerCall) -> Any:
        given = dict(zip(("gradients", "parameters"), call.args, strict=False)) | call.kwargs
        gradients, before = _handles(given["gradients"]), _handles(given["parameters"])
        own = self._paths_in_model({key: before[key] for key in gradients if key in before})
        if own:
            self._forget_a_late_update()
        sample = self._sample
        self._is_complete = any(path in sample.weights for path in own.values())
        result = proceed(call)
        with observed_by(None):
            if not own:
                return result
            if self._is_complete or not evaluate_if_allowed(gradients):
                self._passes = []
                return result
            after = _handles(result)
            self._measure_passes()
            with sample.timed():
                for key, path in own.items():
                    sample.measure_gradient(path, gradients[key])
                    self._measure_update(path, before[key], after.get(key))
                    self._first.pop(path, None)
            rates = arrays_in(call.module.state.get("learning_rate"))
            self.rate = max([*map(float, rates), self.rate or 0.0]) if rates else self.rate
        return result

    def _paths_in_model(self, weights: dict[str, mx.array]) -> dict[str, str]:
        """An optimizer may be given a part of the model, or another model with the same names."""
        paths: dict[int, list[str]] = {}
        for path, weight in flat(self._model.parameters()).items():
            paths.setdefault(address_of(weight), []).append(path)
        return {
            key: next((path for path in found if f".{path}".endswith(f".{key}")), found[0])
            for key, weight in weights.items()
            if (found := paths.get(address_of(weight)))
        }

    def _forget_a_late_update(self) -> None:
        """Where a loop logs and then updates, an update before all passes is the last step's."""
        if self._passes and self._sample.weights and not self._sample.main:
            self._sample.weights, self._sample.gradients, self.rate = {}, {}, None

    def finish(self) -> Sample | None:
        """The figures, unless nothing was trained or the model holds the remains of a trace."""
        self._forget_a_late_update()
        sample, now, first = self._sample, flat(self._model.parameters()), self._first
        if not evaluate_if_allowed([now, first]):
            return None
        with sample.timed():
            is_seen = bool(sample.weights)
            moved = {
                path for path in first.keys() & now.keys() if _has_moved(first[path], now[path])
            }
            if first and not (is_seen or moved or self._passes):
                return None
            if not is_seen:
                self._measure_passes()
            trainable = flat(self._model.trainable_parameters())
            for path, weight in now.items():
                if path in moved and path not in sample.weights:
                    self._measure_update(path, first[path], weight)
                elif path in trainable and not is_seen:
                    self._measure_update(path, weight, None)
            sample.measure_other_weights(now)
        return sample

    def _measure_passes(self) -> None:
        while self._passes:
            replay = self._passes.pop(0)
            replay.drop_uncomputed()
            self._sample.measure_pass(replay)
            self._sample.keep_pass()

    def _measure_update(self, path: str, before: mx.array, after: mx.array | None) -> None:
        weights, after = self._sample.weights, after if self._copies else None
        self._sample.measure_weight(path, before, after)
        if after is None and path in weights:
            weights[path] = weights[path]._replace(update=math.nan)


def _has_moved(before: mx.array, after: mx.array) -> bool:
    """Taking a gradient gives each weight a new handle, on the same memory."""
    return host_view(before).ctypes.data != host_view(after).ctypes.data


def _handles(tree: Any) -> dict[str, mx.array]:
    """The arrays of `tree` by path, safe from a change in place."""
    return {path: a.__copy__() for path, a in flat(tree).items() if isinstance(a, mx.array)}
