"""A run's samples: a file for each value, and a journal that lists them."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from workbench.records.media.content import FILE_PATTERN
from workbench.records.media.log import Entry, MediaLog
from workbench.records.store.journal import JournalReader, JournalWriter

FILE, FOLDER = "media.jsonl", "media"
_MOST_DEAD_LINES = 1_000


class MediaWriter:
    """Moves the samples' bytes from memory to the run's folder, and keeps its journal true."""

    def __init__(self, log: MediaLog) -> None:
        self.journal = JournalWriter(FILE)
        self._log = log
        self._files: set[str] | None = None  # Those in the folder.
        self._listed: set[int] = set()
        self._dead_lines = 0
        self._changes_listed = self._changes_tried = -1

    @property
    def has_new_files(self) -> bool:
        return self._log.changes != self._changes_tried

    def write(self, run: Path) -> None:
        if self._log.changes == self._changes_listed:
            return
        files = self._take_stock(run / FOLDER)
        self.write_files(run)
        self._list(run)
        for file in files - self._log.files.keys():  # Only now does no line name them.
            (run / FOLDER / file).unlink(missing_ok=True)
            files.remove(file)
        self._changes_listed = self._log.changes

    def write_files(self, run: Path) -> None:
        self._changes_tried = self._log.changes
        files = self._take_stock(run / FOLDER)
        for file, data in list(self._log.held.items()):
            (run / FOLDER).mkdir(exist_ok=True)  # A run that was deleted stays deleted.
            with _whole_or_absent(run / FOLDER / file) as path:
                path.write_bytes(data)
            files.add(file)
            self._log.release(file)

    def _take_stock(self, folder: Path) -> set[str]:
        """The folder's files. The first time, it gets those of the run that this goes on from."""
        if self._files is None:
            names = os.listdir(folder) if folder.is_dir() else []
            files = {name for name in names if re.match(FILE_PATTERN, name)}
            for file in self._log.files.keys() - files - self._log.held.keys():
                for source in (each / file for each in self._log.folders):
                    if source.is_file():
                        folder.mkdir(exist_ok=True)
                        _link_or_copy(source, folder / file)
                        files.add(file)
                        break
            self._files = files
        return self._files

    def _list(self, run: Path) -> None:
        entries = self._log.entries
        gone = sorted(self._listed - entries.keys())
        self._dead_lines += len(gone)
        if self.journal.has_begun and self._dead_lines <= _MOST_DEAD_LINES + len(entries):
            new = [_line(entries[id]) for id in sorted(entries.keys() - self._listed)]
            self.journal.append(run, [*new, json.dumps({"drop": gone})] if gone else new)
        elif entries or (run / FILE).exists():
            self.journal.rewrite(run, map(_line, entries.values()))
            self._dead_lines = 0
        self._listed = set(entries)


def _line(entry: Entry) -> str:
    return json.dumps(msgspec.to_builtins(entry), separators=(",", ":"))


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        with _whole_or_absent(target):
            shutil.copyfile(source, target)


@contextmanager
def _whole_or_absent(path: Path) -> Iterator[Path]:
    """Half a file would take the last room on a full disk."""
    path.unlink(missing_ok=True)  # It may be a link to another run's.
    try:
        yield path
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def media_reader(log: MediaLog, run: Path) -> JournalReader:
    def take(line: dict[str, Any]) -> None:
        if "drop" in line:
            log.drop(log.entries[id] for id in set(line["drop"]) if id in log.entries)
        elif (entry := msgspec.convert(line, Entry)).id not in log.entries:
            log.put(entry)

    log.folders.append(run / FOLDER)
    return JournalReader(run / FILE, lambda: log.drop(log.entries.values()), take)
