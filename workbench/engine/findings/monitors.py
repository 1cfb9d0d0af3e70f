"""Watches a run's figures for the mistakes that raise no error."""

import math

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
        self.calm_step = 0  # The latest at which the loss was near its best.

    @property
    def has_leapt(self) -> bool:
        """Whether the latest loss is the first that is far above the best."""
        return self._streak == 1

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
        if loss <= self._best + max(self._scale, abs(self._best)):
            self.calm_step = step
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
        self._streak = self._in_programs = 0
        self._latest: int | None = None

    def see(self, step: int, memory: int, compiled: bool = False) -> Finding | None:
        """Take in one step. If it `compiled` a new program, a rise is the trainer's own."""
        if compiled and self._latest is not None:
            self._in_programs += memory - self._latest
        self._latest = memory
        self._block.append(memory - self._in_programs)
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


def left_in_evaluation_mode(step: int) -> Finding:
    message = (
        f"The model was left in evaluation mode after step {step}. Unlike a plain loop, the "
        "trainer still runs each step in training mode. To hold BatchNorm or dropout still, call "
        "eval() on those layers alone. Otherwise call model.train() when you have evaluated."
    )
    return Finding("evaluation-mode", "", step, message)
