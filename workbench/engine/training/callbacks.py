"""Callbacks that come with the workbench."""

import math
from collections.abc import Mapping

from workbench.engine.arguments import real_number, whole_number
from workbench.engine.checkpoints.monitor import Monitor
from workbench.engine.training.direction import (
    checked_mode,
    checked_name,
    monitor_for,
    not_recorded,
)
from workbench.errors import StopTraining, WorkbenchError
from workbench.records.events import EpochFinished, StepFinished


class EarlyStopping:
    """Stops a run when a figure has not improved for `patience` rows of its history.

    Args:
        monitor: A name in the run's history. By default "val_loss", or "loss" with no validation.
        patience: How many epochs, or validations, in a row may fail to improve.
        min_delta: The least change that counts as an improvement.
        mode: "min" or "max". "auto" knows the usual names, and warns if it has to guess.
        restore_best: Whether the model gets its best weights back when the run finishes or stops.

    Example:
        >>> stop = wb.EarlyStopping("val_f1", restore_best=True)
        >>> trainer.fit(x, y, epochs=100, validation_split=0.1, callbacks=[stop])
    """

    def __init__(
        self,
        monitor: str | None = None,
        patience: int = 3,
        *,
        min_delta: float = 0.0,
        mode: str = "auto",
        restore_best: bool = False,
    ) -> None:
        self.mode, self.monitor = checked_mode(mode), checked_name(monitor)
        self.patience = whole_number("patience", patience, minimum=0)
        self.restore_best = bool(restore_best)
        self._min_delta = real_number("min_delta", min_delta, minimum=0)
        self._best, self._waited = math.inf, 0
        self._judge: Monitor | None = None
        self._in_a_run = False

    def __call__(self, event: StepFinished | EpochFinished) -> None:
        if not isinstance(event, EpochFinished):
            return
        if event.epoch == 1:
            self._best, self._waited = math.inf, 0
        if self.restore_best and not self._in_a_run:
            raise WorkbenchError(
                "restore_best=True needs the trainer, which does not know of this EarlyStopping. "
                "Put it in callbacks=[...] itself, and not inside another callback."
            )
        if self._judge is None or self._judge.name != self.monitor:
            self._judge = monitor_for(self.monitor, self.mode, {})
        judge = self._judge
        if (score := judge.score(event.values)) is None:
            if self._in_a_run and is_stock(self):
                return  # It is logged only now and then, or the run would have said so.
            raise not_recorded("EarlyStopping", judge.name_among(event.values), event.values)
        if score < self._best - self._min_delta:
            self._best, self._waited = score, 0
            return
        self._waited += 1
        if self._waited >= self.patience:
            raise StopTraining


def is_stock(stopper: EarlyStopping) -> bool:
    """False for a subclass that may pass on other figures than the run's."""
    return type(stopper).__call__ is EarlyStopping.__call__


def begin_run(stopper: EarlyStopping, modes: Mapping[str, str]) -> Monitor:
    """Get `stopper` ready for a run that knows these `modes`, and give what it goes by."""
    stopper._best, stopper._waited, stopper._in_a_run = math.inf, 0, True
    stopper._judge = monitor_for(stopper.monitor, stopper.mode, modes)
    return stopper._judge
