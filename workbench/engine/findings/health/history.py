"""What the diagnosis keeps of a run's earlier steps."""

import math
from dataclasses import dataclass, field

from workbench.engine.step.sample import Sample, Weight

# The gain of a matrix. MLX's layers start at 0.58, and those of pretrained models reach about 10.
HUGE_WEIGHTS = 15
# No schedule changes the rate by so much from one step to the next.
_RAISED, _LOWERED = 5, 1 / 50


def gain_of(weight: Weight) -> float:
    """By how much a matrix scales a random input. MLX's layers have their outputs first."""
    return math.sqrt(weight.square / max(weight.shape[0], 1))


@dataclass
class History:
    """Its losses and gains are those of the sampled steps.

    Attributes:
        is_fresh: Whether the run began with an optimizer that had taken no step.
        step: That of the last sample, or 0.
        rate: The latest learning rate, if the optimizer has one.
        is_rate_raised: Whether someone has raised it since the last sample.
        is_warming_up: Whether its last change was a small rise.
        peak_rate: Its highest value, since someone last cut it at a stroke.
        first_gains: Each matrix's when it was first seen, by its path.
        gains: Each layer's at the last sample.
    """

    is_fresh: bool
    step: int = 0
    first_loss: float = math.nan
    best_loss: float = math.inf
    rate: float | None = None
    is_rate_raised: bool = False
    is_warming_up: bool = False
    peak_rate: float = 0.0
    first_gains: dict[str, float] = field(default_factory=dict)
    gains: dict[str, float] = field(default_factory=dict)

    def see_rate(self, rate: float | None) -> None:
        if rate is None or (rate := abs(rate)) == self.rate:
            return
        factor = rate / self.rate if self.rate else 1
        self.is_rate_raised |= factor >= _RAISED
        self.is_warming_up = self.rate is not None and 1 <= factor < _RAISED
        self.rate, self.peak_rate = rate, max(rate, self.peak_rate * (not 0 < factor <= _LOWERED))

    def see_matrices(self, sample: Sample) -> None:
        # Steps that no sample saw may have blown them up. A stack of experts has no true gain.
        is_late = self.is_fresh and not self.step and sample.step > 1
        for path, weight in sample.weights.items():
            if len(weight.shape) > 1 and path not in self.first_gains:
                is_blown_up = is_late and len(weight.shape) != 3 and gain_of(weight) >= HUGE_WEIGHTS
                self.first_gains[path] = 1 if is_blown_up else gain_of(weight)

    def end_sample(self, step: int, loss: float, gains: dict[str, float]) -> None:
        self.first_loss = self.first_loss if self.step else loss
        self.best_loss, self.gains = min(self.best_loss, loss), gains
        self.step, self.is_rate_raised = step, False
