"""Compares the whole step's gradients with its ops on the GPU and with them on the CPU.

An op's replay gets a gradient of noise, laid out plainly. Here it gets the step's own, which may be
broadcast, transposed or reversed, and every call and second derivative takes part.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import mlx.core as mx

from workbench.engine.backend.calls import Call
from workbench.engine.backend.hooks import Function
from workbench.engine.execution.transaction import Transaction
from workbench.engine.parity import cures, figures, measure, referee, ties, tolerances
from workbench.engine.parity.figures import Figures, Key
from workbench.engine.placement.routing import Place, Route
from workbench.engine.step.dry_run import DryRun
from workbench.engine.tracing.find_refusal import first_culprit
from workbench.engine.tracing.trace import Trace
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.records.check import OWN_CODE, WHOLE_STEP, Compared
from workbench.records.plan import LOSS, OPTIMIZER

# Each shake is twice the one before. A ReLU that flips between the devices is then soon outweighed.
_SHAKES, _LARGEST_SHAKE = 4, 0.016
_MOST_CULPRITS = 4
_NOTE = "It shows only in the whole step, so it may depend on how the op's arrays lie in memory."


def compare(step: DryRun, rows: Sequence[Compared], trace: Trace) -> list[Compared]:
    """One row for the whole step, or one for each op at fault. `rows` are those of single ops."""
    sides = _Sides(step, rows, trace)
    faults: list[Compared] = []
    while (gap := sides.gap(sides.movable)).status == "differs" and len(faults) < _MOST_CULPRITS:
        place = first_culprit(sides.movable, lambda kept: sides.gap(kept).status == "differs")
        if place is None:
            break
        faults.append(sides.judge(place))
    if faults and gap.status != "differs":
        return faults
    return [*faults, _row(("", WHOLE_STEP), gap)]


def _row(place: Place, ruling: measure.Ruling, source: str = "") -> Compared:
    outcome = (*ruling.figures, ruling.status, ruling.device)
    return Compared(place[0], place[1], "backward", *outcome, source=source, note=ruling.note)


class _Sides:
    """The step with its movable ops on the CPU, against the same with some of them on the GPU.

    Layers stay where they are, so both take the same branches. So do the ops whose results are
    already known to differ by more than rounding, or that may choose among equal values.
    """

    def __init__(self, step: DryRun, rows: Sequence[Compared], trace: Trace) -> None:
        self._step = step
        rows = [row for row in rows if row.op != OWN_CODE and row.layer != OPTIMIZER]
        self._sources: dict[Place, str] = {(row.layer, row.op): row.source for row in rows}
        dtypes = {getattr(mx, op.dtype, mx.bool_) for op in trace.ops}
        eps = tolerances.epsilon(dtypes)
        self._tolerance = tolerances.of_layer(dtypes)
        rounding = 2 * eps if tolerances.is_half(eps) else tolerances.TF32
        staying = {(row.layer, row.op) for row in rows if _must_stay(row, rounding)}
        self.movable = [place for place in self._sources if place not in staying]
        worst = max((r.error or 0 for r in rows if (r.layer, r.op) not in staying), default=0)
        self._shake = max(worst, eps if tolerances.is_half(eps) else 8 * eps)
        self._fixed: dict[Place, str] = {}
        self._on_cpu: dict[int, Figures] = {}

    def gap(self, on_gpu: Collection[Place]) -> measure.Ruling:
        """Compare with the CPU. A difference must survive, and outweigh, a shake of the weights."""
        reference, found = self._reference(), self._run(on_gpu)
        floors = figures.gradient_floors(self._step, reference)
        errors = figures.errors(found, reference, floors)
        allowed = dict.fromkeys(errors, self._tolerance)
        for draw in range(1, _SHAKES + 1):
            if all(errors[key] <= allowed[key] for key in errors):
                break
            again = figures.errors(self._run(on_gpu, draw), self._reference(draw), floors)
            for key, moved in figures.errors(self._reference(draw), reference, floors).items():
                errors[key] = min(errors[key], again[key])
                allowed[key] = max(allowed[key], 4 * moved if math.isfinite(moved) else 0)
        worst: Key = max(errors, key=lambda key: errors[key] / allowed[key])
        ruling = measure.Ruling(errors[worst], allowed[worst])
        return ruling.unless_nan(figures.both_have_nan(found, reference))

    def judge(self, place: Place) -> Compared:
        """The row for the first op that makes a difference, which from now on stays put."""
        earlier = self.movable[: self.movable.index(place)]
        gap, device = self.gap([*earlier, place]), None
        truth = self._step.attempt(lambda: self._run(earlier, refereed=place))
        if not isinstance(truth, Exception):
            floors = figures.gradient_floors(self._step, truth)
            off = {
                name: max(figures.errors(self._run(on_gpu), truth, floors).values())
                for name, on_gpu in (("cpu", earlier), ("gpu", [*earlier, place]))
            }
            better, worse = sorted(off, key=off.__getitem__)
            device = worse if off[better] <= gap.tolerance < off[worse] else None
        self.movable.remove(place)
        self._fixed[place], self._on_cpu = cures.other(device or "gpu"), {}
        return _row(
            place, dataclasses.replace(gap, device=device, note=_NOTE), self._sources[place]
        )

    def _reference(self, draw: int = 0) -> Figures:
        if draw not in self._on_cpu:
            self._on_cpu[draw] = self._run((), draw)
        return self._on_cpu[draw]

    def _run(self, on_gpu: Collection[Place], draw: int = 0, refereed: Any = None) -> Figures:
        step = self._step
        devices = dict.fromkeys(self.movable, "cpu") | dict.fromkeys(on_gpu, "gpu") | self._fixed
        routing = cures.rerouted(step.routing, lambda *place: devices.get(place))
        observers: Any = (*step.work.observers, lambda tracer: _Refereed(tracer, refereed))
        work = dataclasses.replace(step.work, task=step.tasks.differentiate, observers=observers)
        share = min(self._shake * 2 ** (draw - 1), _LARGEST_SHAKE) if draw else 0
        with (
            figures.shaken_weights(step, share, draw),
            Transaction(step.executor.state),
        ):
            result, _ = step.under(routing, compile=False).executor.run(work)
        return figures.of_pass(*result)


def _must_stay(row: Compared, rounding: float) -> bool:
    # Where a loss saturates, its gradient is all rounding, and every weight's inherits that.
    saturates = row.layer == LOSS and tolerances.saturates(row.op)
    is_off = row.status != "agrees" or (row.error or 0) > rounding
    return is_off or saturates or ties.may_choose(row.op) or row.op.startswith("random.")


class _Refereed(Observer):
    """Has the referee compute one op in one layer, if any is named."""

    def __init__(self, tracer: Tracer, place: Place | None) -> None:
        super().__init__(tracer)
        self._place = place

    def prepare(self, proceed: Function, call: Call, route: Route) -> tuple[Call, str]:
        usual, kernel = proceed(call, route)
        if (call.layer, call.op) != self._place:
            return usual, kernel
        if (wide := referee.in_float64(call)) is None:
            raise ValueError(f"The referee cannot compute {call.op}.")
        return referee.rounded(wide, usual), "stock"
