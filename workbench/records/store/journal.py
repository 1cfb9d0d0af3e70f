"""A JSON Lines file that grows by appending, and is now and then written anew."""

import json
import secrets
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from workbench.records.store.curves import BAD_LINE
from workbench.records.store.files import replace_file


class JournalWriter:
    """Writes one journal. Its first line is new at each rewriting, which tells readers of it."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.appends = 0
        self._bytes: int | None = None

    @property
    def has_begun(self) -> bool:
        return self._bytes is not None

    def rewrite(self, folder: Path, lines: Iterable[str]) -> None:
        path, self._bytes = folder / self.file, None
        first = json.dumps({"writing": secrets.token_hex(8)})
        replace_file(path, (f"{line}\n" for line in (first, *lines)), durable=True)
        self._bytes, self.appends = path.stat().st_size, 0

    def append(self, folder: Path, lines: Iterable[str]) -> None:
        assert self._bytes is not None
        text = "".join(f"{line}\n" for line in lines).encode()
        with (folder / self.file).open("r+b") as file:
            file.seek(self._bytes)  # Over any half line that a full disk left.
            file.write(text)
            file.truncate()
        self._bytes += len(text)
        self.appends += 1


class JournalReader:
    """Gives `take` each whole line that it has not seen, after `clear` if the file is a new one."""

    def __init__(self, path: Path, clear: Callable[[], object], take: Callable[[Any], object]):
        self.path, self._clear, self._take = path, clear, take
        self._first, self._offset = b"", 0

    def read(self) -> None:
        damaged = 0
        with self.path.open("rb") as file:
            if (first := file.readline()) != self._first:
                self._first, self._offset = first, 0
                self._clear()
            file.seek(self._offset)
            for line in file:
                try:
                    if line.strip() and "writing" not in (content := json.loads(line)):
                        self._take(content)
                except (*BAD_LINE, RecursionError):
                    if not line.endswith(b"\n"):  # It is being written, or was cut off by a crash.
                        break
                    damaged += 1
                self._offset += len(line)
        if damaged:
            warnings.warn(
                f"{self.path} has {damaged} damaged lines. What they held is missing from the "
                "run; restore the file from a copy to get it back.",
                RuntimeWarning,
                stacklevel=2,
            )
