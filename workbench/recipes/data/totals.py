"""Rows that a spreadsheet computed from the other rows, and that are therefore no samples.

A row is left out if its label and its numbers both say so, or if it is a sum that no sample could
match by chance. With less evidence it is kept, and the summary names it.
"""

import numpy as np

from workbench.recipes.data.cells import decimal_marks
from workbench.recipes.data.rows import SAMPLE, Row
from workbench.recipes.data.statistics import (
    MEAN,
    SUM,
    agrees,
    is_plain_label,
    is_rare,
    rounding,
    statistics_called,
)
from workbench.recipes.data.summary import Summary, listed

_CLOSING = 12  # The last rows, where any statistic may stand.
_LARGEST_GROUP = 100
_WHY = "totals or statistics of other rows"


def without_partial_totals(rows: list[Row], summary: Summary) -> list[Row]:
    """Drop closing rows such as "Total,,,123", whose gaps would be refused as missing values."""
    first, start = rows[0], len(rows)
    while start > max(len(rows) - _CLOSING, 1) and _is_named(rows[start - 1], first):
        start -= 1
    closing = rows[start:]
    if not any(is_plain_label(_label(row)) and _is_alone(row, rows) for row in closing):
        return rows
    short = [r for r in closing if r.numbers() < first.numbers() and r.filled() < first.filled()]
    summary.leave_out(_WHY, *short)
    return rows[:start] + [row for row in closing if row not in short]


def find_samples(rows: list[Row], values: np.ndarray, summary: Summary) -> np.ndarray:
    """For each row, whether it is a sample."""
    values = values[:, ~np.isnan(values[0])]
    kept = np.ones(len(rows), bool)
    if not values.size:
        return kept
    labelled = [index for index, row in enumerate(rows) if SUM.search(" ".join(row.cells))]
    kept[_labelled_subtotals(values, labelled)] = False
    doubtful = {*labelled, *_other_subtotals(rows[:SAMPLE], values[:SAMPLE])}
    doubtful |= _drop_at_the_ends(rows, values, kept)
    if named := [rows[index] for index in sorted(doubtful) if kept[index]]:
        summary.note(f"Kept as samples; remove them if they are statistics: {listed(named)}.")
    summary.leave_out(_WHY, *(rows[index] for index in np.flatnonzero(~kept)))
    return kept


def note_total_column(names: list[str], values: np.ndarray, summary: Summary) -> None:
    """The last column is the default target, and a pivot table ends with its margin."""
    numbers = values[:, ~np.isnan(values[0])]
    is_sum = numbers.shape[1] > 2 and np.allclose(numbers[:, :-1].sum(1), values[:, -1], 1e-3)
    if is_sum or names[-1].lower() in ("all", "total", "grand total"):
        summary.note(f"The last column, {names[-1]!r}, looks like a total of the others.")


def _labelled_subtotals(values: np.ndarray, labelled: list[int]) -> list[int]:
    """The labelled rows that sum the rows since the last such label, and not by chance."""
    sums = [
        index
        for previous, index in zip([-1, *labelled], labelled, strict=False)
        if agrees(values[index], values[previous + 1 : index], np.sum).mean() >= 0.5
    ]
    # Small numbers add up by chance, but only now and then, and to what other rows hold too.
    others = np.delete(values, sums + labelled[-1:], axis=0)  # The last may be the grand total.
    stand_out = (abs(values[sums]) > abs(others).max(axis=0, initial=0)).any(axis=1)
    return sums if stand_out.sum() >= max(len(labelled) - 1, 1) / 2 else []


