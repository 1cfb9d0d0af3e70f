"""The numbers that a user logs under one name, each at the step at which it was logged."""

from array import array

import numpy as np


class Points:
    """A sparse curve. Of the numbers logged at one step, the last one counts.

    Attributes:
        epochs: The row of the history that each number joined, or 0. A resumed run may take back
            a row and keep its step, so a number of another row hides the one before and is added.
        changes: How many times it has changed.
    """

    def __init__(self) -> None:
        self.steps, self.epochs, self.values = array("q"), array("i"), array("d")
        self.changes = 0

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def latest(self) -> float:
        return self.values[-1]

    def add(self, step: int, epoch: int, value: float) -> None:
        if self.steps and (self.steps[-1], self.epochs[-1]) == (step, epoch):
            self.values[-1] = value
        else:
            self.steps.append(step)
            self.epochs.append(epoch)
            self.values.append(value)
        self.changes += 1

    def since(self, start: int) -> tuple[np.ndarray, np.ndarray]:
        """The steps and the values from index `start` on. A hidden value is NaN."""
        steps, values = np.array(self.steps[start:]), np.array(self.values[start:])
        values[:-1][steps[:-1] == steps[1:]] = np.nan
        return steps, values

    def column(self, length: int) -> np.ndarray:
        """One value for each of the steps from 1 to `length`, with NaN in the gaps."""
        steps, values = self.since(0)
        wanted = (steps >= 1) & (steps <= length) & ~np.isnan(values)
        column = np.full(length, np.nan)
        column[steps[wanted] - 1] = values[wanted]
        return column

    def up_to(self, step: int, epochs: int) -> "Points":
        """Those that a run had after `step`, with that many rows in its history."""
        kept = Points()
        for point in zip(self.steps, self.epochs, self.values, strict=True):
            if point[0] <= step and point[1] <= epochs:
                kept.add(*point)
        return kept
