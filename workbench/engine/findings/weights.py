"""Watches the weights for layers that do not learn."""

import math
from collections import Counter
from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from workbench.engine.backend.calls import layer_name
from workbench.engine.backend.trees import checksum, host_view, is_float
from workbench.engine.devices.device import streams, use_stream
from workbench.engine.placement.layers import Layers
from workbench.engine.step.update import Update
from workbench.engine.tracing.trace import Trace
from workbench.records.logs import Finding

_FIRST_STEPS = 20
# A layer behind one that starts at zero, as in LoRA, gets its first gradient a step late.
_LEAST_STEPS = 4


class IdleLayers:
    """Notices trainable layers that get no gradient, or whose weights do not move.

    A layer may be meant to be used rarely. So one that has had no gradient is given a long time,
    and one that has had gaps before is never reported. Movement costs a pass over the weights, and
    is judged in the first steps alone.
    """

    STEPS_FOR_A_FIRST_GRADIENT = 200
    LATER_STEPS = 50
    MOST_FINDINGS = 8

    def __init__(self, parameters: list[str], weights: list[mx.array], layers: Layers) -> None:
        self.parameters, self._layers, parents = parameters, layers, set(layers.parents.values())
        # A shared layer gets its whole gradient under one of its paths. An integer table gets none.
        self._owners = [
            None if _is_table(weight, owner in parents) else layers.aliases(owner)[0]
            for owner, weight in zip(map(layers.owner_of, parameters), weights, strict=True)
        ]
        self._all = [owner for owner in dict.fromkeys(self._owners) if owner is not None]
        self._steps, self._has_had_a_gradient = 0, False
        self._steps_without_gradient: dict[str, int] = {}
        self._unmoved, self._irregular = set(self._all), set[str]()
        self._checksums = list(map(checksum, weights))  # The weights themselves must be freed.

    @property
    def watching(self) -> bool:
        return self._steps < _FIRST_STEPS

    @property
    def needs_weights(self) -> bool:
        return self.watching and bool(self._unmoved)

    def see(
        self, step: int, gradients: list[float], weights: list[mx.array], trace: Trace
    ) -> list[Finding]:
        """Take in one step: each gradient's size, and the new weights if it `needs_weights`."""
        watching, earlier, idle = self.watching, self._steps_without_gradient, {}
        if any(gradients):
            self._has_had_a_gradient = True
        elif self._has_had_a_gradient and not watching:
            return []  # The loss is satisfied, as a hinge loss can be.
        self._steps += 1
        if 0.0 in gradients:
            reached = {owner for owner, size in zip(self._owners, gradients, strict=True) if size}
            idle = {owner: earlier.get(owner, 0) + 1 for owner in self._all if owner not in reached}
        self._steps_without_gradient = idle
        if self._steps > _LEAST_STEPS:
            self._irregular |= earlier.keys() - idle.keys()
        if watching:
            self._see_movement(weights)
            # A layer may be used rarely by design, but a whole model is not.
            dead = self._stuck() if self._has_had_a_gradient else self._all
            return [] if self.watching else self._findings(step, dead, self._steps)
        never = self._steps == self.STEPS_FOR_A_FIRST_GRADIENT
        dead = [
            owner
            for owner, steps in idle.items()
            if (
                never
                if steps == self._steps
                else steps == self.LATER_STEPS <= self._steps - _FIRST_STEPS
            )
            and owner not in self._irregular
            and owner in trace.shapes
        ]
        return self._findings(step, dead, self._steps) if dead else []

    def last_findings(self, step: int) -> list[Finding]:
        """At the end of the run: the layers that never got a gradient, or never moved."""
        never = [o for o, steps in self._steps_without_gradient.items() if steps == self._steps]
        idle = [*never, *(self._stuck() if self.watching else ())]
        return self._findings(step, idle, self._steps) if self._steps >= _LEAST_STEPS else []

    def _stuck(self) -> list[str]:
        regular = self._unmoved - self._irregular - self._steps_without_gradient.keys()
        return [owner for owner in self._all if owner in regular]

    def _see_movement(self, weights: list[mx.array]) -> None:
        for owner, known, weight in zip(self._owners, self._checksums, weights, strict=False):
            if owner in self._unmoved and checksum(weight) != known:
                self._unmoved.remove(owner)

    def _findings(self, step: int, idle: list[str], steps: int) -> list[Finding]:
        findings = []
        for count, layer in enumerate(idle[: self.MOST_FINDINGS], 1):
            what, freeze = layer_name(layer), "freeze the layer"
            if layer in self._layers.parents.values():  # Its children may well be learning.
                own = [
                    p
                    for p, owner in zip(self.parameters, self._owners, strict=True)
                    if owner == layer
                ]
                what, freeze = (
                    ", ".join(map(repr, own[:4])),
                    "freeze it with recurse=False and keys=",
                )
            if without := self._steps_without_gradient.get(layer):
                message = (
                    f"No gradient has reached {what} in {without} steps. Check that the loss uses "
                    "it, with no mx.stop_gradient, argmax, rounding, NumPy or dead ReLU on the "
                    f"way. If that is meant, {freeze}."
                )
            else:
                message = (
                    f"The weights of {what} get a gradient and have not moved in {steps} steps. "
                    "Raise the learning rate, or train in a wider type."
                )
            if count == self.MOST_FINDINGS and len(idle) > count:
                message += f" {len(idle) - count} more layers are idle too."
            findings.append(Finding("no-gradient", layer, step, message))
        return findings


