"""Opens a stored run, and follows one that is still being written."""

import os
import secrets
import warnings
from pathlib import Path
from typing import TypeAlias

from msgspec import convert

from workbench.errors import CheckpointError, suggest
from workbench.records.plan import Hardware
from workbench.records.record import LIVE_STATUSES, RunRecord
from workbench.records.run import Run
from workbench.records.store import documents, media
from workbench.records.store.curves import CurveReader, Epochs, Steps
from workbench.records.store.files import Damaged, as_path, read_json, read_versioned, reading
from workbench.records.store.journal import JournalReader
from workbench.records.store.layer_stats import layer_stats_reader
from workbench.records.store.lock import is_held
from workbench.records.store.points import points_reader

_Endings: TypeAlias = dict[str, list[str]] | None
_UNITS = {"logged": "numbers", "media": "samples", "layers": "readings"}
_SIDE_FILES = {
    documents.LOG: documents.read_log,
    documents.PLAN: documents.read_plan,
    documents.ATTACHMENTS: documents.read_attachments,
}


def load_run(path: str | os.PathLike[str]) -> Run:
    """Open a stored run. It is followed as it grows, also if it is resumed later.

    Args:
        path: The run's folder, as in `run.path`.

    Raises:
        CheckpointError: The folder holds no run, or one that is damaged or too new.

    Example:
        >>> run = wb.load_run("runs/digits-20260301-101500")
        >>> run.status, run.history["val_loss"]
    """
    reader = _reader_of(as_path(path), needs_curves=True)
    reader.record.refresh = reader.refresh
    return Run(reader.record)


def is_run(folder: Path) -> bool:
    return os.path.isfile(folder / documents.RUN)


def read_record(folder: Path, needs_curves: bool = True, with_layers: bool = True) -> RunRecord:
    """A record that does not follow its folder.

    Args:
        needs_curves: If false, a file of curves that cannot be read gives only a warning.
        with_layers: If false, `layer_stats` is left empty, which saves a summary much reading.
    """
    record = _reader_of(folder, needs_curves, with_layers).record
    # The caller goes on with it, as a run of its own.
    record.read_as, record.id = record.id, secrets.token_hex(4)
    return record


def _reader_of(folder: Path, needs_curves: bool, with_layers: bool = True) -> "_Reader":
    if folder.name == documents.RUN:
        folder = folder.parent
    if not is_run(folder):
        raise no_run(folder)
    return _Reader(folder, needs_curves, with_layers)


def no_run(path: Path, wanted: str = "run") -> CheckpointError:
    """The error for a path that should have been a run's folder."""
    exists = os.path.exists(path)
    nearby = path if exists else path.parent
    try:
        runs = [folder.name for folder in sorted(nearby.iterdir(), reverse=True) if is_run(folder)]
    except OSError:
        runs = []
    remedy = "Give a run's folder, as in `run.path`."
    if runs:
        remedy = f"Give one of the runs in {nearby}. {suggest('' if exists else path.name, runs)}"
    return CheckpointError(
        f"{path} {f'is not a stored {wanted}' if exists else 'does not exist'}. {remedy}"
    )


class _Reader:
    def __init__(self, folder: Path, needs_curves: bool, with_layers: bool) -> None:
        self._needs_curves, self._with_layers = needs_curves, with_layers
        self.record = RunRecord("", Hardware(""), {})
        self.record.path = self._folder = folder
        self._curves = [CurveReader(kind(self.record), folder) for kind in (Steps, Epochs)]
        self._journals = (
            points_reader(self.record.logged, folder),
            media.media_reader(self.record.media, folder),
            *[layer_stats_reader(self.record.layer_stats, folder)] * with_layers,
        )
        self._stamps: dict[str, object] = {}
        self._counts: dict[str, int] = {}
        self._reading = False
        self._endings: _Endings = None
        self._read()

    def refresh(self) -> None:
        record = self.record
        if self._reading or not (record.live or self._was_rewritten()):
            return
        self._reading = True  # A listener may well ask for the status in turn.
        try:
            before = self._summary()
            try:
                self._read()
            except CheckpointError as problem:  # The folder was removed or moved.
                record.status, record.error = "crashed", str(problem)
            if self._summary() != before:
                record.changed.send()
        finally:
            self._reading = False

    def _was_rewritten(self) -> bool:
        """Whether a run that has ended was resumed, or something was logged to it."""
        journals = [journal.path for journal in self._journals if os.path.exists(journal.path)]
        try:
            paths = [self._folder / documents.RUN, *journals]
            return any(_stamp(path) != self._stamps.get(path.name) for path in paths)
        except OSError:  # What was read of a run that has ended is still true.
            return False

    def _summary(self) -> object:
        return self.record.status, self.record.step, len(self.record.epochs), dict(self._stamps)

    def _read(self) -> None:
        record, path = self.record, self._folder / documents.RUN
        # Ask before and after, as a run may end or be resumed in between.
        held = is_held(self._folder)
        with reading(path):
            self._stamps[documents.RUN] = _stamp(path)
        content = read_versioned(path, "run")
        if content.get("status") in LIVE_STATUSES and not held and not is_held(self._folder):
            content["status"] = "crashed"
        with reading(path):
            documents.read_run(record, content)
        for name in _SIDE_FILES:
            self._read_side_file(name)
        for journal in self._journals:  # First, so that they are not ahead of the steps.
            self._read_journal(journal)
        for curve in self._curves:
            try:
                with reading(self._folder / curve.table.file):
                    curve.read(content.get("edition"))
            except Damaged as problem:
                if self._needs_curves:
                    raise
                _warn(f"{problem} The run goes on without those curves.")
        documents.read_endings(record, self._endings)
        found = {"steps": record.step} | documents.counts(record)
        for name, count in found.items() if not record.live else ():
            if count < self._counts.get(name, 0) and (self._with_layers or name != "layers"):
                _warn(
                    f"{self._folder / name}.jsonl is cut short: it has {count} of "
                    f"{self._counts[name]} {_UNITS.get(name, name)}. Restore it from a copy."
                )

    def _read_side_file(self, name: str) -> None:
        """Read the log, plan or attachments. Damage only warns, as the curves are still useful."""
        path = self._folder / name
        try:
            with reading(path):
                if not path.exists():
                    return
                if (stamp := _stamp(path)) == self._stamps.get(name):
                    return
                self._stamps[name] = stamp
                content = read_json(path)
                _SIDE_FILES[name](self.record, content)
                if name == documents.LOG:
                    self._counts = convert(content.get("counts", {}), dict[str, int])
                    self._counts["steps"] = int(content["step"])
                    self._endings = convert(content.get("ended_as_nan"), _Endings)
        except Damaged as problem:
            _warn(f"{problem} The run opens without it.")

    def _read_journal(self, journal: JournalReader) -> None:
        path = journal.path
        try:
            with reading(path):
                if path.exists() and (stamp := _stamp(path)) != self._stamps.get(path.name):
                    self._stamps[path.name] = stamp
                    journal.read()
        except Damaged as problem:
            _warn(f"{problem} The run opens without it.")


def _stamp(path: Path) -> object:
    facts = path.stat()
    return facts.st_ino, facts.st_mtime_ns, facts.st_size


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)
