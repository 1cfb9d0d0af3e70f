"""Headers that are numbers themselves: years, wavelengths, or the 0, 1, 2 of pandas."""

import re

import numpy as np

from workbench.recipes.data.cells import rough_numbers
from workbench.recipes.data.rows import Row, is_numeric
from workbench.recipes.data.summary import Summary

_YEARS = np.arange(1800, 2101)
_HEADING = re.compile("name|id|sample|subject|gene|country|region|product|item|date", re.IGNORECASE)


def is_header(body: list[Row], *, has_header: bool, summary: Summary) -> bool:
    """Whether the first row is a series that the rows under it are not, and is unlike its columns.

    With one of those two signs it is read as data, and the summary gives the doubt.
    """
    first, rest, width = body[0], body[1:], len(body[0].cells)
    numbers = rough_numbers(first.cells)
    is_number = np.isfinite(numbers)
    if not rest or is_number.sum() < 2:
        return False
    below = np.array([rough_numbers([*row.cells, *[""] * width][:width]) for row in rest])
    # A word above numbers, or the gap above pandas' row labels. Other gaps are missing values.
    is_name = [bool(cell) and not is_numeric(cell) for cell in first.cells]
    is_index = not (below[:, 0] % 1).any() and len(np.unique(below[:, 0])) == len(below)
    is_name[0] |= not first.cells[0] and is_index
    heads_numbers = np.isfinite(below[:, is_name]).any()
    numbers, below = numbers[is_number], below[:, is_number]

    kind = _series(numbers)
    if kind and 4 * sum(_series(row) == kind for row in below) > len(below):
        kind = "ordered" if len(numbers) > 3 else None
    is_regular = len(numbers) > 2 and np.allclose(np.diff(numbers, 2), 0, atol=1e-6)
    low, high = np.fmin.reduce(below), np.fmax.reduce(below)
    beyond = np.maximum(low - numbers, numbers - high)
    is_far = len(below) > 4 and (beyond > high - low).all()
    is_whole = not re.search("[.,]", "".join(first.cells))
    is_apart = is_far or (is_whole and len(below) > 4 and ((below % 1 > 0).mean(0) > 0.7).all())

    if has_header:
        if kind == "years" and is_regular and (beyond > 0).all():
            return True
        if kind == "years" or (kind and is_far) or (is_regular and numbers[1] - numbers[0] > 9):
            summary.note(f"If {first} is a second header, remove it: it is read as data.")
        return False

    if _HEADING.fullmatch(first.cells[0]) and all(row.cells[0] != first.cells[0] for row in rest):
        found = True
    elif not kind or heads_numbers:
        found = bool(kind)
    elif kind in ("counted", "years") and is_regular:
        found = True
    elif kind == "years":
        is_sample = np.isin(below, _YEARS).all(axis=0).any() or _starts_a_series(numbers, below)
        found = is_far or ((beyond > 0).all() and not is_sample)
    else:
        found = len(numbers) + is_far > 3 and is_apart and not _starts_a_series(numbers, below)
    if found and not heads_numbers:
        summary.note(f"If {first} is a row of data, add a header above it.")
    elif not found and (kind or is_apart):
        summary.note(f"If {first} is a header, put a letter before each name.")
    return bool(found)


def names_in(row: Row) -> list[str]:
    """A header's cells. Those that pandas numbered from 0 are called as if there were none."""
    if [cell for cell in row.cells if cell] == list(map(str, range(row.filled()))):
        return [cell and f"column {int(cell) + 1}" for cell in row.cells]
    return row.cells


def _series(numbers: np.ndarray) -> str | None:
    """Whether these are "counted" from 0, "years", even "steps", "ordered", or none of those."""
    steps = np.diff(numbers)
    if not steps.any():
        return None
    if np.array_equal(numbers, np.arange(len(numbers))):
        return "counted"
    if np.isin(numbers, _YEARS).all():
        return "years"
    if len(steps) < 2:
        return None
    if np.allclose(steps, steps[0], atol=0):
        return "steps"
    is_joined = numbers[:3].tolist() == [0, 1, 2]  # Several of pandas' frames, side by side.
    return "ordered" if is_joined or (steps > 0).all() or (steps < 0).all() else None


def _starts_a_series(numbers: np.ndarray, below: np.ndarray) -> bool:
    """Whether the rows go on smoothly from the first, or a column such as the time does evenly."""
    steps = np.diff([numbers, *below[:4]], axis=0)
    is_even = np.isclose(steps, steps[0], rtol=0.1, atol=0).all(axis=0) & (steps[0] != 0)
    is_smooth = np.isclose(steps[:1], steps[1:2], rtol=0.5, atol=0).all()
    return len(steps) > 2 and bool(is_even.any() or is_smooth)
