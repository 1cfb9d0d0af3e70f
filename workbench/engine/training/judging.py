"""Judges a run by the rows of its history: when it stops, and which weights were its best."""

import difflib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from workbench.engine.checkpoints.contents import Contents, Weights, on_cpu
from workbench.engine.checkpoints.monitor import Monitor, rank
from workbench.engine.checkpoints.restore import weights_at
from workbench.engine.devices.device import logger
from workbench.engine.training.callbacks import EarlyStopping, begin_run, is_stock
from workbench.engine.training.direction import monitor_for, not_recorded
from workbench.records.events import Callback, EpochFinished
from workbench.records.record import RunRecord

_TYPO = 0.9  # A name that is this like a recorded one was meant to be that one.


class Judge:
    """For one run.

    Args:
        name: With `mode`, what `fit` was given.
        modes: Those of the built-in metrics, under the names that the user gave them.

    Attributes:
        monitor: What the run's best checkpoint goes by.
    """

    def __init__(
        self, callbacks: Sequence[Callback], name: str | None, mode: str, modes: Mapping[str, str]
    ) -> None:
        self._stoppers = stoppers = [c for c in callbacks if isinstance(c, EarlyStopping)]
        followed = name or next((stopper.monitor for stopper in stoppers), None)
        given = [(stopper.monitor, stopper.mode) for stopper in stoppers] + [(followed, mode)]
        known = {**modes, **{figure: how for figure, how in given if figure and how != "auto"}}
        own = [begin_run(stopper, known) for stopper in stoppers]
        same = (monitor for monitor in own if monitor.name == followed and mode == "auto")
        is_chosen = bool(name) or mode != "auto"
        self.monitor = next(same, None) or (
            monitor_for(followed, mode, known) if is_chosen else Monitor()
        )
        restoring = (m for m, stopper in zip(own, stoppers, strict=True) if stopper.restore_best)
        self._restores_by = next(restoring, None)
        self._best: Weights | None = None
        self._best_score = math.inf
        self._may_be_logged = any(type(callback) is not EarlyStopping for callback in callbacks)
        self._awaited = [("EarlyStopping", monitor) for monitor in own] + [("fit", self.monitor)]
        self._is_strict = all(map(is_stock, stoppers))

    def take_over(self, record: RunRecord, folder: Path | None) -> None:
        """Find the best weights of a resumed run's history, among the checkpoints in `folder`."""
        if not (monitor := self._restores_by):
            return
        scores = [rank(monitor.score(row, record.epochs.names)) for row in _rows(record)]
        self._best_score = min(scores, default=math.inf)
        if self._best_score < math.inf:
            step = record.epoch_ends[scores.index(self._best_score)]
            self._best = weights_at(folder, step) if folder else None
            if self._best is None:
                self._best_score = math.inf
                logger.warning(
                    "The run was at its best after step %d, and has no checkpoint of that. So "
                    "restore_best goes by the epochs from here on.",
                    step,
                )

    def catch_up(self, record: RunRecord) -> None:
        """Show each `EarlyStopping` a resumed run's history, so that it counts on from there."""
        for epoch, row in enumerate(_rows(record) if self._stoppers else (), 1):
            self._awaited = [pair for pair in self._awaited if pair[1].score(row) is None]
            for stopper in self._stoppers if row else ():
                stopper(EpochFinished(epoch, row))

    def candidate(self, contents: Contents) -> Weights | None:
        """The weights that were just validated, before a callback can change them."""
        return Weights.of(contents) if self._restores_by else None

    def see(self, row: Mapping[str, float], weights: Weights | None) -> None:
        """Take in a row, once all that is logged has joined it."""
        if self._restores_by and (score := rank(self._restores_by.score(row))) < self._best_score:
            self._best, self._best_score = weights, score
        awaited, self._awaited = self._awaited, []
        for who, monitor in awaited:
            if monitor.name and monitor.score(row) is None:
                self._complain(who, monitor.name, row)
                break

    def _complain(self, who: str, name: str, row: Mapping[str, float]) -> None:
        near = difflib.get_close_matches(
            name, [known for known in row if known not in name], 1, _TYPO
        )
        is_mistake = near or name.removeprefix("val_") in row or f"val_{name}" in row
        if self._is_strict and (is_mistake or not self._may_be_logged):
            raise not_recorded(who, name, row)
        logger.warning(
            "%s watches %r, which the first row of the history lacks. Only the rows in which a "
            "callback logs it during EpochFinished will count. It has %s.",
            *(who, name, list(row)[:12]),
        )

    def end(self, contents: Contents, *, restores: bool) -> None:
        best, self._best = self._best, None
        if best and restores:
            with on_cpu():
                best.put(contents, quietly=True)


def _rows(record: RunRecord) -> list[dict[str, float]]:
    """The history by row. One that was lost from a damaged file is empty."""
    history, rows = record.epochs.columns(), []
    for values in zip(*history.values(), strict=True):
        row = dict(zip(history, map(float, values), strict=True))
        gaps = history if all(map(math.isnan, values)) else record.logged
        rows.append({n: v for n, v in row.items() if not (math.isnan(v) and n in gaps)})
    return rows
