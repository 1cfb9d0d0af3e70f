"""Finds the batch for a dry run, and undoes whatever the run changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from workbench.engine import data
from workbench.engine.devices.device import logger
from workbench.engine.memory.limit import limit_for
from workbench.engine.memory.runner import Runner
from workbench.engine.step.dry_run import DryRun
from workbench.engine.step.tasks import Step
from workbench.engine.tracing.ceiling import TooLarge
from workbench.errors import DeviceError, WorkbenchError
from workbench.records.profile import size


@contextmanager
def trial_step(runner: Runner, x: Any, y: Any, only_to_weigh: bool) -> Iterator[DryRun]:
    tasks = runner.tasks
    step = tasks.latest or Step([])
    if x is None and y is None and tasks.full_batch:
        batch = tasks.full_batch
        batch = batch if only_to_weigh else next(runner.planner.in_trial_parts(batch))
    elif x is None and not tasks.objective.takes(0):
        raise WorkbenchError(
            "There is no batch to run: no x was given, and this trainer has not trained yet. "
            "Pass one, as in x[:32], y[:32]."
        )
    else:
        batch = data.single_batch(x, y, tasks.objective.takes)
    for node in tasks.state.captured.iterators[:1]:
        logger.warning("A dry run advances %r, which cannot be put back.", node.attribute.key)
    work = tasks.work_for(Step([batch], batch_size=step.batch_size), batch)
    work = replace(work, tapes=False, ceiling=limit_for(tasks.executor.routing.devices).impossible)
    try:
        with tasks.borrowed(lazily=only_to_weigh):
            yield DryRun(tasks, tasks.executor.fork(), batch, work.quietly())
    except TooLarge as error:
        raise DeviceError(
            f"A step on these {batch.size:,} samples needs at least {size(error.peak)}, and the "
            "machine has less. This tool runs it in one piece, so pass fewer samples."
        ) from None
