"""The journal of logged numbers. A line holds a stretch of one name's points."""

import json
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from workbench.records.points import Points
from workbench.records.store.curves import column_from, column_text
from workbench.records.store.journal import JournalReader, JournalWriter

FILE = "logged.jsonl"
_POINTS_PER_LINE = 10_000


class PointsWriter:
    """Appends the new points. A run that logs no number has no such file."""

    def __init__(self, logged: dict[str, Points]) -> None:
        self.journal = JournalWriter(FILE)
        self._logged = logged
        self._written: dict[str, tuple[int, int]] = {}  # Each name's length and changes.

    def write(self, folder: Path, anew: bool = False) -> None:
        present = {name: (len(points), points.changes) for name, points in self._logged.items()}
        if anew or not self.journal.has_begun:
            if present or (folder / FILE).exists():
                self.journal.rewrite(folder, self._lines(dict.fromkeys(present, 0)))
        elif present != self._written:
            starts = {}
            for name, (length, changes) in present.items():
                had, seen = self._written.get(name, (0, 0))
                if changes != seen:  # With more changes than new points, one was replaced.
                    starts[name] = max(had - (changes - seen > length - had), 0)
            self.journal.append(folder, self._lines(starts))
        self._written = present

    def _lines(self, starts: dict[str, int]) -> Iterator[str]:
        for name, start in starts.items():
            points = self._logged[name]
            for at in range(start, len(points), _POINTS_PER_LINE):
                part = slice(at, at + _POINTS_PER_LINE)
                steps, epochs = points.steps[part].tolist(), points.epochs[part].tolist()
                head = json.dumps(
                    {"name": name, "steps": steps, "epochs": epochs}, separators=(",", ":")
                )
                yield f'{head[:-1]},"values":{column_text(np.array(points.values[part]))}}}'


def points_reader(logged: dict[str, Points], folder: Path) -> JournalReader:
    def take(line: dict[str, Any]) -> None:
        name, steps, epochs = line["name"], array("q", line["steps"]), array("i", line["epochs"])
        values = column_from(line["values"], len(steps))
        points = logged.get(name) or Points()
        in_order = np.diff(points.steps[-1:] + steps, prepend=0).min() >= 0
        if not (isinstance(name, str) and in_order and len(epochs) == len(steps) > 0):
            raise ValueError("the points do not go on from the last")
        for point in zip(steps, epochs, values, strict=True):
            points.add(*point)
        logged[name] = points

    return JournalReader(folder / FILE, logged.clear, take)
