"""Keeps a run's folder up to date with its record."""

import errno
import re
import secrets
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any

from workbench.errors import CheckpointError
from workbench.records.plan import Plan
from workbench.records.record import RunRecord
from workbench.records.store import commands, documents, supervision
from workbench.records.store.curves import CurveWriter, Epochs, Steps
from workbench.records.store.files import read_versioned, replace_file, sync, to_json
from workbench.records.store.layer_stats import LayerStatsWriter
from workbench.records.store.lock import RunLock
from workbench.records.store.media import FOLDER, MediaWriter
from workbench.records.store.points import PointsWriter

FLUSH_SECONDS = 0.5
_MOST_APPENDS = 2_000  # A file of more lines is packed at the end, to load quickly.


class RunWriter:
    """Stores a record as it changes. A fault of the disk gives one warning and never raises.

    Args:
        record: The run. If it has a `path`, what that folder holds is replaced by the record.
        runs_dir: Where a new folder is made otherwise.
        prepare: Called with the locked folder before anything else is written, and before a new
            one can be seen.
    """

    def __init__(
        self,
        record: RunRecord,
        runs_dir: Path,
        prepare: Callable[[Path], object] = lambda folder: None,
    ) -> None:
        self._record = record
        self._where = record.path or runs_dir
        self._curves = CurveWriter(Steps(record)), CurveWriter(Epochs(record))
        self._points, self._media = PointsWriter(record.logged), MediaWriter(record.media)
        self._layers = LayerStatsWriter(record.layer_stats)
        self._texts: dict[str, str] = {}
        self._plan: Plan | None = None
        self._attachments: dict[str, Any] = {}
        self._status = record.status
        self._due = 0.0
        self._warned = False
        self._lock: RunLock | None = None
        folder, record.path = record.path, None
        with self.surviving_faults():
            record.path = self._take_over(folder, prepare) if folder else self._create(prepare)
            record.media.folders.insert(0, record.path / FOLDER)
            record.changed.connect(self._on_change)
            record.writes = True

    @contextmanager
    def surviving_faults(self, faults: Any = OSError) -> Iterator[None]:
        try:
            yield
        except faults as fault:
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"The run could not be stored in {self._where}: {fault}. Training goes on, but "
                    "a crash would lose it. Free some space or choose another runs_dir, and keep "
                    "the weights with `trainer.save`.",
                    RuntimeWarning,
                    stacklevel=3,
                )

    def flush(self, durable: bool = False) -> None:
        """Write every change now. `durable` also waits until the curves are on the disk."""
        self._status = self._record.status
        self._due = monotonic() + FLUSH_SECONDS
        if folder := self._record.path:
            with self.surviving_faults():
                self._write(folder)
                for curve in self._curves if durable else ():
                    sync(folder / curve.table.file)
                for journal in self._points.journal, self._media.journal, self._layers.journal:
                    if durable and journal.has_begun:
                        sync(folder / journal.file)

    def close(self) -> None:
        """Store the final state and free the folder. What is attached or logged later is too."""
        folder = self._record.path
        if folder is None or self._lock is None:
            return
        self._record.changed.disconnect(self._on_change)
        try:
            with self.surviving_faults():
                for curve in self._curves:
                    if curve.appends > _MOST_APPENDS:
                        curve.rewrite(folder)
                self._points.write(folder, anew=self._points.journal.appends > _MOST_APPENDS)
            self.flush()
        finally:
            self._lock.release()
            self._lock, self._record.writes = None, False
        self._record.owns_folder = self._owns_folder
        self._record.changed.connect(self._on_late_change)

    def _on_change(self) -> None:
        # Only a running run has a next step to trigger a later flush, so others flush at once.
        if monotonic() >= self._due or not self._status == self._record.status == "running":
            self.flush()
        elif self._record.media.held and self._media.has_new_files and self._record.path:
            with self.surviving_faults():  # They may be large, so they leave memory at once.
                self._media.write_files(self._record.path)

    def _on_late_change(self) -> None:
        if self._owns_folder() and (folder := self._record.path):
            self._write_logged(folder)
            with self.surviving_faults():
                self._put(folder / documents.LOG, documents.log_document(self._record))
                self._write_attachments(folder)

    def _owns_folder(self) -> bool:
        """Once the run has been resumed, its folder belongs to another record."""
        folder, edition = self._record.path, None
        if folder and folder.exists():
            with self.surviving_faults((OSError, CheckpointError)):
                edition = read_versioned(folder / documents.RUN, "run").get("edition")
        return edition == self._record.id

    def _take_over(self, folder: Path, prepare: Callable[[Path], object]) -> Path:
        self._lock = RunLock(folder)
        with self.surviving_faults():
            if not supervision.own:
                (folder / supervision.FILE).unlink(missing_ok=True)
            prepare(folder)
            self._write(folder)
        return folder

    def _create(self, prepare: Callable[[Path], object]) -> Path:
        """Fill a hidden folder and then name it, so that no run is ever seen half made."""
        self._where.mkdir(parents=True, exist_ok=True)
        hidden = self._where / f".new-{secrets.token_hex(8)}"
        hidden.mkdir()
        try:
            self._lock = RunLock(hidden)
            prepare(hidden)
            self._write(hidden)
            return _rename_uniquely(hidden, _folder_name(self._record.name))
        finally:
            shutil.rmtree(hidden, ignore_errors=True)

    def _write(self, folder: Path) -> None:
        record = self._record
        for curve in self._curves:
            curve.write(folder)
        self._write_logged(folder)
        self._put(folder / documents.LOG, documents.log_document(record))
        if record.plan is not None and record.plan is not self._plan:
            self._put(folder / documents.PLAN, documents.plan_document(record.plan))
            self._plan = record.plan
        self._write_attachments(folder)
        # Last, so that whoever reads a final status finds everything else in place.
        run = documents.run_document(record)
        self._put(folder / documents.RUN, run, durable=True)

    def _write_logged(self, folder: Path) -> None:
        """An image that finds no room must not keep the small files from being written."""
        for writer in self._points, self._media, self._layers:
            with self.surviving_faults():
                writer.write(folder)

    def _write_attachments(self, folder: Path) -> None:
        attachments = self._record.attachments
        if any(self._attachments.get(name) is not content for name, content in attachments.items()):
            self._put(folder / documents.ATTACHMENTS, attachments)
            self._attachments = dict(attachments)

    def _put(self, path: Path, content: Any, durable: bool = False) -> None:
        text = to_json(content)
        if text != self._texts.get(path.name):
            replace_file(path, [text], durable)
            self._texts[path.name] = text


