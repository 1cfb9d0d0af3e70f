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
    "var|variance": partial(np.var, ddof=1),
    "sem?": lambda block, axis: np.std(block, axis, ddof=1) / np.sqrt(len(block)),
    "count|n": lambda block, axis: np.full(block.shape[1], len(block)),
}
_ANY: list[Callable[..., Any]] = [
    *_STATISTICS.values(),
    np.sum,
    np.std,
    np.var,
    partial(np.quantile, q=0.25),
    partial(np.quantile, q=0.75),
]
_SURE, _SUSPECT = 1e-4, 1e-2  # Chances below which a row is left out, and below which it is named.
_CLOSING = 12  # The last rows, where any statistic may stand.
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
    kept[_subtotals(values, labelled)] = False
    _drop_closing(rows, values, kept)
    others = values[1:][kept[1:]]  # A total may also stand first.
    if labelled[:1] == [0] and _has_own_label(rows, 0, kept):
        kept[0] = not _is_computed(values[0], others, np.sum)
    else:
        kept[0] = _chance(values[0], others) > _SURE

    doubtful = [rows[index] for index in labelled if kept[index]]
    if doubtful == rows[-1:] and _SUM.fullmatch(_label(rows[-1]).rstrip(":")):
        raise wb.DataError(
            f"{path}: {rows[-1]} is labelled as a total, and is not the sum of the rows above. "
            "Remove it, or give it another label if it is a sample."
        )
    if doubtful:
        summary.note(f"Labelled as totals, but kept since they are no sums: {listed(doubtful)}.")
    if suspects := _suspects(rows, values, kept):
        summary.note(f"Kept as samples; remove them if they are statistics: {listed(suspects)}.")
    summary.leave_out(_WHY, *(rows[index] for index in np.flatnonzero(~kept)))
    return kept


def _subtotals(values: np.ndarray, labelled: list[int]) -> list[int]:
    """The labelled rows that sum the rows since the last such label, and not by chance."""
    sums = [
        index
        for previous, index in zip([-1, *labelled], labelled, strict=False)
        if _is_computed(values[index], values[previous + 1 : index], np.sum)
    ]
    # Small numbers add up by chance, but only now and then, and to what other rows hold too.
    share = len(sums) / max(len(labelled) - 1, 1)  # The last may be the grand total.
    others = np.delete(values, sums + labelled[-1:], axis=0)
    stands_out = (abs(values[sums]) > abs(others).max(axis=0, initial=0)).any()
    return sums if (share >= 0.8 and len(sums) > 3) or (share >= 0.5 and stands_out) else []


def _drop_closing(rows: list[Row], values: np.ndarray, kept: np.ndarray) -> None:
    """Clear `kept` for the last rows that are computed from the samples above them."""
    has_begun = False
    for index in range(max(len(rows) - _CLOSING, 1), len(rows)):
        row, above = values[index], values[:index][kept[:index]]
        is_sum, named = _SUM.search(" ".join(rows[index].cells)), _statistic(_label(rows[index]))
        if (is_sum or named) and not _has_own_label(rows, index, kept):
            is_sum = named = None
        if is_sum:
            is_new = not (above == row).any(axis=0).all()  # Samples' values may agree by chance.
            kept[index] &= not (is_new and _is_computed(row, above, np.sum, np.mean))
            continue
        is_closing = all(_is_named(later, rows[0]) for later in rows[index + 1 : index + 2])
        share = 1 if kept[index - 1] else 0.5  # By itself it might agree by chance.
        has_begun = (
            (has_begun and _is_any_statistic(row, above))
            or bool(named and is_closing and _is_computed(row, above, named, share=share))
            or (
                _chance(row, above) <= _SURE
                and bool(named or is_closing or _is_any_statistic(values[index + 1], above))
            )
        )
        kept[index] &= not has_begun


def _suspects(rows: list[Row], values: np.ndarray, kept: np.ndarray) -> list[Row]:
    """The closing samples that follow a statistic, are labelled as one, or look like one."""
    start = max(len(rows) - _CLOSING, 1)
    end = max((index for index in range(start, len(rows)) if not kept[index]), default=len(rows))
    return [
        rows[index]
        for index in range(start, len(rows))
        if kept[index]
        and (
            index > end
            or (_statistic(_label(rows[index])) and _has_own_label(rows, index, kept))
            or _chance(values[index], values[:index][kept[:index]])
            <= (_SUSPECT if index == len(rows) - 1 else _SURE)
        )
    ]


def _has_own_label(rows: list[Row], index: int, kept: np.ndarray) -> bool:
    """Whether no sample shares the row's label, as they do a rating such as "average"."""
    label = _label(rows[index])
    pairs = zip(rows, kept, strict=True)
    return not any(label in row.cells for row, keep in pairs if keep and row is not rows[index])


def _label(row: Row) -> str:
    return next((cell for cell in row.cells if cell and not decimal_marks(cell)), "")


def _statistic(label: str) -> Callable[..., Any] | None:
    label = label.lower().rstrip(":.")
    return next((f for names, f in _STATISTICS.items() if re.fullmatch(names, label)), None)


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


def _is_any_statistic(row: np.ndarray, block: np.ndarray) -> bool:
    return any(_is_computed(row, block, f, share=1) for f in _ANY)


def _chance(row: np.ndarray, block: np.ndarray) -> float:
    """Roughly how likely a sample is to agree this well with the block's sums and means."""
    if len(block) < 4:
        return 1
    slack = _rounding(row) * np.where(row % 1, 2, 1)
    sum_slack = _rounding(row) * np.where(row % 1, 1 + np.sqrt(len(block)), 1)
    is_sum = abs(block.sum(axis=0) - row) <= sum_slack
    agrees = is_sum | (abs(block.mean(axis=0) - row) <= slack)
    if agrees.sum() < 2:
        return 1
    is_large = abs(row) > 2 * abs(block).max(axis=0)
    near_mean = slack / np.maximum(block.std(axis=0), slack)
    chances = np.where(is_sum, np.where(is_large, 1e-3, 0.05), near_mean)
    chances = np.maximum(chances, (abs(block - row) <= slack).mean(axis=0))  # A common value.
    telling = chances[agrees & (chances < 0.1)]
    return float(telling.prod()) if len(telling) > max((~agrees).sum(), 1) else 1


def _rounding(row: np.ndarray) -> np.ndarray:
    """Half a unit of each number's last decimal place."""
    places = [len(np.format_float_positional(number).partition(".")[2]) for number in row]
    return 0.5 * 10.0 ** -np.array(places) + 1e-9 * abs(row)
