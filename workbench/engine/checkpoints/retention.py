"""The few checkpoints that a run keeps: the latest, the one before and the best."""

import math
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.engine.checkpoints import layout
from workbench.engine.checkpoints.monitor import rank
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

    def take_over(self, run: Path, step: int, score_of: Callable[[Any], float | None]) -> None:
        """Go on from `step`, dropping what is damaged, half written or later.

        Args:
            score_of: A function from a checkpoint's manifest to its score.
        """
        for partial in (run / layout.CHECKPOINTS).glob(".partial-*"):
            shutil.rmtree(partial, ignore_errors=True)
        for folder in reversed(layout.checkpoints_in(run)):
            self._serial = layout.serial_of(folder)
            with suppress(CheckpointError), reading(folder):
                manifest = verified_manifest(folder)
                if manifest["extras"]["step"] <= step:
                    self._scores[folder.name] = rank(score_of(manifest))
            if folder.name not in self._scores:
                _remove(folder)
        self._tidy(run)

    def add(self, run: Path, snapshot: Snapshot) -> None:
        self._serial += 1
        name = layout.checkpoint_name(self._serial, snapshot.step)
        (run / layout.CHECKPOINTS).mkdir(exist_ok=True)  # A run that was deleted stays deleted.
        snapshot.write(run / layout.CHECKPOINTS / name)
        self._scores[name] = rank(snapshot.score)
        self._tidy(run)

    def judge_latest(self, run: Path, score: float | None) -> None:
        """Score the last checkpoint of a run. The best before it stays, for a resumed run."""
        if self._scores and rank(score) < self.best_score:
            _link(run / "best", list(self._scores)[-1])

    def _tidy(self, run: Path) -> None:
        names = list(self._scores)
        if not names:
            return
        best = min(names, key=self._scores.__getitem__) if self.best_score < math.inf else names[-1]
        _link(run / "latest", names[-1])
        _link(run / "best", best)
        for name in names[:-2]:
            if name != best:
                del self._scores[name]
                _remove(run / layout.CHECKPOINTS / name)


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
