"""Compares the compiled step with the uncompiled one, since a fused kernel can be the fault."""

import math
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from workbench.engine.execution.executor import Executor
from workbench.engine.execution.transaction import Transaction
from workbench.engine.parity import cures, figures, measure, tolerances
from workbench.engine.parity.figures import Figures
from workbench.engine.placement.rules import EVERYTHING, Placement, Rule
from workbench.engine.step.dry_run import DryRun
from workbench.engine.tracing.find_refusal import first_culprit
from workbench.engine.tracing.trace import Trace
from workbench.engine.tracing.tracer import Tracer
from workbench.records.check import OWN_CODE, Compared

_FLOAT32_TOLERANCE = 1e-3
_MOST_CULPRITS = 4
_UNEXPLAINED = "No move of an op cures it. Pass compile=False."


@dataclass(frozen=True)
class _Gap:
    """The largest difference between the two steps, and what the compiled one was made of."""

    phase: str
    error: float
    tolerance: float
    trace: Trace
    has_nan: bool

    @property
    def differs(self) -> bool:
        return self.error > self.tolerance

    def row(self, layer: str = "", op: str = OWN_CODE, **fields: Any) -> Compared:
        ruling = measure.Ruling(self.error, self.tolerance).unless_nan(self.has_nan)
        outcome = (*ruling.figures, ruling.status)
        return replace(
            Compared(layer, op, self.phase, *outcome, compiled=True, note=ruling.note), **fields
        )


def compare(step: DryRun) -> list[Compared]:
    """One row for the whole step, or one for each op whose move cures a difference."""
    if not step.executor.compiler.enabled:
        return []
    rows: list[Compared] = []
    gap = _Pair(step).gap()
    if reason := next((r for r in gap.trace.fallbacks.values() if r.kind == "compile"), None):
        note = f"The step runs uncompiled. {reason.message}"
        return [Compared("", OWN_CODE, "forward", None, None, "skipped", compiled=True, note=note)]
    while gap.differs:
        row = _culprit(step, gap) if len(rows) < _MOST_CULPRITS else None
        if row is None:
            return [*rows, gap.row(note=_UNEXPLAINED)]
        if any((known.op, known.device) == (row.op, row.device) for known in rows):
            # Each search compiles many steps, so an op that is wrong twice moves everywhere.
            row = replace(row, layer=EVERYTHING, source="")
        rows.append(row)
        step = step.under(step.routing.copy(placement=cures.cured(step.routing, [row])))
        gap = _Pair(step).gap()
    return rows or [gap.row()]


def _culprit(step: DryRun, gap: _Gap) -> Compared | None:
    """The first op that must leave its device for the compiled step to match the uncompiled."""
    placement = step.routing.placement
    for device in ("gpu", "cpu"):
        sources = {(op.layer, op.op): op.source for op in gap.trace.ops if op.device == device}

        def fails(kept: list[Any], device: str = device, places: Any = sources) -> bool:
            staying = set(kept)
            rules = [
                Rule(layer, op, device if (layer, op) in staying else cures.other(device))
                for layer, op in places
            ]
            trial = Placement(placement.layers, [*placement.rules, *rules])
            return _Pair(step.under(step.routing.copy(placement=trial))).gap().differs

        if place := first_culprit(list(sources), fails):
            return gap.row(*place, device=device, source=sources[place[0], place[1]])
    return None


class _Pair:
    """The step compiled and uncompiled, under one placement."""

    def __init__(self, step: DryRun) -> None:
        self._dry_run, self._tasks = step, step.tasks

    def gap(self) -> _Gap:
        fused, plain, trace = self._both()
        eps = tolerances.epsilon(getattr(mx, op.dtype, mx.bool_) for op in trace.ops)
        half = tolerances.is_half(eps)
        tolerance = 8 * eps if half else _FLOAT32_TOLERANCE
        floors = self._floors(plain, tolerance)
        errors = figures.errors(fused, plain, floors)
        moved = dict.fromkeys(errors, 0.0)
        if max(errors.values()) > tolerance:
            # Fused kernels round differently, and a deep model or a ReLU at zero magnifies that.
            # A fault is still there with the weights' last bits changed, and outweighs the change.
            fused, shaken, _ = self._both(shake=eps if half else 8 * eps)
            again = figures.errors(fused, shaken, floors)
            errors = {key: min(error, again[key]) for key, error in errors.items()}
            moved = figures.errors(shaken, plain, floors)
        allowed = {
            key: max(tolerance, 4 * by if math.isfinite(by) else 0) for key, by in moved.items()
        }
        worst = max(errors, key=lambda key: errors[key] / allowed[key])
        loss = figures.LOSS
        loss_is_right = errors[loss] <= max(eps if half else 32 * eps, 4 * moved[loss])
        phase = "backward" if worst[0] == "gradient" and loss_is_right else "forward"
        return _Gap(
            phase, errors[worst], allowed[worst], trace, figures.both_have_nan(fused, plain)
        )

    def _step(self, tracer: Tracer, given: Any, *parts: Any) -> Any:
        """One step. The optimizer gets the `given` gradients, as it magnifies tiny differences."""
        values, gradients = self._tasks.differentiate(tracer, *parts)
        report = self._tasks.update.apply(tracer, gradients if given is None else given)
        return values, gradients, report

    def _both(self, shake: float = 0.0) -> tuple[Figures, Figures, Trace]:
        executor = self._dry_run.executor
        with figures.shaken_weights(self._dry_run, shake):
            fused, gradients, trace = self._run(executor, None)
            plain, _, _ = self._run(executor.fork(compile=False), gradients)
        return fused, plain, trace

    def _run(self, executor: Executor, given: Any) -> tuple[Figures, Any, Trace]:
        before, step = self._weights(), self._dry_run
        work = replace(step.work, task=self._step, args=(given, *step.batch.parts))
        with Transaction(executor.state):
            (values, gradients, _), trace = executor.run(work)
            after = self._weights()
        found = figures.of_pass(values, gradients)
        for path, weight in after.items():
            with np.errstate(invalid="ignore"):
                found["change", path] = measure.to_numpy(weight) - measure.to_numpy(before[path])
        return found, gradients, trace

    def _weights(self) -> dict[str, mx.array]:
        return dict(tree_flatten(self._tasks.model.trainable_parameters()))

    def _floors(self, plain: Figures, tolerance: float) -> dict[figures.Key, float]:
        """A change cannot be finer than the last bit of its weight."""
        floors = {figures.LOSS: 0.0} | figures.gradient_floors(self._dry_run, plain)
        for path, weight in self._weights().items():
            last_bit = tolerances.epsilon([weight.dtype]) * figures.norm(measure.to_numpy(weight))
            floors["change", path] = last_bit / tolerance
        return floors
