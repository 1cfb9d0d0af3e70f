"""From the arguments of `fit` to a run that has begun."""

import os
from dataclasses import dataclass
from typing import Any

from workbench.engine import data
from workbench.engine.arguments import whole_number
from workbench.engine.data.batch import Feed
from workbench.engine.data.iterable_feed import NoData
from workbench.engine.step.distributed import Ranks
from workbench.engine.step.losses import as_list
from workbench.engine.step.schedules import learning_rate_of
from workbench.engine.step.tasks import Tasks
from workbench.engine.training.controls import LoopControls
from workbench.engine.training.front import Front
from workbench.engine.training.loop import Job, Loop
from workbench.engine.training.resume import Progress
from workbench.engine.training.run_log import RunLog
from workbench.errors import DataError, WorkbenchError


@dataclass(frozen=True)
class Request:
    """The arguments of `fit`, unchecked."""

    x: Any
    y: Any
    epochs: Any
    steps: Any
    batch_size: Any
    shuffle: Any
    validation: tuple[Any, Any]  # The data, and the split.
    callbacks: Any
    resume: Any


class _OneStep(NoData):
    """With no data and no `steps`, an epoch is one step."""

    length = 1  # type: ignore[assignment]


class Launcher:
    """Starts one trainer's runs. `settings` are the trainer's own, which each run stores."""

    def __init__(
        self,
        log: RunLog,
        tasks: Tasks,
        name: str,
        runs_dir: str | os.PathLike[str] | None,
        settings: dict[str, Any],
    ) -> None:
        self.progress = Progress(log.placed, tasks, settings["seed"])
        self._log, self._tasks = log, tasks
        self._name, self._runs_dir, self._settings = name, runs_dir, settings

    def launch(self, request: Request, front: Front, in_background: bool) -> LoopControls:
        """Check `request` and begin its run, which the returned controls then drive."""
        ranks = Ranks()
        try:
            loop = self._make_loop(request, ranks)
            controls = LoopControls(loop, self.progress.random, front, in_background)
            loop.begin(controls, self._runs_dir if ranks.rank == 0 else None)
        except BaseException as error:
            if self._log.live:
                self._log.end(error)
            ranks.leave(failed=True)
            raise
        return controls

    def _make_loop(self, request: Request, ranks: Ranks) -> Loop:
        progress, seed = self.progress, self.progress.shuffle_seed
        job = self._job(request)  # Bad data is refused before a checkpoint changes anything.
        batch_size = whole_number("batch_size", request.batch_size, error=DataError)
        settings = self._settings | {
            "epochs": job.epochs,
            "steps": job.steps,
            "batch_size": batch_size,
            "shuffle": bool(request.shuffle),
            "validation_split": float(request.validation[1]),
            "processes": ranks.size,
            "learning_rate": learning_rate_of(self._tasks.update.optimizer),
        }
        record = self._log.new_record(self._name, settings)
        if request.resume is None:
            progress.begin(batch_size)
        else:
            record, cursor = progress.resume(request.resume, record, ranks), progress.cursor
            if request.y is not None:
                cursor.batches = cursor.batches * cursor.batch_size // batch_size
            cursor.batch_size = batch_size
        if ranks.size > 1:
            progress.join(ranks)
        if progress.shuffle_seed != seed:
            job = self._job(request)
        return Loop(self._log, self._tasks, progress, job, record, ranks)

    def _job(self, request: Request) -> Job:
        if request.epochs is not None and request.steps is not None:
            raise WorkbenchError(
                f"Both epochs={request.epochs!r} and steps={request.steps!r} given, and a run has "
                "one length. Pass only one of them."
            )
        steps = None if request.steps is None else whole_number("steps", request.steps)
        epochs = (
            None
            if steps
            else whole_number("epochs", 1 if request.epochs is None else request.epochs)
        )
        callbacks = as_list(request.callbacks)
        for callback in callbacks:
            if not callable(callback) or isinstance(callback, type):
                raise WorkbenchError(
                    f"{callback!r} is not a callback. Pass functions that take one event, or "
                    "instances such as wb.EarlyStopping()."
                )
        if request.x is None and self._tasks.objective.needs_data:
            raise DataError("No x given, and this trainer's loss needs data. Call fit(x, y).")
        train: Feed
        train, validation = data.training_feeds(
            request.x,
            request.y,
            batch_size=request.batch_size,
            shuffle=request.shuffle,
            validation_data=request.validation[0],
            validation_split=request.validation[1],
            seed=self.progress.shuffle_seed,
        )
        if request.x is None and steps is None:
            train = _OneStep()
        return Job(train, validation, epochs, steps, self._settings["accumulate"], callbacks)
