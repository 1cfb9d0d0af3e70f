"""The files in a user's folder."""

import os
from collections.abc import Iterator
from pathlib import Path

import workbench as wb

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "icon\r"}


def visible_files(folder: Path, depth: int) -> Iterator[Path]:
    """Files in order of their paths, without those that an operating system leaves about.

    `depth` 1 is the folder's own. A folder that is empty, deeper or closed stands for its files.
    """
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise wb.DataError(f"Cannot read {folder}: {error.strerror}. Give another.") from error
    for name in names:
        path = folder / name
        if name.startswith(".") or name.lower() in _CLUTTER:
            continue
        is_open = depth > 1 and path.is_dir() and os.access(path, os.R_OK | os.X_OK)
        yield from (is_open and list(visible_files(path, depth - 1))) or [path]
