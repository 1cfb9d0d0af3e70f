"""Named columns of numbers that grow by one value a step, at eight bytes a value."""

import math
from array import array
from collections.abc import Iterable, Mapping

import numpy as np


class Series:
    """Columns of equal length. A step that lacks a name holds NaN there.

    Attributes:
        latest: The value that each name was last given, which is NaN only if it really was.
    """

    def __init__(self) -> None:
        self._columns: dict[str, array[float]] = {}
        self._length = 0
        self.latest: dict[str, float] = {}

    def __len__(self) -> int:
        return self._length

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def append(self, values: Mapping[str, float]) -> None:
        if values.keys() == self._columns.keys():
            for name, value in values.items():
                self._columns[name].append(value)
            self._length += 1
        else:
            self.extend({name: [value] for name, value in values.items()}, 1)
        self.latest.update(values)

    def extend(self, columns: Mapping[str, Iterable[float]], count: int) -> None:
        """Add `count` steps at once. A NaN among them counts as a missing value."""
        for name, values in columns.items():
            if name not in self._columns:
                self._columns[name] = array("d", [math.nan]) * self._length
            self._columns[name].extend(values)
            self._note_latest(name, self._length)
        self._length += count
        for column in self._columns.values():
            column.extend([math.nan] * (self._length - len(column)))

    def add_to_last(self, values: Mapping[str, float]) -> None:
        """Set these values in the last step."""
        for name, value in values.items():
            if name not in self._columns:
                self._columns[name] = array("d", [math.nan]) * self._length
            self._columns[name][-1] = value
        self.latest.update(values)

    def truncate(self, length: int) -> None:
        """Forget every step after the first `length`."""
        for column in self._columns.values():
            del column[length:]
        self._length, ended_as_nan = min(self._length, length), self.ended_as_nan
        self.latest = {}
        for name in self._columns:
            self._note_latest(name, 0)
        self.set_ended_as_nan(ended_as_nan)

    def column(self, name: str, start: int = 0) -> np.ndarray:
        """A copy of one column from index `start` on, so that a reader can skip what it has."""
        return np.frombuffer(self._columns[name][start : self._length], dtype=np.float64)

    def columns(self, start: int = 0) -> dict[str, np.ndarray]:
        return {name: self.column(name, start) for name in self._columns}

    @property
    def last(self) -> dict[str, float]:
        """`latest`, without the names that the last step lacks."""
        return {
            name: value
            for name, value in self.latest.items()
            if math.isnan(value) or not math.isnan(self._columns[name][-1])
        }

    @property
    def ended_as_nan(self) -> list[str]:
        return [name for name, value in self.latest.items() if math.isnan(value)]

    def set_ended_as_nan(self, names: Iterable[str]) -> None:
        """Take the NaN at the end of these columns as their real value, and not as a gap."""
        for name in names:
            if (column := self._columns.get(name)) and math.isnan(column[-1]):
                self.latest[name] = math.nan

    def _note_latest(self, name: str, start: int) -> None:
        values = np.frombuffer(self._columns[name][start:], dtype=np.float64)
        if len(present := values[~np.isnan(values)]):
            self.latest[name] = float(present[-1])
