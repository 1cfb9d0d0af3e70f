"""Records as the plain JSON that the modules in static/ draw."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench.records.comparison import Comparison, placement_history
from workbench.records.logs import Fallback, Finding
from workbench.records.plain import plain
from workbench.records.plan import Hardware, Plan
from workbench.records.record import RunRecord
from workbench.records.rows import cell_text
from workbench.records.run import record_of
from workbench.widgets.curves import Curves

MAX_SEGMENTS = 400
MAX_CHANGES = 100
RECENT_STEPS = 50

State = dict[str, Any]


def hardware_state(hardware: Hardware) -> State:
    return dataclasses.asdict(hardware) | {"note": hardware.note}


def progress_state(record: RunRecord) -> State:
    """The figures in the header. Speed uses only the latest steps, to reflect a new placement."""
    state: State = {
        "name": record.name,
        "status": record.status,
        "error": record.error,
        "step": record.step,
        "total_steps": record.total_steps,
        "epoch": len(record.epoch_ends) + (record.step > max(record.epoch_ends[-1:], default=0)),
        "epochs": record.settings.get("epochs"),
        "seconds": record.seconds,
        "memory": record.memory,
    }
    if record.step > 1:
        start = max(record.step - RECENT_STEPS, 0)
        times = np.diff(record.clock.column("seconds", start))
        # The median leaves out a compilation, a validation or a profile among those steps.
        if (usual := float(np.median(times))) > 0:
            state["step_ms"] = 1000 * usual
            state["rate"] = float(record.clock.column("samples", start + 1).mean()) / usual
        if record.live and record.total_steps:
            state["left"] = max(record.total_steps - record.step, 0) * float(times.mean())
    if (learning_rate := record.values.last("learning_rate")) is not None:
        state["learning_rate"] = learning_rate
    return plain(state)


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
        for rule in placement["rules"]
    ]


def log_state(
    fallbacks: Sequence[Fallback], findings: Sequence[Finding], settings: Mapping[str, Any]
) -> State:
    """The "log" and "counts" sections. The counts change at every step, so they are separate."""
    log = {
        "fallbacks": [vars(row) | {"count": None} for row in fallbacks],
        "findings": findings,
        "versions": settings.get("versions") or {},
    }
    return {"log": plain(log), "counts": [row.count for row in fallbacks]}


def details_state(record: RunRecord) -> State:
    """The settings and the history of the placement."""
    settings = {name: value for name, value in record.settings.items() if name != "versions"}
    if record.path is not None:
        settings["folder"] = record.path
    return {
        "settings": [[name, cell_text(value)] for name, value in settings.items()],
        "changes": [list(change) for change in placement_history(record)[-MAX_CHANGES:]],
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


def report_state(record: RunRecord) -> State:
    profile = record.attachments.get("profile")
    return run_state(record, Curves(record)) | {
        "plan": record.plan and plan_state(record.plan),
        "profiles": plain([profile] if profile else []),
        "check": plain(record.attachments.get("check")),
    }


def comparison_state(comparison: Comparison) -> State:
    runs = zip(comparison.labels, comparison.runs, strict=True)
    return {
        "runs": [{"label": label, "curves": Curves(record_of(run)).state()} for label, run in runs],
        "columns": [
            {"name": name, "cells": [cell_text(value) for value in values]}
            for name, values in comparison.columns.items()
        ],
        "note": comparison.note,
    }
