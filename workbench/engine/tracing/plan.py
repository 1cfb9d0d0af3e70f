"""The plan of a step, from the rules as they stand and a trace that may be older."""

import dataclasses

from workbench.engine.placement.layers import lineage
from workbench.engine.placement.routing import Routing
from workbench.engine.tracing.trace import Trace
from workbench.records.plan import LOSS, OPTIMIZER, Plan, PlannedLayer, PlannedOp
from workbench.records.rows import Rows


def plan_of(routing: Routing, trace: Trace) -> Plan:
    layers, devices = routing.placement.layers, routing.devices

    def where(path: str, op: str | None = None) -> tuple[str, str]:
        name, reason = routing.wanted(path, op)
        if op is None and ((path, "*"), (device := devices.named(name)).name) in routing.refused:
            return devices.other_than(device).name, "fallback"
        missing = name == "gpu" and devices.gpu is None and not devices.forced
        return devices.named(name).name, "fallback" if missing else reason

    def op_now(op: PlannedOp) -> PlannedOp:
        device, reason = where(op.layer, op.op)
        # A fallback stands unless a rule has since put the op where it fell back to.
        if op.reason == "code" or (
            op.reason == "fallback" and (device, reason) != (op.device, "rule")
        ):
            return op
        return dataclasses.replace(op, device=device, reason=reason)

    counts, kept = layers.parameter_counts(), trace.kept()

    def recompute(path: str) -> str:
        if routing.placement.recomputes(path):
            return "rule"
        return "fallback" * (not trace.recomputed.isdisjoint(lineage(path)))

    def layer_row(path: str, kind: str) -> PlannedLayer:
        parameters, trainable = counts.get(path, (0, 0))
        return PlannedLayer(
            *(path, layers.parents[path], kind, parameters, trainable, trace.shapes.get(path)),
            *where(path),
            kept=kept.get(path, 0) if trace.costs and path != OPTIMIZER else None,
            recompute=recompute(path),
        )

    rows = [layer_row(path, type(module).__name__) for path, module in layers.by_path.items()]
    rows += [layer_row(LOSS, "loss"), layer_row(OPTIMIZER, "optimizer")]
    note = devices.hardware.note
    ops = Rows(PlannedOp, map(op_now, trace.ops), note)
    return Plan(ops, Rows(PlannedLayer, rows, note), devices.hardware)
