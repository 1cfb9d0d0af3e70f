"""What a comparison needs of one run, at a size that does not grow with the run's length."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.records.conditions import Conditions, conditions_of
from workbench.records.figures import is_monitor
from workbench.records.record import FINAL_STEPS, RunRecord
from workbench.records.run import Run


@dataclass(frozen=True)
class Summary:
    """One run's row.

    Attributes:
        progress: Its status, length and speed.
        memory: Only what the run has, so that a figure which no run has takes no column.
        final: Where each figure ended.
        extremes: For each figure that was ever finite, its "min" and its "max".
        monitor: The figure that its `best` checkpoint goes by.
        mode: That figure's direction, where the run stored it.
    """

    name: str
    folder: str | None
    began: str
    simulated: bool
    progress: dict[str, Any]
    memory: dict[str, Any]
    final: dict[str, float]
    extremes: dict[str, dict[str, float]]
    conditions: Conditions
    monitor: str
    mode: str | None

    @property
    def status(self) -> str:
        return self.progress["status"]

    def best(self, name: str, mode: str) -> float | None:
        return self.extremes.get(name, {}).get(mode)


def summarise(record: RunRecord) -> Summary:
    final, settings = record.final_values(), record.settings
    usual = "val_loss" if "val_loss" in record.epochs.names else "loss"
    return Summary(
        name=record.name,
        folder=str(record.path) if record.path else None,
        began=record.began,
        simulated=record.hardware.simulated,
        progress=_progress(record),
        memory=_memory(record),
        final=final,
        extremes=_extremes(record, final),
        conditions=conditions_of(record),
        monitor=str(settings.get("monitor") or usual),
        mode=settings["mode"] if settings.get("mode") in ("min", "max") else None,
    )


def _progress(record: RunRecord) -> dict[str, Any]:
    # Both speeds are those of the median step, which leaves compilation and validation out.
    times, samples = record.timed_steps()
    step_ms = 1000 * float(np.median(times)) if len(times) else None
    rate = 1000 * float(samples.mean()) / step_ms if step_ms and samples.any() else None
    return {
        "status": record.status,
        "steps": record.step,
        "seconds": record.seconds,
        "step_ms": step_ms,
        "samples_per_second": rate,
        "fallbacks": len(record.fallbacks.rows()),
        "findings": len(record.findings),
    }


def _memory(record: RunRecord) -> dict[str, Any]:
    peak = record.highest_peak()
    cures = ", ".join(row.cure for row in record.fallbacks.rows() if row.cure)
    figures = {"peak_mb": peak and peak / 1e6, "to_fit_memory": cures}
    return {name: value for name, value in figures.items() if value}


def _extremes(record: RunRecord, final: dict[str, float]) -> dict[str, dict[str, float]]:
    extremes, none = {}, np.empty(0)
    by_step, by_epoch = Run(record).steps, record.epochs.columns()
    for name in by_step | by_epoch:
        is_axis = name == "step" and record.settings.get("loop") == "watch"
        if not (is_axis or is_monitor(name)):
            readings = _readings(by_step.get(name, none), by_epoch.get(name, none))
            values = np.append(readings, final.get(name, np.nan))
            if len(values := values[np.isfinite(values)]):
                extremes[name] = {"min": float(values.min()), "max": float(values.max())}
    return extremes


def _readings(by_step: np.ndarray, by_epoch: np.ndarray) -> np.ndarray:
    """The values that a figure's best is taken from. One lucky batch is not among them."""
    present = np.flatnonzero(~np.isnan(by_step))
    if not len(present):
        return by_epoch
    values = by_step[present]
    if 2 * len(present) < present[-1] - present[0]:  # Logged now and then: each is a measurement.
        return np.append(by_epoch, values)
    if len(by_epoch) > 1:  # A lone row is the mean of the whole run.
        return by_epoch
    width = max(min(FINAL_STEPS, len(values) // 5), 1)
    with np.errstate(invalid="ignore", over="ignore"):
        return values[len(values) % width :].reshape(-1, width).mean(axis=1)
