"""Compares the CPU with the GPU on one batch, and names the op, phase and device at fault."""

import weakref
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from workbench.engine.devices.device import gpu_problem
from workbench.engine.parity import by_layer, by_op, compiled, cures, whole_step
from workbench.engine.parity.recording import Recorder
from workbench.engine.step.dry_run import DryRun
from workbench.engine.trainer import Trainer, dry_run
from workbench.engine.training.front import log_of
from workbench.engine.training.placed_model import PlacedModel
from workbench.records.check import WHOLE_STEP, Check, Compared
from workbench.records.stamp import Rules

# A value that is wholly wrong, such as NaN or zero, hides the faults behind it. So the comparison
# is made again with that op moved, up to this many times in all.
_MOST_ROUNDS = 3
_NAN = (
    "The loss or a gradient is NaN on both devices, which would hide any fault. Check a batch on "
    "which the step is finite; `fit` names the op that first gives NaN."
)


def check(trainer: Trainer, x: Any = None, y: Any = None) -> Check:
    """Compare the two devices on one training step, without changing anything.

    Each op and each layer gets the same inputs, random draws and incoming gradients on both
    devices, and float64 decides which is wrong. The whole step's gradients are then compared across
    the devices, and the compiled step with the uncompiled one.

    Args:
        x: All of it is one batch. With none, the latest full batch trained on.

    Example:
        >>> result = wb.check(trainer, x[:32], y[:32])
        >>> result.first.layer, result.first.op, result.first.phase, result.first.device
        ('layers.2', 'multiply', 'backward', 'gpu')
        >>> result.apply()
    """
    with dry_run(trainer, x, y) as step:
        devices = step.routing.devices
        rows = _compare(step) if devices.gpu else []
    log = log_of(trainer)
    stamp = log.stamp(step.batch)
    if devices.gpu:
        is_nan = any((row.op, row.status) == (WHOLE_STEP, "skipped") for row in rows)
        reason = _NAN * is_nan
    elif devices.forced:
        reason = "WORKBENCH_DEVICE=cpu hides the GPU. Unset it."
    else:
        reason = (
            f"There is no second device. {gpu_problem()} To try the check without a GPU, give the "
            "trainer gpu=wb.SimulatedGPU()."
        )
    result = Check(rows, devices.hardware, reason, _Cure(log.placed), stamp)
    result.find_trainer = link = weakref.ref(trainer)
    result.find_present = lambda: log_of(alive).stamp() if (alive := link()) else None
    log.add_result(result)
    return result


class _Cure:
    def __init__(self, placed: PlacedModel) -> None:
        self._placed = placed

    def move(self, faults: Sequence[Compared]) -> None:
        self._placed.notice_new_layers()
        self._placed.set_placement(cures.cured(self._placed.routing, faults))
        self._placed.replan()  # The check has changed, even if the rules were already in force.

    def holds(self, faults: Sequence[Compared]) -> bool:
        return not any(cures.is_in_use(self._placed.routing, row) for row in faults)

    def rules(self, faults: Sequence[Compared]) -> Rules:
        found = (cures.rule_for(self._placed.routing, row) for row in faults)
        return [asdict(rule) for rule in found if rule]


def _compare(step: DryRun) -> list[Compared]:
    routing = step.routing

    def cured(rows: list[Compared]) -> tuple[DryRun, list[Compared]]:
        faults = [row for row in rows if row.device and cures.is_in_use(step.routing, row)]
        return step.under(step.routing.copy(placement=cures.cured(step.routing, faults))), faults

    for _ in range(_MOST_ROUNDS):
        recorder = step.rehearse(lambda tracer: tracer.attach(Recorder))
        rows = _uncompiled_rows(step, recorder)
        step, faults = cured(rows)
        if not any(row.phase == "forward" and (row.error or 0) >= 1 for row in faults):
            break
    whole = whole_step.compare(step, rows, recorder.tracer.trace)
    step, _ = cured(whole)
    found = {(row.layer, row.op, row.phase) for row in whole}
    rows = [row for row in rows if (row.layer, row.op, row.phase) not in found] + whole
    rows = [replace(row, status="avoided") if cures.is_cured(routing, row) else row for row in rows]
    return rows + compiled.compare(step)


def _uncompiled_rows(step: DryRun, recorder: Recorder) -> list[Compared]:
    """The worst row of each layer, op and phase, in the order of the step."""
    timed = by_op.compare_other_branches(step, recorder) + by_op.compare(step, recorder)
    # A faulty op in one branch of a layer makes that layer differ too, and is the cause.
    explained = recorder.branching & {row.layer for _, row in timed if not row.ok}
    of_layers = by_layer.compare(step, recorder.borders)
    timed += [(time, row) for time, row in of_layers if row.ok or row.layer not in explained]
    worst: dict[tuple[str, str, str], Compared] = {}
    for _, row in sorted(timed, key=lambda pair: pair[0]):
        key = (row.layer, row.op, row.phase)
        if key not in worst or _severity(row) > _severity(worst[key]):
            worst[key] = row
    return list(worst.values())


def _severity(row: Compared) -> tuple[bool, bool, bool, float]:
    return not row.ok, row.device is not None, row.status != "agrees", row.ratio
