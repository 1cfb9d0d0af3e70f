"""The files in a user's folder."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import workbench as wb

PICTURE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".heic", ".heif", ".hif", ".avif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm"),
}
# What may follow the name of a part, as in trainset or TestImages.
PART_ENDINGS = "set|data|dataset|images?|imgs?|pictures|pics|photos"

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "icon\r", "@eadir"}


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


def spaced(name: str) -> str:
    """A name with the words of camel case set apart: `Train Images` for `TrainImages`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