def _is_table(weight: mx.array, is_beside_layers: bool) -> bool:
    """Whether it holds integers. An optimizer turns those into floats at its first step."""
    if not mx.issubdtype(weight.dtype, mx.inexact):
        return True
    values = host_view(weight) if is_beside_layers and weight.dtype == mx.float32 else np.zeros(0)
    return bool(values.size and (values == values.round()).all() and values.min() < values.max())


class RoundedUpdates:
    """Notices bfloat16 weights whose updates are too small to change them.

    It compares a corner of some matrices before and after 20 steps in which the rate does not rise,
    or before and after the whole run if that has no such steps.
    """

    MOST_MATRICES, ROWS, COLUMNS = 32, 32, 256
    LEAST_SHARE = 0.5

    def __init__(self, update: Update, layers: Layers) -> None:
        self._update, self._layers = update, layers
        self._steps = self._level_steps = 0
        self._rate: float | None = None
        self._first = self._since_level = self._corners()

    def see(self, step: int, rate: float | None) -> Finding | None:
        if not self._first:
            return None
        self._steps, self._level_steps = self._steps + 1, self._level_steps + 1
        if rate is not None and self._rate is not None and (rate > self._rate or not rate):
            self._level_steps, self._since_level = 0, self._corners()
        self._rate = rate
        if self._level_steps < _FIRST_STEPS:
            return None
        self._steps, self._first = self._level_steps, self._since_level
        return self.verdict(step)

    def verdict(self, step: int) -> Finding | None:
        first, self._first = self._first, {}
        if not first or self._steps < _LEAST_STEPS:
            return None
        still, live = Counter[str](), 0
        for path, now in self._corners().items():
            if path in first and (moved := now != first[path]).any():
                # A row or a column that gets no gradient, as most of an embedding, proves nothing.
                moved = moved[moved.any(axis=1)][:, moved.any(axis=0)]
                still[path], live = int((~moved).sum()), live + moved.size
        if not live or (share := still.total() / live) < self.LEAST_SHARE:
            return None
        layer = self._layers.owner_of(max(still, key=still.__getitem__))
        message = (
            f"About {share:.0%} of the bfloat16 weights, such as those of {layer_name(layer)}, "
            f"have not moved in {self._steps} steps, because their updates are rounded away. Pass "
            "precision='bfloat16', which keeps float32 master weights, or raise the learning rate."
        )
        return Finding("rounded-updates", layer, step, message)

    def _corners(self) -> dict[str, np.ndarray]:
        weights = zip(self._update.parameters, self._update.weights(), strict=False)
        narrow = [(p, w) for p, w in weights if w.dtype == mx.bfloat16 and w.ndim > 1 and w.size]
        chosen = narrow[:: math.ceil(len(narrow) / self.MOST_MATRICES) or 1]
        with use_stream(streams.cpu):
            corners = {p: w[: self.ROWS].flatten(1)[:, : self.COLUMNS] for p, w in chosen}
        return {path: host_view(corner).copy() for path, corner in corners.items()}


def in_no_phase(update: Update, layers: Layers) -> Finding | None:
    """The finding for trainable weights that no phase's path covers."""
    if not (left := update.in_no_phase()):
        return None
    # A shared layer is trained if any one of its paths is.
    trained = {id(layers.by_path[layers.owner_of(path)]) for path in update.parameters}
    left = [
        path
        for path in left
        if len(layers.aliases(owner := layers.owner_of(path))) == 1
        or id(layers.by_path[owner]) not in trained
    ]
    message = (
        f"No phase trains {', '.join(map(repr, left[:4]))}{' and others' if left[4:] else ''}. Add "
        "a phase for that layer. If it is meant to stay as it is, freeze it."
    )
    return Finding("no-phase", layers.owner_of(left[0]), 0, message) if left else None


def tied_weights(model: nn.Module, layers: Layers) -> Iterator[Finding]:
    """A finding for each array that two layers hold as their own trainable weight."""
    holders: dict[object, str] = {}
    for path, weight in dict(tree_flatten(model.trainable_parameters())).items():
        first = holders.setdefault(id(weight), path)
        if first == path and weight.ndim == 2 and min(weight.shape) > 1:
            view = host_view(weight)  # A transpose has the same memory, with its strides reversed.
            holders[view.ctypes.data, view.strides] = path
            first = holders.get((view.ctypes.data, view.strides[::-1]), path)
        if first == path or not is_float(weight):
            continue
        owner, other = layers.owner_of(path), layers.owner_of(first)
        is_one_layer = owner != other and layers.by_path[owner] is layers.by_path[other]
        # One array of zeros or ones for several layers is only a way to start them.
        if not is_one_layer and weight.size and np.ptp(host_view(weight)):
            message = (
                f"{path!r} and {first!r} are the same array, but MLX gives each its own gradient "
                "and update, so they come apart at the first step. To tie them, keep one and use "
                "it in both places, as Embedding.as_linear does. If they are only meant to start "
                "equal, all is well."
            )
            yield Finding("untied-weights", owner, 1, message)
