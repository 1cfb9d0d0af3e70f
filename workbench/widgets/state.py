"""Records as the plain JSON that the modules in static/ draw."""

import dataclasses
import itertools
import math
import os
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from workbench.records.autoplacement import stored_autoplacement_under
from workbench.records.check import stored_check_under, why_outdated
from workbench.records.conditions import flattened, placement_history, setting_changes
from workbench.records.logs import Fallback, Finding
from workbench.records.memory import MemoryEstimate
from workbench.records.plain import plain
from workbench.records.plan import Hardware, Plan
from workbench.records.profile import pair_summary
from workbench.records.record import EARLIER_PROFILE, RunRecord
from workbench.records.rows import cell_text
from workbench.records.run import Run, controls_of, record_of
from workbench.records.stamp import Stamp, now
from workbench.widgets.curves import Curves
from workbench.widgets.health import REPORT_CELLS, Health
from workbench.widgets.samples import SampleViews
from workbench.widgets.saved import limits_line, resume_line

MAX_SEGMENTS = 400
MAX_CHANGES, MAX_SETTINGS = 100, 300
RECENT_STEPS = 50
_UNSTAMPED = "This check does not say which run or placement it was taken under."

State = dict[str, Any]


def hardware_state(hardware: Hardware) -> State:
    return dataclasses.asdict(hardware) | {"note": hardware.note}


def notice_state(text: str, tone: str) -> State:
    """The id tells a message that was dismissed from the same one given again."""
    return {"id": uuid.uuid4().hex, "text": text, "tone": tone}


def progress_state(record: RunRecord) -> State:
    """The figures in the header. Speed uses only the latest steps, to reflect a new placement."""
    state: State = {
        "name": record.name,
        "id": record.id,
        "folder": record.path and str(record.path),
        "resume": resume_line(record),
        "status": record.status,
        "error": record.error,
        "limits": limits_line(record),
        "is_followed": record.remote is not None,
        "is_supervised": record.is_supervised,
        # A run whose folder was removed under its reader has this status too.
        "is_lost": record.status == "crashed" and not os.path.exists(record.path or "."),
        "step": record.step,
        "total_steps": record.total_steps,
        "epoch": len(record.epoch_ends) + (record.step > max(record.epoch_ends[-1:], default=0)),
        "epochs": record.settings.get("epochs"),
        "seconds": record.seconds,
        "memory": record.memory,
        "peak": _present_peak(record) if record.live else record.highest_peak(),
        "memory_limit": record.memory_limit,
    }
    if record.settings.get("loop") == "script":
        state["epoch"] = None
    if record.settings.get("validate_every"):  # A row of the history is then no epoch.
        state["validations"] = len(record.epoch_ends)
    times, samples = record.timed_steps(max(record.step - RECENT_STEPS, 1))
    if len(times):
        # The median leaves out a compilation, a validation or a profile among those steps.
        usual = float(np.median(times))
        state |= {"step_ms": 1000 * usual, "rate": float(samples.mean()) / usual}
        if record.live and record.total_steps and not record.notice:
            state["left"] = max(record.total_steps - record.step, 0) * float(times.mean())
    return plain(state | {"learning_rate": record.values.latest.get("learning_rate")})


def _present_peak(record: RunRecord) -> float | None:
    """The peak of the latest full batch, as an epoch's remainder would flatter the run."""
    if "peak" not in record.clock.latest:
        return None
    start = max(record.step - RECENT_STEPS, 0)
    peaks, samples = (record.clock.column(name, start) for name in ("peak", "samples"))
    known = ~np.isnan(peaks)
    if not known.any():
        return None
    return float(peaks[known & (samples == samples[known].max())][-1])


def others_state(runs: Sequence[Run]) -> list[State]:
    """The other runs that this process is training."""
    rows = []
    for run in runs:
        record, controls = record_of(run), controls_of(run)
        row = {name: getattr(record, name) for name in ("id", "name", "status", "began")}
        rows.append(row | {"can_stop": bool(controls and controls.takes_clicks)})
    return rows


def plan_state(plan: Plan) -> State:
    """The layer tree and the strip. Repeated calls of an op in one layer share a row."""
    calls = Counter((op.layer, op.op, op.device, op.reason) for op in plan.ops)
    first = {(op.layer, op.op, op.device, op.reason): op for op in reversed(plan.ops)}
    return plain(
        {
            "layers": plan.layers,
            "ops": [vars(first[key]) | {"calls": count} for key, count in calls.items()],
            "segments": _strip(plan),
            "crossings": plan.crossings,
        }
    )


