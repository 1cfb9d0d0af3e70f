"""From the arguments of `fit` to a run that has begun."""

import copy
import os
from dataclasses import dataclass, replace
from typing import Any

from workbench.engine import data
from workbench.engine.arguments import whole_number
from workbench.engine.backend.lookout import lookout
from workbench.engine.checkpoints.monitor import Monitor
from workbench.engine.checkpoints.schedule import run_folder
from workbench.engine.data.array_feed import ArrayFeed
from workbench.engine.data.batch import Feed
from workbench.engine.data.iterable_feed import IterableFeed, NoData
from workbench.engine.devices.device import logger
from workbench.engine.memory.runner import Runner
from workbench.engine.step.distributed import Ranks
from workbench.engine.step.losses import as_list, built_in_name
from workbench.engine.step.rates import learning_rate_of
from workbench.engine.training import settings
from workbench.engine.training.callbacks import EarlyStopping
from workbench.engine.training.controls import LoopControls
from workbench.engine.training.direction import checked_mode, checked_name
from workbench.engine.training.epoch_metrics import EpochMetrics
from workbench.engine.training.front import Front
from workbench.engine.training.identity import turn_of
from workbench.engine.training.job import Job
from workbench.engine.training.judging import Judge
from workbench.engine.training.loop import Loop
from workbench.engine.training.resume import Progress, Terms
from workbench.engine.training.run_log import RunLog
from workbench.engine.training.supervised import Turn
from workbench.errors import DataError, WorkbenchError
from workbench.records.figures import mode_of
from workbench.records.record import RunRecord
from workbench.records.store import supervision
from workbench.records.store.reader import read_record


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
    validate_every: Any
    monitor: Any
    mode: Any


class _OneStep(NoData):
    """With no data and no `steps`, an epoch is one step."""

    length = 1  # type: ignore[assignment]


