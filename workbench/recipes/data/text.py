"""A user's text file as a string."""

import json
import re
from pathlib import Path

from bs4 import UnicodeDammit

import workbench as wb
from workbench.recipes.data.summary import Summary

# After a byte-order mark. Latin-1 takes any bytes, so the library never goes on to guess.
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]


def read_text(path: Path, max_bytes: int, summary: Summary) -> str:
    """The text, with every kind of line ending as a line feed.

    Other old code pages look like Windows-1252, so `summary` gets a sample for the user to judge.
    """
    try:
        if (size := path.stat().st_size) > max_bytes:
            raise wb.DataError(
                f"{path} holds {size:,} bytes, and the most is {max_bytes:,}. Give a part of it."
            )
        with path.open("rb") as file:
            data = file.read(size or max_bytes)  # A pipe has no size.
    except OSError as error:
        raise wb.DataError(f"Cannot read {path}: {error.strerror}. Give a text file.") from error
    if not data:
        return ""
    # As `json.loads` does, which knows UTF-16 and UTF-32 with no byte-order mark.
    decoded = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), *_ENCODINGS])
    text = decoded.unicode_markup or ""
    if "\0" in text:
        raise wb.DataError(
            f"{path} is not a text file: it holds zero bytes, as a workbook, an archive or damaged "
            "UTF-16 does. Save it as text in UTF-8."
        )
    if decoded.original_encoding in _ENCODINGS[1:] and (odd := re.search(r"[^\0-\x7f]", text)):
        sample = text[max(0, odd.start() - 15) : odd.end() + 15]
        summary.note(
            f"{path.name} is not UTF-8, and was read as {decoded.original_encoding}: {sample!r}. "
            "If that looks wrong, save it as UTF-8."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
