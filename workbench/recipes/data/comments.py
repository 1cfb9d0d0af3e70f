"""Which of a table's rows that start with # are comments."""

import re
from collections import Counter
from pathlib import Path

import workbench as wb
from workbench.recipes.data.cells import decimal_marks
from workbench.recipes.data.rows import SAMPLE, Row
from workbench.recipes.data.summary import Summary

_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/A|##+$")
_CODE = re.compile(r"#([0-9]+[A-Za-z]?|[0-9A-Fa-f]{6})")  # A serial number or a colour.


def find_comments(path: Path, rows: list[Row], summary: Summary) -> dict[int, Row]:
    """By line, the rows that start with # and are not data with a label such as "#12"."""
    marked = [row for row in rows if row.cells[0].startswith("#")]
    if not marked:
        return {}
    others = [row for row in rows[:SAMPLE] if not row.cells[0].startswith("#") and row.numbers()]
    alike = others if len(others) > 1 else [row for row in marked[:SAMPLE] if row.numbers()]
    shapes = Counter((len(row.cells), row.numbers()) for row in alike)
    width, numbers = max(shapes, key=shapes.__getitem__, default=(0, 1))
    has_labels = 2 * sum(bool(decimal_marks(row.cells[0])) for row in others) <= len(others)

    def fits(row: Row) -> bool:
        return has_labels and len(row.cells) <= width and 2 * row.numbers() > numbers

    is_usual = sum(map(fits, marked[:SAMPLE])) > max(len(others), 1)
    forms = {_form(row.cells[0]) for row in others}
    comments = {}
    for row in marked:
        label = row.cells[0]
        if _SPREADSHEET_ERROR.match(label) and row.numbers():
            continue  # It is refused later, with its column.
        if not fits(row) or (label.partition(" ")[0].strip("#") == "" and not is_usual):
            comments[row.line] = row
        elif is_usual or _CODE.fullmatch(label):
            summary.note("Rows that start with # and fit the columns are data, not comments.")
        elif _form(label.lstrip("#")) in forms:  # A row like the others, commented out.
            comments[row.line] = row
        else:
            raise wb.DataError(
                f"{path}, line {row.line}: {label!r} may be a row's label or start a comment. "
                "Remove the # to use the row, or put a space after it to leave the row out."
            )
    return comments


def _form(label: str) -> str:
    """Such as "a 0-0" for "Lot 12-7"."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", label))
