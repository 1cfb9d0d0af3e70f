"""Each layer's figures at the steps that were sampled."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, fields

import numpy as np

from workbench.records.rows import Rows

BINS = 24
# Past either limit the older readings are thinned out, but a few always stay.
MOST_ROWS, MOST_READINGS, FEWEST_READINGS = 100_000, 5_000, 32
_FIRST_READINGS = 8


@dataclass(frozen=True, slots=True)
class LayerStat:
    """One layer, with its children, at one step. A figure that it does not have is NaN.

    The weights, the gradient and the outputs are those of the step's own pass, before its update.
    """

    step: int
    layer: str
    grad_norm: float
    weight_norm: float
    update_ratio: float
    output_mean: float
    output_std: float
    zero_share: float


FIGURES = tuple(figure.name for figure in fields(LayerStat))[2:]


@dataclass(frozen=True, eq=False)
class Reading:
    """All layers at one step.

    Attributes:
        layers: In the order in which they began to run, so a parent is before its children.
        figures: float32, with a row for each layer and a column for each of `FIGURES`.
        ranges: The least and the greatest output of each layer, or NaN.
        histograms: For each layer, `BINS` bytes across its range. The highest is 255.
        faults: For each layer that is unhealthy at this step, the code of its finding.
    """

    step: int
    layers: tuple[str, ...]
    figures: np.ndarray
    ranges: np.ndarray
    histograms: np.ndarray
    faults: Mapping[str, str] = field(default_factory=dict)

    def column(self, figure: str) -> dict[str, float]:
        return dict(zip(self.layers, self.figures[:, FIGURES.index(figure)].tolist(), strict=True))


class LayerStats:
    """A run's readings, in the order of their steps.

    Attributes:
        edition: Changes whenever readings are taken away. Otherwise they are only added.
    """

    def __init__(self) -> None:
        self.readings: list[Reading] = []
        self.edition = 0

    def add(self, reading: Reading) -> None:
        self.readings.append(reading)
        most = min(max(MOST_ROWS // max(len(reading.layers), 1), FEWEST_READINGS), MOST_READINGS)
        if len(self.readings) > most:
            self._thin_out(most // 4)

    def _thin_out(self, quarter: int) -> None:
        """Keep the first readings, the latest, and an even spread of those between."""
        first, latest = self.readings[:_FIRST_READINGS], self.readings[-quarter:]
        between = self.readings[_FIRST_READINGS:-quarter]
        width = (latest[0].step - first[-1].step) / (2 * quarter - _FIRST_READINGS)
        spans = itertools.groupby(between, lambda reading: reading.step // width)
        self.keep([*first, *(next(readings) for _, readings in spans), *latest])

    def keep(self, readings: list[Reading]) -> None:
        self.readings, self.edition = readings, self.edition + 1

    def forget_after(self, step: int) -> None:
        self.keep([reading for reading in self.readings if reading.step <= step])

    def rows(self, note: str = "") -> Rows[LayerStat]:
        rows = (
            LayerStat(reading.step, layer, *figures)
            for reading in self.readings
            for layer, figures in zip(reading.layers, reading.figures.tolist(), strict=True)
        )
        return Rows(LayerStat, rows, note)