class Launcher:
    """Starts one trainer's runs. Each stores the trainer's `own` settings."""

    def __init__(
        self,
        log: RunLog,
        runner: Runner,
        epoch_metrics: EpochMetrics,
        name: str,
        runs_dir: str | os.PathLike[str] | None,
        own: dict[str, Any],
    ) -> None:
        self.progress = Progress(log.placed, runner.tasks, own["seed"])
        self._log, self._runner, self._tasks = log, runner, runner.tasks
        self._epoch_metrics = epoch_metrics
        self._name, self._runs_dir, self._settings = name, runs_dir, own

    def launch(self, request: Request, front: Front, in_background: bool) -> LoopControls:
        """Check `request` and begin its run, which the returned controls then drive."""
        ranks = Ranks()
        try:
            loop, turn = self._make_loop(request, ranks)
            controls = LoopControls(loop, self.progress.random, front, in_background)
            runs_dir = self._runs_dir if ranks.rank == 0 else None
            if turn and not loop.is_over:
                runs_dir = turn.place(loop.record, runs_dir)
            loop.begin(controls, runs_dir)
            if turn:
                turn.begin(loop.record, loop.is_over)
            controls.listen()
        except BaseException as error:
            if self._log.live:
                self._log.end(error)
            ranks.leave(failed=True)
            raise
        return controls

    def _make_loop(self, request: Request, ranks: Ranks) -> tuple[Loop, Turn | None]:
        progress, seed = self.progress, self.progress.shuffle_seed
        request = replace(request, callbacks=as_list(request.callbacks))
        job = self._job(request)  # Bad data is refused before a checkpoint changes anything.
        batch_size = whole_number("batch_size", request.batch_size, error=DataError)
        given = {"x": request.x, "y": request.y, "validation_data": request.validation[0]}
        own = copy.deepcopy(self._settings) | {
            "data": [name for name, value in given.items() if value is not None],
            "batch_size": batch_size if isinstance(job.train, ArrayFeed) else None,
            "shuffle": bool(request.shuffle) if isinstance(job.train, ArrayFeed) else None,
            "validation_split": float(request.validation[1]),
            "processes": ranks.size,
        }
        rate = {"learning_rate": learning_rate_of(self._tasks.update.optimizer)}
        turn = (
            turn_of(self._tasks, job, own | rate) if supervision.own and ranks.rank == 0 else None
        )
        if lowered := lookout.orders.memory_limit:
            own["memory_limit"] = min(lowered, own["memory_limit"] or lowered)
        replayed = turn and turn.resumes
        record = self._log.new_record(self._name, own | {"epochs": None, "steps": None} | rate)
        fresh, fingerprint = record, job.train.fingerprint
        is_iterable = isinstance(job.train, IterableFeed) and not isinstance(request.x, list)
        progress.host_random.begin_run(request.x if is_iterable else None)
        if replayed:
            progress.follow(job)
            record = progress.replay(replayed, fresh, ranks, request.resume is not None)
            request = _on_stored_terms(replace(request, resume=replayed), progress.terms)
        elif request.resume is None:
            progress.start_afresh(batch_size)
        else:
            record = progress.resume(request.resume, fresh, ranks)
            request = _on_stored_terms(request, progress.terms)
        if turn and not replayed:
            progress.follow(job)
        if ranks.size > 1:
            progress.join(ranks)
        if request.resume is not None or progress.shuffle_seed != seed:
            job = self._job(request)
        judge = Judge(job.callbacks, request.monitor, request.mode, self._modes())
        if request.resume is not None:
            if turn and replayed and (ended_as := turn.announce(record)):
                job = replace(job, is_over=True, ended_as=ended_as)
            elif ranks.from_leader(not replayed and self._is_over(job, record)):
                record = read_record(record.path, needs_curves=False) if record.path else record
                job = replace(job, is_over=True)
            else:
                self._follow_data(job.train, record, fingerprint, batch_size)
                if job.validation is None and "val_loss" in record.last_epoch:
                    logger.warning(
                        "The run had validation data, and goes on without. To keep its validation "
                        "figures and its best checkpoint up to date, pass that data again."
                    )
                record.hardware = fresh.hardware
                record.began = record.began if record.path else fresh.began
            judge.take_over(record, run_folder(request.resume))
            record.status, record.error = "running", ""
        if not job.is_over:
            self._note_settings(record, fresh, job, judge.monitor)
            chosen = (judge.monitor.name, judge.monitor.mode) if judge.monitor.is_chosen else None
            judging = (job.validate_every, request.monitor, request.mode, chosen)
            progress.begin(Terms(job.epochs, job.steps, fingerprint, *judging))
        return Loop(self._log, self._runner, progress, job, judge, record, ranks), turn

    def _note_settings(
        self, record: RunRecord, fresh: RunRecord, job: Job, monitor: Monitor
    ) -> None:
        """Give `record` the settings of this call. A resumed run notes those that differ."""
        names = ["val_loss"] if job.validation else record.epochs.names
        left = job.total_steps and job.total_steps - record.step
        now = fresh.settings | settings.optimizer_settings(self._tasks, left)
        now |= {"validate_every": job.validate_every}
        now |= {"monitor": monitor.name_among(names), "mode": monitor.mode}
        if record is not fresh:
            now = settings.continued(now, record.settings)
        record.settings |= {"epochs": job.epochs, "steps": job.steps}
        settings.change(record, {k: v for k, v in now.items() if k not in ("epochs", "steps")})
        if self._epoch_metrics.metrics and job.validation is None:
            logger.warning(
                "%s can be measured on validation data only, and this run has none. Pass "
                "validation_data or validation_split, or call trainer.evaluate.",
                ", ".join(map(repr, self._epoch_metrics.metrics)),
            )

    def _modes(self) -> dict[str, str]:
        """Which way each built-in metric is better, under whatever name it was given."""
        kinds = {n: built_in_name(metric) for n, metric in self._tasks.objective.metrics.items()}
        kinds |= {n: m for n, m in self._epoch_metrics.metrics.items() if isinstance(m, str)}
        return {name: mode for name, kind in kinds.items() if (mode := mode_of(kind))}

    def _is_over(self, job: Job, record: RunRecord) -> bool:
        """Whether a resumed run has nothing left to do. If so, the user is told."""
        cursor = self.progress.cursor
        done = (cursor.step, 0) if job.steps else (cursor.epochs_done, cursor.batches)
        wanted = (job.steps or job.epochs or 0, 0)
        if done < wanted or (done == wanted and record.status != "finished"):
            return False
        unit = "steps" if job.steps else "epochs"
        logger.warning(
            "Nothing was trained: the run has already done %d %s, and %s=%d is the total. The "
            "model has the run's weights. To go on, give a larger total.",
            *(done[0], unit, unit, wanted[0]),
        )
        return True

    def _follow_data(
        self, feed: Feed, record: RunRecord, data: str | None, batch_size: int
    ) -> None:
        """Find a resumed run's place in the data that it is given now."""
        cursor, stored = self.progress.cursor, self.progress.terms.data
        if None not in (stored, data) and stored != data:
            logger.warning(
                "The run was trained on other data (%s, and now %s). A new run goes on from its "
                "checkpoint at the start of an epoch, and the old one is left as it is.",
                *(stored, data),
            )
            record.path, cursor.batches, cursor.sums, cursor.weights = None, 0, {}, {}
        elif isinstance(feed, ArrayFeed) and cursor.batch_size != batch_size:
            logger.warning(
                "The run had batch_size=%d, and goes on with %d.", cursor.batch_size, batch_size
            )
            cursor.batches = cursor.batches * cursor.batch_size // batch_size
        cursor.batch_size = batch_size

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
        callbacks = list(request.callbacks)
        for callback in callbacks:
            if not callable(callback) or isinstance(callback, type):
                raise WorkbenchError(
                    f"{callback!r} is not a callback. Pass functions that take one event, or "
                    "instances such as wb.EarlyStopping()."
                )
        checked_name(request.monitor), checked_mode(request.mode)
        every = request.validate_every
        every = None if every is None else whole_number("validate_every", every)
        if request.x is None and not self._tasks.objective.takes(0):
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
        callbacks.sort(key=lambda callback: isinstance(callback, EarlyStopping))
        accumulate, metrics = self._settings["accumulate"], self._epoch_metrics
        return Job(train, validation, epochs, steps, accumulate, callbacks, metrics, every)


def _on_stored_terms(request: Request, stored: Terms) -> Request:
    """What a resuming call leaves out is as the run had it."""
    if request.epochs is None and request.steps is None:
        request = replace(request, epochs=stored.epochs, steps=stored.steps)
    if request.validate_every is None:
        request = replace(request, validate_every=stored.validate_every)
    stops = any(isinstance(callback, EarlyStopping) for callback in request.callbacks)
    name, mode = (stored.monitor, stored.mode) if stops else stored.judged_by or (None, "auto")
    if request.monitor in (None, name):
        request = replace(
            request, monitor=name, mode=mode if request.mode == "auto" else request.mode
        )
    return request
