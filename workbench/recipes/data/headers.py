"""Which of a table's rows is its header, which are its data, and which are neither."""

import re
from collections import Counter
from pathlib import Path

import numpy as np

import workbench as wb
from workbench.recipes.data.cells import decimal_marks, rough_numbers
from workbench.recipes.data.rows import Row
from workbench.recipes.data.summary import Summary, listed

_SAMPLE = 1000  # Rows from which the table's shape is judged.
_YEARS = np.arange(1800, 2101)
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/A|##+$")
_CODE = re.compile(r"#([0-9]+[A-Za-z]?|[0-9A-Fa-f]{6})")  # A serial number or a colour.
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
        raise wb.DataError(
            f"{path} has no rows of numbers. Give a CSV file with columns of plain numbers, "
            "without units or signs such as % and $."
        )
    while start and _is_like(plain[start - 1], plain[start]):
        start -= 1
    body = plain[start:]
    above = [row for row in rows[: start + len(comments)] if row.line < body[0].line]
    source, header = _names_above(above, body[:_SAMPLE], width, delimiter, summary)
    is_whole = sum(map(bool, header)) + (header[:1] == [""]) >= width
    if names := _numbers_as_names(path, body[:_SAMPLE], source if is_whole else None, summary):
        source, header = body.pop(0), names

    summary.leave_out("above the data", *(row for row in above if row is not source))
    first = source.line if source and source not in above else plain[start].line
    summary.leave_out("comments", *(row for line, row in comments.items() if line > first))
    if source:
        summary.leave_out("the header again", *(row for row in body if row.cells == source.cells))
        body = [row for row in body if row.cells != source.cells]
    end = _end_of_data(body)
    summary.leave_out("notes under the data", *body[end:])
    if not end:
        raise wb.DataError(f"{path} has a header and no rows of data under it.")
    summary.note(
        f"The header is {source}." if source else f"There is no header: {body[0]} is read as data."
    )
    return header, body[:end]


def _is_like(row: Row, sample: Row) -> bool:
    """Whether a row has numbers where a sample has them, but for gaps."""
    places = [index for index, cell in enumerate(sample.cells) if decimal_marks(cell)]
    cells = [row.cells[index] for index in places if index < len(row.cells)]
    is_numeric = all(decimal_marks(cell) for cell in cells if cell)
    return len(cells) == len(places) and any(cells) and is_numeric and row.filled() > 1


def _end_of_data(body: list[Row]) -> int:
    """Where the notes begin: lone texts, or short lines of text that a blank line sets off."""
    end = len(body)
    is_spaced = len(body) < 3 or body[1].line > body[0].last_line + 1
    for index in range(len(body) - 1, -1, -1):
        row = body[index]
        is_lone = row.filled() == 1 and not row.numbers()
        if not is_lone and (len(row.cells) >= len(body[0].cells) or decimal_marks(row.cells[0])):
            break
        is_set_off = not is_spaced and row.line > body[index - 1].last_line + 1
        if (is_lone and end == index + 1) or (is_set_off and not _is_like(row, body[0])):
            end = index
    return end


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


def _names_above(
    above: list[Row], body: list[Row], width: int, delimiter: str, summary: Summary
) -> tuple[Row | None, list[str]]:
    """The row that names the most columns. Of equals the first, unless a sentence could fit too."""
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
            is_setting = is_comment and all("=" in name for name in names)
            is_split = not is_comment or (delimiter != " " and len(row.cells) == usual)
            fit = size, not is_comment, -row.numbers(), not is_setting
            candidates.append(((*fit, is_split, -row.line if is_split else row.line), row, names))
    if not candidates:
        return None, []
    best, source, names = max(candidates, key=lambda found: found[0])
    rivals = [row for rank, row, _ in candidates if rank[:2] == best[:2] and row is not source]
    if rivals and source.cells[0].startswith(("#", "%")):
        summary.note(
            f"The names could also be in {listed(rivals)}. If they are, remove line {source.line}."
        )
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
    numbers = rough_numbers(first.cells)
    is_number = np.isfinite(numbers)
    numbers = numbers[is_number]
    if not rest or len(numbers) < 2:
        return []
    width = len(first.cells)
    below = np.array([rough_numbers([*row.cells, *[""] * width][:width]) for row in rest])
    heads_numbers = np.isfinite(below[:, ~is_number]).any()  # A word or a gap, above numbers.
    below = below[:, is_number]
    kind = _sequence(first)
    if kind and 4 * sum(_sequence(row) == kind for row in rest) > len(rest):
        kind = None
    is_regular = len(numbers) > 2 and np.allclose(np.diff(numbers, 2), 0, atol=1e-6)
    is_outside = _is_outside(numbers, below, margin=0).all()
    is_far = len(rest) > 4 and _is_outside(numbers, below, margin=1).all()
    is_ordered = abs(np.sign(np.diff(numbers)).sum()) == len(numbers) - 1

    if header:
        if kind == "years" and is_regular and is_outside:
            raise wb.DataError(
                f"{path}: both {header} and {first} look like its header. Remove one of them."
            )
        if (kind == "years" and is_outside) or (is_far and is_ordered and len(numbers) > 2):
            summary.note(f"If {first} is a second header, remove it: it is read as data.")
        return []

    is_whole = len(rest) > 4 and not re.search("[.,]", "".join(first.cells))
    is_apart = is_far or (is_whole and ((below % 1 > 0).mean(axis=0) > 0.7).all())
    is_counted = [cell for cell in first.cells if cell] == list(map(str, range(first.filled())))
    is_sample = _starts_a_series(numbers, below) or np.isin(below, _YEARS).all(axis=0).any()
    if kind and is_counted:  # pandas numbers the columns that have no names.
        is_header = is_regular or heads_numbers
    elif kind == "years":
        is_header = heads_numbers or is_regular or is_far or (is_outside and not is_sample)
    elif kind == "steps" and (heads_numbers or (is_outside and len(numbers) > 4)):
        is_header = True
    else:
        is_series = is_ordered or numbers[:3].tolist() == [0, 1, 2]
        is_long = len(numbers) + is_far + heads_numbers > 3
        is_header = is_apart and is_series and is_long and not _starts_a_series(numbers, below)

    if is_header:
        if not heads_numbers:
            summary.note(f"If {first} is a row of data, add a header above it.")
        return [c and f"column {int(c) + 1}" for c in first.cells] if is_counted else first.cells
    if kind == "years" and (np.diff(numbers) > 0).all() and not is_sample:
        raise wb.DataError(
            f"{path}: {first} may be a header of years or a row of data. Put a letter before each "
            "name, as in y2020, or add a header above it."
        )
    if kind or is_apart or (is_ordered and len(numbers) > 3):
        summary.note(f"If {first} is a header, put a letter before each name.")
    return []


def _is_outside(numbers: np.ndarray, below: np.ndarray, margin: float) -> np.ndarray:
    """Whether each number misses its column's range by more than `margin` times that range."""
    low, high = np.fmin.reduce(below), np.fmax.reduce(below)
    return np.asarray(np.maximum(low - numbers, numbers - high) > margin * (high - low))


def _starts_a_series(numbers: np.ndarray, below: np.ndarray) -> bool:
    """Whether a column, such as the time, goes on from the first row in even steps."""
    steps = np.diff([numbers, *below[:4]], axis=0)
    is_even = np.isclose(steps, steps[0], rtol=0.1, atol=0).all(axis=0) & (steps[0] != 0)
    return len(steps) > 2 and bool(is_even.any())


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
