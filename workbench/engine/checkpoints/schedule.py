"""Stores a run while it trains, and reopens it to go on."""

import dataclasses
import math
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from workbench.engine.checkpoints import layout
from workbench.engine.checkpoints.contents import Contents, FrozenArrays
from workbench.engine.checkpoints.monitor import Monitor
from workbench.engine.checkpoints.restore import Check, find
from workbench.engine.checkpoints.retention import Retention
from workbench.engine.checkpoints.snapshot import WRITE_FAULTS, Snapshot
from workbench.records.logs import FallbackLog
from workbench.records.record import RunRecord
from workbench.records.store import RunWriter
from workbench.records.store.curves import Epochs, Steps
from workbench.records.store.files import Damaged, as_path
from workbench.records.store.lock import is_held, still_running
from workbench.records.store.reader import is_run, read_record

CHECKPOINT_SECONDS = 120
_WRITING_SHARE = 0.01
_HOLDING_SHARE = 0.005
_MOST_HELD_BYTES = 2**28
_LEAST_TRAINING_PER_WRITE = 25  # Keeps a model that is slow to write from doing little else.


class _Budget:
    """Keeps some work to a share of the time, after a first allowance in seconds."""

    def __init__(self, share: float, allowance: float) -> None:
        self._share = share
        self._free_at = monotonic() - allowance / share

    @property
    def has_room(self) -> bool:
        return monotonic() >= self._free_at

    def charge(self, since: float) -> None:
        self._free_at += (monotonic() - since) / self._share


class Checkpointer:
    """Keeps a run's curves and checkpoints. A fault of the disk gives one warning.

    Args:
        record: The run. If `reopen` gave it a `path`, it goes on in that folder.
        runs_dir: Where a new run's folder is made.
        contents: What checkpoints hold.
        extras: Gives the plain JSON to keep with a checkpoint, with "step" and "epochs_done".
        monitor: What the best checkpoint goes by.
    """

    def __init__(
        self,
        record: RunRecord,
        runs_dir: str | os.PathLike[str],
        contents: Contents,
        extras: Callable[[], dict[str, Any]],
        monitor: Monitor | None = None,
    ) -> None:
        self._record, self._monitor = record, monitor or Monitor()
        self._contents = contents
        self._extras = extras
        self._frozen: FrozenArrays | None = FrozenArrays(contents)
        self._retention = Retention()
        self._held: Snapshot | None = None
        self._validated: Snapshot | None = None
        self._writer = RunWriter(record, as_path(runs_dir, "runs_dir"), self._prepare)
        self._due = monotonic() + CHECKPOINT_SECONDS
        self._writing = _Budget(_WRITING_SHARE, allowance=0.02)
        self._holding = _Budget(_HOLDING_SHARE, allowance=0.02)

    def _prepare(self, run: Path) -> None:
        """A new run gets its first checkpoint before it can be seen, so it is never without one."""
        record = self._record
        self._retention.take_over(run, record.step, self._stored_score)
        if not layout.checkpoints_in(run):
            score = self._score(len(record.epochs), record.step)
            with suppress(*WRITE_FAULTS):  # "start" tries again, and gives the warning.
                snapshot = Snapshot(self._contents, self._extras(), self._frozen, score)
                self._retention.add(run, snapshot)

    def _stored_score(self, manifest: dict[str, Any]) -> float | None:
        """The history comes first, since a resumed run may be judged by another figure."""
        extras = manifest["extras"]
        score = self._score(rows_done(extras), extras["step"])
        is_lost = score is None or math.isnan(score)
        changes = {change["name"] for change in self._record.settings.get("changes", ())}
        return manifest["score"] if is_lost and not changes & {"monitor", "mode"} else score

    @property
    def is_due(self) -> bool:
        """Whether the next step is followed by a checkpoint."""
        return monotonic() >= self._due

    def make_due(self) -> None:
        self._due = 0.0

    def checkpoint(self, moment: str) -> None:
        """Write a checkpoint if one is due. `moment` is "start", "step", "epoch" or "end"."""
        if moment == "step" and not self.is_due:
            return
        run = self._record.path
        if run is None:
            return
        if moment == "start" and layout.checkpoints_in(run):
            return
        score = (
            self._score(len(self._record.epochs), self._record.step) if moment == "epoch" else None
        )
        validated, self._validated = self._validated, None
        if validated and self._is_best(score):
            self._keep_if_changed(run, validated, score)
        began = monotonic()
        if moment != "epoch" or self._writing.has_room or not self._hold(score):
            with self._writer.surviving_faults(WRITE_FAULTS):
                self._write(run, Snapshot(self._contents, self._extras(), self._frozen, score))
            took = monotonic() - began
            self._due = began + max(CHECKPOINT_SECONDS, took * _LEAST_TRAINING_PER_WRITE)
            self._writing.charge(began)

    def before_callbacks(self) -> None:
        """Call before a validation whose callbacks may change the model that it judges."""
        if self._monitor.is_chosen and self._record.path:
            with self._writer.surviving_faults(WRITE_FAULTS):
                self._validated = Snapshot(self._contents, self._extras(), self._frozen)

    def _keep_if_changed(self, run: Path, validated: Snapshot, score: float | None) -> None:
        """The best is what was validated. A run that resumes from it closes that row again."""
        with self._writer.surviving_faults(WRITE_FAULTS):
            if not validated.has_the_model_of(Snapshot(self._contents, {}, self._frozen)):
                validated.score, self._held = score, validated
                if validated.bytes > _MOST_HELD_BYTES:
                    self._write(run, Snapshot(self._contents, self._extras(), self._frozen))

    def _hold(self, score: float | None) -> bool:
        """Epochs are too short to write each one, so the best waits in memory for its turn.

        Gives False if it must be written all the same.
        """
        is_relied_on, began = self._monitor.is_chosen, monotonic()
        if not (self._is_best(score) and (is_relied_on or self._holding.has_room)):
            return True
        with self._writer.surviving_faults(WRITE_FAULTS):
            snapshot = Snapshot(self._contents, self._extras(), self._frozen, score)
            self._held = snapshot if snapshot.bytes <= _MOST_HELD_BYTES else None
        self._holding.charge(began)
        return bool(self._held) or not is_relied_on

    def judge_last_row(self) -> None:
        """For a row that the run's end has cut short, whose checkpoint came before it."""
        if run := self._record.path:
            score = self._score(len(self._record.epochs), self._record.step)
            self._retention.judge_latest(run, score)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        """Store the record's final state, and free the folder."""
        self._held = self._validated = self._frozen = None
        del (
            self._contents,
            self._extras,
        )  # The record outlives the run, and must not keep the model.
        self._writer.close()

    def _write(self, run: Path, snapshot: Snapshot) -> None:
        self._writer.flush(durable=True)  # A checkpoint is never ahead of the curves.
        if self._held and not self._is_best(snapshot.score):
            self._retention.add(run, self._held)
        self._held = None
        self._retention.add(run, snapshot)

    def _score(self, rows: int, step: int) -> float | None:
        """That of the history's row with this number, if it was closed at `step`."""
        record = self._record
        if not 0 < rows <= len(record.epochs) or record.epoch_ends[rows - 1] != step:
            return None
        row = {name: float(column[0]) for name, column in record.epochs.columns(rows - 1).items()}
        return self._monitor.score(row)

    def _is_best(self, score: float | None) -> bool:
        held = self._held.score if self._held else None
        best = min(self._retention.best_score, math.inf if held is None else held)
        return score is not None and score < best


