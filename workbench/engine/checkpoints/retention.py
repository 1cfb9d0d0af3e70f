"""The few checkpoints that a run keeps: the latest, the one before and the best."""

import math
import os
import shutil
from contextlib import suppress
from pathlib import Path

from workbench.engine.checkpoints import layout
from workbench.engine.checkpoints.restore import verified_manifest
from workbench.engine.checkpoints.snapshot import Snapshot
from workbench.errors import CheckpointError
from workbench.records.store.files import reading


class Retention:
    """Adds checkpoints to a run's folder, and removes those that are no longer needed."""

    def __init__(self) -> None:
        self._scores: dict[str, float] = {}  # By name, the oldest first.
        self._serial = 0

    @property
    def best_score(self) -> float:
        return min(self._scores.values(), default=math.inf)

    def take_over(self, run: Path, step: int) -> None:
        """Go on from `step`, dropping what is damaged, half written or later."""
        for partial in (run / layout.CHECKPOINTS).glob(".partial-*"):
            shutil.rmtree(partial, ignore_errors=True)
        for folder in reversed(layout.checkpoints_in(run)):
            self._serial = layout.serial_of(folder)
            with suppress(CheckpointError), reading(folder):
                manifest = verified_manifest(folder)
                if manifest["extras"]["step"] <= step:
                    self._scores[folder.name] = _rank(manifest["score"])
            if folder.name not in self._scores:
                _remove(folder)
        self._tidy(run)

    def add(self, run: Path, snapshot: Snapshot) -> None:
        self._serial += 1
        name = layout.checkpoint_name(self._serial, snapshot.step)
        (run / layout.CHECKPOINTS).mkdir(exist_ok=True)  # A run that was deleted stays deleted.
        snapshot.write(run / layout.CHECKPOINTS / name)
        self._scores[name] = _rank(snapshot.score)
        self._tidy(run)

    def _tidy(self, run: Path) -> None:
        names = list(self._scores)
        if not names:
            return
        best = min(reversed(names), key=self._scores.__getitem__)
        _link(run / "latest", names[-1])
        _link(run / "best", best)
        for name in names[:-2]:
            if name != best:
                del self._scores[name]
                _remove(run / layout.CHECKPOINTS / name)


def _rank(score: float | None) -> float:
    return math.inf if score is None or math.isnan(score) else score


def _remove(checkpoint: Path) -> None:
    """Rename first, so that a crash cannot leave half a checkpoint under its proper name."""
    with suppress(OSError):
        shutil.rmtree(checkpoint.rename(checkpoint.with_name(f".partial-{checkpoint.name}")))


def _link(link: Path, name: str) -> None:
    """The links are a convenience, and some file systems have none."""
    new = link.with_name(f".{link.name}.partial")
    with suppress(OSError):
        if not link.is_symlink() and (link / layout.MANIFEST).exists():
            shutil.rmtree(link)  # Copying the run turned the link into a folder.
        new.unlink(missing_ok=True)
        new.symlink_to(os.path.join(layout.CHECKPOINTS, name))
        new.replace(link)
