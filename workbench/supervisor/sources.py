"""Keeps the user's code as the first worker read it, since it may be edited during a long run."""

import hashlib
import linecache
import os
from collections import Counter
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from workbench.engine.backend.source_lines import is_installed, is_library


class Sources:
    def __init__(self, job: Path) -> None:
        self._folder, self._process = job / "sources", os.getpid()
        self._folder.mkdir(exist_ok=True)
        self._reads = Counter[str]()  # The script may write a module and load it again.

    def install(self) -> None:
        original = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> Any:
            file = str(loader.path)
            is_users = not (is_installed(file) or is_library(file))
            if is_users and os.getpid() == self._process:
                text = self.read(file)
                if not os.path.exists(file) or text != Path(file).read_bytes():
                    return loader.source_to_code(text, file)
            return original(loader, name)

        SourceFileLoader.get_code = get_code  # type: ignore[assignment,method-assign]

    def read(self, file: str) -> bytes:
        self._reads[file] += 1
        copy = self._folder / f"{hashlib.sha256(os.fsencode(file)).hexdigest()}-{self._reads[file]}"
        if not copy.exists():
            text = Path(file).read_bytes()
            with suppress(OSError):
                copy.with_suffix(".partial").write_bytes(text)
                copy.with_suffix(".partial").rename(copy)
            return text
        text = copy.read_bytes()
        with suppress(SyntaxError, ValueError):  # Compiling it reports that.
            linecache.cache[file] = len(text), None, decode_source(text).splitlines(True), file
        return text
