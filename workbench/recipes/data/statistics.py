"""The statistics that people put under a table, what they call them, and whether a row is one."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

_Statistic = Callable[..., Any]

SUM = re.compile(
    r"\b((sub|grand ?)?tota(l|ls|le|al|ux)|sum|suma|summa|summe|somme|gesamt\w*|ergebnis|итого"
    r"|合計|合计)\b",
    re.IGNORECASE,
)
MEAN = re.compile(
    r"\b(averages?|avg|means?|mittelwert|durchschnitt|moyenne|promedio)\b", re.IGNORECASE
)
_OTHERS: dict[str, tuple[_Statistic, ...]] = {
    "all|overall": (np.sum, np.mean),
    "median|50%": (np.median,),
    "min|minimum|lowest": (np.min,),
    "max|maximum|highest": (np.max,),
    "25%|q1": (partial(np.quantile, q=0.25),),
    "75%|q3": (partial(np.quantile, q=0.75),),
    r"s\.?d|(std?|standard)\.? ?(dev|deviation)?": (np.std, partial(np.std, ddof=1)),
    "var|variance": (np.var, partial(np.var, ddof=1)),
    "sem?": (lambda block, axis: np.std(block, axis, ddof=1) / np.sqrt(len(block)),),
    "count|n": (lambda block, axis: np.full(block.shape[1], len(block)),),
}


def statistics_called(label: str) -> tuple[_Statistic, ...]:
    """What a row with this label may hold. A row of totals often averages its rates."""
    if SUM.search(label):
        return np.sum, np.mean
    if MEAN.search(label):
        return (np.mean,)
    label = label.lower().rstrip(":.")
    return next((found for names, found in _OTHERS.items() if re.fullmatch(names, label)), ())


def is_plain_label(label: str) -> bool:
    """Whether a label names a sum or an average, and is hardly a sample's, as SD or Max may be."""
    return bool({np.mean, np.median}.intersection(statistics_called(label)))


def agrees(row: np.ndarray, block: np.ndarray, *statistics: _Statistic) -> np.ndarray:
    """For each column, whether the row holds one of these statistics, as far as it was rounded."""
    if not len(block):
        return np.zeros(len(row), bool)
    slack = rounding(row) + 1e-4 * abs(row)
    # The errors of a sum's rounded terms add up too.
    slacks = {np.sum: slack * np.where(row % 1, 1 + np.sqrt(len(block)), 1)}
    found = [abs(f(block, axis=0) - row) <= slacks.get(f, slack) for f in statistics]
    return np.asarray(np.any(found, axis=0))


def is_rare(row: np.ndarray, block: np.ndarray) -> np.ndarray:
    """For each column, whether few samples have the row's number. Ratings agree with anything."""
    return np.asarray((abs(block - row) < rounding(row)).sum(axis=0) < 0.1 * len(block))


def rounding(row: np.ndarray) -> np.ndarray:
    """Half a unit of each number's last decimal place."""
    places = [len(np.format_float_positional(number).partition(".")[2]) for number in row]
    return np.asarray(0.5 * 10.0 ** -np.array(places))
