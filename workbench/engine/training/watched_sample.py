"""Samples a loop of the user's own, from what its Python shows between two calls of `log`.

A compiled step shows nothing, and then only the weights are compared.
"""

from typing import Any

import mlx.core as mx
from mlx.optimizers import Optimizer

from workbench.engine.backend.calls import LayerCall
from workbench.engine.backend.graph import is_traced
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.observer import observed_by
from workbench.engine.backend.trees import arrays_in, evaluate_if_allowed
from workbench.engine.step.phases import flat
from workbench.engine.step.sample import Sample
from workbench.engine.tracing.forward import ForwardTape, Replay
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.records.plan import LOSS

_MOST_PASSES = 16


class WatchedSample(Observer):
    """Collects the first update of each weight, and the training passes that lead to those.

    Attributes:
        rate: The learning rate of that update, once it has been measured.
    """

    def __init__(self, tracer: Tracer, step: int, tapes: bool) -> None:
        super().__init__(tracer)
        self._sample, self._tapes = Sample(step, tracer.routing), tapes
        self._layers = tracer.routing.placement.layers
        self._first = _handles(self._layers.model.trainable_parameters())
        self._before = dict(self._first)
        self.rate: float | None = None
        self._rates: list[mx.array] = []
        self._after: dict[str, mx.array] = {}
        self._gradients: dict[str, mx.array] = {}
        self._passes: list[Replay] = []
        self._used_passes, self._is_complete = 0, False

    def call_layer(self, proceed: Function, call: LayerCall) -> Any:
        if self._is_complete or self.tracer.path != LOSS or call.module is None:
            return proceed(call)
        if isinstance(call.module, Optimizer):
            return self._update(proceed, call)
        if not self._tapes or len(self._passes) == _MOST_PASSES:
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
        prefix = f"{root}." * bool(root)
        gradients, weights = (_handles(given[key], prefix) for key in ("gradients", "parameters"))
        result = proceed(call)
        own = gradients.keys() & self._before.keys()
        self._is_complete = not own.isdisjoint(self._gradients)
        if not self._is_complete:
            updated = _handles(result, prefix)
            for path in own & weights.keys() & updated.keys():
                self._gradients[path], self._before[path] = gradients[path], weights[path]
                self._after[path] = updated[path]
            self._rates += arrays_in(call.module.state.get("learning_rate"))
            self._used_passes = len(self._passes)
        return result

    def finish(self) -> Sample | None:
        """The figures. There are none if the model holds only the remains of a trace."""
        sample, parameters = self._sample, flat(self._layers.model.parameters())
        if not evaluate_if_allowed([parameters, self._first]):
            return None
        with sample.timed():
            self._measure(sample, parameters)
        return sample

    def _measure(self, sample: Sample, parameters: dict[str, mx.array]) -> None:
        for replay in self._passes[: self._used_passes or None]:
            sample.measure_pass(replay)
            sample.keep_pass()
        if self._gradients and evaluate_if_allowed([self._gradients, self._before, self._after]):
            before, after = self._before, parameters | self._after
            self.rate = max((float(rate) for rate in self._rates), default=None)
        else:
            before, after, self._gradients = self._first, parameters, {}
        for path in filter(after.__contains__, before):
            sample.measure_weight(path, before[path], after[path])
        for path, gradient in self._gradients.items():
            sample.measure_gradient(path, gradient)
        sample.measure_other_weights(parameters)


def _handles(tree: Any, prefix: str = "") -> dict[str, mx.array]:
    """The arrays of `tree` by path, safe from a change in place."""
    leaves = flat(tree).items()
    return {prefix + path: a.__copy__() for path, a in leaves if isinstance(a, mx.array)}