def rows_done(extras: dict[str, Any]) -> int:
    """The rows that the history had at a checkpoint. In format 1, each was an epoch."""
    return extras.get("rows_done", extras["epochs_done"])


def reopen(
    path: str | os.PathLike[str], contents: Contents, check: Check
) -> tuple[RunRecord | None, dict[str, Any]]:
    """Restore `contents` as `checkpoints.load` does, to go on training.

    Returns:
        The run as it stood at the checkpoint, and the checkpoint's extras. The record keeps the
        run's last status, and is `None` for a checkpoint that `save` wrote. It has no `path`, and
        so gets a new folder, where going on in the old one would lose a whole later checkpoint or
        is not allowed.
    """
    given = as_path(path)
    record = _ended_run(given) if is_run(given) else None
    checkpoint = find(given)
    run = checkpoint.folder.parent.parent
    if not is_run(given) and checkpoint.folder.parent.name == layout.CHECKPOINTS and is_run(run):
        record = _ended_run(run)
        if record and layout.checkpoints_in(run)[:1] != [checkpoint.folder]:
            record.path = None
    if record is not None:
        if not os.access(run, os.W_OK):
            record.path = None
        _cut_back(record, checkpoint.extras["step"], rows_done(checkpoint.extras))
    checkpoint.restore(contents, check, resuming=True)
    return record, checkpoint.extras


def run_folder(path: Any) -> Path | None:
    """The stored run that `path` is, or lies in."""
    given = Path(os.path.realpath(as_path(path)))
    return next(filter(is_run, (given, *given.parents[:3])), None)


def _ended_run(folder: Path) -> RunRecord | None:
    try:
        record = read_record(folder, needs_curves=False)
    except Damaged as problem:
        if is_held(folder):
            raise still_running(folder) from None
        warnings.warn(
            f"{problem} A new run goes on from the checkpoint.", RuntimeWarning, stacklevel=2
        )
        return None
    if record.live:
        raise still_running(folder)
    return record


def _cut_back(record: RunRecord, step: int, epochs: int) -> None:
    for table, length in ((Steps(record), step), (Epochs(record), epochs)):
        table.truncate(length)
        if len(table) < length:
            table.pad(length - len(table))
    record.forget_logged_after(step, epochs)
    record.layer_stats.forget_after(step)
    record.placements = [change for change in record.placements if change.step <= max(step, 1)]
    record.freezes = [change for change in record.freezes if change.step <= step]
    record.findings = [finding for finding in record.findings if finding.step <= step]
    record.fallbacks = FallbackLog(
        [
            dataclasses.replace(row, count=min(row.count, step - max(row.first_step, 1) + 1))
            for row in record.fallbacks.rows()
            if row.first_step <= step
        ]
    )