def _other_subtotals(rows: list[Row], values: np.ndarray) -> list[int]:
    """The groups' sums under any label, above or below them, and the rows labelled as means."""
    running = np.cumsum([0 * values[0], *values], axis=0)
    is_sum, is_mean = np.zeros((2, len(values)), bool)

    def match(found: np.ndarray, computed: np.ndarray) -> np.ndarray:
        same = np.isclose(found, computed) & (abs(found) > 20)
        return np.asarray(same.sum(axis=1) > max(1, values.shape[1] / 2))

    for size in range(2, min(_LARGEST_GROUP, len(values) // 2)):
        sums = running[size:] - running[:-size]
        is_sum[size:] |= match(values[size:], sums[:-1])
        is_sum[:-size] |= match(values[:-size], sums[1:])
    for index, row in enumerate(rows):
        is_mean[index] = any(MEAN.search(cell) and cell != cell.lower() for cell in row.cells)
    is_common = is_sum.sum() > max(1, len(values) / _LARGEST_GROUP)
    return np.flatnonzero(is_mean | (is_sum & is_common)).tolist()


def _drop_at_the_ends(rows: list[Row], values: np.ndarray, kept: np.ndarray) -> set[int]:
    """Clear `kept` for the first and last rows that follow from the others. Gives the doubtful."""
    doubtful, has_begun = set(), False
    pending: list[int] = []
    for index in [*range(max(len(rows) - _CLOSING, 1), len(rows)), 0]:
        is_other = kept & (np.arange(len(rows)) < index if index else np.arange(len(rows)) > 0)
        is_other[pending] = False
        row, others = values[index], values[is_other]
        label = _label(rows[index]) if _is_alone(rows[index], rows, kept) else ""
        is_computed, has_begun = _is_computed(row, others, label), has_begun and index > 0
        sums = agrees(row, others, np.sum) & _is_beyond_chance(row, others)
        is_sum = sums.sum() > max(1, len(row) / 2)
        if is_sum or (is_computed and (has_begun or is_plain_label(label))):
            kept[[*pending, index]], has_begun = False, True
        is_end = index in (0, len(rows) - 1)
        means = agrees(row, others, np.sum, np.mean) & is_rare(row, others)
        if has_begun or sums.any() or means.sum() > max(1, len(row) / 2):
            doubtful.add(index)
        if is_end and statistics_called(label):
            doubtful.add(index)
        # Max may be a person and SD a state, unless a sum or a mean comes next.
        pending = [*pending, index] if is_computed and not is_end else []
    return doubtful


def _is_computed(row: np.ndarray, others: np.ndarray, label: str) -> bool:
    """Whether the columns are what the label says. Some may be years or ratios instead."""
    if len(others) < 2 or not (statistics := statistics_called(label)):
        return False
    found, is_total = agrees(row, others, *statistics), bool(SUM.fullmatch(label))
    if is_total and (abs(row) > abs(others).max(axis=0)).all():
        return True  # It may also count rows that have since been removed.
    if not is_plain_label(label):
        return bool(found.mean() >= 0.5)
    is_most = found.mean() > 0.5 or (is_total and found.mean() == 0.5)
    return bool(is_most and (found & is_rare(row, others)).any())


def _is_beyond_chance(row: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Where a number exceeds its column's, and is far greater or has three digits to agree in."""
    largest = abs(others).max(axis=0, initial=0)
    is_telling = (abs(row) > 2 * largest + 2) | (abs(row) > 200 * rounding(row))
    return np.asarray(is_telling & (abs(row) > largest) & (len(others) > 3))


def _label(row: Row) -> str:
    return next((cell for cell in row.cells if cell and not decimal_marks(cell)), "").rstrip(":.")


def _is_alone(row: Row, rows: list[Row], kept: np.ndarray | None = None) -> bool:
    """Whether no sample shares the row's label, as samples do a rating such as "average"."""
    label = _label(row)
    samples = rows if kept is None else (rows[index] for index in np.flatnonzero(kept))
    return not any(label in other.cells for other in samples if other is not row)


def _is_named(row: Row, sample: Row) -> bool:
    """Whether a row is labelled as a total or a statistic, where a sample has no number."""
    pairs = zip(row.cells, sample.cells, strict=False)
    return any(statistics_called(cell) and not decimal_marks(other) for cell, other in pairs)
