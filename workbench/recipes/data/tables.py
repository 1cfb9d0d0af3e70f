"""Tables of numbers, from CSV files as people and spreadsheets save them."""

import difflib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import workbench as wb
from workbench.recipes.data import totals
from workbench.recipes.data.cells import BadCell, decimal_marks, parse_columns, without_sign
from workbench.recipes.data.headers import find_body
from workbench.recipes.data.rows import Row, clean, find_delimiter, split_rows
from workbench.recipes.data.summary import Summary, listed
from workbench.recipes.data.text import read_text

MAX_BYTES = 256 * 2**20  # White Wine Quality takes 0.25 MB.

_OLD_INDEX = re.compile(r"Unnamed: 0(\.\d+)*")


@dataclass(frozen=True)
class Table:
    """The numbers in a file, shaped (rows, columns). A column with no number in it is all NaN."""

    name: str
    columns: list[str]
    values: np.ndarray

    def column_index(self, target: str | float | None) -> int:
        """Find a column by its name, or by its number counted from 1. `None` is the last."""
        if target is None:
            return len(self.columns) - 1
        wanted = clean(f"{target:g}" if isinstance(target, float) else str(target))
        matches = [i for i, name in enumerate(self.columns) if name == wanted] or [
            i for i, name in enumerate(self.columns) if _loosely(name) == _loosely(wanted)
        ]
        if len(matches) == 1:
            return matches[0]
        if not matches and wanted.isdecimal() and 1 <= float(wanted) <= len(self.columns):
            return int(wanted) - 1
        nearest = [] if matches else difflib.get_close_matches(wanted, self.columns, n=1)
        raise wb.DataError(
            f"{self.name} has {len(matches) or 'no'} columns called {wanted!r}. "
            + (f"Did you mean {nearest[0]!r}? " if nearest else "")
            + f"Give a name from its header, or a number from 1 to {len(self.columns)}."
        )


def _loosely(name: str) -> str:
    return name.casefold().lstrip("# ")


def read_table(path: Path, *, max_features: int | None = None) -> Table:
    """Read a table of numbers, and say what was taken.

    The delimiter, decimal mark and header are recognised. Titles, notes, comments, totals, blank
    rows, empty columns and an unnamed first column of row labels are left out.

    Args:
        path: The file.
        max_features: With more columns of numbers than these and a target, it is refused early.

    Raises:
        DataError: In a column of numbers a cell is not one, or the file could be read in two ways.
    """
    summary = Summary(path)
    text = read_text(path, MAX_BYTES, summary)
    delimiter = find_delimiter(text)
    rows = []
    for row in split_rows(path, text, delimiter):
        rows.append(row)
        # The tenth row is past most headers. One number more may be the row's label.
        if max_features and len(rows) == 10 and row.numbers() > max_features + 2:
            raise wb.DataError(
                f"{path} has {row.numbers():,} numbers in line {row.line}, and this model takes 1 "
                f"to {max_features} features and a target. Remove some columns."
            )
    header, rows = find_body(path, rows, delimiter, summary)
    if header:
        header = _fit_header(header, rows, text, delimiter, summary)
    _check_widths(path, rows, header)
    rows = totals.without_partial_totals(rows, summary)

    names, cells = _columns(path, header, rows, summary)
    try:
        values = parse_columns(cells, delimiter, summary)
    except BadCell as bad:
        where = f"{path}, line {rows[bad.row].line}, {names[bad.column]}"
        is_short = bad.row == len(rows) - 1 and len(rows[-1].cells) < len(rows[0].cells)
        hint = " This last line is short. If it is a note, start it with # and a space."
        raise wb.DataError(f"{where}: {bad}{hint if is_short else ''}") from None
    values = values[totals.find_samples(rows, values, summary)]
    totals.note_total_column(names, values, summary)

    if long := [f"{row.line} to {row.last_line}" for row in rows if row.last_line > row.line]:
        summary.note(f"A quoted cell makes one row of lines {listed(long)}.")
    named = f": {listed(map(repr, names), 15)}" if header else ""
    summary.note(f"There are {len(names):,} columns{named}.")
    summary.show("row", len(values))
    return Table(str(path), names, values)


def _columns(
    path: Path, header: list[str], rows: list[Row], summary: Summary
) -> tuple[list[str], list[Sequence[str]]]:
    """The names and the cells of the columns that hold data."""
    width = max(len(header), *(len(row.cells) for row in rows))
    names = header + [""] * (width - len(header))
    columns = list(zip(*(row.cells + [""] * (width - len(row.cells)) for row in rows), strict=True))
    kept = [index for index in range(width) if names[index] or any(columns[index])]
    if header and not names[kept[0]]:
        summary.leave_out("the unnamed first column, as row labels", *columns[kept.pop(0)])
    while len(kept) > 2 and _OLD_INDEX.fullmatch(names[kept[0]]):
        summary.leave_out("row labels that pandas saved as a column", repr(names[kept.pop(0)]))
    if len(kept) < 2:
        raise wb.DataError(f"{path} has one column. It needs at least one feature and a target.")
    names = [names[index] or f"column {number}" for number, index in enumerate(kept, 1)]
    signs, cells = zip(*(without_sign(columns[index]) for index in kept), strict=True)
    if amounts := [f"{name!r} ({sign})" for name, sign in zip(names, signs, strict=True) if sign]:
        summary.note(f"Read as numbers without their sign: {listed(amounts)}.")
    return names, list(cells)


def _fit_header(
    header: list[str], rows: list[Row], text: str, delimiter: str, summary: Summary
) -> list[str]:
    """The names, placed so that one too many or too few does not shift the rest."""
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    if width == len(header) + 1 and header[0] and _has_row_labels(rows, text, delimiter):
        return ["", *header]  # R's write.table gives its row labels no heading.
    if width != len(header) and delimiter == " ":  # Between spaces no cell can be empty.
        summary.note(
            f"Its {len(header)} words do not fit rows of {width} cells, so the columns are "
            'numbered instead. If it is no title, put quotes around names such as "fixed acidity".'
        )
        return []
    return header


def _has_row_labels(rows: list[Row], text: str, delimiter: str) -> bool:
    """Whether the first cell is the one that the header has no name for."""
    labels = [row.cells[0] for row in rows]
    is_text = [not decimal_marks(cell) for cell in rows[0].cells]
    is_unique = len(set(labels)) == len(labels)
    is_label = is_unique and all(label.isdecimal() or not decimal_marks(label) for label in labels)
    if delimiter == " ":  # Leading text, such as a date and a time, may be split in two.
        return is_label or (is_text[0] and is_text == sorted(is_text, reverse=True))
    if re.search(f'^"{re.escape(labels[0])}"[{delimiter}]', text, re.MULTILINE):
        return is_label
    # Unquoted, the extra cell may come from a decimal comma, or lack its name by mistake.
    if delimiter == "," and not any(decimal_marks(c) == {"."} for r in rows for c in r.cells):
        return False
    return is_label and (is_text[0] or labels == [str(n + 1) for n in range(len(labels))])


def _check_widths(path: Path, rows: list[Row], header: list[str]) -> None:
    usual = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    for row in rows:
        if len(row.cells) > max(usual, len(header)):
            raise wb.DataError(
                f"{path}, line {row.line}: {len(row.cells)} cells, where most rows have {usual}. "
                "Every row needs the same columns."
            )
    if header and usual > len(header):
        raise wb.DataError(
            f"{path} has {len(header)} names in its header and {usual} cells in a row. Name every "
            "column; with decimal commas, separate the columns by semicolons."
        )
