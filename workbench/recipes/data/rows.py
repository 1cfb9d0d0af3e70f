"""A table's text as rows of cells, parsed by pandas."""

import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import workbench as wb
from workbench.recipes.data.cells import decimal_marks

MAX_CELLS = 2**28  # Lines times the widest of them, since pandas fills the others out.
SAMPLE = 1000  # Rows from which a table's shape is judged.

# Commas come late, since between semicolons or tabs they are decimal marks.
_DELIMITERS = ("\t", ";", "|", ",", " ")
_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "?"}
_QUOTED = re.compile(r'"[^"]*"')
_CELLS_AT_ONCE = 200_000


class Row(NamedTuple):
    """The cells from `line` to `last_line`, without the empty ones at the end."""

    line: int
    last_line: int
    cells: list[str]

    def filled(self) -> int:
        """How many cells hold anything."""
        return sum(map(bool, self.cells))

    def numbers(self) -> int:
        """How many cells are numeric."""
        return sum(map(is_numeric, self.cells))

    def __str__(self) -> str:
        text = " ".join(filter(None, self.cells))
        return f"line {self.line} ({text[:40]}{'...' * (len(text) > 40)})"


def is_numeric(cell: str) -> bool:
    """Missing values count too, so that a row of them is refused and not skipped as a title."""
    return cell.lower() in _MISSING or bool(decimal_marks(cell))


def find_delimiter(text: str) -> str:
    """The first delimiter that sets off numbers in most lines with a digit, outside quotes.

    pandas' own guess looks only at the first line, which may be a title.
    """
    lines = (_QUOTED.sub("0", line).strip() for line in io.StringIO(text))
    sample = list(islice((line for line in lines if re.search(r"\d", line)), 200))
    sample = [line for line in sample if not line.startswith("# ")] or sample
    common = []
    for delimiter in _DELIMITERS:
        # A tab or a space that follows another delimiter only aligns the columns.
        alone = re.compile(rf"[^,;|\s] *{delimiter}" if delimiter.isspace() else f"[{delimiter}]")
        if 2 * sum(bool(alone.search(line)) for line in sample) > len(sample):
            common.append(" " if delimiter == "," and _has_decimal_commas(sample) else delimiter)
    if common and not _gives_numbers(sample, common[0], 1):  # It is text, as in "Drama|War".
        common = [other for other in common if _gives_numbers(sample, other, 2)] or common
    return common[0] if common else ","


def _gives_numbers(lines: list[str], delimiter: str, least: int) -> bool:
    """Whether most lines have that many numbers among their cells."""
    counts = [sum(bool(decimal_marks(clean(c))) for c in line.split(delimiter)) for line in lines]
    return 2 * sum(count >= least for count in counts) > len(lines)


def _has_decimal_commas(lines: list[str]) -> bool:
    """Whether most lines are like "1,5 2,5": split at the commas, they leave "5 2" as a cell."""

    def fits(line: str) -> bool:
        words = line.split()
        numbers = [word for word in words if decimal_marks(word) and not word.endswith(",")]
        is_garbled = any(not decimal_marks(clean(cell)) for cell in line.split(","))
        return is_garbled and len(numbers) > 1 and "".join(numbers).count(",") == line.count(",")

    return 2 * sum(map(fits, lines)) > len(lines)


def split_rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    """The rows that hold anything."""
    text = _without_lone_quotes(text, delimiter)
    # pandas must be told the greatest width. A quoted cell may carry a row over several lines.
    joined = _QUOTED.sub("0", text).split("\n") if '"' in text else []
    width = 1 + max(
        len(line.split()) if delimiter == " " else line.count(delimiter)
        for line in [*text.split("\n"), *joined]
    )
    if (lines := text.count("\n") + 1) * width > MAX_CELLS:
        raise wb.DataError(
            f"{path} has {lines:,} lines of up to {width:,} cells, and the most is {MAX_CELLS:,} "
            "cells in all. Remove its longest lines."
        )
    line = 1
    try:
        for chunk in pd.read_csv(
            io.StringIO(text),
            sep=r"\s+" if delimiter == " " else delimiter,
            names=range(width),
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            chunksize=_CELLS_AT_ONCE // width + 1,
        ):
            for raw in chunk.to_numpy().tolist():
                last_line = line + "".join(raw).count("\n")
                cells = [clean(cell) for cell in raw]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield Row(line, last_line, cells)
                line = last_line + 1
    except pd.errors.ParserError as error:
        raise wb.DataError(
            f"{path} cannot be split into cells: {str(error).strip()}. Look for a quote that is "
            "never closed."
        ) from error


def _without_lone_quotes(text: str, delimiter: str) -> str:
    """Ditto marks would pair up as quotes, and make one cell of the rows between them."""
    lone = re.compile(f'(^|[{delimiter}]) *"(?= *([{delimiter}]|$))', re.MULTILINE)
    if not lone.search(text):
        return text
    lines = text.split("\n")
    mended = {
        n: lone.sub("\\1\N{DITTO MARK}", line) for n, line in enumerate(lines) if lone.search(line)
    }

    def shape(line: str) -> tuple[int, int]:
        cells = _QUOTED.sub("x", line).split(delimiter.strip(" ") or None)
        return len(cells), sum(bool(decimal_marks(clean(cell))) for cell in cells)

    plain = [shape(line) for n, line in enumerate(lines[:SAMPLE]) if n not in mended] or [(0, 0)]
    counts = Counter(numbers for _, numbers in plain if numbers)
    usual, widest = max(counts, key=counts.__getitem__, default=None), max(plain)[0]
    fits = {(width, usual) for width in range(widest + 1)}
    dittos = {n: line for n, line in mended.items() if shape(line) in fits}
    # A real quote that stands alone has its other half on a line that is no whole row.
    half = re.compile(f'(^|[{delimiter}])"|"([{delimiter}]|$)')
    halves = sum(
        line.count('"') % 2 and bool(half.search(line))
        for n, line in enumerate(lines)
        if n not in dittos
    )
    if len(dittos) <= halves:
        return text
    return "\n".join(dittos.get(n, line) for n, line in enumerate(lines))


def clean(cell: str) -> str:
    """A cell without stray spaces, invisible characters or typographic forms."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
        cell = re.sub("[\u200b\u200e\u200f\ufeff]", "", cell).replace("\u2019", "'")
    return " ".join(cell.split())
