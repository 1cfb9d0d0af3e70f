"""What is measured inside the model during one sampled step."""

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from workbench.engine.backend.internals import forget_failed_tasks
from workbench.engine.backend.lookout import lookout
from workbench.engine.backend.mlx_errors import is_failed_factorisation, is_incurable
from workbench.engine.backend.moments import Moments, has_related_rows, moments_of, squared_norm
from workbench.engine.backend.trees import arrays_in, evaluate, host_view, is_float
from workbench.engine.devices.device import logger, use_stream
from workbench.engine.placement.routing import Routing
from workbench.engine.tracing.dataflow import Flow
from workbench.engine.tracing.forward import Replay

# How many values of each of two samples are compared, unless one sample has more.
_COMPARED = 2**14
_STATISTICS = ("running_mean", "running_var")


class Signal(NamedTuple):
    """The values at one point of a pass.

    Attributes:
        variation: How much they differ from one sample of the batch to another.
        alive: Before a ReLU, whether each unit of the last axis is ever positive.
    """

    moments: Moments
    variation: float
    dtype: mx.Dtype
    alive: np.ndarray | None


@dataclass
class Pass:
    """One forward pass. A point that could not be computed has no signal."""

    flow: Flow
    signals: dict[int, Signal] = field(default_factory=dict)


class Weight(NamedTuple):
    """The squared norms of a parameter and of its update, which is `None` if it is not trained.

    Attributes:
        is_learned: Whether it is a large matrix that training has shaped, and not a random draw.
    """

    shape: tuple[int, ...]
    dtype: mx.Dtype
    square: float
    update: float | None
    is_learned: bool


class Sample:
    """Collects the figures as the step goes. Work that is run again is measured again.

    Attributes:
        outputs: Each layer's, over all of the step's passes and all of the layer's calls.
        main: The first pass, which the diagnosis looks into.
        gradients: The squared norm for each trained parameter, where it is known.
        batch_sizes: The root mean square of each array of floats in a batch, by its part.
        seconds: The time that measuring has taken.
    """

    def __init__(self, step: int, routing: Routing) -> None:
        self.step, self.routing, self.seconds = step, routing, 0.0
        self.outputs: dict[str, Moments] = {}
        self.main: Pass | None = None
        self.weights: dict[str, Weight] = {}
        self.gradients: dict[str, float] = {}
        self.batch_sizes: list[list[float]] = []
        self._latest: Pass | None = None

    def forget_passes(self) -> None:
        self.outputs, self.main, self._latest = {}, None, None

    def measure_pass(self, replay: Replay) -> None:
        """Its figures count once `keep_pass` is called."""
        self._latest, measured = None, Pass(replay.flow)
        # These belong to the step, and so does a failure, which MLX may report only once.
        evaluate(replay.arrays)
        with self.timed():
            for address, array in replay:
                layer, _, activation, _ = replay.flow.points[address]
                with self._on_device_of(layer, array), self._surviving_a_refusal(layer):
                    measured.signals[address] = _signal(array, activation == "relu")
        self._latest = measured

    @contextmanager
    def _surviving_a_refusal(self, layer: str) -> Iterator[None]:
        """The step meets the same refusal and deals with it, if it uses that output."""
        try:
            yield
        except (ValueError, RuntimeError) as error:
            if is_incurable(error):
                raise
            if is_failed_factorisation(error):
                forget_failed_tasks(self.routing.devices.streams)
            logger.debug("The output of %r was not measured: %s", layer, error)

    def keep_pass(self) -> None:
        if (measured := self._latest) is None:
            return
        self.main, self._latest = self.main if self.main and self.main.signals else measured, None
        called = {visit.layer for visit in measured.flow.visits if visit.is_main}
        for visit in measured.flow.visits:
            signal = measured.signals.get(visit.output or 0)
            if signal and (visit.is_main or visit.layer not in called):
                known = self.outputs.get(visit.layer)
                self.outputs[visit.layer] = known + signal.moments if known else signal.moments

    def measure_weight(self, path: str, weight: mx.array, updated: mx.array | None = None) -> None:
        if not mx.issubdtype(weight.dtype, mx.inexact) or path.rpartition(".")[2] in _STATISTICS:
            return
        owner = self.routing.placement.layers.owner_of(path)
        with self._on_device_of(owner, weight):
            update = None
            if updated is not None:
                is_comparable = updated.shape == weight.shape
                update = squared_norm(updated, weight) if is_comparable else math.nan
            square = squared_norm(weight)
            is_learned = weight.ndim > 1 and square > len(weight) and has_related_rows(weight)
            self.weights[path] = Weight(weight.shape, weight.dtype, square, update, is_learned)

    def measure_gradient(self, path: str, gradient: mx.array) -> None:
        if mx.issubdtype(gradient.dtype, mx.inexact):
            with self._on_device_of("", gradient):
                self.gradients[path] = squared_norm(gradient)

    def measure_other_weights(self, parameters: Mapping[str, mx.array]) -> None:
        """Those that no update was measured for. A quantised weight has no norm worth giving."""
        for path, weight in parameters.items():
            beside = parameters.get("".join([*path.rpartition(".")[:2], "weight"]), weight)
            if path not in self.weights and beside.dtype != mx.uint32:
                self.measure_weight(path, weight)

    def measure_batch(self, parts: tuple[object, ...]) -> None:
        self.batch_sizes = []
        with use_stream(self.routing.devices.cpu.stream):
            for part in parts:
                floats = [array for array in arrays_in(part) if is_float(array) and array.size]
                firsts = [a[: _COMPARED * len(a) // a.size + 1] if a.ndim else a for a in floats]
                self.batch_sizes.append([math.sqrt(squared_norm(a) / a.size) for a in firsts])

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Count the block's time, once even if it is inside another such block."""
        before, began = self.seconds, perf_counter()
        try:
            yield
        finally:
            self.seconds = before + perf_counter() - began

    def _on_device_of(self, layer: str, array: mx.array) -> AbstractContextManager[None]:
        on_cpu, routing = array.dtype == mx.float64 or lookout.distrusts_the_gpu, self.routing
        return use_stream((routing.devices.cpu if on_cpu else routing.device_of(layer)).stream)


def _signal(array: mx.array, is_before_relu: bool) -> Signal:
    moments, alive = moments_of(array), None
    variation = moments.std
    if array.ndim > 1 and len(array) > 1:
        rows = min(_COMPARED * len(array) // array.size + 1, len(array) // 2)
        first, second = array[:rows], array[rows : 2 * rows]
        variation = math.sqrt(squared_norm(first, second) / (2 * first.size))
    if is_before_relu and array.ndim > 1:
        alive = host_view((array > 0).any(axis=tuple(range(array.ndim - 1)))).copy()
    return Signal(moments, variation, array.dtype, alive)
