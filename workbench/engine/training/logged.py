"""Puts what the user logs into a run's record."""

from collections.abc import Mapping
from typing import Any

from workbench.engine.backend.observer import current
from workbench.engine.devices.device import logger
from workbench.engine.training.logged_values import converted
from workbench.engine.training.run_log import RunLog
from workbench.errors import WorkbenchError
from workbench.records.figures import is_monitor
from workbench.records.media.content import Content
from workbench.records.record import RunRecord
from workbench.records.run import record_of
from workbench.records.store.writer import adopt

# A run has these even before its first step has shown them.
_ALWAYS_RECORDED = ("loss", "grad_norm", "learning_rate")


def log_between_steps(log: RunLog, values: Mapping[str, Any]) -> None:
    """What `Trainer.log` does."""
    if current.observer is not None:
        raise WorkbenchError(
            "trainer.log() was called inside the step, whose Python runs only while it is traced. "
            "Have the objective return (loss, {name: value}), or call log from a callback."
        )
    if log.run is None:
        raise WorkbenchError(
            "trainer.log() adds to a run, and this trainer has none yet. Call it from a callback, "
            "or after fit() or start()."
        )
    record = record_of(log.run)
    if log.loaded_run not in (None, record.path and record.path.resolve()):
        raise WorkbenchError(
            f"trainer.log() would add to the run {record.name!r}, but the model now has a "
            f"checkpoint of {log.loaded_run}. To log to that run, first call fit with its data and "
            "resume=, which trains nothing if it is finished, and then load the checkpoint again."
        )
    for name in values:
        if _is_recorded(record, name):
            raise WorkbenchError(
                f"Cannot log {name!r}: the run already records a figure of that name. Choose "
                f"another, such as 'my_{name}'."
            )
    numbers, samples = converted(values)
    refuse_for_curves(record, samples)
    record.log(numbers, samples)
    if record.path and not record.live and not record.owns_folder():
        adopt(record)
        if not record.owns_folder():
            logger.warning(
                "What was logged is in trainer.run, and is not stored: %s has been moved or "
                "resumed. Call fit with resume= and that run, and then log again.",
                record.path,
            )


def refuse_for_curves(record: RunRecord, samples: Mapping[str, Content]) -> None:
    """A batch of losses whose mean was forgotten must not pass for an image."""
    if not samples:
        return
    curves = {"loss", "val_loss", *record.values.names, *record.epochs.names, *record.logged}
    for name in (curves | {"step"}).intersection(samples):
        raise WorkbenchError(
            f"{name} is the name of a number, and was given {samples[name].kind} "
            f"({samples[name].about}). Pass one number, such as its mean, or use another name."
        )


def _is_recorded(record: RunRecord, name: str) -> bool:
    by_step = {*_ALWAYS_RECORDED, *record.values.names}
    if name in by_step or name in record.own_epoch_names:
        return True
    settings, base = record.settings, name.removeprefix("val_")
    validates = settings.get("validation_split") or "validation_data" in settings.get("data", ())
    return bool(validates) and base in by_step and not is_monitor(base)
