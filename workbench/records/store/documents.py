"""Converts between a run's record and its JSON files.

Unknown fields are skipped, so that a later release can add some within one format.
"""

import re
import time
from pathlib import Path
from typing import Any

from msgspec import convert

from workbench.records.events import FreezingChanged, PlacementChanged
from workbench.records.logs import Fallback, FallbackLog, Finding
from workbench.records.plan import Hardware, Plan, PlannedLayer, PlannedOp
from workbench.records.record import RunRecord
from workbench.records.rows import Rows
from workbench.records.store.files import header

RUN, LOG, PLAN, ATTACHMENTS = "run.json", "log.json", "plan.json", "attachments.json"


def run_document(record: RunRecord) -> dict[str, Any]:
    return {
        **header("run"),
        "name": record.name,
        "began": record.began,
        "status": record.status,
        "error": record.error,
        "total_steps": record.total_steps,
        "hardware": record.hardware,
        "settings": record.settings,
        "edition": record.id,
    }


def read_run(record: RunRecord, content: dict[str, Any]) -> None:
    record.name, record.id = str(content["name"]), str(content.get("edition"))
    record.status = str(content["status"])
    record.error = str(content["error"])
    record.total_steps = content["total_steps"]
    record.hardware = convert(content["hardware"], Hardware)
    record.settings = dict(content["settings"])
    if record.path:
        record.began = str(content.get("began") or _began(record.path))


def _began(folder: Path) -> str:
    """When a run that did not store it began: by its folder's name, or else its oldest file."""
    if stamp := re.search(r"-(\d{4})(\d\d)(\d\d)-(\d\d)(\d\d)(\d\d)(-\d+)?$", folder.name):
        return "{}-{}-{} {}:{}:{}".format(*stamp.groups())
    oldest = min(path.lstat().st_mtime for path in folder.glob("[!.]*"))
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(oldest))


def counts(record: RunRecord) -> dict[str, int]:
    """How much each of the other files holds, by which a reader knows one that was cut short."""
    return {
        "epochs": record.closed_epochs,
        "logged": sum(map(len, record.logged.values())),
        "media": len(record.media.entries),
        "layers": len(record.layer_stats.readings),
    }


def log_document(record: RunRecord) -> dict[str, Any]:
    return {
        "step": record.step,
        "counts": counts(record),
        "memory": record.memory,
        "memory_limit": record.memory_limit,
        "placements": record.placements,
        "freezes": record.freezes,
        "fallbacks": record.fallbacks.rows(),
        "findings": record.findings,
        "offers": record.offers if record.live else {},
        "ended_as_nan": {"steps": record.values.ended_as_nan, "epochs": record.epochs.ended_as_nan},
    }


def read_log(record: RunRecord, content: dict[str, Any]) -> None:
    record.memory = int(content["memory"])
    record.memory_limit = convert(content.get("memory_limit"), int | None)
    record.placements = convert(content["placements"], list[PlacementChanged])
    record.freezes = convert(content.get("freezes", []), list[FreezingChanged])
    record.fallbacks = FallbackLog(convert(content["fallbacks"], list[Fallback]))
    record.findings = convert(content["findings"], list[Finding])
    record.offers = convert(content.get("offers", {}), dict[str, Any])


def read_endings(record: RunRecord, stored: dict[str, list[str]] | None) -> None:
    """Tell a figure that ended as NaN from one with a gap at its end, after the curves are read."""
    # Where an older release did not say, only a watched loop is likely to have left gaps.
    has_gaps = record.settings.get("loop") == "watch"
    for key, series in (("steps", record.values), ("epochs", record.epochs)):
        assumed = [name for name in series.names if name == "loss" or not has_gaps]
        series.set_ended_as_nan(assumed if stored is None else stored.get(key, ()))


def plan_document(plan: Plan) -> dict[str, Any]:
    return {"hardware": plan.hardware, "layers": plan.layers, "ops": plan.ops}


def read_plan(record: RunRecord, content: dict[str, Any]) -> None:
    hardware = convert(content["hardware"], Hardware)
    ops = Rows(PlannedOp, convert(content["ops"], list[PlannedOp]), hardware.note)
    layers = convert(content["layers"], list[PlannedLayer])
    record.plan = Plan(ops, Rows(PlannedLayer, layers, hardware.note), hardware)


def read_attachments(record: RunRecord, content: dict[str, Any]) -> None:
    record.attachments = dict(content)
