"""A run's place in a supervised job, whose code starts from its first line after each crash."""

import hashlib
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.engine.backend.lookout import lookout
from workbench.engine.backend.source_lines import callers
from workbench.engine.devices.device import logger
from workbench.records.job.orders import Entry, read_entries, write_entries
from workbench.records.record import LIVE_STATUSES, RunRecord
from workbench.records.store import commands, documents, supervision
from workbench.records.store.files import as_path, to_json
from workbench.records.store.reader import is_run
from workbench.records.store.writer import RunWriter, end_run

_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")

# The runs that this process has begun or passed by, and those of earlier workers still to come.
_entries: list[Entry] = []
_awaited: list[Entry] = []


def take_over_job(job: Path) -> None:
    _awaited[:] = read_entries(job)


class Turn:
    """One run of the job. `facts` tell it from the others, as plain JSON.

    Attributes:
        earlier: The same run, as an earlier worker left it.
    """

    def __init__(self, facts: Any) -> None:
        assert supervision.own
        self._job = supervision.own
        text = _ADDRESS.sub("", to_json([callers()[1], facts]))
        self._signature = hashlib.sha256(text.encode()).hexdigest()
        self.earlier = self._find_earlier()

    @property
    def resumes(self) -> str | None:
        """The folder to go on from. A run that failed must fail again, for the script to see."""
        earlier = self.earlier
        if earlier is None or earlier.status == "failed":
            return None
        if is_run(Path(folder := earlier.copy or earlier.path)):
            return folder
        logger.warning("The run in %s is gone, so it is trained again.", earlier.path)
        return None

    def _find_earlier(self) -> Entry | None:
        """The script may pass some runs by this time, as one does whose result it has saved."""
        while _awaited:
            if (entry := _awaited.pop(0)).signature == self._signature:
                return entry
            _entries.append(entry)
            if entry.status in LIVE_STATUSES:
                entry.status = "crashed"
                end_run(Path(entry.path), "crashed", _NOT_THE_SAME)
                logger.warning("The run in %s is not resumed. %s", entry.path, _NOT_THE_SAME)
        return None

    def announce(self, record: RunRecord) -> str | None:
        """Say what becomes of a run that `resumes`. Gives its status, if it has ended."""
        if self.earlier and self.earlier.status not in LIVE_STATUSES:
            logger.warning("The run %r had ended, and is not trained again.", record.name)
            return self.earlier.status
        if record.step:
            logger.warning("The run %r goes on after step %d.", record.name, record.step)
        return None

    def place(self, record: RunRecord, runs_dir: str | os.PathLike[str] | None) -> Path:
        """Give the folder for new runs. A run that is not stored could not be resumed."""
        placeholder = Path(lookout.orders.placeholder) if lookout.orders.placeholder else None
        unasked = placeholder.parent if placeholder else self._job / "runs"
        folder = unasked if runs_dir is None else as_path(runs_dir, "runs_dir")
        if record.path:
            self._copy_what_ended_in(record.path)
        elif self.earlier and not self.earlier.copy and is_run(Path(self.earlier.path)):
            record.path = Path(self.earlier.path)
            shutil.rmtree(record.path / "checkpoints", ignore_errors=True)
        elif placeholder and not _entries and os.path.realpath(folder) == str(placeholder.parent):
            record.path = placeholder if is_run(placeholder) else None
        return folder

    def _copy_what_ended_in(self, folder: Path) -> None:
        for number, entry in enumerate(_entries):
            if entry.path == os.path.realpath(folder) and not entry.copy:
                with suppress(OSError):
                    copy = self._job / f"run-{number}"
                    entry.copy = str(shutil.copytree(folder, copy, symlinks=True))

    def begin(self, record: RunRecord, is_over: bool = False) -> None:
        """Call this once the run has its folder."""
        self._record, self._entry = record, None
        lookout.begin_run(record.step + 1)
        record.changed.connect(self._on_change)
        if is_over:
            if self.earlier:
                _entries.append(self.earlier)
                record.path = Path(self.earlier.path)
            return
        known = {row.cause for row in record.fallbacks.rows()}
        for run, row in lookout.orders.rows:
            if run in (0, lookout.runs) and row.cause not in known:
                record.fallbacks.add([row], max(row.first_step, record.step + 1))
        if record.path:
            self._entry = Entry(self._signature, os.path.realpath(record.path))
            with suppress(OSError):
                self._link(Path(self._entry.path))
            _entries.append(self._entry)
            self._store()

    def _link(self, folder: Path) -> None:
        placeholder = lookout.orders.placeholder
        if self.earlier and self.earlier.path == str(folder):
            supervision.change_link(folder, state="")
            return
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
            lookout.end_run()
            if self._entry:
                self._entry.status = self._record.status
                self._store()

    def _store(self) -> None:
        with suppress(OSError):
            write_entries(self._job, _entries + _awaited)


_NOT_THE_SAME = (
    "After a crash, the script came to a run with other data, settings or layers. To have it "
    "resumed, make those the same each time that the script starts."
)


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
    turn = Turn([record.settings[name] for name in ("model", "parameters")])
    writer = RunWriter(record, turn.place(record, runs_dir))
    turn.begin(record)
    return writer
