"""Watches a run's figures for the mistakes that raise no error."""

import math

import mlx.core as mx

from workbench.engine.backend.calls import layer_name
from workbench.engine.devices.device import streams, use_stream
from workbench.engine.placement.layers import Layers
from workbench.records.logs import Finding


class Divergence:
    """Notices a loss that stays far above its best.

    "Far" is measured against the size of the first losses. A loss near zero jumps by large factors
    in a healthy run, and one that is negative has no ratios at all.
    """

    FACTOR = 10
    STEPS_IN_A_ROW = 8
    # An objective that draws its own data is taken to average at least this many samples.
    UNKNOWN_SAMPLES = 4

    def __init__(self) -> None:
        self._seen = 0
        self._early = self._most = 0.0
        self._scale = 0.0
        self._best = math.inf
        self._streak = 0

    def see(self, step: int, loss: float, samples: int | None) -> Finding | None:
        samples = samples or self.UNKNOWN_SAMPLES
        if not self._seen:
            # The fewer samples the first loss has, the further below the usual it can be by chance.
            self._most = abs(loss) * max(self.FACTOR, 10 ** (6 / samples)) or math.inf
            self._early = max(5, 16 / samples)
        self._seen += 1
        # A leap beyond that is the divergence itself.
        if self._seen <= self._early and abs(loss) <= self._most:
            self._scale = max(self._scale, abs(loss))
        self._best = min(self._best, loss)
        far = loss > self._best + self.FACTOR * max(self._scale, abs(self._best))
        self._streak = self._streak + 1 if far and self._scale else 0
        if self._streak != self.STEPS_IN_A_ROW:
            return None
        return Finding(
            "diverging",
            "",
            step,
            f"The loss has risen from {self._best:.4g} to {loss:.4g} and stays there. Lower the "
            "learning rate or set clip_norm. If that does not cure it, run wb.check(trainer): one "
            "device may compute a wrong gradient.",
        )


class MemoryGrowth:
    """Notices memory whose low point rises from each block of steps to the next."""

    BLOCK = 6
    BLOCKS_IN_A_ROW = 4
    LEAST_BYTES = 4 * 2**20

    def __init__(self) -> None:
        self._block: list[int] = []
        self._start = self._last = math.inf
        self._streak = 0

    def see(self, step: int, memory: int) -> Finding | None:
        self._block.append(memory)
        if len(self._block) < self.BLOCK:
            return None
        low, self._block = min(self._block), []
        self._streak = self._streak + 1 if low > self._last else 0
        self._last = low
        if not self._streak:
            self._start = low
        grown = low - self._start
        if self._streak < self.BLOCKS_IN_A_ROW or grown < self.LEAST_BYTES:
            return None
        return Finding(
            "memory-growth",
            "",
            step,
            f"MLX's memory has risen by {grown / 2**20:,.0f} MB over {self._streak * self.BLOCK} "
            "steps. Look for a list or a cache that keeps arrays from every step, in the model, a "
            "callback or the data, and keep plain numbers (.item()) instead.",
        )


class IdleLayers:
    """Notices trainable layers that get no gradient, or whose weights do not move.

    Movement costs a pass over the weights, so it is judged in the first steps alone.
    """

    FIRST_STEPS = 20
    # A layer behind one that starts at zero, as in LoRA, gets its first gradient a step late.
    LEAST_STEPS = 4
    LATER_STEPS = 50
    MOST_FINDINGS = 8

    def __init__(self, parameters: list[str], layers: Layers) -> None:
        self.parameters = parameters
        # A shared layer gets its whole gradient under one of its paths.
        self._owners = [layers.aliases(layers.owner_of(path))[0] for path in parameters]
        self._steps = 0
        self._steps_without_gradient: dict[str, int] = {}
        self._unmoved = set(self._owners)

    @property
    def watching(self) -> bool:
        """Whether `see` still needs the weights."""
        return self._steps < self.FIRST_STEPS

    def see(
        self, step: int, gradients: list[float], before: list[mx.array], after: list[mx.array]
    ) -> list[Finding]:
        """Take in one step: each gradient's size, and while `watching` the weights around it."""
        watching = self.watching
        self._steps += 1
        idle = self._steps_without_gradient
        # Later on, no gradient anywhere is a loss that is satisfied, as a hinge loss can be.
        if 0.0 in gradients and (watching or any(gradients)):
            reached = {owner for owner, size in zip(self._owners, gradients, strict=True) if size}
            idle = {owner: idle.get(owner, 0) + 1 for owner in self._owners if owner not in reached}
        else:
            idle = {}
        self._steps_without_gradient = idle
        if watching:
            self._see_movement(before, after)
            return [] if self.watching else self.first_findings(step)
        dead = [owner for owner, steps in idle.items() if steps == self.LATER_STEPS]
        return self._findings(step, dead, self.LATER_STEPS) if dead else []

    def _see_movement(self, before: list[mx.array], after: list[mx.array]) -> None:
        with use_stream(streams.cpu):
            same = [
                (owner, mx.array_equal(old, new))
                for owner, old, new in zip(self._owners, before, after, strict=True)
                if owner in self._unmoved
            ]
        mx.eval(same)
        self._unmoved -= {owner for owner, equal in same if not equal.item()}

    def first_findings(self, step: int) -> list[Finding]:
        idle = [
            owner
            for owner in dict.fromkeys(self._owners)
            if owner in self._unmoved or self._steps_without_gradient.get(owner) == self._steps
        ]
        return self._findings(step, idle, self._steps) if self._steps >= self.LEAST_STEPS else []

    def _findings(self, step: int, idle: list[str], steps: int) -> list[Finding]:
        findings = []
        for count, layer in enumerate(idle[: self.MOST_FINDINGS], 1):
            if self._steps_without_gradient.get(layer, 0) < steps:
                message = (
                    f"The weights of {layer_name(layer)} get a gradient and have not moved in "
                    f"{steps} steps. Raise the learning rate, or train in a wider type."
                )
            else:
                message = (
                    f"No gradient has reached {layer_name(layer)} in {steps} steps. Check that the "
                    "loss uses its output, with no mx.stop_gradient, argmax, rounding, NumPy or "
                    "dead ReLU on the way. If that is meant, freeze the layer."
                )
            if count == self.MOST_FINDINGS and len(idle) > count:
                message += f" {len(idle) - count} more layers are idle too."
            findings.append(Finding("no-gradient", layer, step, message))
        return findings
