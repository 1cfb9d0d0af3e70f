"""Numbers written as text, with a decimal point or a decimal comma."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from workbench.recipes.data.summary import Summary

_THOUSANDS = {".": ", '", ",": ". '"}  # By decimal mark.
_PLAIN = {mark: str.maketrans(mark, ".", groups) for mark, groups in _THOUSANDS.items()}
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(([0-9]+|[1-9][0-9]{{0,2}}([{groups}][0-9]{{3}})+)([{mark}][0-9]*)?|[{mark}][0-9]+)"
        r"([eE][-+]?[0-9]+)?"
    )
    for mark, groups in _THOUSANDS.items()
}
_SIGN = re.compile("[%$€£¥]")


class BadCell(ValueError):
    """A cell that cannot be read for certain."""

    def __init__(self, row: int, column: int, problem: str):
        super().__init__(problem)
        self.row, self.column = row, column


def decimal_marks(cell: str) -> set[str]:
    """The decimal marks under which a cell is a number: none, one, or both."""
    return {mark for mark, number in _NUMBER.items() if number.fullmatch(cell)}


def rough_numbers(cells: Sequence[str]) -> np.ndarray:
    """Each cell by itself, with a decimal point if that fits, and NaN if it is no number."""
    marks = [max(decimal_marks(cell), default=None) for cell in cells]
    pairs = zip(cells, marks, strict=True)
    return np.array([float(cell.translate(_PLAIN[m])) if m else np.nan for cell, m in pairs])


def without_sign(cells: Sequence[str]) -> tuple[str, Sequence[str]]:
    """The sign of a column of amounts such as 5.1% or $300, if any, and its cells without it."""
    signs = Counter(_SIGN.findall("".join(cells)))
    sign = max(signs, key=signs.__getitem__, default="")
    if 2 * signs[sign] <= len(cells):
        return "", cells
    bare = [re.sub(f"^([-+]?)[{sign}] ?| ?[{sign}]$", r"\1", cell) for cell in cells]
    marks = [decimal_marks(cell) for cell in bare]
    if 2 * sum(map(bool, marks)) <= len(cells):
        return "", cells
    if sign in "$£¥" and {","} not in marks:  # These currencies have a decimal point.
        bare = [cell.replace(",", "") for cell in bare]
    return sign, bare


def parse_columns(columns: Sequence[Sequence[str]], delimiter: str, summary: Summary) -> np.ndarray:
    """The cells as (rows, columns), with NaN throughout a column that holds no number.

    A cell such as `1.065` is read as the rest of its column shows, or else as the other columns
    do. With no such evidence a point is decimal, and a comma only between semicolons.
    """
    possible = [_possible_marks(cells, column) for column, cells in enumerate(columns)]
    proven = {mark for marks in possible if len(marks) == 1 for mark in marks}
    assumed = {".", ","} if delimiter == ";" else {"."}
    if not proven and delimiter in ";\t":  # Spreadsheets save these with either mark.
        proven = _judge_marks([c for c, m in zip(columns, possible, strict=True) if m], summary)

    values = np.full((len(columns[0]), len(columns)), np.nan)
    for column, (cells, marks) in enumerate(zip(columns, possible, strict=True)):
        if len(marks) == 2 and len(proven) == 1:
            marks = proven
        elif len(marks) == 2:
            marks = {"."}
            for row, cell in enumerate(cells):
                if present := {".", ","}.intersection(cell):
                    if proven or not present <= assumed:
                        raise BadCell(
                            row,
                            column,
                            f"the mark in {cell!r} may stand for decimals or thousands. Save the "
                            "file with decimal points and no thousands separators.",
                        )
                    marks, assumed = present, present
        for mark in marks:
            values[:, column] = [float(cell.translate(_PLAIN[mark])) for cell in cells]
    for row, column in np.argwhere(np.abs(values) > np.finfo(np.float32).max):
        raise BadCell(row, column, f"{columns[column][row][:40]!r} is too large for float32.")
    return values


def _judge_marks(columns: Sequence[Sequence[str]], summary: Summary) -> set[str]:
    """The decimal mark, if a column has 1.368 beside 456 and so shows the mark for thousands."""
    example = next((cell for cells in columns for cell in cells if re.search("[.,]", cell)), "")
    if not example:
        return set()
    mark = "." if "." in example else ","
    is_thousands = any(
        mark in "".join(cells) and any(re.fullmatch("-?[0-9]{3}", cell) for cell in cells)
        for cells in columns
    )
    summary.note(
        f"The mark in {example!r} may stand for decimals or thousands, and is read as "
        f"{'thousands' if is_thousands else 'decimals'}. If that is wrong, save the file with "
        "commas, decimal points and no thousands separators."
    )
    return {".", ","} - {mark} if is_thousands else set()


def _possible_marks(cells: Sequence[str], column: int) -> set[str]:
    """The decimal marks under which every cell is a number. None for a column of text."""
    if not any(map(decimal_marks, cells)):
        return set()
    marks = set(_NUMBER)
    for row, cell in enumerate(cells):
        if not (fitting := decimal_marks(cell)):
            problem = f"{cell[:40]!r} is not a number" if cell else "the cell is empty"
            raise BadCell(row, column, f"{problem}. Correct it, or remove its row or column.")
        if not (marks := marks & fitting):
            raise BadCell(row, column, f"{cell!r} has another decimal mark than the rows above.")
    return marks
