"""The journal of the layers' figures. A line holds one reading, with its arrays in base64."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from workbench.records.layer_stats import BINS, FIGURES, LayerStats, Reading
from workbench.records.store.journal import JournalReader, JournalWriter

FILE = "layers.jsonl"


@dataclass
class _Line:
    step: int
    layers: tuple[str, ...]
    figures: bytes
    ranges: bytes
    histograms: bytes
    faults: dict[str, str]


class LayerStatsWriter:
    """Appends the new readings. A run that takes none has no such file."""

    def __init__(self, stats: LayerStats) -> None:
        self.journal = JournalWriter(FILE)
        self._stats, self._edition, self._written = stats, stats.edition, 0

    def write(self, folder: Path) -> None:
        readings, edition = self._stats.readings, self._stats.edition
        if edition != self._edition or not self.journal.has_begun:
            if readings or (folder / FILE).exists():
                self.journal.rewrite(folder, map(_line, readings))
        elif readings[self._written :]:
            self.journal.append(folder, map(_line, readings[self._written :]))
        self._edition, self._written = edition, len(readings)


def _line(reading: Reading) -> str:
    figures, ranges = (array.astype("<f4").tobytes() for array in (reading.figures, reading.ranges))
    arrays = (figures, ranges, reading.histograms.tobytes())
    line = _Line(reading.step, reading.layers, *arrays, dict(reading.faults))
    return json.dumps(msgspec.to_builtins(line), separators=(",", ":"))


def layer_stats_reader(stats: LayerStats, folder: Path) -> JournalReader:
    def take(content: Any) -> None:
        line, last = msgspec.convert(content, _Line), next(reversed(stats.readings), None)
        if line.step <= (last.step if last else 0):
            raise ValueError("the reading does not go on from the last")
        count = len(line.layers)
        reading = Reading(
            line.step,
            last.layers if last and last.layers == line.layers else line.layers,
            np.frombuffer(line.figures, "<f4").reshape(count, len(FIGURES)),
            np.frombuffer(line.ranges, "<f4").reshape(count, 2),
            np.frombuffer(line.histograms, np.uint8).reshape(count, BINS),
            line.faults,
        )
        stats.readings.append(reading)

    return JournalReader(folder / FILE, lambda: stats.keep([]), take)
