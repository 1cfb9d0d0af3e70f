"""A table of any size as text that a terminal can hold."""

from collections.abc import Mapping, Sequence

from workbench.records.rows import text_table

_MOST_ACROSS = 4
_WIDEST_CELL = 40
_WIDEST_LINE = 120


def shortened(text: str, width: int) -> str:
    """One line of at most `width` letters. The middle goes, as names often differ at the end."""
    text = " ".join(text.split())
    tail = (width - 1) // 2
    return text if len(text) <= width else f"{text[: width - 1 - tail]}…{text[-tail:]}"


def runs_table(labels: Sequence[str], columns: Mapping[str, Sequence[str]]) -> str:
    """A few runs side by side, or many with a row each and the columns in blocks."""
    labels = [shortened(label, _WIDEST_CELL) for label in labels]
    if len(labels) <= _MOST_ACROSS:
        return _across(labels, columns)
    first = ["run", *labels]
    blocks: list[list[list[str]]] = []
    room = 0
    for name, cells in columns.items():
        column = [shortened(cell, _WIDEST_CELL) for cell in (name, *cells)]
        width = max(map(len, column)) + 2
        if width > room:
            blocks.append([first])
            room = _WIDEST_LINE - max(map(len, first))
        blocks[-1].append(column)
        room -= width
    grids = (list(zip(*block, strict=True)) for block in blocks)
    return "\n\n".join(text_table(header, rows) for header, *rows in grids)


def _across(labels: Sequence[str], columns: Mapping[str, Sequence[str]]) -> str:
    rows, below = [], []
    for name, cells in columns.items():
        if max(map(len, cells)) <= _WIDEST_CELL:
            rows.append([shortened(name, _WIDEST_CELL), *cells])
        else:
            below.append(f"{shortened(name, _WIDEST_CELL)}:")
            pairs = zip(labels, cells, strict=True)
            below += [f"    {label}: {shortened(cell, 300)}" for label, cell in pairs]
    return "\n".join([text_table(["run", *labels], rows), *below])
