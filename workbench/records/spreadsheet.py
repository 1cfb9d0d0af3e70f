"""A data frame whose texts never become formulas in a spreadsheet. Importing this needs pandas."""

import re
from typing import Any

import pandas

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


class GuardedFrame(pandas.DataFrame):
    """Holds its texts unchanged, and writes an apostrophe before each that looks like a formula."""

    @property
    def _constructor(self) -> type["GuardedFrame"]:
        return GuardedFrame

    def to_csv(self, *arguments: Any, **options: Any) -> Any:
        return _as_text(self).to_csv(*arguments, **options)

    def to_excel(self, *arguments: Any, **options: Any) -> Any:
        return _as_text(self).to_excel(*arguments, **options)

    def to_clipboard(self, *arguments: Any, **options: Any) -> Any:
        return _as_text(self).to_clipboard(*arguments, **options)


def guarded(frame: pandas.DataFrame) -> pandas.DataFrame:
    """`frame` itself, unless a text in it looks like a formula."""
    cells = (*frame.index, *frame.columns, *frame.to_numpy(object).flat)
    return GuardedFrame(frame) if any(map(_is_formula, cells)) else frame


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and bool(_FORMULA.match(cell))


def _as_text(frame: pandas.DataFrame) -> pandas.DataFrame:
    def text(cell: object) -> object:
        return f"'{cell}" if _is_formula(cell) else cell

    return pandas.DataFrame(frame).map(text).rename(index=text, columns=text)
