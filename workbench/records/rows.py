"""A table of immutable rows that prints as text, shows as a panel and converts to pandas."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar, overload

from workbench.display import HasPanel, data_frame

Row = TypeVar("Row")


class Rows(HasPanel, Sequence[Row], Generic[Row]):
    """A sequence of dataclass rows.

    Args:
        row_type: The dataclass, which gives the columns even when there is no row.
        rows: The rows.
        note: A line shown under the table, such as that the GPU is simulated.
    """

    def __init__(self, row_type: type[Row], rows: Iterable[Row] = (), note: str = "") -> None:
        self.columns = tuple(field.name for field in dataclasses.fields(row_type))  # type: ignore[arg-type]
        self.note = note
        self._rows = tuple(rows)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> "Rows[Row]": ...
    def __getitem__(self, index: int | slice) -> "Row | Rows[Row]":
        if isinstance(index, slice):
            part = copy.copy(self)
            part._rows = self._rows[index]
            return part
        return self._rows[index]

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rows | list | tuple) and self._rows == tuple(other)

    def to_pandas(self) -> Any:
        """The rows as a `pandas.DataFrame`."""
        frame = data_frame({name: [getattr(row, name) for row in self] for name in self.columns})
        frame.attrs["note"] = self.note
        return frame

    def cells(self) -> list[list[str]]:
        """Each row as short texts."""
        return [[cell_text(getattr(row, name)) for name in self.columns] for row in self]

    def __repr__(self) -> str:
        cells = self.cells()
        table = text_table(self.columns, cells) if cells else "(no rows)"
        return f"{table}\n{self.note}" if self.note else table


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def cell_text(value: object) -> str:
    """A value as one short line of a table."""
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.4g}"
    return " ".join(str(value).split())


def text_table(header: Sequence[str], cells: Sequence[Sequence[str]]) -> str:
    """Aligned columns. Columns of sentences go under their row, to keep the lines readable."""
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    narrow = [index for index, width in enumerate(widths) if width <= 60]
    wide = [index for index, width in enumerate(widths) if width > 60]

    def aligned(row: Sequence[str]) -> str:
        return "  ".join(row[index].ljust(widths[index]) for index in narrow).rstrip()

    lines = [aligned(header)]
    for row in cells:
        lines.append(aligned(row))
        lines += [f"    {header[index]}: {row[index]}" for index in wide if row[index]]
    return "\n".join(lines)
