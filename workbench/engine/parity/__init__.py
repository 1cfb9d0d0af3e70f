"""Compares the CPU with the GPU on one batch, and names the op, phase and device at fault."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from workbench.engine.data.batch import Batch
from workbench.engine.devices.device import gpu_problem
from workbench.engine.parity import by_layer, by_op, compiled, cures
from workbench.engine.parity.recording import Bed, Recorder
from workbench.engine.step.tasks import Stepper
from workbench.engine.trainer import Trainer
from workbench.errors import WorkbenchError
from workbench.records.check import Check, Compared

# A value that is wholly wrong, such as NaN or zero, hides the faults behind it. So the comparison
# is made again with that op moved, up to this many times in all.
_MOST_ROUNDS = 3


def check(trainer: Trainer, x: Any = None, y: Any = None) -> Check:
    """Compare the two devices on one training step, without changing anything.

    Each op and each layer gets the same inputs, random draws and incoming gradients on both
    devices, and float64 decides which is wrong. The compiled step is then compared with the
    uncompiled one.

    Args:
        x: All of it is one batch. With none, the latest batch trained on.

    Example:
        >>> result = wb.check(trainer, x[:32], y[:32])
        >>> result.first.layer, result.first.op, result.first.phase, result.first.device
        ('layers.2', 'multiply', 'backward', 'gpu')
        >>> result.apply()
    """
    if not isinstance(trainer, Trainer):
        raise WorkbenchError(
            f"wb.check was given a {type(trainer).__name__}, and needs a wb.Trainer for the loss "
            "and the devices. Call wb.check(wb.Trainer(model, optimizer, loss), x, y)."
        )
    batch = trainer._batch_for(x, y)
    devices, run = trainer._routing.devices, trainer.run

    def attach() -> None:
        if run:
            run._record.attach("check", result.to_dict())

    def move(faults: Sequence[Compared]) -> None:
        trainer._notice_new_layers()
        trainer._set_placement(cures.cured(trainer._routing, faults))
        attach()

    if devices.gpu:
        result = Check(_compare(trainer._stepper, batch), devices.hardware, move=move)
    elif devices.forced:
        result = Check((), devices.hardware, "WORKBENCH_DEVICE=cpu hides the GPU. Unset it.")
    else:
        reason = (
            f"There is no second device. {gpu_problem()} To try the check without a GPU, give the "
            "trainer gpu=wb.SimulatedGPU()."
        )
        result = Check((), devices.hardware, reason)
    attach()
    return result


def _compare(stepper: Stepper, batch: Batch) -> list[Compared]:
    routing = stepper.runner.routing
    with stepper.on_loan(batch) as runner:
        bed = Bed(stepper, runner, batch.parts)
        for _ in range(_MOST_ROUNDS):
            rows = _uncompiled_rows(bed)
            faults = [row for row in rows if row.device and cures.is_in_use(bed.routing, row)]
            bed = bed.under(bed.routing.copy(placement=cures.cured(bed.routing, faults)))
            if not any(row.phase == "forward" and (row.error or 0) >= 1 for row in faults):
                break
        rows = [
            dataclasses.replace(row, status="avoided") if cures.is_cured(routing, row) else row
            for row in rows
        ]
        return rows + compiled.compare(bed)


def _uncompiled_rows(bed: Bed) -> list[Compared]:
    """The worst row of each layer, op and phase, in the order of the step."""
    recorder = bed.rehearse(Recorder)
    timed = by_op.compare(bed, recorder) + by_layer.compare(bed, recorder)
    worst: dict[tuple[str, str, str], Compared] = {}
    for _, row in sorted(timed, key=lambda pair: pair[0]):
        key = (row.layer, row.op, row.phase)
        if key not in worst or _severity(row) > _severity(worst[key]):
            worst[key] = row
    return list(worst.values())


def _severity(row: Compared) -> tuple[bool, bool, bool, float]:
    return not row.ok, row.device is not None, row.error is not None, row.ratio
