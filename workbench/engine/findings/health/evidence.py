"""A sampled step, as the rules of the diagnosis look at it."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from workbench.engine.step.sample import Sample, Signal, Weight
from workbench.engine.tracing.dataflow import Point

_MOST_LINKS = 64


class Fault(NamedTuple):
    """`patience` is the number of samples in a row that must show it before it is believed."""

    code: str
    layer: str
    message: str
    patience: int = 1


class Link(NamedTuple):
    """A step of the way through the model: `layer` makes `point` out of `source`, if it has one."""

    layer: str
    point: int
    source: int | None


class Evidence:
    """What the rules may ask of a sample.

    Attributes:
        is_first: Whether it is the first sample of its run.
        is_fresh: Whether it is also the optimizer's first, so that the weights are as they began.
        is_troubled: Whether the loss has lost half of what it had gained. If not, large values
            may be just what the model has learned.
        weights: Each layer's own parameters, by their paths.
        inputs: For each point that a layer with weights takes, the first such layer.
    """

    def __init__(self, sample: Sample, is_first: bool, is_fresh: bool, is_troubled: bool) -> None:
        self.sample, self.is_first, self.is_fresh = sample, is_first, is_fresh
        self.is_troubled, self.layers = is_troubled, sample.routing.placement.layers
        main = sample.main
        self.signals: dict[int, Signal] = main.signals if main else {}
        points = main.flow.points.items() if main else ()
        self.points: dict[int, Point] = {a: point for a, point in points if a in self.signals}
        self.weights: dict[str, dict[str, Weight]] = {}
        for path, weight in sample.weights.items():
            self.weights.setdefault(self.layers.owner_of(path), {})[path] = weight
        self.inputs: dict[int, str] = {}
        for visit in main.flow.visits if main else ():
            if visit.layer in self.weights and visit.input in self.points:
                self.inputs.setdefault(visit.input, visit.layer)

    def is_trained(self, layer: str) -> bool:
        return any(weight.update is not None for weight in self.weights.get(layer, {}).values())

    def may_be_blamed(self, layer: str) -> bool:
        """A frozen part of a mostly frozen model was trained elsewhere, and is as it should be."""
        return self.is_trained(layer) or self._is_mostly_trained

    @functools.cached_property
    def _is_mostly_trained(self) -> bool:
        parameters, trainable = self.layers.parameter_counts()[""]
        return trainable >= parameters / 2

    def matrices(self, layer: str) -> dict[str, Weight]:
        return {p: w for p, w in self.weights.get(layer, {}).items() if len(w.shape) > 1}

    def weight_gain(self, layer: str) -> float | None:
        """By how much the layer's largest matrix would scale a random input."""
        return max(map(gain_of, self.matrices(layer).values()), default=None)

    def is_normalisation(self, layer: str) -> bool:
        """Whether it has only vectors for weights, and those have been shaped by training."""
        if layer not in self.weights or self.matrices(layer):
            return False
        weight = self.layers.by_path[layer].get("weight")
        if not isinstance(weight, mx.array):
            return False
        values = np.array(weight.astype(mx.float32, stream=mx.cpu))
        return bool(values.std() > 0.01 * abs(values.mean()))

    def rms(self, point: int | None) -> float:
        return 1.0 if point is None else self.signals[point].moments.rms

    def typical(self, point: int) -> float:
        """About the root mean square, but blind to masks and to a few massive features."""
        sizes = np.abs(self.signals[point].moments.sample)
        sizes = sizes[sizes > 0]
        return 2.6 * float(np.partition(sizes, n := 3 * len(sizes) // 10)[n]) if len(sizes) else 0.0

    def way_to(self, point: int, size: Callable[[int], float]) -> Iterator[Link]:
        """The links that lead to `point`, backwards, each from its source of greatest `size`."""
        for _ in range(_MOST_LINKS):
            layer, sources, _ = self.points[point]
            source = max(sources & self.points.keys(), key=size, default=None)
            if source is not None or layer in self.weights:
                yield Link(layer, point, source)
            if source is None:
                return
            point = source

    def feeder_of(self, point: int) -> str | None:
        """The nearest layer with weights on the way to `point`."""
        layers = (link.layer for link in self.way_to(point, self.rms))
        return next(filter(self.weights.__contains__, layers), None)

    @functools.cached_property
    def hidden(self) -> set[int]:
        """The points that a layer with weights reads later. The rest make the model's answer."""
        visits = self.sample.main.flow.visits if self.sample.main else []
        answers = {visit.output for visit in visits if visit.caller not in self.layers.by_path}
        found = set[int]()
        for address, point in reversed(self.points.items()):
            if (address in self.inputs or address in found) and address not in answers:
                found |= {address, *point.sources}
        return found - answers

    @functools.cached_property
    def target_size(self) -> float:
        """How large the targets are, where they are floats. It is never below one."""
        return _largest(self.sample.batch_sizes[1:][-1:])

    @functools.cached_property
    def data_size(self) -> float:
        starts = [a for a, p in self.points.items() if not (p.sources or p.layer in self.weights)]
        return _largest([*self.sample.batch_sizes, list(map(self.rms, starts))])


def _largest(groups: list[list[float]]) -> float:
    return max([1.0, *(size for sizes in groups for size in sizes if math.isfinite(size))])


def gain_of(weight: Weight) -> float:
    """By how much a matrix scales a random input. MLX's layers have their outputs first."""
    return math.sqrt(weight.square / max(weight.shape[0], 1))
