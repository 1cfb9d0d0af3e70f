"""Tries ever larger learning rates for a step each, and then undoes it all."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from workbench.engine import data
from workbench.engine.backend.internals import schedules_of
from workbench.engine.backend.random_state import RandomStream
from workbench.engine.checkpoints.host_random import HostRandom
from workbench.engine.data.batch import Batch
from workbench.engine.devices.device import logger
from workbench.engine.execution.transaction import State
from workbench.engine.findings import non_finite
from workbench.engine.memory.runner import Runner
from workbench.engine.step.distributed import Ranks
from workbench.engine.step.rates import groups_of
from workbench.engine.step.tasks import Step, Tasks
from workbench.engine.tracing.error_notes import with_short_tracebacks
from workbench.engine.trainer import Trainer, aside, planner_of, random_key_of, tasks_of
from workbench.engine.training.settings import peak_rates
from workbench.errors import DataError, NonFiniteError, WorkbenchError
from workbench.records.rate_search import RateSearch, smooth, suggest_rate

_RATES = np.geomspace(1e-8, 1e2, 101)
# The loss has run away once it is this many times its first size above where it began.
_RUNAWAY, _CALM_STEPS = 4, 15
_OPPONENTS = " It is the sum of the phases' losses, which says little if they oppose one another."


@with_short_tracebacks
def find_learning_rate(
    trainer: Trainer, x: Any = None, y: Any = None, *, batch_size: int = 32
) -> RateSearch:
    """Plot the loss against the learning rate, and suggest one. It changes nothing.

    It trains for up to 100 steps from the present weights, at a rate that grows from 1e-8 to 100,
    and stops where the loss runs away.

    Args:
        x: With `y` and `batch_size`, the data as for `fit`. With none, the latest full batch.

    Example:
        >>> search = wb.find_learning_rate(trainer, x, y)
        >>> trainer.optimizer.learning_rate = search.suggestion
    """
    with aside(trainer):
        tasks = tasks_of(trainer).fork()
        runner = Runner(tasks, planner_of(trainer).fork(tasks))
        if not (groups := list(groups_of(tasks.update.optimizer).values())):
            raise WorkbenchError(
                f"This {type(trainer.optimizer).__name__} has no learning rate to find. Make it "
                "with one."
            )
        peaks, steps = peak_rates(tasks, groups), _steps(tasks, x, y, batch_size)
        ratios = [peak / peaks[0] if peaks[0] else 1.0 for peak in peaks]
        random = RandomStream(random_key_of(trainer))
        with _data_kept(x), random.in_use(privately=True), tasks.borrowed():
            for group in groups:
                schedules_of(group).pop("learning_rate", None)
            try:
                losses = np.array(_sweep(runner, list(zip(groups, ratios, strict=True)), steps))
            finally:
                runner.drop_next()
    rates, hardware = _RATES[: len(losses)].copy(), tasks.executor.routing.devices.hardware
    suggestion, verdict = suggest_rate(rates, losses)
    verdict += _OPPONENTS if tasks.phases else ""
    return RateSearch(rates, losses, smooth(losses), suggestion, verdict, hardware)


def _sweep(runner: Runner, groups: list[tuple[Any, float]], steps: Iterator[Step]) -> list[float]:
    """A step's loss comes before its update, so it speaks of the rate before."""
    tasks, losses = runner.tasks, list[float]()
    for rate, step in zip((*_RATES, 0.0), steps, strict=False):
        for group, ratio in groups:
            group.learning_rate = float(rate * ratio)
        tasks.executor.settle()
        tasks.state.scan()
        try:
            outcome = runner.train(step, Ranks(alone=True), lambda: None)
        except (WorkbenchError, RuntimeError) as error:
            if isinstance(error, DataError) or not losses[_CALM_STEPS:]:
                raise
            # With wild weights, a solver or an index may fail.
            logger.warning(
                "The search ends at the rate %.2g, where the step failed: %s", rate, error
            )
            break
        if not outcome.is_finite:
            if losses:
                break
            finding = non_finite.explain(tasks, step, outcome, runner.planner.in_trial_parts)
            raise NonFiniteError(finding.message)
        if outcome.commit:
            outcome.commit()
        losses.append(outcome.values["loss"])
        first = losses[:_CALM_STEPS]
        if losses[_CALM_STEPS:] and losses[-1] > max(first) + _RUNAWAY * max(map(abs, first)):
            break
    return losses[1:]


def _steps(tasks: Tasks, x: Any, y: Any, batch_size: Any) -> Iterator[Step]:
    if isinstance(x, Iterator):
        raise DataError(
            f"x is a {type(x).__name__}, which the search would use up. Pass the function that "
            "makes it (`batches`, not `batches()`), or a list."
        )
    batches: Iterator[Batch]
    if x is None and y is None and tasks.full_batch:
        batches = itertools.repeat(tasks.full_batch)
    elif x is None and not tasks.objective.takes(0):
        raise DataError(
            "There is no data to try the rates on: no x was given, and this trainer has not "
            "trained yet. Call find_learning_rate(trainer, x, y)."
        )
    else:
        options = {"shuffle": True, "validation_data": None, "validation_split": 0.0, "seed": 0}
        feed, _ = data.training_feeds(x, y, batch_size=batch_size, **options)  # type: ignore[arg-type]
        batches = _full_batches(feed)
    groups = (list(itertools.islice(batches, tasks.accumulate)) for _ in itertools.count())
    return (Step(group, 1, group[0].size) for group in groups)


def _full_batches(feed: Any) -> Iterator[Batch]:
    """An epoch's remainder would put a spike in the curve."""
    for epoch in itertools.count(1):
        full = 0
        for batch in feed.batches(epoch):
            full = max(full, batch.size)
            if batch.rows is None or batch.size == full:
                yield batch


@contextmanager
def _data_kept(x: Any) -> Iterator[None]:
    """Put back what the user's data code changes: its generators, its lists and its counters."""
    source = None if isinstance(x, list) or hasattr(x, "dtype") else x
    random, state = HostRandom(), State({"data": source})
    large = state.captured.large_contents()
    random.begin_run(source)
    random.begin_epoch()
    with random.replaying_epoch(), state.borrowed():
        yield
    for path, _ in state.captured.large_contents().items() - large.items():
        logger.warning("The search ran your data's code, which changed %r in place.", path[-1])
