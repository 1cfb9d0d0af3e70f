"""Which of a table's rows is its header, which are its data, and which are neither."""

import re
from collections import Counter
from pathlib import Path

import workbench as wb
from workbench.recipes.data.cells import decimal_marks
from workbench.recipes.data.comments import find_comments
from workbench.recipes.data.numeric_headers import is_header, names_in
from workbench.recipes.data.rows import SAMPLE, Row
from workbench.recipes.data.summary import Summary, listed

_MARK = re.compile(r"^(?!# of )#+ ?")  # Not that of "# of rooms".


def find_body(
    path: Path, rows: list[Row], delimiter: str, summary: Summary
) -> tuple[list[str], list[Row]]:
    """The header, which may be empty, and the rows of data under it."""
    comments = find_comments(path, rows, summary)
    plain = [row for row in rows if row.line not in comments]
    shapes = Counter((row.filled(), count) for row in plain[:SAMPLE] if (count := row.numbers()))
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
    source, header = _names_above(above, body[:SAMPLE], width, delimiter, summary)
    is_whole = sum(map(bool, header)) + (header[:1] == [""]) >= width
    if is_header(body[:SAMPLE], has_header=is_whole, summary=summary):
        if is_whole:
            summary.leave_out("a second header", body.pop(0))
        else:
            source = body.pop(0)
            header = names_in(source)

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
