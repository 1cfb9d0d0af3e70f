"""The end of what a supervised run has printed, as a terminal would have left it."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.records.store.supervision import OUTPUT

MAX_BYTES, MAX_LINES, MAX_WIDTH = 2**18, 500, 1_000

# Colours and movements, titles and links, and then the short codes.
_ESCAPE = re.compile(
    r"\x1b(\[[0-?]*[ -/]*([@-~]|\Z)|\][^\x07\x1b\n]*(\x07|\x1b\\)?|[ -/]*[0-~]?)",
)
_ERASE = re.compile(r"\x1b\[[012]?K")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_MOVE = re.compile(r"(\r|\x08|\x1b\[[012]?K)")


class OutputTail:
    """Reads the file again only after it has changed."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / OUTPUT
        self._stamp: object = None
        self._state: dict[str, Any] | None = None

    def state(self) -> dict[str, Any] | None:
        """The "output" section, which is the same object until there is news."""
        # A folder from elsewhere may hold a link to any file, or a pipe that never ends.
        with suppress(OSError):
            facts = self._path.lstat()
            stamp = facts.st_ino, facts.st_mtime_ns, facts.st_size
            if stat.S_ISREG(facts.st_mode) and stamp != self._stamp:
                self._state, self._stamp = self._read(max(facts.st_size - MAX_BYTES, 0)), stamp
        return self._state

    def _read(self, start: int) -> dict[str, Any]:
        descriptor = os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            text = os.pread(descriptor, MAX_BYTES, start).decode(errors="replace")
        finally:
            os.close(descriptor)
        if start:  # The cut fell inside a line, or inside one drawing of a progress bar.
            text = re.split(r"[\r\n](?=[^\r\n])", text, maxsplit=1)[-1]
        lines = text.removesuffix("\n").split("\n")
        return {
            "text": "\n".join(map(_drawn, lines[-MAX_LINES:])),
            "is_cut": bool(start) or len(lines) > MAX_LINES,
            "file": str(self._path),
        }


def _drawn(line: str) -> str:
    """What stays of a line that has written over itself, as a progress bar does."""
    shown, column = "", 0
    for piece in _MOVE.split(line):
        if piece in ("\r", "\b"):
            column = 0 if piece == "\r" else max(column - 1, 0)
        elif _ERASE.fullmatch(piece):
            before = shown[:column] if piece[2] in "0K" else " " * column
            shown = before + (shown[column:] if piece[2] == "1" else "")
        elif text := _CONTROL.sub("", _ESCAPE.sub("", piece)):
            # What lies far beyond the width is never shown, and would make each write slow.
            shown = (shown[:column] + text + shown[column + len(text) :])[: MAX_WIDTH + 1]
            column += len(text)
    shown = shown.rstrip(" ")
    return shown if len(shown) <= MAX_WIDTH else f"{shown[:MAX_WIDTH]}…"
