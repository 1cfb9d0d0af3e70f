"""Which of a table's rows is its header, which are its data, and which are neither."""

import re
from collections import Counter
from pathlib import Path

import numpy as np

import workbench as wb
from workbench.recipes.data.cells import decimal_marks, rough_numbers
from workbench.recipes.data.rows import Row
from workbench.recipes.data.summary import Summary

_SAMPLE = 1000  # Rows from which the table's shape is judged.
_YEARS = np.arange(1800, 2101)
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/A|##+$")
_CODE = re.compile(r"#([0-9]\S*|[0-9A-Fa-f]{6}|[A-Z/0]+)")  # A serial number, a colour or the like.
_MARK = re.compile(r"^(?!# of )#+ ?")  # Not that of "# of rooms".


def find_body(
    path: Path, rows: list[Row], delimiter: str, summary: Summary
) -> tuple[list[str], list[Row]]:
    """The header, which may be empty, and the rows of data under it."""
    comments = _comments(path, rows, summary)
    plain = [row for row in rows if row.line not in comments]
    shapes = Counter((row.filled(), count) for row in plain[:_SAMPLE] if (count := row.numbers()))
    width, numbers = max(shapes, key=lambda shape: (shapes[shape], shape), default=(1, 1))

    def is_data(row: Row) -> bool:
        return 2 * row.numbers() >= width or (row.filled() >= width and row.numbers() >= numbers)

    start = next((index for index, row in enumerate(plain) if is_data(row)), None)
    if start is None:
        raise wb.DataError(f"{path} has no rows of numbers. Give a CSV file of numeric columns.")
    body = plain[start:]
    above = [row for row in rows[: start + len(comments)] if row.line < body[0].line]
    source, header = _names_above(above, body[:_SAMPLE], width, delimiter)
    is_whole = sum(map(bool, header)) + (header[:1] == [""]) >= width
    if names := _numbers_as_names(path, body[:_SAMPLE], source if is_whole else None, summary):
        source, header = body.pop(0), names

    summary.leave_out("above the data", *(row for row in above if row is not source))
    first = source.line if source and source not in above else plain[start].line
    summary.leave_out("comments", *(row for line, row in comments.items() if line > first))
    if source:
        summary.leave_out("the header again", *(row for row in body if row.cells == source.cells))
        body = [row for row in body if row.cells != source.cells]
    end = len(body)
    while end and body[end - 1].filled() == 1 and not body[end - 1].numbers():
        end -= 1
    summary.leave_out("notes under the data", *body[end:])
    if not end:
        raise wb.DataError(f"{path} has a header and no rows of data under it.")
    summary.note(
        f"The header is {source}." if source else f"There is no header: {body[0]} is read as data."
    )
    return header, body[:end]


def _comments(path: Path, rows: list[Row], summary: Summary) -> dict[int, Row]:
    """By line, the rows that start with # and are not data with a label such as "#12"."""
    marked = [row for row in rows if row.cells[0].startswith("#")]
    if not marked:
        return {}
    others = [row for row in rows[:_SAMPLE] if not row.cells[0].startswith("#") and row.numbers()]
    alike = others if len(others) > 1 else [row for row in marked[:_SAMPLE] if row.numbers()]
    shapes = Counter((len(row.cells), row.numbers()) for row in alike)
    width, numbers = max(shapes, key=shapes.__getitem__, default=(0, 1))
    has_labels = 2 * sum(bool(decimal_marks(row.cells[0])) for row in others) <= len(others)

    def fits(row: Row) -> bool:
        return has_labels and len(row.cells) <= width and 2 * row.numbers() > numbers

    is_usual = sum(map(fits, marked[:_SAMPLE])) > max(len(others), 1)
    comments = {}
    for row in marked:
        label = row.cells[0]
        if _SPREADSHEET_ERROR.match(label) and row.numbers():
            continue  # It is refused later, with its column.
        if not fits(row) or (label.partition(" ")[0].strip("#") == "" and not is_usual):
            comments[row.line] = row
        elif is_usual or _CODE.fullmatch(label):
            summary.note("Rows that start with # and fit the columns are data, not comments.")
        else:
            raise wb.DataError(
                f"{path}, line {row.line}: {label!r} may be a row's label or start a comment. "
                "Remove the # to use the row, or put a space after it to leave the row out."
            )
    return comments


