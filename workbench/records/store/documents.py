"""The JSON files of a run, to and from its record."""

from collections.abc import Iterable
from typing import Any, TypeVar

from workbench.records.events import PlacementChanged
from workbench.records.logs import Fallback, FallbackLog, Finding
from workbench.records.plan import Hardware, Plan, PlannedLayer, PlannedOp
from workbench.records.record import RunRecord
from workbench.records.rows import Rows
from workbench.records.store.files import header

RUN, LOG, PLAN, ATTACHMENTS = "run.json", "log.json", "plan.json", "attachments.json"

Row = TypeVar("Row")


def run_document(record: RunRecord, edition: str) -> dict[str, Any]:
    return {
        **header("run"),
        "name": record.name,
        "status": record.status,
        "error": record.error,
        "total_steps": record.total_steps,
        "hardware": vars(record.hardware),
        "settings": record.settings,
        "edition": edition,
    }


def read_run(record: RunRecord, content: dict[str, Any]) -> None:
    record.name = str(content["name"])
    record.status = str(content["status"])
    record.error = str(content["error"])
    record.total_steps = content["total_steps"]
    record.hardware = _row(Hardware, content["hardware"])
    record.settings = dict(content["settings"])


def log_document(record: RunRecord) -> dict[str, Any]:
    return {
        "step": record.step,
        "memory": record.memory,
        "placements": _dicts(record.placements),
        "fallbacks": _dicts(record.fallbacks.rows()),
        "findings": _dicts(record.findings),
    }


def read_log(record: RunRecord, content: dict[str, Any]) -> None:
    record.memory = int(content["memory"])
    record.placements = [_row(PlacementChanged, row) for row in content["placements"]]
    record.fallbacks = FallbackLog([_row(Fallback, row) for row in content["fallbacks"]])
    record.findings = [_row(Finding, row) for row in content["findings"]]


def plan_document(plan: Plan) -> dict[str, Any]:
    return {"hardware": vars(plan.hardware), "layers": _dicts(plan.layers), "ops": _dicts(plan.ops)}


def read_plan(record: RunRecord, content: dict[str, Any]) -> None:
    hardware = _row(Hardware, content["hardware"])
    ops = Rows(PlannedOp, (_row(PlannedOp, row) for row in content["ops"]), hardware.note)
    layers = (_row(PlannedLayer, row) for row in content["layers"])
    record.plan = Plan(ops, Rows(PlannedLayer, layers, hardware.note), hardware)


def read_attachments(record: RunRecord, content: dict[str, Any]) -> None:
    record.attachments = dict(content)


def _dicts(rows: Iterable[object]) -> list[dict[str, Any]]:
    return [vars(row) for row in rows]


def _row(kind: type[Row], content: dict[str, Any]) -> Row:
    """Unknown fields are skipped, so that a later release can add some within one format."""
    known = kind.__dataclass_fields__  # type: ignore[attr-defined]
    fields = {name: value for name, value in content.items() if name in known}
    if fields.get("shape") is not None:
        fields["shape"] = tuple(fields["shape"])
    return kind(**fields)
