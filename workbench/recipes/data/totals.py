"""Rows that a spreadsheet computed from the other rows, and that are therefore no samples.

A row is left out if its label and its numbers both say so, or if it is a sum that dwarfs every
sample. With less evidence it is kept, and the summary names it.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from workbench.recipes.data.cells import decimal_marks
from workbench.recipes.data.rows import Row
from workbench.recipes.data.summary import Summary, listed

_Statistic = Callable[..., Any]

_SUM = re.compile(
    r"\b((sub|grand)?tota(l|ls|le|al|ux)|sum|suma|summa|summe|somme|gesamt\w*|итого|合計|合计)\b",
    re.IGNORECASE,
)
_STATISTICS: dict[str, tuple[_Statistic, ...]] = {
    "all|overall": (np.sum, np.mean),
    "average|avg|mean|mittelwert|durchschnitt|moyenne|media|promedio": (np.mean,),
    "median|50%": (np.median,),
    "min|minimum": (np.min,),
    "max|maximum": (np.max,),
    "25%|q1": (partial(np.quantile, q=0.25),),
    "75%|q3": (partial(np.quantile, q=0.75),),
    r"sd|std?\.? ?(dev)?|standard deviation": (np.std, partial(np.std, ddof=1)),
    "var|variance": (np.var, partial(np.var, ddof=1)),
    "sem?": (lambda block, axis: np.std(block, axis, ddof=1) / np.sqrt(len(block)),),
    "count|n": (lambda block, axis: np.full(block.shape[1], len(block)),),
}
_CLOSING = 12  # The last rows, where any statistic may stand.
_WHY = "totals or statistics of other rows"


def without_partial_totals(rows: list[Row], summary: Summary) -> list[Row]:
    """Drop closing rows such as "Total,,,123", whose gaps would be refused as missing values."""
    first, start = rows[0], len(rows)
    while start > 1 and _is_named(rows[start - 1], first):
        start -= 1
    closing = rows[start:]
    if all(_label(row).lower() == "max" for row in closing):  # Max may be a person.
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
    labelled = [index for index, row in enumerate(rows) if _SUM.search(" ".join(row.cells))]
    kept[_subtotals(values, labelled)] = False
    doubtful = set(labelled)
    for index in [*range(max(len(rows) - _CLOSING, 1), len(rows)), 0]:  # A total may stand first.
        others = values[:index][kept[:index]] if index else values[1:][kept[1:]]
        row, label = values[index], _own_label(rows, index, kept)
        follows_one = index > 0 and not kept[index - 1] and index - 1 not in labelled[:-1]
        is_last = index == len(rows) - 1
        is_mean = is_last and (row % 1).any() and _agrees(row, others, np.mean).all()
        if _is_computed(row, others, label) or _is_plain_sum(row, others):
            kept[index] = False
        elif _statistics(label) or follows_one or is_mean:
            doubtful.add(index)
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


def _subtotals(values: np.ndarray, labelled: list[int]) -> list[int]:
    """The labelled rows that sum the rows since the last such label, and not by chance."""
    sums = [
        index
        for previous, index in zip([-1, *labelled], labelled, strict=False)
        if _agrees(values[index], values[previous + 1 : index], np.sum).mean() >= 0.5
    ]
    # Small numbers add up by chance, but only now and then, and to what other rows hold too.
    share = len(sums) / max(len(labelled) - 1, 1)  # The last may be the grand total.
    others = np.delete(values, sums + labelled[-1:], axis=0)
    stands_out = (abs(values[sums]) > abs(others).max(axis=0, initial=0)).any()
    return sums if (share >= 0.8 and len(sums) > 3) or (share >= 0.5 and stands_out) else []


def _is_computed(row: np.ndarray, others: np.ndarray, label: str) -> bool:
    """Whether half of the columns are what the label says. The rest may be years or ratios."""
    if len(others) < 2 or not (statistics := _statistics(label)):
        return False
    agrees = _agrees(row, others, *statistics)
    if _SUM.fullmatch(label):  # It may also count rows that have since been removed.
        agrees |= _dwarfs(row, others)
    is_new = not (others == row).any(axis=0).all()  # A sample's own values may agree by chance.
    return bool(agrees.all() or (agrees.mean() >= 0.5 and is_new))


def _is_plain_sum(row: np.ndarray, others: np.ndarray) -> bool:
    """Whether a row is a sum whatever its label: no sample could agree so well by chance."""
    if len(others) < 4:
        return False
    sums = _agrees(row, others, np.sum)
    return bool(sums.mean() > 0.5 and (sums & _dwarfs(row, others)).sum() > 1)


def _dwarfs(row: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.asarray(abs(row) > 2 * abs(others).max(axis=0))


def _agrees(row: np.ndarray, block: np.ndarray, *statistics: _Statistic) -> np.ndarray:
    """For each column, whether the row holds one of these statistics, as far as it was rounded."""
    if not len(block):
        return np.zeros(len(row), bool)
    places = [len(np.format_float_positional(number).partition(".")[2]) for number in row]
    rounding = 0.5 * 10.0 ** -np.array(places) + 1e-4 * abs(row)
    # The errors of a sum's rounded terms add up too.
    slack = {np.sum: rounding * np.where(row % 1, 1 + np.sqrt(len(block)), 1)}
    agrees = [abs(f(block, axis=0) - row) <= slack.get(f, rounding) for f in statistics]
    return np.asarray(np.any(agrees, axis=0))


def _label(row: Row) -> str:
    return next((cell for cell in row.cells if cell and not decimal_marks(cell)), "")


def _own_label(rows: list[Row], index: int, kept: np.ndarray) -> str:
    """The row's label, unless a sample shares it, as samples do a rating such as "average"."""
    label, pairs = _label(rows[index]), zip(rows, kept, strict=True)
    is_shared = any(label in row.cells for row, keep in pairs if keep and row is not rows[index])
    return "" if is_shared else label.rstrip(":.")


def _statistics(label: str) -> tuple[_Statistic, ...]:
    if _SUM.search(label):
        return np.sum, np.mean
    label = label.lower().rstrip(":.")
    return next((found for names, found in _STATISTICS.items() if re.fullmatch(names, label)), ())


def _is_named(row: Row, sample: Row) -> bool:
    """Whether a row is labelled as a total or a statistic, where a sample has no number."""
    return any(
        (_SUM.match(cell) or (_statistics(cell) and not _SUM.search(cell)))
        and not decimal_marks(other)
        for cell, other in zip(row.cells, sample.cells, strict=False)
    )
