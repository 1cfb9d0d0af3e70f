"""Has `faulthandler` write the Python stack into each live run's folder if the process crashes."""

import faulthandler
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from workbench.records.store.stack import FILE


class _LastWords:
    """The handler takes one file, so the runs of a process have links to the same one."""

    def __init__(self) -> None:
        self._paths: list[Path] = []
        self._file: TextIO | None = None
        self._was_enabled = False

    def add(self, folder: Path) -> None:
        path = folder / FILE
        with suppress(OSError):
            path.unlink(missing_ok=True)
            if self._paths:
                os.link(self._paths[0], path)
            else:
                self._file, self._was_enabled = path.open("w"), faulthandler.is_enabled()
                faulthandler.enable(self._file)
            self._paths.append(path)

    def remove(self, folder: Path) -> None:
        if (path := folder / FILE) not in self._paths:
            return
        self._paths.remove(path)
        with suppress(OSError):
            path.unlink()
        if self._file and not self._paths:
            faulthandler.disable()
            if self._was_enabled and sys.__stderr__:
                faulthandler.enable(sys.__stderr__)
            self._file.close()


last_words = _LastWords()
