"""Named columns of numbers that grow by one value a step, at eight bytes a value."""

import math
from array import array
from collections.abc import Iterable, Mapping

import numpy as np


class Series:
    """Columns of equal length. A step that lacks a name holds NaN there."""

    def __init__(self) -> None:
        self._columns: dict[str, array[float]] = {}
        self._length = 0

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

    def extend(self, columns: Mapping[str, Iterable[float]], count: int) -> None:
        """Add `count` steps at once."""
        for name, values in columns.items():
            if name not in self._columns:
                self._columns[name] = array("d", [math.nan]) * self._length
            self._columns[name].extend(values)
        self._length += count
        for column in self._columns.values():
            column.extend([math.nan] * (self._length - len(column)))

    def truncate(self, length: int) -> None:
        """Forget every step after the first `length`."""
        for column in self._columns.values():
            del column[length:]
        self._length = min(self._length, length)

    def column(self, name: str, start: int = 0) -> np.ndarray:
        """A copy of one column from index `start` on, so that a reader can skip what it has."""
        return np.frombuffer(self._columns[name][start : self._length], dtype=np.float64)

    def columns(self, start: int = 0) -> dict[str, np.ndarray]:
        return {name: self.column(name, start) for name in self._columns}

    def last(self, name: str) -> float | None:
        """A column's value at the last step, or `None` without such a column or any step."""
        column = self._columns.get(name)
        return column[self._length - 1] if column and self._length else None

    def final_values(self) -> dict[str, float]:
        """The last value that is not NaN in each column that has one."""
        present = {name: values[~np.isnan(values)] for name, values in self.columns().items()}
        return {name: float(values[-1]) for name, values in present.items() if len(values)}
