"""Finds and reads the runs of a comparison, in bounded memory and past damaged ones."""

import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from workbench.errors import CheckpointError, WorkbenchError
from workbench.records.record import RunRecord
from workbench.records.run import Run, record_of
from workbench.records.store import supervision
from workbench.records.store.curves import Steps
from workbench.records.store.files import as_path, reading
from workbench.records.store.lock import is_held
from workbench.records.store.reader import is_run, load_run, no_run, read_record
from workbench.records.summary import Summary, summarise

KEPT_BYTES = 20_000_000  # Of runs' files. Further runs are let go once they are summarised.

Source = Run | str | os.PathLike[str]


@dataclass
class Found:
    """The runs that could be read, their summaries, and what was wrong with any of them."""

    runs: list[Run] = field(default_factory=list)
    summaries: list[Summary] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


class UnopenedRun(Run):
    """A stored run that is read when something other than its name or path is asked for."""

    def __init__(self, name: str, folder: Path) -> None:
        self._name, self._folder, self._controls = name, folder, None

    @functools.cached_property
    def _record(self) -> RunRecord:  # type: ignore[override]
        return record_of(load_run(self._folder))

    @property
    def name(self) -> str:
        return self._name

    @property
    def path(self) -> Path:
        return self._folder


def read_runs(given: Source | Iterable[Source], limit: int, room: int | None = None) -> Found:
    """`room` takes the place of `KEPT_BYTES`."""
    found, room = Found(), KEPT_BYTES if room is None else room
    for source in _listed(given, limit):
        if isinstance(source, Run):
            record_of(source).refresh()
            run, summary = source, summarise(record_of(source))
        else:
            try:
                size, edition = _look_at(source)
                if size <= room:
                    room -= size
                    run, summary, damage = _read(source, load_run)
                else:
                    summary, damage = _remembered(source, edition)
                    run = UnopenedRun(summary.name, source)
            except CheckpointError as problem:
                found.notices.append(f"Skipped {source.name}: {problem}")
                continue
            found.notices += damage
        found.runs.append(run)
        found.summaries.append(summary)
    if not found.runs:
        raise CheckpointError(f"No run could be read. {found.notices[0]}")
    return found


def _listed(given: Source | Iterable[Source], limit: int) -> list[Run | Path]:
    single = isinstance(given, Run | str | os.PathLike) or not isinstance(given, Iterable)
    sources: Iterable[object] = [given] if single else given  # type: ignore[assignment]
    listed = list(itertools.islice((run for one in sources for run in _find(one)), limit + 1))
    if not listed:
        raise WorkbenchError("There are no runs to compare. Give runs, their folders, or 'runs'.")
    if len(listed) > limit:
        raise WorkbenchError(
            f"Cannot compare so many runs: the limit is {limit}. Give a list of some, such as "
            "sorted(Path('runs').glob('sweep-*'))."
        )
    return listed


def _find(source: object) -> Iterator[Run | Path]:
    if isinstance(source, Run):
        yield source
        return
    if not isinstance(source, str | os.PathLike):
        raise WorkbenchError(
            f"Cannot compare an object of type {type(source).__name__}: each item must be a Run "
            "or a folder. Give what `fit` or `start` returned, or its `path`."
        )
    path = as_path(source)
    path = path.parent if path.name == "run.json" else path
    try:
        inside = runs_in(path)
    except OSError:
        inside = []
    if not inside:
        raise no_run(path)
    yield from inside


def runs_in(path: Path) -> list[Path]:
    """The folders of the runs in `path`, or `path` itself if it is a run's."""
    # A name that starts with a dot is an unfinished write.
    return [path] if _was_a_run(path) else sorted(filter(_was_a_run, path.glob("[!.]*")))


def _was_a_run(folder: Path) -> bool:
    """Also true of one that has lost its description, which must not vanish in silence."""
    return is_run(folder) or os.path.isfile(folder / Steps.file)


def _look_at(folder: Path) -> tuple[int, object]:
    """The bytes that reading a run takes in, and a value that changes when the run does."""
    with reading(folder):
        files = [path.stat() for path in sorted(folder.glob("[!.]*.json*"))]
    stamps = tuple((file.st_ino, file.st_mtime_ns, file.st_size) for file in files)
    link = supervision.read_link(folder)
    return sum(file.st_size for file in files), (stamps, is_held(folder), link and link.is_alive)


def _read(folder: Path, open_run: Callable[[Path], Run]) -> tuple[Run, Summary, list[str]]:
    """A run, its summary, and the damage that it opened in spite of."""
    with warnings.catch_warnings(record=True) as caught, reading(folder):
        warnings.simplefilter("always", RuntimeWarning)
        if not is_run(folder):
            raise FileNotFoundError(None, "it has no run.json")
        run = open_run(folder)
        summary = summarise(record_of(run))
    return run, summary, [str(one.message) for one in caught if one.category is RuntimeWarning]


@functools.lru_cache(5_000)
def _remembered(folder: Path, edition: object) -> tuple[Summary, list[str]]:
    """A sweep is compared again and again as it grows, and a long run is slow to read."""
    # A run that follows its folder is in a cycle, which would hold its curves for a while.
    return _read(folder, lambda folder: Run(read_record(folder, with_layers=False)))[1:]