def _names_above(
    above: list[Row], body: list[Row], width: int, delimiter: str
) -> tuple[Row | None, list[str]]:
    """The row that names the most columns. Of equals, the first plain row or the last comment."""
    usual = Counter(len(row.cells) for row in body).most_common(1)[0][0]
    candidates: list[tuple[tuple[float, ...], Row, list[str]]] = []
    for row in above:
        is_comment = row.cells[0].startswith(("#", "%"))
        names = _without_mark(row.cells, usual, body, delimiter) if is_comment else row.cells
        if row.cells[0].startswith("#") and delimiter == " " and len(names) != usual:
            continue  # A sentence.
        if len(names) >= max(width - 1, 2):
            named = sum(map(bool, names))
            # Between spaces a title has many cells, so the nearest number counts.
            size = -abs(2 * (named - usual) + 0.5) if delimiter == " " else named
            if not is_comment:  # Comments above a header are only comments.
                candidates = [found for found in candidates if found[1].cells[0][:1] != "#"]
            rank = size, not is_comment, -row.numbers(), is_comment * row.line
            candidates.append((rank, row, names))
    _, source, names = max(candidates, key=lambda found: found[0], default=(None, None, []))
    return source, names


def _without_mark(cells: list[str], width: int, body: list[Row], delimiter: str) -> list[str]:
    """The names in a header that was written as a comment, as by `numpy.savetxt`."""
    if cells[0] in ("#", "%"):
        is_count = all(row.cells[0].isdecimal() for row in body)
        if len(cells) == width and (delimiter != " " or is_count):
            return cells  # The mark is the name of a column.
        names = cells[1:]
    elif cells[0].startswith("#"):
        names = [_MARK.sub("", cells[0]), *cells[1:]]
    else:
        return cells
    # Such a header is typed by hand, and often with another delimiter than the data's.
    retyped = re.split(r" ?[,;] ?", " ".join(names))
    if delimiter == " " or len(names) == 1:
        for split in (retyped, " ".join(names).split()):
            if len(split) == width:
                return split
    return names


def _numbers_as_names(
    path: Path, body: list[Row], header: Row | None, summary: Summary
) -> list[str]:
    """The names in the first row, if it is a header of years, wavelengths or pandas' numbers."""
    first, rest = body[0], body[1:]
    kind = _sequence(first)
    if not kind or not rest or 4 * sum(_sequence(row) == kind for row in rest) > len(rest):
        return []
    width = len(first.cells)
    values = np.array([rough_numbers([*row.cells, *[""] * width][:width]) for row in body])
    low, high = np.fmin.reduce(values[1:]), np.fmax.reduce(values[1:])
    is_number = ~np.isnan(values[0])
    numbers = values[0, is_number]
    is_apart = ((values[0] < low) | (values[0] > high))[is_number].all()
    heads_numbers = (~is_number & ~np.isnan(low)).any()  # A word or a gap, above numbers.
    is_regular = len(numbers) > 2 and np.allclose(np.diff(numbers, 2), 0, atol=1e-6)

    if header:
        if kind == "years" and is_regular and is_apart:
            raise wb.DataError(
                f"{path}: both {header} and {first} look like its header. Remove one of them."
            )
        if kind == "years" and is_apart:
            summary.note(f"If {first} is a second header, remove it: it is read as data.")
        return []
    if [cell for cell in first.cells if cell] == list(map(str, range(first.filled()))):
        if is_regular or heads_numbers:  # pandas numbers the columns that have no names.
            return [cell and f"column {int(cell) + 1}" for cell in first.cells]
    elif (
        heads_numbers
        or (is_apart and (kind == "years" or len(numbers) > 4))
        or (kind == "years" and is_regular)
    ):
        return first.cells
    if kind == "years" and (np.diff(numbers) > 0).all():
        raise wb.DataError(
            f"{path}: {first} may be a header of years or a row of data. Put a letter before each "
            "name, as in y2020, or add a header above it."
        )
    summary.note(f"If {first} is a header, put a letter before each name.")
    return []


def _sequence(row: Row) -> str | None:
    """Whether a row's numbers are "years", even "steps", or neither."""
    numbers = rough_numbers(row.cells)
    numbers = numbers[np.isfinite(numbers)]
    steps = np.diff(numbers)
    if not steps.any():
        return None
    if np.isin(numbers, _YEARS).all():
        return "years"
    is_even = len(steps) > 1 and np.allclose(steps, steps[0], atol=0)
    return "steps" if is_even or numbers.tolist() == [0, 1] else None
