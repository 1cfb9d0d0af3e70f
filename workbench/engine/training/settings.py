"""What a run stores unasked about its optimizer, and about the settings that it changes."""

import inspect
import numbers
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import mlx.core as mx
from mlx.optimizers import Optimizer

from workbench.engine.backend.internals import schedules_of
from workbench.engine.devices.device import streams, use_stream
from workbench.engine.placement.layers import Layers
from workbench.engine.step.phases import Phases
from workbench.engine.step.rates import learning_rate_of, parts_of
from workbench.engine.step.tasks import Tasks
from workbench.records.record import RunRecord
from workbench.records.store.files import to_json

# Over how many steps a schedule is read, where the run is longer or its length is unknown.
_HORIZON = 200_000
_MOST_CHANGES = 100
# These differ on a resume without changing what is trained.
_NOT_CHANGES = ("data", "versions", "script", "git_dirty", "changes", "peak_learning_rate")


def optimizer_settings(tasks: Tasks, steps: int | None) -> dict[str, Any]:
    """`steps` is how many the run has left, if that is known."""
    optimizer = tasks.update.optimizer
    first = parts_of(optimizer)[0]
    schedule = schedules_of(first).get("learning_rate")
    return {
        "optimizer_settings": _hyperparameters(optimizer),
        "schedule": schedule and described(schedule),
        "peak_learning_rate": schedule and _peak(tasks, first, min(steps or _HORIZON, _HORIZON)),
    }


def _hyperparameters(optimizer: Optimizer, is_inner: bool = False) -> dict[str, Any]:
    """Its public numbers and switches, such as `betas`. The groups of several come by name."""
    if isinstance(optimizer, Phases):
        return {path: _hyperparameters(own, True) for path, own in optimizer.items()}
    if inner := getattr(optimizer, "optimizers", None):
        return {f"group_{n}": _hyperparameters(own, True) for n, own in enumerate(inner, 1)}
    found: dict[str, Any] = {}
    if is_inner:
        found = {"optimizer": type(optimizer).__name__}
        if schedule := schedules_of(optimizer).get("learning_rate"):
            found["schedule"] = described(schedule)
        found["learning_rate"] = learning_rate_of(optimizer)
    for name, value in vars(optimizer).items():
        items = value if isinstance(value, list | tuple) else [value]
        items = [item.item() if getattr(item, "shape", None) == () else item for item in items[:9]]
        is_plain = len(items) < 9 and all(isinstance(n, numbers.Real | str | None) for n in items)
        if is_plain and not name.startswith("_"):
            found[name] = items if isinstance(value, list | tuple) else items[0]
    return found


def described(schedule: Any, depth: int = 3) -> str:
    """MLX's schedules are closures: the function that made one, with the numbers that it got."""
    name = getattr(schedule, "__qualname__", type(schedule).__name__)
    outer, _, own = name.rpartition(".<locals>.")
    if not (
        inspect.isfunction(schedule)
        and outer
        and str(schedule.__module__).startswith("mlx.")
        and depth
    ):
        return own

    def text(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        return described(value, depth - 1) if callable(value) else str(value)

    given = inspect.getclosurevars(schedule).nonlocals
    return f"{outer}({', '.join(f'{key}={text(value)}' for key, value in given.items())})"


def peak_rates(tasks: Tasks, groups: list[Optimizer]) -> list[float]:
    """Each group's rate, or the highest that its schedule will give."""
    return [
        ("learning_rate" in schedules_of(group) and _peak(tasks, group, _HORIZON))
        or (learning_rate_of(group) or 0.0)
        for group in groups
    ]


def _peak(tasks: Tasks, optimizer: Optimizer, steps: int) -> float | None:
    """`None` for a schedule that takes one step at a time. Its peak is noted as the run goes."""
    schedule = schedules_of(optimizer)["learning_rate"]
    # It is the user's code, which may count its calls or draw random numbers.
    with suppress(Exception), tasks.state.borrowed(), use_stream(streams.cpu):
        ahead = optimizer.step + mx.arange(steps, dtype=optimizer.step.dtype)
        return float(f"{mx.array(schedule(ahead)).max().item():.7g}")
    return None


def note_peak(record: RunRecord) -> None:
    """At the end of a run with a schedule, hold the peak against the rates that it really had."""
    name = next((name for name in record.values.names if name.endswith("learning_rate")), None)
    if name and record.settings.get("schedule"):
        rates = record.values.column(name)
        highest = float(f"{rates[rates >= 0].max(initial=0):.7g}")
        known = record.settings.get("peak_learning_rate") or 0.0
        record.settings["peak_learning_rate"] = max(known, highest)


def note_users_changes(record: RunRecord, tasks: Tasks, layers: Layers) -> None:
    """Between two steps, a callback or a cell has changed something that the step reads."""
    optimizer, stored = tasks.update.optimizer, record.settings
    now = {
        "optimizer_settings": _with_rates_of(
            stored.get("optimizer_settings"), _hyperparameters(optimizer)
        ),
        "trainable_parameters": layers.parameter_counts()[""][1],
    }
    if stored.get("schedule") and "learning_rate" not in schedules_of(parts_of(optimizer)[0]):
        note_peak(record)
        now["schedule"] = None
    change(record, {name: value for name, value in now.items() if value != stored.get(name)})


def continued(now: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a resumed run. Its rates and its freezing come from its checkpoint."""
    restored = ("learning_rate", "trainable_parameters")
    settings = {name: value for name, value in now.items() if name not in restored}
    settings["optimizer_settings"] = _with_rates_of(
        stored.get("optimizer_settings"), now["optimizer_settings"]
    )
    peaks = (each.get("peak_learning_rate") for each in (now, stored))
    settings["peak_learning_rate"] = max(filter(None, peaks), default=None)
    if now["batch_size"] is None and stored.get("shuffle") is None:  # Its batches will tell.
        del settings["batch_size"]
    return settings


def _with_rates_of(stored: Any, now: Any) -> Any:
    if not (isinstance(stored, dict) and isinstance(now, dict)):
        return now
    kept = {name: stored[name] for name in {"learning_rate"} & stored.keys() & now.keys()}
    return {name: _with_rates_of(stored.get(name), value) for name, value in now.items()} | kept


def change(record: RunRecord, settings: Mapping[str, Any]) -> None:
    """From the next step on, the run has these `settings`. Those that differ are noted."""
    stored = record.settings
    changes = [
        {"step": record.step + 1, "name": name, "before": stored[name], "after": value}
        for name, value in settings.items()
        if name in stored and to_json(stored[name]) != to_json(value) and name not in _NOT_CHANGES
    ]
    if changes:
        stored["changes"] = [*stored.get("changes", ()), *changes][-_MOST_CHANGES:]
    stored |= settings
