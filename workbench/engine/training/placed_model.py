"""A model with its devices, its placement rules and its latest trace."""

import dataclasses
import logging
import os
from typing import Any

import mlx.nn as nn

from workbench.engine.arguments import one_of
from workbench.engine.backend.calls import layer_name
from workbench.engine.backend.lookout import lookout
from workbench.engine.backend.source_lines import callers
from workbench.engine.devices.device import Device, Devices, device_name, logger
from workbench.engine.findings.weights import tied_weights
from workbench.engine.placement.layers import Layers
from workbench.engine.placement.routing import Routing
from workbench.engine.placement.rules import Placement
from workbench.engine.tracing.plan import plan_of
from workbench.engine.tracing.trace import Trace
from workbench.engine.training.freezing import Freezing
from workbench.errors import FallbackError, WorkbenchError
from workbench.records.events import Signal
from workbench.records.logs import Fallback, Finding
from workbench.records.plan import Plan

_MOST_TIES = 4


class PlacedModel:
    """What a trainer or a watched session runs its steps on.

    Attributes:
        trace: The latest trace of a training step.
        changed: Sent when the rules, the layers, their freezing or the plan have changed.
    """

    def __init__(
        self, model: nn.Module, device: Any, gpu: Device | None, fallback: str, cpu_kernels: str
    ) -> None:
        if not isinstance(model, nn.Module):
            raise WorkbenchError(
                f"The model is a {type(model).__name__}, and must be an instance of mlx.nn.Module. "
                "Subclass that, and pass the instance."
            )
        _follow_log_variable()
        self.model = model
        self.raises_on_fallback = one_of("fallback", fallback, ("cpu", "error")) == "error"
        self.routing = Routing(
            Devices(gpu),
            device_name(device),
            Placement(Layers(model)),
            one_of("cpu_kernels", cpu_kernels, ("auto", "tuned", "stock")),
            lookout.refusals(),
        )
        self.freezing = Freezing(self.routing)
        self.trace = Trace()
        self.changed = Signal()
        self._plan: Plan | None = None
        self._ties: dict[str, Finding] = {}
        self._caller = callers()[1]

    def refresh(self) -> None:
        """Take note of the user's present line, and of any layers that were added since."""
        self._caller = callers()[1]
        self.notice_new_layers()
        # Any pass through the model gives its arrays new handles, and then a tie no longer shows.
        self._ties |= {f.layer: f for f in tied_weights(self.model, self.routing.placement.layers)}

    def take_ties(self) -> list[Finding]:
        """The findings for tied weights that no run has reported yet."""
        ties, self._ties = self._ties, {}
        return list(ties.values())[:_MOST_TIES]

    def notice_new_layers(self) -> None:
        placement, layers = self.routing.placement, Layers(self.model)
        if are_new := not layers.same_as(placement.layers):
            self.routing.placement = Placement(layers, placement.rules)
        if self.freezing.notice() or are_new:
            self.replan()

    def notice_freezing(self) -> None:
        if self.freezing.notice():
            self.replan()

    def set_placement(self, placement: Placement) -> None:
        if placement.rules != self.routing.placement.rules:
            self.routing.placement = placement
            self.replan()

    def set_trace(self, trace: Trace, replan: bool) -> None:
        known, self.trace = self.trace, trace
        # Only the largest batches are surveyed, and those only once.
        replan |= bool(trace.costs) and (trace.costs, trace.recomputed) != (
            known.costs,
            known.recomputed,
        )
        trace.costs = trace.costs or known.costs
        # An epoch's smaller last batch changes only shapes, and is not worth a new plan.
        if replan or _routes(trace) != _routes(known):
            self.replan()

    def plan(self) -> Plan:
        """The layers on their present devices, and the latest traced ops. It never traces."""
        if self._plan is None:
            self._plan = plan_of(self.routing, self.trace)
        return self._plan

    def replan(self) -> None:
        self._plan = None
        self.changed.send()

    def approve(self, trace: Trace) -> None:
        """Raise if `trace` has a fallback, and the user asked for an error instead."""
        if self.raises_on_fallback and trace.fallbacks:
            row = self.with_source(next(iter(trace.fallbacks.values())))
            raise FallbackError(
                f"{describe_fallback(row)}\nThat is an error because of fallback='error'; with "
                "fallback='cpu' training would go on."
            )

    def with_source(self, row: Fallback) -> Fallback:
        """An op that only MLX's own layers call is put down to the user's call of the trainer."""
        return row if row.source else dataclasses.replace(row, source=self._caller)


def _routes(trace: Trace) -> list[tuple[str, ...]]:
    return [(op.layer, op.op, op.device, op.reason) for op in trace.ops]


def describe_fallback(row: Fallback) -> str:
    op = "an op" if row.op == "*" else row.op
    where = ("the step" if row.layer == "*" else layer_name(row.layer)) + (
        f" ({row.source})" if row.source else ""
    )
    headline = {
        "no-gpu": "the GPU was asked for, and there is none.",
        "retry": "the work on a step was cut short.",
        "crash": f"{op} in {where} crashed on the {row.from_device.upper()}.",
        "memory": "the batch does not fit in memory as it is.",
        "compile": f"{where} cannot be compiled.",
        "gradient": f"MLX has no gradient for {op} in {where}.",
    }.get(row.kind, f"the {row.from_device.upper()} refused {op} in {where}.")
    return f"{headline}\n  {row.message}\n  {row.remedy}"


def _follow_log_variable() -> None:
    level = os.environ.get("WORKBENCH_LOG", "").strip().lower()
    if level:
        logger.setLevel(
            one_of("WORKBENCH_LOG", level, ("debug", "info", "warning", "error")).upper()
        )
        if not logger.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("workbench: %(message)s"))
            logger.addHandler(handler)