def adopt(record: RunRecord) -> None:
    """Store a run that was resumed with nothing to train, unless its folder has changed hands."""
    with suppress(CheckpointError):
        folder = record.path
        if (
            folder
            and read_versioned(folder / documents.RUN, "run").get("edition") == record.read_as
        ):
            RunWriter(record, folder.parent).close()


def end_run(folder: Path, status: str, error: str = "") -> None:
    """Say how a run has ended, in place of its process. One that has changed hands is left."""
    with suppress(OSError, CheckpointError):
        link, lock = supervision.read_link(folder), RunLock(folder)
        if link:
            content = read_versioned(folder / documents.RUN, "run")
            content |= {"status": status, "error": error}
            replace_file(folder / documents.RUN, [to_json(content)], durable=True)
            (folder / commands.FILE).unlink(missing_ok=True)
        lock.release()


def _folder_name(name: str) -> str:
    words = re.sub(r"\W+", "-", name)[:40].strip("-") or "run"
    return f"{words}-{time.strftime('%Y%m%d-%H%M%S')}"


def _rename_uniquely(folder: Path, name: str) -> Path:
    """Renaming onto a folder that holds anything fails, so two runs never share one."""
    number = 1
    while True:
        try:
            return folder.rename(folder.with_name(name if number == 1 else f"{name}-{number}"))
        except OSError as fault:
            if fault.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
                raise
        number += 1
