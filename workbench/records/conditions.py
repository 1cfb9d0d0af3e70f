"""Everything that could explain why runs came out differently, and which of it differs."""

import json
import math
import zlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.records.figures import is_monitor
from workbench.records.plain import plain
from workbench.records.profile import size
from workbench.records.record import RunRecord

# Earlier releases did not store these. Where a run lacks one, it is unknown and no difference.
_LATER_SETTINGS = (
    *("config", "parameters", "trainable_parameters", "effective_batch_size", "script"),
    *("git_commit", "git_dirty", "monitor", "mode", "optimizer_settings", "schedule"),
    *("peak_learning_rate", "ema", "validate_every", "data", "memory_limit"),
)
_LISTED_CHANGES = 3


@dataclass(frozen=True)
class Conditions:
    """A run's settings under dotted names, and the top-level ones that it did not record."""

    values: dict[str, Any]
    unrecorded: frozenset[str]

    def knows(self, name: str) -> bool:
        return name in self.values or name.partition(".")[0] not in self.unrecorded


def conditions_of(record: RunRecord) -> Conditions:
    settings, hardware = plain(record.settings, float), record.hardware
    changes = settings.pop("changes", None) or []
    values = flattened(settings)
    values["gpu"] = "simulated" if hardware.simulated else hardware.gpu
    values["cpu"] = hardware.cpu
    if record.memory_limit or "memory_limit" in settings:
        values["memory_limit"] = record.memory_limit and size(record.memory_limit)
    values["placement"] = _placement(record)
    values |= setting_changes(changes)
    values |= _rates(record, values, changes)
    return Conditions(values, frozenset(_LATER_SETTINGS).difference(settings))


def differences(runs: Sequence[Conditions]) -> dict[str, list[Any]]:
    """For each setting that differs among the runs that recorded it, every run's value."""
    columns = {}
    for name in dict.fromkeys(name for run in runs for name in run.values):
        first, *rest = (run.values.get(name) for run in runs if run.knows(name))
        if not all(_same(first, value) for value in rest):
            columns[name] = [run.values.get(name) for run in runs]
    return columns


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


def unused(name: str, taken: Container[str]) -> str:
    """`name`, numbered if it is taken."""
    free, number = name, 1
    while free in taken:
        number += 1
        free = f"{name} ({number})"
    return free


def checksum(whole: object) -> str:
    """A mark for a shortened text, by which two that differ only in the part left out still do."""
    return f"#{zlib.crc32(ascii(whole).encode()):08x}"


def _same(one: Any, other: Any) -> bool:
    """Equality, but that NaN is itself and `True` is not 1."""
    if one == other:
        return isinstance(one, bool) == isinstance(other, bool)
    return json.dumps(one) == json.dumps(other)


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        name = f"{prefix}{key}"
        leaves = flattened(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
        for name, leaf in leaves.items():
            flat[unused(name, flat)] = leaf  # A key may itself hold a dot.
    return flat


def _placement(record: RunRecord) -> str:
    first, *changes = placement_history(record) or [(1, "no rules")]
    earlier, latest = changes[:-_LISTED_CHANGES], changes[-_LISTED_CHANGES:]
    listed = [f"{summary} from step {step}" for step, summary in latest]
    return "; ".join([first[1], *([f"... {checksum(earlier)}"] if earlier else []), *listed])


def setting_changes(changes: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    histories: dict[str, list[str]] = {}
    for change in changes:
        before, after = (flattened({change["name"]: change[side]}) for side in ("before", "after"))
        for name in before | after:
            if not _same(before.get(name), after.get(name)):
                history = histories.setdefault(f"{name} changes", [str(before.get(name))])
                history.append(f"{after.get(name)} from step {change['step']}")
    return {name: "; ".join(history) for name, history in histories.items()}


def _rates(
    record: RunRecord, settings: Mapping[str, Any], changes: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """The changes of each rate that no schedule accounts for, and first rates not in `settings`."""
    scheduled = np.full(record.step + 1, bool(settings.get("schedule")))
    for change in reversed(changes):
        if change["name"] == "schedule":
            scheduled[: change["step"]] = bool(change["before"])
    names = [name for name in record.values.names if is_monitor(name) and "learning_rate" in name]
    found: dict[str, Any] = {}
    for name in names:
        curve = record.values.column(name)
        steps = np.flatnonzero(~np.isnan(curve)) + 1
        if not len(steps):
            continue
        rates, group = curve[steps - 1], _group_of(name, settings)
        # Among several groups, the run's schedule stands only for those that have one.
        by_hand = ~scheduled[steps] | (len(names) > 1 and f"{group}.schedule" not in settings)
        first = settings.get(f"{group}.learning_rate", settings.get(name))
        if not isinstance(first, float):
            first = found[name] = float(f"{rates[0]:.7g}")
        set_at_once = not math.isclose(first, rates[0], rel_tol=1e-5)
        moved = np.append(set_at_once, rates[1:] != rates[:-1]) & by_hand
        if moved.any():
            found[f"{name} changes"] = _rate_history(first, steps[moved], rates[moved])
    return found


def _group_of(curve: str, settings: Mapping[str, Any]) -> str:
    """The dotted name of the settings behind a rate curve, such as "critic/learning_rate_2"."""
    phase, _, name = curve.rpartition("/")
    optimizer = f"optimizer_settings.{phase}" if phase else "optimizer_settings"
    group = f"{optimizer}.group_{name.removeprefix('learning_rate').lstrip('_') or 1}"
    return group if f"{group}.optimizer" in settings else optimizer


def _rate_history(first: float, steps: np.ndarray, rates: np.ndarray) -> str:
    latest = zip(steps[-_LISTED_CHANGES:], rates[-_LISTED_CHANGES:], strict=True)
    listed = [f"{rate:.6g} from step {step}" for step, rate in latest]
    if len(steps) > _LISTED_CHANGES:
        whole = zlib.crc32(steps.tobytes() + rates.tobytes())
        listed.insert(0, f"... {len(steps) - _LISTED_CHANGES} more {checksum(whole)}")
    return "; ".join([f"{first:.6g}", *listed])
