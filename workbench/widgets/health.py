"""A run's layer statistics at a bounded size, as static/layer_stats.js reads them."""

import base64
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.records.layer_stats import FIGURES, Reading
from workbench.records.record import RunRecord
from workbench.widgets.step_axis import StepAxis

# Every figure is sent, since neither a report nor a cell that holds the kernel can ask for another.
MAX_CELLS, REPORT_CELLS = 16_000, 48_000
FEWEST_COLUMNS, MOST_COLUMNS = 8, 96

State = dict[str, Any]


class Health:
    """Converts a record's readings, again only when they have changed."""

    def __init__(self, record: RunRecord, cells: int = MAX_CELLS) -> None:
        self._record, self._cells = record, cells
        self._made_from: object = None
        self._state: State = {}

    def state(self) -> State:
        stats = self._record.layer_stats
        if not stats.readings:
            return {"absent": _why_absent(self._record)}
        if (source := (stats.edition, len(stats.readings), stats.readings[-1])) != self._made_from:
            self._made_from, self._state = source, self._convert(stats.readings)
        return self._state

    def _convert(self, readings: list[Reading]) -> State:
        latest = readings[-1]
        room = min(max(self._cells // max(len(latest.layers), 1), FEWEST_COLUMNS), MOST_COLUMNS)
        ends = _column_ends(len(readings), room)
        shown = [readings[end - 1] for end in ends]
        lists = dict.fromkeys(reading.layers for reading in reversed(shown))
        rows = {layer: row for row, layer in enumerate(dict.fromkeys(itertools.chain(*lists)))}
        rows_of = {layers: np.array([rows[layer] for layer in layers], int) for layers in lists}
        figures = np.full((len(FIGURES), len(rows), len(shown)), np.nan, "<f4")
        for column, reading in enumerate(shown):
            figures[:, rows_of[reading.layers], column] = reading.figures.T
        return {
            "layers": list(rows),
            "steps": StepAxis(self._record).of([reading.step for reading in shown]).tolist(),
            "readings": len(readings),
            "figures": dict(zip(FIGURES, map(_pack, figures), strict=True)),
            "ranges": _pack(latest.ranges.astype("<f4")),
            "histograms": _pack(latest.histograms.astype(np.uint8)),
            "faults": list(map(list, latest.faults.items())),
            **_past_faults(readings, ends, rows),
        }


def _column_ends(count: int, room: int) -> list[int]:
    """For each column, how many readings it and those before it stand for. It shows their last.

    The first few have a column each. The stride doubles, so that columns stay as readings arrive.
    """
    first, stride = min(room // 4, count), 1
    while count - first > stride * (room - first):
        stride *= 2
    return sorted({*range(1, first), *range(first, count, stride), count})


def _past_faults(readings: Sequence[Reading], ends: list[int], rows: dict[str, int]) -> State:
    """For each layer and column, 0 or the number of a fault in any of that column's readings."""
    numbers: dict[str, int] = {}
    cells = np.zeros((len(rows), len(ends)), np.uint8)
    for column, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        faults: dict[str, str] = {}
        for reading in readings[start:end]:
            faults.update(reading.faults)
        for layer in filter(rows.__contains__, faults):
            cells[rows[layer], column] = numbers.setdefault(faults[layer], len(numbers) + 1)
    return {"codes": list(numbers), "past_faults": _pack(cells)}


def _why_absent(record: RunRecord) -> str:
    if record.settings.get("loop") == "script":
        return "The layers of a plain MLX script are not measured. Those of a wb.Trainer are."
    if record.settings.get("stats_every") == 0:
        return "This run has stats_every=0, so its layers are not measured."
    if record.live:
        return "No step has been measured yet."
    if not record.step:
        return "This run ended before its first step was measured."
    return "This run has no figures for its layers. An earlier release may have stored it."


def _pack(values: np.ndarray) -> str:
    return base64.b64encode(values.tobytes()).decode()
