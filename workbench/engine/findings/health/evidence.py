"""A sampled step, as the rules of the diagnosis look at it."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from workbench.engine.findings.health.history import HUGE_WEIGHTS, History, gain_of
from workbench.engine.placement.layers import lineage
from workbench.engine.step.sample import Pass, Sample, Weight
from workbench.engine.tracing.dataflow import Flow

_MOST_LINKS = 64
_LEAP = 10
# Huge weights that may be learned, and those that are, must be so many times the others'.
_STANDING_OUT, _LEARNED_STANDING_OUT = 8, 100
_MASKED = -1e4


class Fault(NamedTuple):
    """What one sample shows.

    Attributes:
        point: Where in the pass it is. A fault of the updates has none.
        patience: The number of samples in a row that must show it before it is believed.
        steps: For how many steps it must have stood by then.
        needs_trouble: Whether it may be just what the model has learned, while the loss is good.
    """

    code: str
    layer: str
    message: str
    point: int | None = None
    patience: int = 1
    needs_trouble: bool = False
    steps: int = 0

    @property
    def key(self) -> tuple[str, str]:
        return self.code, self.layer


class Link(NamedTuple):
    """A step of the way through the model: `layer` makes `point` out of `source`, if it has one."""

    layer: str
    point: int
    source: int | None


class Evidence:
    """What the rules may ask of a sample.

    Attributes:
        is_first: Whether it is the first sample of its run.
        is_troubled: Whether the loss has lost half of what it had gained, or has gained nothing.
        weights: Each layer's own parameters, by their paths.
        inputs: For each point that weights act on, the first layer that does so.
        gains: By how much the largest matrix of each layer would scale a random input.
    """

    def __init__(self, sample: Sample, loss: float, history: History) -> None:
        self.sample, self.loss, self.history = sample, loss, history
        self.is_first = not history.step
        self.follows_a_sample = sample.step == history.step + 1
        self.is_troubled = not loss < (history.first_loss + history.best_loss) / 2
        self.layers = sample.routing.placement.layers
        main = sample.main or Pass(Flow({}, [], {}, frozenset(), frozenset()))
        self.flow, self.signals = main.flow, main.signals
        self.points = {a: point for a, point in self.flow.points.items() if a in self.signals}
        self.weights: dict[str, dict[str, Weight]] = {}
        for path, weight in sample.weights.items():
            self.weights.setdefault(self.layers.owner_of(path), {})[path] = weight
        # Tables and normalisations. A parent's own weight, such as a position, is only a detail.
        parents = {above for layer in self.weights for above in lineage(layer)[:-1]}
        self._elementwise = self.weights.keys() - parents - self.flow.multipliers
        takers = {v.input: v.layer for v in self.flow.visits[::-1] if v.layer in self._elementwise}
        takers |= {p: layer for p, layer in self.flow.multiplied.items() if layer in self.weights}
        self.inputs = {point: takers[point] for point in self.points if point in takers}
        self.gains = {
            layer: max(map(gain_of, self.matrices(layer).values()), default=0.0)
            for layer in self.weights
            if layer in self._elementwise or layer in self.flow.multipliers
        }
        self._typical: dict[int, float] = {}

    def is_weighted(self, point: int) -> bool:
        """Whether its layer's weights have made it."""
        layer = self.points[point].layer
        return layer in self._elementwise or self.is_product(point)

    def is_product(self, point: int) -> bool:
        return self.points[point].is_product and self.points[point].layer in self.weights

    def is_learned(self, layer: str) -> bool:
        return any(weight.is_learned for weight in self.matrices(layer).values())

    def is_drawn(self, layer: str) -> bool:
        """Whether it is plainly random. Of a few rows, one cannot tell."""
        return self.rows(layer) >= 8 and not self.is_learned(layer)

    def rows(self, layer: str) -> int:
        return max((weight.shape[0] for weight in self.matrices(layer).values()), default=0)

    def stands_out(self, layer: str) -> bool:
        """Whether its weights are huge, and not just because long training has grown them."""
        if (gain := self.weight_gain(layer)) < HUGE_WEIGHTS:
            return False
        if self.is_drawn(layer):
            return True
        others = [other for path, other in self.gains.items() if other and path != layer]
        is_grown = self.is_learned(layer) and not self.have_weights_leapt(layer)
        factor = _LEARNED_STANDING_OUT if is_grown else _STANDING_OUT
        return gain >= factor * statistics.median(others or [0])

    def have_weights_leapt(self, layer: str) -> bool:
        """Whether they are ten times larger or smaller than at the last sample."""
        before, now = self.history.gains.get(layer, 0), self.weight_gain(layer)
        return 0 < _LEAP * now <= before or now >= _LEAP * before > 1

    @functools.cached_property
    def blown_up(self) -> set[str]:
        """The layers whose weights have become huge at steps that were not sampled."""
        huge = {layer for layer in self.flow.multipliers if self.weight_gain(layer) >= HUGE_WEIGHTS}
        if self.is_first:
            return huge if self.history.is_fresh and self.sample.step > 1 else set()
        return set(filter(self.have_weights_leapt, huge))

    def is_trained(self, layer: str) -> bool:
        return any(weight.update is not None for weight in self.weights.get(layer, {}).values())

    def is_frozen(self, layer: str) -> bool:
        return layer in self.weights and not self._counts[layer][1]

    def may_be_blamed(self, layer: str) -> bool:
        """A frozen part of a mostly frozen model was trained elsewhere, and is as it should be."""
        return self.is_trained(layer) or self._is_mostly_trained

    @functools.cached_property
    def _counts(self) -> dict[str, tuple[int, int]]:
        return self.layers.parameter_counts()

    @property
    def _is_mostly_trained(self) -> bool:
        parameters, trainable = self._counts[""]
        return trainable >= parameters / 2

    def matrices(self, layer: str) -> dict[str, Weight]:
        return {p: w for p, w in self.weights.get(layer, {}).items() if len(w.shape) > 1}

    def weight_gain(self, layer: str) -> float:
        return self.gains.get(layer, 0.0)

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

    def variation(self, point: int | None) -> float:
        return 1.0 if point is None else self.signals[point].variation

    def typical(self, point: int) -> float:
        """About the root mean square, but blind to masks and to a few massive features."""
        if point not in self._typical:
            values = self.signals[point].moments.sample
            sizes = np.abs(values[(values != 0) & (values > _MASKED)])
            # Three tenths of a normal distribution lie within 1 / 2.6 of zero.
            low = float(np.partition(sizes, n := 3 * len(sizes) // 10)[n]) if len(sizes) else 0.0
            self._typical[point] = 2.6 * low
        return self._typical[point]

    def gain(self, link: Link) -> float:
        before = self.rms(link.source)
        return min(self.typical(link.point), self.rms(link.point)) / before if before else 0.0

    def way_to(self, point: int, size: Callable[[int], float]) -> Iterator[Link]:
        """The links that lead to `point`, backwards, each from its source of greatest `size`."""
        for _ in range(_MOST_LINKS):
            layer, sources, *_ = self.points[point]
            source = max(sources & self.points.keys(), key=size, default=None)
            if source is not None or self.is_weighted(point):
                yield Link(layer, point, source)
            if source is None:
                return
            point = source

    def feeder_of(self, point: int) -> str | None:
        """The nearest layer with weights on the way to `point`."""
        links = self.way_to(point, self.rms)
        return next((link.layer for link in links if self.is_weighted(link.point)), None)

    @functools.cached_property
    def hidden(self) -> set[int]:
        """The points that a layer with weights reads later. The rest make the model's answer."""
        visits = self.flow.visits
        answers = {visit.output for visit in visits if visit.caller not in self.layers.by_path}
        found = set[int]()
        for address, point in reversed(self.points.items()):
            if (address in self.inputs or address in found) and address not in answers:
                found |= {address, *point.sources}
        return found - answers

    @functools.cached_property
    def target_size(self) -> float:
        """How large the targets are, where they are not labels. It is never below one."""
        subtracted = [self.rms(point) for point in self.flow.targets & self.points.keys()]
        return _largest([*self.sample.batch_sizes[1:][-1:], subtracted])

    @functools.cached_property
    def data_size(self) -> float:
        starts = [a for a, p in self.points.items() if not (p.sources or self.is_weighted(a))]
        return _largest([*self.sample.batch_sizes, [self.target_size, *map(self.rms, starts)]])


def _largest(groups: list[list[float]]) -> float:
    return max([1.0, *(size for sizes in groups for size in sizes if math.isfinite(size))])
