"""Several runs side by side: their final figures, their speed, and what was set differently."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.display import HasPanel, data_frame
from workbench.errors import WorkbenchError
from workbench.records.plan import SIMULATED_NOTE
from workbench.records.profile import size
from workbench.records.record import FINAL_STEPS, RunRecord
from workbench.records.rows import cell_text, text_table
from workbench.records.run import Run, record_of
from workbench.records.store.files import as_path
from workbench.records.store.reader import is_run, load_run

MAX_RUNS = 200
MAX_PRINTED_ACROSS = 4

BASIS = (
    f"Training figures are means of the last {FINAL_STEPS} steps, or of the last fifth of a "
    "shorter run. Validation figures are the last epoch's, and speeds the median step's."
)

Source = Run | str | os.PathLike[str]


class Comparison(HasPanel):
    """Runs as they stood when they were compared.

    Attributes:
        runs: The runs, in the order given.
        labels: A different name for each run.
        columns: For each figure, and each setting that differs, one value for each run.
        note: That a GPU was simulated, if one was.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = tuple(runs)
        records = [record_of(run) for run in runs]
        for record in records:
            record.refresh()
        self.labels = _labels(records)
        self.note = SIMULATED_NOTE if any(record.hardware.simulated for record in records) else ""
        self.columns = _by_name([_progress(run) for run in runs])
        self.columns |= _by_name([_memory(record) for record in records])
        for name, values in _by_name([record.final_values() for record in records]).items():
            self.columns[f"final {name}" if name in self.columns else name] = values
        for name, values in _by_name([_conditions(record) for record in records]).items():
            if any(value != values[0] for value in values):
                self.columns[f"setting {name}" if name in self.columns else name] = values

    def to_pandas(self) -> Any:
        """A `pandas.DataFrame` with one row for each run."""
        frame = data_frame(self.columns)
        frame.index = list(self.labels)
        frame.index.name = "run"
        frame.attrs["note"] = self.note
        return frame

    def __repr__(self) -> str:
        grid = [["run", *map(cell_text, self.labels)]]
        grid += [[name, *map(cell_text, values)] for name, values in self.columns.items()]
        longest = max(len(cell) for row in grid for cell in row)
        if len(self.runs) > MAX_PRINTED_ACROSS or longest > 60:
            grid = [list(row) for row in zip(*grid, strict=True)]
        return f"{text_table(grid[0], grid[1:])}\n{BASIS}\n{self.note}".rstrip()


def compare(runs: Source | Iterable[Source]) -> Comparison:
    """Overlay the curves of several runs, and tabulate their results and what differs.

    Args:
        runs: Runs, the folders of stored runs, or a folder that holds stored runs.

    Example:
        >>> wb.compare([cpu_run, gpu_run])
        >>> wb.compare("runs").to_pandas().sort_values("val_loss")
    """
    single = isinstance(runs, Run | str | os.PathLike) or not isinstance(runs, Iterable)
    sources: list[Any] = [runs] if single else list(runs)  # type: ignore[arg-type]
    found = [run for source in sources for run in _find(source)]
    if not found:
        raise WorkbenchError("There are no runs to compare. Give runs, their folders, or 'runs'.")
    if len(found) > MAX_RUNS:
        raise WorkbenchError(
            f"Cannot compare {len(found)} runs: the limit is {MAX_RUNS}. Give a list of some."
        )
    return Comparison([run if isinstance(run, Run) else load_run(run) for run in found])


def _find(source: object) -> Sequence[Run | Path]:
    if isinstance(source, Run):
        return [source]
    if not isinstance(source, str | os.PathLike):
        raise WorkbenchError(
            f"Cannot compare an object of type {type(source).__name__}: each item must be a Run "
            "or a folder. Give what `fit` or `start` returned, or its `path`."
        )
    path = as_path(source)
    try:
        inside = [] if is_run(path) else sorted(filter(is_run, path.iterdir()))
    except OSError:
        inside = []
    return inside or [path]  # `load_run` says best what is wrong with a path that holds no run.


def _labels(records: Sequence[RunRecord]) -> tuple[str, ...]:
    """Each run's name, numbered where runs share one."""
    totals = Counter(record.name for record in records)
    labels: list[str] = []
    for record in records:
        label, number = record.name, 0
        while label in labels or (label in totals and (number or totals[label] > 1)):
            number += 1
            label = f"{record.name} ({number})"
        labels.append(label)
    return tuple(labels)


def _by_name(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _progress(run: Run) -> dict[str, Any]:
    record = record_of(run)
    # Both speeds are those of the median step, which leaves compilation and validation out.
    _, samples = record.timed_steps()
    return {
        "status": record.status,
        "steps": record.step,
        "seconds": record.seconds,
        "step_ms": run.step_ms if len(samples) else None,
        "samples_per_second": 1000 * float(samples.mean()) / run.step_ms if samples.any() else None,
        "fallbacks": len(record.fallbacks.rows()),
        "findings": len(record.findings),
    }


def _memory(record: RunRecord) -> dict[str, Any]:
    """Only what the run has, so that a figure which no run has takes no column."""
    peak = record.highest_peak()
    cures = ", ".join(row.cure for row in record.fallbacks.rows() if row.cure)
    figures = {"peak_mb": peak and peak / 1e6, "to_fit_memory": cures}
    return {name: value for name, value in figures.items() if value}


def _conditions(record: RunRecord) -> dict[str, Any]:
    """Everything that could explain a difference, with nested settings under dotted names."""
    hardware = record.hardware
    conditions = _flatten(record.settings)
    conditions["gpu"] = "simulated" if hardware.simulated else hardware.gpu
    conditions["cpu"] = hardware.cpu
    conditions["memory_limit"] = record.memory_limit and size(record.memory_limit)
    conditions["placement"] = _placement(record)
    return conditions


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            flat |= _flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def placement_history(record: RunRecord) -> list[tuple[int, str]]:
    """The rules at the first step, then each change, with the step from which it applied."""
    history = [(change.step, change.summary) for change in record.placements]
    if history:
        first = record.placements[0].placement
        rules = [
            (f"{rule['op']} in " if rule.get("op") else "")
            + f"{rule['layers'] or 'the model'} on {rule['device']}"
            for rule in first.get("rules", ())
        ]
        rules += [
            f"{'' if rule['enabled'] else 'never '}recompute {rule['layers'] or 'the model'}"
            for rule in first.get("recompute", ())
        ]
        history[0] = history[0][0], ", ".join(rules) or "no rules"
    return history


def _placement(record: RunRecord) -> str:
    first, *changes = placement_history(record) or [(1, "no rules")]
    latest = [f"{summary} from step {step}" for step, summary in changes[-3:]]
    return "; ".join([first[1], *(["..."] if len(changes) > 3 else []), *latest])
