"""Callbacks that come with the workbench."""

import math
from collections.abc import Mapping, Sequence

from workbench.engine.arguments import real_number, whole_number
from workbench.errors import StopTraining, WorkbenchError, suggest
from workbench.records.events import EpochFinished, StepFinished

_MODES = ("auto", "min", "max")


class EarlyStopping:
    """Stops a run when a figure has not improved for `patience` epochs.

    Args:
        monitor: A name in the run's history. By default "val_loss", or "loss" with no validation.
        patience: How many epochs in a row may fail to improve.
        min_delta: The least change that counts as an improvement.
        mode: "min" or "max". With "auto", a name that contains "accuracy" is maximised.

    Example:
        >>> trainer.fit(x, y, epochs=100, validation_split=0.1, callbacks=[wb.EarlyStopping()])
    """

    def __init__(
        self,
        monitor: str | None = None,
        patience: int = 3,
        *,
        min_delta: float = 0.0,
        mode: str = "auto",
    ) -> None:
        if mode not in _MODES:
            raise WorkbenchError(
                f"mode={mode!r} is not 'min', 'max' or 'auto'. {suggest(mode, _MODES)}"
            )
        if not isinstance(monitor, str | None):
            raise WorkbenchError(
                f"monitor={monitor!r} is not a name. Try 'val_loss', with patience=."
            )
        self.monitor = monitor
        self.patience = whole_number("patience", patience, minimum=0)
        self._min_delta = real_number("min_delta", min_delta, minimum=0)
        self._sign = (
            -1 if mode == "max" or (mode == "auto" and "accuracy" in (monitor or "")) else 1
        )
        self._best, self._waited = math.inf, 0

    def __call__(self, event: StepFinished | EpochFinished) -> None:
        if not isinstance(event, EpochFinished):
            return
        if event.epoch == 1:
            self._best, self._waited = math.inf, 0
        name = self.monitor or ("val_loss" if "val_loss" in event.values else "loss")
        if name not in event.values:
            raise WorkbenchError(
                f"EarlyStopping watches {name!r}, which this run does not record. Names that start "
                f"with 'val_' need validation data. {suggest(name, event.values)}"
            )
        value = self._sign * event.values[name]
        if value < self._best - self._min_delta:
            self._best, self._waited = value, 0
            return
        self._waited += 1
        if self._waited >= self.patience:
            raise StopTraining


def catch_up(callbacks: Sequence[object], history: Mapping[str, Sequence[float]]) -> None:
    """Show each `EarlyStopping` the epochs of a resumed run, so that it counts on from there."""
    for epoch, row in enumerate(zip(*history.values(), strict=True), 1):
        for callback in callbacks:
            # An epoch with no value at all was lost from a damaged file.
            if isinstance(callback, EarlyStopping) and not all(map(math.isnan, row)):
                callback(EpochFinished(epoch, dict(zip(history, row, strict=True))))