def _strip(plan: Plan) -> list[State]:
    """The segments. Where there are too many to see, neighbours are joined as "mixed"."""
    segments = list(plan.segments)
    size = max(math.ceil(len(segments) / MAX_SEGMENTS), 1)
    groups = (segments[start : start + size] for start in range(0, len(segments), size))
    return [
        {
            "device": group[0].device if len(group) == 1 else "mixed",
            "count": sum(segment.count for segment in group),
            "first_layer": group[0].first_layer,
            "last_layer": group[-1].last_layer,
        }
        for group in groups
    ]


def rules_state(placement: Mapping[str, Any]) -> list[State]:
    return [
        {"layer": rule["layers"], "op": rule["op"], "device": rule["device"]}
        for rule in placement.get("rules", ())
    ]


def recompute_rules_state(placement: Mapping[str, Any]) -> list[State]:
    return [
        {"layer": rule["layers"], "enabled": rule["enabled"]}
        for rule in placement.get("recompute", ())
    ]


def estimate_state(estimate: MemoryEstimate) -> State:
    return plain(vars(estimate) | {"rest": estimate.rest, "taken": str(estimate.stamp)})


def log_state(
    fallbacks: Sequence[Fallback],
    findings: Sequence[Finding],
    settings: Mapping[str, Any],
    outside: Sequence[Fallback] = (),
) -> State:
    """The "log" and "counts" sections. The counts change at every step, so they are separate.

    Args:
        outside: The fallbacks that belong to no run, such as those of `predict`.
    """
    rows = [*fallbacks, *outside]
    log = {
        "fallbacks": [
            vars(row) | {"count": None, "cure": row.cure, "outside": index >= len(fallbacks)}
            for index, row in enumerate(rows)
        ],
        "findings": findings,
        "versions": settings.get("versions") or {},
    }
    return {"log": plain(log), "counts": [row.count for row in rows]}


def details_state(record: RunRecord) -> State:
    """The settings and the histories of the placement and of what is frozen."""
    given = {name: value for name, value in record.settings.items() if value is not None}
    changes = setting_changes(given.pop("changes", ()))
    given.pop("versions", None)
    settings = dict(itertools.islice(flattened(given).items(), MAX_SETTINGS)) | changes
    if record.path is not None:
        settings["folder"] = record.path
    return {
        "settings": [[name, cell_text(value)] for name, value in settings.items()],
        "changes": [list(change) for change in placement_history(record)[-MAX_CHANGES:]],
        "freezes": [[change.step, change.summary] for change in record.freezes[-MAX_CHANGES:]],
    }


def run_state(record: RunRecord, curves: Curves) -> State:
    """The sections of a run that can change at any step."""
    return {
        "hardware": hardware_state(record.hardware),
        "progress": progress_state(record),
        "curves": curves.state(),
        **log_state(record.fallbacks.rows(), record.findings, record.settings),
        "details": details_state(record),
    }


def present_of(record: RunRecord) -> Stamp:
    """A run and its latest rules, for its results to be held against."""
    rules = record.placements[-1].placement.get("rules", []) if record.placements else []
    return Stamp(run_id=record.id, rules=rules)


def results_state(
    results: Mapping[str, State], present: Stamp, followed: Sequence[str] = ()
) -> State:
    """The sections for the profiles, the check and the automatic placement.

    Args:
        present: The run and the rules on show.
        followed: The results whose state a trainer keeps up to date with those rules.
    """
    results = plain(results)
    for name, under in {
        "check": stored_check_under,
        "autoplace": stored_autoplacement_under,
    }.items():
        if name in results and name not in followed:
            results[name] = under(results[name], present.rules)
    for name, result in results.items():
        stamp = msgspec.convert(result.get("stamp"), Stamp | None)
        if name == "check":
            result["outdated"] = (
                why_outdated(stamp, result["applied"], present) if stamp else _UNSTAMPED
            )
        elif stamp and stamp.run_id not in ("", present.run_id):
            result["taken"] += " That was an earlier run."
    profiles = [results[name] for name in (EARLIER_PROFILE, "profile") if name in results]
    return profiles_state(profiles) | {name: results.get(name) for name in ("check", "autoplace")}


def profiles_state(profiles: list[State]) -> State:
    return {"profiles": profiles, "summary": pair_summary(*profiles) if profiles[1:] else None}


def report_state(record: RunRecord) -> State:
    sections = run_state(record, Curves(record))
    sections |= results_state(record.attachments, present_of(record))
    sections["progress"] |= {"left": None, "taken": now()}
    sections["samples"] = SampleViews(record.media).for_report()
    sections["health"] = Health(record, REPORT_CELLS).state()
    return sections | {"plan": record.plan and plan_state(record.plan)}
