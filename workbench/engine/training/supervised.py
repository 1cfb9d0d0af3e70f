"""A run's place in a supervised job, whose code starts from its first line after each crash."""

import hashlib
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from workbench.engine.backend.lookout import lookout
from workbench.engine.backend.whereabouts import whereabouts
from workbench.engine.devices.device import logger
from workbench.records.job.orders import Entry, read_entries, write_entries
from workbench.records.record import LIVE_STATUSES, RunRecord
from workbench.records.store import commands, documents, supervision
from workbench.records.store.files import as_path, to_json
from workbench.records.store.reader import is_run
from workbench.records.store.writer import RunWriter, end_run

_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")
_UNFINISHED = (*LIVE_STATUSES, "crashed")
_NOT_THE_SAME = (
    "After a crash, the script came to a run with other data, settings or layers. To have it "
    "resumed, make those the same each time that the script starts."
)

# Every run of the job, and those of them that this process has not come to yet.
_entries: list[Entry] = []
_awaited: list[Entry] = []
# The step of each run whose callback is running. A resumed run does not repeat the earlier calls.
calling_back: list[int] = []


def take_over_job(job: Path) -> None:
    _entries[:] = _awaited[:] = read_entries(job)


class Turn:
    """One run of the job.

    The script may pass some runs by after a restart, as one does whose result it has saved. So
    their order does not tell which is which.

    Args:
        facts: What tells it from the others, as plain JSON.
        weights: A few of those that it starts from.
    """

    def __init__(self, facts: Any, weights: Sequence[float] = ()) -> None:
        assert supervision.own
        self._job, self._weights = supervision.own, list(weights)
        text = _ADDRESS.sub("", to_json([whereabouts(), calling_back, facts]))
        self._signature = hashlib.sha256(text.encode()).hexdigest()
        self._number = 1 + max((entry.number for entry in _entries), default=0)
        if earlier := self._find_earlier():
            _awaited.remove(earlier)
            self._number = earlier.number
        elif not calling_back:
            self._give_up_what_crashed()
        self._earlier = earlier

    def _find_earlier(self) -> Entry | None:
        """A run that had ended gives its result to no other. One that crashed has none to give."""
        same = [entry for entry in _awaited if entry.signature == self._signature]
        for entry in same:  # Another device may have drawn the weights, with other rounding.
            if np.allclose(entry.weights, self._weights, rtol=1e-4, atol=1e-7):
                return entry
        return next((entry for entry in same if entry.status in _UNFINISHED), None)

    def _give_up_what_crashed(self) -> None:
        for entry in (entry for entry in _awaited if entry.status in LIVE_STATUSES):
            # The supervisor searches by that number, and this run is likely to crash likewise.
            entry.status, self._number = "crashed", entry.number
            end_run(Path(entry.path), "crashed", _NOT_THE_SAME)
            logger.warning("The run in %s is not resumed. %s", entry.path, _NOT_THE_SAME)

    @property
    def resumes(self) -> str | None:
        """The folder to go on from. A run that failed must fail again, for the script to see."""
        earlier = self._earlier
        if earlier is None or earlier.status == "failed":
            return None
        if is_run(Path(folder := earlier.copy or earlier.path)):
            return folder
        logger.warning("The run in %s is gone, so it is trained again.", earlier.path)
        return None

    def announce(self, record: RunRecord) -> str | None:
        """Say what becomes of a run that `resumes`. Gives its status, if it has ended."""
        earlier = self._earlier
        assert earlier
        if earlier.status not in _UNFINISHED:
            logger.warning("The run in %s had ended, and is not trained again.", earlier.path)
            return earlier.status
        if record.step:
            logger.warning("The run in %s goes on after step %d.", earlier.path, record.step)
        return None

    def place(self, record: RunRecord, runs_dir: str | os.PathLike[str] | None) -> Path:
        """Give the folder for new runs. A run that is not stored could not be resumed."""
        placeholder = Path(lookout.orders.placeholder) if lookout.orders.placeholder else None
        unasked = placeholder.parent if placeholder else self._job / "runs"
        folder = unasked if runs_dir is None else as_path(runs_dir, "runs_dir")
        if record.path:
            self._copy_what_ended_in(record.path)
        elif self._earlier and not self._earlier.copy and is_run(Path(self._earlier.path)):
            record.path = Path(self._earlier.path)
            shutil.rmtree(record.path / "checkpoints", ignore_errors=True)
        elif placeholder and not _entries and os.path.realpath(folder) == str(placeholder.parent):
            record.path = placeholder if is_run(placeholder) else None
        return folder

    def _copy_what_ended_in(self, folder: Path) -> None:
        for position, entry in enumerate(_entries):
            is_here = entry.path == os.path.realpath(folder) and entry is not self._earlier
            if is_here and not entry.copy:
                with suppress(OSError):
                    copy = self._job / f"run-{position}"
                    entry.copy = str(shutil.copytree(folder, copy, symlinks=True))

    def begin(self, record: RunRecord, is_over: bool = False) -> None:
        """Call this once the run has its folder."""
        self._record, earlier = record, self._earlier
        self._entry: Entry | None = None
        lookout.begin_run(self._number, record.step + 1)
        record.changed.connect(self._on_change)
        if is_over:
            record.path = Path(earlier.path) if earlier else record.path
            return
        known = {row.cause for row in record.fallbacks.rows()}
        for run, row in lookout.orders.rows:
            if run in (0, self._number) and row.cause not in known:
                record.fallbacks.add([row], max(row.first_step, record.step + 1))
        if not record.path:
            return
        path = os.path.realpath(record.path)
        if earlier and earlier.path == path:
            self._entry, earlier.status = earlier, "running"
            supervision.change_link(record.path, state="")
        else:
            self._entry = Entry(self._number, self._signature, self._weights, path)
            with suppress(OSError):
                self._link(Path(path))
            _entries[:] = [*(entry for entry in _entries if entry is not earlier), self._entry]
        self._store()

    def _link(self, folder: Path) -> None:
        placeholder = lookout.orders.placeholder
        supervision.write_link(folder, supervision.Link(str(self._job)))
        before = _entries[-1].path if _entries else placeholder
        if str(folder) != placeholder or _entries:  # Those of an earlier job no longer hold.
            (folder / commands.FILE).unlink(missing_ok=True)
        if before and before != str(folder):
            supervision.change_link(Path(before), next=str(folder))
        if placeholder and placeholder != str(folder):
            if not _entries:
                _leave_a_pointer(Path(placeholder), folder)
            (folder / supervision.OUTPUT).unlink(missing_ok=True)
            os.link(Path(placeholder, supervision.OUTPUT), folder / supervision.OUTPUT)

    def _on_change(self) -> None:
        if not self._record.live:
            self._record.changed.disconnect(self._on_change)
            lookout.end_run(self._number)
            if self._entry:
                self._entry.status = self._record.status
                self._store()

    def _store(self) -> None:
        with suppress(OSError):
            write_entries(self._job, _entries)


def _leave_a_pointer(placeholder: Path, run: Path) -> None:
    """The first run is stored elsewhere, so the placeholder is no run any more."""
    with suppress(OSError):
        shutil.move(placeholder / commands.FILE, run / commands.FILE)
    (placeholder / documents.RUN).unlink(missing_ok=True)
    for file in placeholder.iterdir():
        if file.name not in (supervision.FILE, supervision.OUTPUT):
            file.unlink()


def writer_for(record: RunRecord, runs_dir: str | os.PathLike[str] | None) -> RunWriter | None:
    """For a loop of the user's own, which after a crash starts again in the same folder."""
    if not supervision.own:
        return None if runs_dir is None else RunWriter(record, as_path(runs_dir, "runs_dir"))
    turn = Turn([record.name, *map(record.settings.get, ("model", "parameters", "config"))])
    writer = RunWriter(record, turn.place(record, runs_dir))
    turn.begin(record)
    return writer
