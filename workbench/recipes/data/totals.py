"""Rows that a spreadsheet computed from the other rows, and that are therefore no samples."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import workbench as wb
from workbench.recipes.data.cells import decimal_marks
from workbench.recipes.data.rows import Row
from workbench.recipes.data.summary import Summary, listed

_SUM = re.compile(
    r"\b((sub|grand)?tota(l|ls|le|al|ux)|sum|suma|summa|summe|somme|gesamt\w*|итого|合計|合计)\b",
    re.IGNORECASE,
)
_STATISTICS: dict[str, Callable[..., Any]] = {
    "average|avg|mean|mittelwert|moyenne": np.mean,
    "median": np.median,
    "min|minimum": np.min,
    "max|maximum": np.max,
    r"sd|std?\.? ?(dev)?|standard deviation": partial(np.std, ddof=1),
    "count": lambda block, axis: np.full(block.shape[1], len(block)),
}
_CLOSING = 10  # The last rows, where any statistic may stand.
_WHY = "totals or statistics of other rows"


def without_partial_totals(rows: list[Row], summary: Summary) -> list[Row]:
    """Drop closing rows such as "Total,,,123", whose gaps would be refused as missing values."""
    first, start = rows[0], len(rows)
    while start > 1 and _is_named(rows[start - 1], first):
        start -= 1
    closing = rows[start:]
    if all(_statistic(_label(row)) is np.max for row in closing):  # Max may be a person.
        return rows
    short = [r for r in closing if r.numbers() < first.numbers() and r.filled() < first.filled()]
    summary.leave_out(_WHY, *short)
    return rows[:start] + [row for row in closing if row not in short]


def find_samples(path: Path, rows: list[Row], values: np.ndarray, summary: Summary) -> np.ndarray:
    """For each row, whether it is a sample. A label alone never decides: the numbers must agree."""
    values = values[:, ~np.isnan(values[0])]
    kept = np.ones(len(rows), bool)
    if not values.size:
        return kept
    labelled = [index for index, row in enumerate(rows) if _SUM.search(" ".join(row.cells))]
    for previous, index in zip([-1, *labelled], labelled, strict=False):  # Subtotals.
        kept[index] = not _is_computed(values[index], values[previous + 1 : index], np.sum)

    for index in range(max(len(rows) - _CLOSING, 1), len(rows)):
        above = values[:index][kept[:index]]
        if index in labelled[-_CLOSING:]:
            kept[index] &= not _is_computed(values[index], above, np.sum, np.mean)
        elif statistic := _closing_statistic(rows, index):
            share = 1 if kept[index - 1] else 0.5  # By itself it might agree by chance.
            kept[index] = not _is_computed(values[index], above, statistic, share=share)
    for index in (len(rows) - 1, 0):  # At either end, a total may have any label or none.
        others = values[kept & (np.arange(len(rows)) != index)]
        if index in labelled[:1]:
            kept[index] &= not _is_computed(values[index], others, np.sum)
        else:
            kept[index] &= not _is_plainly_the_sum(values[index], others)

    doubtful = [rows[index] for index in labelled if kept[index]]
    if doubtful == rows[-1:] and _SUM.fullmatch(_label(rows[-1]).rstrip(":")):
        raise wb.DataError(
            f"{path}: {rows[-1]} is labelled as a total, and is not the sum of the rows above. "
            "Remove it, or give it another label if it is a sample."
        )
    if doubtful:
        summary.note(f"Labelled as totals, but kept since they are no sums: {listed(doubtful)}.")
    if kept[-1] and _closing_statistic(rows, len(rows) - 1):
        summary.note(f"Labelled as a statistic, but kept as a sample: {rows[-1]}.")
    summary.leave_out(_WHY, *(rows[index] for index in np.flatnonzero(~kept)))
    return kept


def _label(row: Row) -> str:
    return next((cell for cell in row.cells if cell and not decimal_marks(cell)), "")


def _statistic(label: str) -> Callable[..., Any] | None:
    label = label.lower().rstrip(":.")
    return next((f for names, f in _STATISTICS.items() if re.fullmatch(names, label)), None)


def _closing_statistic(rows: list[Row], index: int) -> Callable[..., Any] | None:
    """What a row claims to be, unless samples follow it or share its label, as in a rating."""
    if not all(_is_named(row, rows[0]) for row in rows[index:]):
        return None
    label = _label(rows[index])
    return None if any(label in row.cells for row in rows[:index]) else _statistic(label)


def _is_named(row: Row, sample: Row) -> bool:
    """Whether a row is labelled as a total or a statistic, where a sample has no number."""
    return any(
        (_SUM.match(cell) or _statistic(cell)) and not decimal_marks(other)
        for cell, other in zip(row.cells, sample.cells, strict=False)
    )


def _is_computed(
    row: np.ndarray, block: np.ndarray, *statistics: Callable[..., Any], share: float = 0.5
) -> bool:
    """Whether that share of the columns agree. The others may be years, ratios or the like."""
    if len(block) < 2:
        return len(block) == 1 and bool((row == block[0]).all())
    slack = _rounding(row) * np.where(row % 1, 1 + np.sqrt(len(block)), 1) + 1e-4 * abs(row)
    agrees = [abs(statistic(block, axis=0) - row) <= slack for statistic in statistics]
    telling = block.any(axis=0)  # Zeros agree with anything.
    return bool(telling.any() and np.any(agrees, axis=0)[telling].mean() >= share)


def _is_plainly_the_sum(row: np.ndarray, block: np.ndarray) -> bool:
    """Whether every column agrees, and in two of them the row is too large to do so by chance."""
    if len(block) < 4:
        return False
    slack = _rounding(row) * np.where(row % 1, 1 + np.sqrt(len(block)), 1)
    is_large = abs(row) > 2 * abs(block).max(axis=0)
    return bool((abs(block.sum(axis=0) - row) <= slack).all() and is_large.sum() >= 2)


def _rounding(row: np.ndarray) -> np.ndarray:
    """Half a unit of each number's last decimal place."""
    places = [len(np.format_float_positional(number).partition(".")[2]) for number in row]
    return 0.5 * 10.0 ** -np.array(places) + 1e-9 * abs(row)
