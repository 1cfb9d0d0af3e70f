"""Watches a run's figures for the mistakes that raise no error."""

import math
from collections.abc import Iterator

import mlx.core as mx

from workbench.engine.calls import layer_name
from workbench.engine.devices import streams, use_stream
from workbench.engine.layers import Layers
from workbench.records.logs import Finding


class Divergence:
    """Notices a loss that stays far above its best.

    "Far" is measured against the size of the first losses. A loss near zero jumps by large factors
    in a healthy run, and one that is negative has no ratios at all.
    """

    FACTOR = 10
    STEPS_IN_A_ROW = 8

    def __init__(self) -> None:
        self._first: list[float] = []
        self._samples = 0
        self._scale = 0.0
        self._best = math.inf
        self._streak = 0

    def see(self, step: int, loss: float, samples: int) -> Finding | None:
        if len(self._first) < 5 or self._samples < 16:
            # A few samples say little, but after enough a leap is the divergence itself.
            if self._samples < 16 or abs(loss) <= self.FACTOR * self._scale:
                self._scale = max(self._scale, abs(loss))
            self._first.append(loss)
            self._samples += samples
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
    """Notices trainable layers that get no gradient, or do not move, in a run's first steps."""

    STEPS = 20
    # A layer behind one that starts at zero, as in LoRA, gets its first gradient a step late.
    LEAST_STEPS = 4
    MOST_FINDINGS = 8

    def __init__(self) -> None:
        self._steps = 0
        self._with_gradient: dict[str, bool] = {}
        self._moved: dict[str, bool] = {}

    @property
    def watching(self) -> bool:
        return self._steps < self.STEPS

    def see(
        self, gradients: list[float], before: dict[str, mx.array], after: dict[str, mx.array]
    ) -> None:
        """Take in one step: each gradient's size, and the weights on either side of it."""
        self._steps += 1
        for path, gradient in zip(after, gradients, strict=True):
            self._with_gradient[path] = self._with_gradient.get(path, False) or gradient != 0
        with use_stream(streams.cpu):
            still = {
                path: mx.array_equal(before[path], after[path])
                for path in after
                if not self._moved.get(path)
            }
        mx.eval(still)
        self._moved |= {path: not same.item() for path, same in still.items()}

    def findings(self, step: int, layers: Layers) -> Iterator[Finding]:
        if self._steps < self.LEAST_STEPS:
            return
        # A shared layer gets its whole gradient under one of its paths.
        owners = {path: layers.aliases(layers.owner_of(path))[0] for path in self._moved}
        with_gradient = {owners[path] for path, seen in self._with_gradient.items() if seen}
        moved = {owners[path] for path, seen in self._moved.items() if seen}
        idle = [
            x for x in dict.fromkeys(owners.values()) if x not in with_gradient or x not in moved
        ]
        for count, layer in enumerate(idle[: self.MOST_FINDINGS], 1):
            if layer in with_gradient:
                message = (
                    f"The weights of {layer_name(layer)} get a gradient and have not moved in "
                    f"{self._steps} steps. Raise the learning rate, or train in a wider type."
                )
            else:
                message = (
                    f"No gradient has reached {layer_name(layer)} in {self._steps} steps. Check "
                    "that the loss uses its output, with no mx.stop_gradient, argmax, rounding, "
                    "NumPy or dead ReLU on the way. If that is meant, freeze the layer."
                )
            if count == self.MOST_FINDINGS and len(idle) > count:
                message += f" {len(idle) - count} more layers are idle too."
            yield Finding("no-gradient", layer, step, message)
