"""Opens a stored run, and follows one that is still being written."""

import os
import secrets
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from msgspec import convert

from workbench.errors import CheckpointError, suggest
from workbench.records.plan import Hardware
from workbench.records.record import LIVE_STATUSES, RunRecord
from workbench.records.run import Run
from workbench.records.store import documents, media, stack, supervision
from workbench.records.store.curves import CurveReader, Epochs, Steps
from workbench.records.store.files import Damaged, as_path, read_json, read_versioned, reading
from workbench.records.store.journal import JournalReader
from workbench.records.store.layer_stats import layer_stats_reader
from workbench.records.store.lock import is_held
from workbench.records.store.points import points_reader
from workbench.records.store.remote import Remote

_Endings: TypeAlias = dict[str, list[str]] | None
_UNITS = {"logged": "numbers", "media": "samples", "layers": "readings"}
_RESTARTING = "Its process has ended, and the supervisor is seeing to that."
_GOING_ON = "Its training has ended, and the function that began it is still at work."
_SIDE_FILES = {
    documents.LOG: documents.read_log,
    documents.PLAN: documents.read_plan,
    documents.ATTACHMENTS: documents.read_attachments,
}


def load_run(path: str | os.PathLike[str]) -> Run:
    """Open a stored run. It is followed as it grows, also if it is resumed later.

    While another process of yours trains it, its dashboard and its methods control it.

    Args:
        path: The run's folder, as in `run.path`.

    Raises:
        CheckpointError: The folder holds no run, or one that is damaged or too new.

    Example:
        >>> run = wb.load_run("runs/digits-20260301-101500")
        >>> run.status, run.history["val_loss"]
    """
    folder = as_path(path)
    return Run(_followed(_later_run(folder, False) or folder, to_the_end=False))


def follow_job(folder: Path) -> Run:
    """The run in `folder` and each that its function begins later. It is live until that ends."""
    return Run(_followed(_later_run(folder, True) or folder, to_the_end=True))


def _followed(folder: Path, to_the_end: bool) -> RunRecord:
    reader = _reader_of(folder, needs_curves=True, to_the_end=to_the_end)
    reader.record.refresh, reader.record.remote = reader.refresh, Remote(reader.record)
    return reader.record


def _later_run(folder: Path, to_the_end: bool) -> Path | None:
    """The run that stands for `folder`: the latest of its job, or else the first that exists."""
    seen = [folder]
    while to_the_end or not is_run(seen[-1]):
        link = supervision.read_link(seen[-1])
        if link is None or link.next is None or Path(link.next) in seen:
            break
        seen.append(Path(link.next))
    return next(filter(is_run, reversed(seen[1:])), None)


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


def _reader_of(
    folder: Path, needs_curves: bool, with_layers: bool = True, to_the_end: bool = False
) -> "_Reader":
    if folder.name == documents.RUN:
        folder = folder.parent
    if not is_run(folder):
        raise no_run(folder)
    return _Reader(folder, needs_curves, with_layers, to_the_end)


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
    def __init__(
        self, folder: Path, needs_curves: bool, with_layers: bool, to_the_end: bool
    ) -> None:
        self._needs_curves, self._with_layers = needs_curves, with_layers
        self._to_the_end = to_the_end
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
                self._look_for_a_successor()
            except CheckpointError as problem:  # The folder was removed or moved.
                if not self._look_for_a_successor():
                    record.status, record.error = "crashed", str(problem)
            if self._summary() != before:
                record.changed.send()
        finally:
            self._reading = False

    def _look_for_a_successor(self) -> bool:
        if self.record.is_supervised and (later := _later_run(self._folder, self._to_the_end)):
            with suppress(CheckpointError):
                self.record.successor = _followed(later, self._to_the_end)
        return self.record.successor is not None

    def _was_rewritten(self) -> bool:
        """Whether a run that has ended was resumed, or something was logged to it."""
        journals = [journal.path for journal in self._journals if os.path.exists(journal.path)]
        try:
            paths = [self._folder / documents.RUN, *journals]
            return any(_stamp(path) != self._stamps.get(path.name) for path in paths)
        except OSError:  # What was read of a run that has ended is still true.
            return False

    def _summary(self) -> object:
        record = self.record
        state = record.status, record.notice, record.successor
        return state, record.step, len(record.epochs), dict(self._stamps)

    def _read(self) -> None:
        record, path = self.record, self._folder / documents.RUN
        # Ask before and after, as a run may end or be resumed in between.
        held, link = is_held(self._folder), supervision.read_link(self._folder)
        is_kept = link is not None and link.is_alive
        with reading(path):
            self._stamps[documents.RUN] = _stamp(path)
        content = read_versioned(path, "run")
        is_live, record.notice = content.get("status") in LIVE_STATUSES, ""
        record.is_supervised = link is not None
        if is_live and not held and not is_held(self._folder):
            if link and is_kept:
                record.notice = link.state or _RESTARTING
            else:
                content |= {"status": "crashed", "error": self._last_words()}
        elif is_kept and self._to_the_end and not is_live:
            content["status"], record.notice = "running", _GOING_ON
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

    def _last_words(self) -> str:
        found = stack.read_stack(self._folder / stack.FILE)
        return f"The process died: {found.cause}.\n{found}" if found.cause else ""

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
