"""The runs of a folder as they stand now. Reading it again costs only what has changed."""

from contextlib import suppress
from pathlib import Path

from workbench.errors import CheckpointError, WorkbenchError
from workbench.records.record import LIVE_STATUSES
from workbench.records.run import Run
from workbench.records.sources import Found, read_runs, runs_in
from workbench.records.store.files import as_path
from workbench.records.store.reader import load_run
from workbench.records.summary import Summary

DEFAULT_FOLDER = "runs"


def runs_folder(given: str | None) -> Path:
    """The default one need not exist, as the first run will make it."""
    folder = as_path(DEFAULT_FOLDER if given is None else given, "FOLDER")
    if not folder.is_dir() and (given is not None or folder.exists()):
        raise WorkbenchError(
            f"{str(folder)!r} {'is a file' if folder.exists() else 'does not exist'}. Give the "
            "folder in which the runs are stored, which is their trainer's runs_dir."
        )
    return folder


class Listing:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._followed: dict[Path, Run] = {}

    def read(self) -> Found:
        """Every run. One that cannot be read gives a notice."""
        found, earlier, self._followed = Found(), self._followed, {}
        for folder in runs_in(self.folder):
            try:
                one = read_runs(earlier.get(folder, folder), limit=1, room=0)
            except CheckpointError as problem:
                found.notices.append(str(problem).removeprefix("No run could be read. "))
                continue
            if one.summaries[0].status in LIVE_STATUSES:
                with suppress(CheckpointError):  # It has just gone, as the next reading will find.
                    self._followed[folder] = earlier.get(folder) or load_run(folder)
            found.runs += one.runs
            found.summaries += one.summaries
            found.notices += one.notices
        return found


def in_order(summaries: list[Summary]) -> list[int]:
    """The live runs first, and the newest first among each."""

    def place(index: int) -> tuple[bool, str, int]:
        return summaries[index].status in LIVE_STATUSES, summaries[index].began, index

    return sorted(range(len(summaries)), key=place, reverse=True)
