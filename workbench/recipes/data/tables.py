"""Tables of numbers, from CSV files as people and spreadsheets save them."""

import codecs
import csv
import difflib
import io
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

import workbench as wb
from workbench.recipes.data.cells import BadCell, decimal_marks, parse_columns

MAX_BYTES = 256 * 2**20  # White Wine Quality takes 0.25 MB.

# Commas come late, since between semicolons or tabs they are decimal marks.
_DELIMITERS = ("\t", ";", "|", ",", " ")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "?"}


class _Row(NamedTuple):
    line: int
    cells: list[str]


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
        wanted = _clean(f"{target:g}" if isinstance(target, float) else str(target))
        matches = [i for i, name in enumerate(self.columns) if name == wanted] or [
            i for i, name in enumerate(self.columns) if name.casefold() == wanted.casefold()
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


def read_table(path: Path) -> Table:
    """Read a table of numbers.

    The encoding, delimiter, decimal mark and header are recognised. Titles, notes, blank rows,
    empty columns and an unnamed first column of row labels are left out.

    Raises:
        DataError: In a column of numbers, a cell is not one, or could be read in two ways.
    """
    text = _decode(path)
    delimiter = _find_delimiter(text)
    rows = _split(path, text, delimiter)
    header, rows = _find_body(path, rows)

    if delimiter == " " and all(len(row.cells) == len(header) + 1 for row in rows):
        header = header and ["", *header]  # R's write.table gives its row labels no heading.
    _check_widths(path, rows, header)

    width = max(len(header), *(len(row.cells) for row in rows))
    names = header + [""] * (width - len(header))
    columns = list(zip(*(row.cells + [""] * (width - len(row.cells)) for row in rows), strict=True))
    kept = [index for index in range(width) if names[index] or any(columns[index])]
    if header and not names[kept[0]]:
        kept = kept[1:]
    if len(kept) < 2:
        raise wb.DataError(f"{path} has one column. It needs at least one feature and a target.")

    names = [names[index] or f"column {number}" for number, index in enumerate(kept, 1)]
    cells = [columns[index] for index in kept]
    try:
        return Table(str(path), names, parse_columns(cells, comma_is_decimal=delimiter == ";"))
    except BadCell as bad:
        where = f"{path}, line {rows[bad.row].line}, {names[bad.column]}"
        raise wb.DataError(f"{where}: {bad}") from None


def _decode(path: Path) -> str:
    try:
        with path.open("rb") as file:
            too_large = path.stat().st_size > MAX_BYTES
            data = b"" if too_large else file.read(MAX_BYTES)
    except OSError as error:
        raise wb.DataError(f"{path} cannot be read: {error.strerror}.") from error
    if too_large:
        raise wb.DataError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB. Take a sample.")
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark))
    try:
        text = data.decode(next(marked, "utf-8-sig"))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # What Excel writes on Windows.
    if "\0" in text:
        raise wb.DataError(
            f"{path} is not a text file. If it is a workbook or an archive, save it as CSV (UTF-8)."
        )
    return text.rstrip("\x1a")


def _find_delimiter(text: str) -> str:
    """The first delimiter that most lines with a digit in them have, outside quotes."""
    lines = (re.sub(r'"[^"]*"', "0", line) for line in io.StringIO(text, newline=None))
    sample = list(islice((line.strip() for line in lines if re.search(r"\d", line)), 200))
    for delimiter in _DELIMITERS:
        # A tab or a space that follows another delimiter only aligns the columns.
        alone = re.compile(rf"[^,;|\s] *{delimiter}" if delimiter.isspace() else f"[{delimiter}]")
        if 2 * sum(bool(alone.search(line)) for line in sample) > len(sample):
            return delimiter
    return ","


def _clean(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
        cell = re.sub("[\u200b\u200e\u200f\ufeff]", "", cell).replace("\u2019", "'")
    return " ".join(cell.split())


def _split(path: Path, text: str, delimiter: str) -> list[_Row]:
    """The rows that hold anything, without their trailing empty cells."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for raw in reader:
            cells = [_clean(cell) for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(_Row(reader.line_num, cells))
    except csv.Error as error:
        raise wb.DataError(
            f"{path}, line {reader.line_num}: {error}. Look for a quote that is never closed."
        ) from error
    return rows


def _count_numbers(row: _Row) -> int:
    """Missing values count too, so that a row of them is refused and not skipped as a title."""
    return sum(cell.lower() in _MISSING or bool(decimal_marks(cell)) for cell in row.cells)


def _find_body(path: Path, rows: list[_Row]) -> tuple[list[str], list[_Row]]:
    """The header, which may be empty, and the rows of data under it."""
    widths = Counter(sum(map(bool, row.cells)) for row in rows[:1000] if _count_numbers(row))
    width = max(widths, key=lambda width: (widths[width], width), default=1)
    start = next((i for i, row in enumerate(rows) if 2 * _count_numbers(row) >= width), None)
    if start is None:
        raise wb.DataError(
            f"{path} has no rows that are mostly numbers. Give a CSV file of numeric columns."
        )
    if width > 2 and [cell for cell in rows[start].cells if cell] == list(map(str, range(width))):
        # pandas numbers the columns that have no names. Keep only the gap above row labels.
        labelled = len(rows[start].cells) > width
        header = [""] * labelled + [f"column {n + 1}" for n in range(width)]
        start += 1
    else:
        wide = (row.cells for row in rows[:start] if len(row.cells) >= max(width - 1, 2))
        header = max(wide, key=lambda cells: sum(map(bool, cells)), default=[])

    def is_note(row: _Row) -> bool:
        return sum(map(bool, row.cells)) == 1 and not _count_numbers(row)

    def is_comment(row: _Row) -> bool:  # Not a row that starts with a spreadsheet's #DIV/0!
        return row.cells[0].startswith("#") and not re.fullmatch("#[A-Z/0]+[!?]?", row.cells[0])

    body = [row for row in rows[start:] if row.cells != header and not is_comment(row)]
    while body and is_note(body[-1]):
        body.pop()
    if not body:
        raise wb.DataError(f"{path} has a header and no rows of data under it.")
    return header, body


def _check_widths(path: Path, rows: list[_Row], header: list[str]) -> None:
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
