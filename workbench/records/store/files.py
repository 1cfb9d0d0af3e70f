"""Strict JSON, format versions, and files that are either whole or absent."""

import fcntl
import json
import os
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from workbench.errors import CheckpointError
from workbench.records.plain import plain
from workbench.records.run import Run

VERSIONS = {"run": 1, "checkpoint": 2, "supervisor": 1}
_FLOAT = "$float"


def as_path(value: object, name: str = "path") -> Path:
    """A user's path, made absolute so that it survives a change of directory."""
    if isinstance(value, Run):
        if value.path is None:
            raise CheckpointError(
                f"The run {value.name!r} was not stored. Give its trainer a runs_dir."
            )
        return value.path
    if not isinstance(value, str | os.PathLike) or not str(value) or "\0" in str(value):
        raise CheckpointError(
            f"{name}={reprlib.repr(value)} is not a path. Give a folder, such as `run.path`."
        )
    return Path(os.path.abspath(os.path.expanduser(value)))


def to_json(content: Any) -> str:
    """JSON has no NaN or infinity, so they are written as `{"$float": "NaN"}` and the like."""
    return json.dumps(plain(content, lambda name: {_FLOAT: name}), indent=1) + "\n"


def read_json(path: Path) -> Any:
    return json.loads(
        path.read_bytes(),
        object_hook=lambda item: float(item[_FLOAT]) if item.keys() == {_FLOAT} else item,
    )


class Damaged(CheckpointError):
    """A file is missing or unreadable, so an earlier checkpoint may serve instead."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a broken file causes into an error that names it."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as problem:
        cause = getattr(problem, "strerror", None) or f"{type(problem).__name__}: {problem}"
        raise Damaged(
            f"{path} is damaged or cannot be read ({cause}). Restore it from a copy."
        ) from problem


def header(kind: str) -> dict[str, Any]:
    return {"format": f"mlx-workbench {kind}", "version": VERSIONS[kind]}


def read_versioned(path: Path, kind: str) -> dict[str, Any]:
    """The content of a file that starts with `header(kind)`."""
    with reading(path):
        content = read_json(path)
        if content.get("format") != header(kind)["format"]:
            raise ValueError(f"it does not describe an mlx-workbench {kind}")
        if content["version"] > VERSIONS[kind]:
            raise CheckpointError(
                f"{path} has the newer format {content['version']}, and this mlx-workbench reads "
                f"up to format {VERSIONS[kind]}. Upgrade mlx-workbench."
            )
    return content


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _flush(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _flush(descriptor: int) -> None:
    # On macOS, fsync leaves the data in the drive's cache. Not every file system has the full kind.
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with suppress(OSError):
            fcntl.fcntl(descriptor, full_sync)
            return
    os.fsync(descriptor)


def replace_file(path: Path, pieces: Iterable[str], durable: bool = False) -> None:
    """Write beside `path` and rename, so that a reader sees the old content or the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.writelines(pieces)
        if durable:
            sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
