"""The loss against the learning rate, and the rate that it suggests."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.display import HasPanel, data_frame
from workbench.records.plan import Hardware
from workbench.records.rows import text_table

_WINDOW = 5
# The loss is lowest just short of where training breaks down, which is too near to train at.
_MARGIN, _ROUGH_MARGIN = 3, 100
_PRINTED_EVERY = 5


@dataclass(frozen=True, repr=False, eq=False)
class RateSearch(HasPanel):
    """What `find_learning_rate` gives.

    Attributes:
        rates: Those that were tried, in rising order. With several groups, the first group's.
        losses: For each rate, the loss of the next batch after a step at it.
        smoothed: The losses, each as a mean with its neighbours.
        suggestion: A rate to train at, or `None` if the curve shows none.
        verdict: What the suggestion rests on, in whole sentences.
    """

    rates: np.ndarray
    losses: np.ndarray
    smoothed: np.ndarray
    suggestion: float | None
    verdict: str
    hardware: Hardware

    def to_pandas(self) -> Any:
        """The curve as a `pandas.DataFrame`."""
        return data_frame({"rate": self.rates, "loss": self.losses, "smoothed": self.smoothed})

    def __repr__(self) -> str:
        points = zip(self.rates[::_PRINTED_EVERY], self.smoothed[::_PRINTED_EVERY], strict=True)
        table = text_table(("rate", "loss"), [(f"{r:.2g}", f"{loss:.4g}") for r, loss in points])
        return "\n".join([self.verdict, table, self.hardware.note]).rstrip()


def smooth(losses: Any) -> np.ndarray:
    """A centred mean, which does not lag behind the rate as a running one would."""
    half = _WINDOW // 2
    return np.array([np.mean(losses[max(n - half, 0) : n + half + 1]) for n in range(len(losses))])


def suggest_rate(rates: np.ndarray, losses: np.ndarray) -> tuple[float | None, str]:
    """The suggestion and the verdict."""
    if len(losses) < 2 * _WINDOW:
        return None, (
            "No rate is suggested: the loss ran away at the very smallest rates. Look at the "
            "scale of the data and of the first weights."
        )
    smoothed = smooth(losses)
    # The first rates are too small to change anything, so what varies there is the batches.
    level, noise = np.mean(first := losses[: 3 * _WINDOW]), np.std(first)
    chance = max(3.5 * noise / _WINDOW**0.5, 1e-4 * abs(level))
    # Only the first valley counts. After a rebound, the loss may fall again on wrecked weights.
    lows = np.minimum.accumulate(smoothed)
    rebounds = (level - lows > chance) & (smoothed - lows > np.maximum((level - lows) / 4, chance))
    valley = smoothed[: np.argmax(rebounds)] if rebounds.any() else smoothed
    if (drop := level - valley.min()) > chance:
        # On a long floor, the lowest point is a matter of chance, and the floor's start is not.
        floor = rates[np.argmax(valley <= level - 0.9 * drop)]
        rate = float(f"{floor / _MARGIN:.1e}")
        return rate, (
            f"Try a learning rate of {rate:g}. The loss came down from {level:.4g} to "
            f"{valley.min():.4g}, and had done most of that at {_MARGIN} times this rate."
        )
    calm = np.flatnonzero(smoothed <= level + max(2 * noise, 0.1 * abs(level)))[-1]
    if calm >= len(losses) - _WINDOW // 2 - 1 and rates[-1] > 1:
        return None, (
            "No rate is suggested: the loss hardly changed at any. Check that it depends on the "
            "trainable weights, or pass a larger batch_size."
        )
    rate = float(f"{rates[calm] / _ROUGH_MARGIN:.1e}")
    return rate, (
        f"Try a learning rate of {rate:g}, but take that as rough. The loss did not fall by more "
        "than it varies between batches, so this is a hundredth of the rate at which it rose. The "
        "model may be trained already, or need a larger batch_size."
    )
