"""Sets up a trainer's runs, and carries from each to the next what makes them repeatable."""

import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from workbench.engine import checkpoints, data
from workbench.engine.arguments import whole_number
from workbench.engine.backend.random_state import RandomStream, set_key
from workbench.engine.checkpoints.schedule import Keeper, reopen
from workbench.engine.data.batch import Batch, Feed
from workbench.engine.devices.device import logger
from workbench.engine.step.distributed import Team
from workbench.engine.step.losses import as_list
from workbench.engine.step.tasks import Means, Stepper
from workbench.engine.training.controls import Driver
from workbench.engine.training.loop import Cursor, Job, Loop
from workbench.engine.training.placed_model import Bench
from workbench.errors import CheckpointError, DataError, PlacementError, WorkbenchError
from workbench.records.record import RunRecord
from workbench.records.run import Run


@dataclass(frozen=True)
class Request:
    """The arguments of `fit`, unchecked."""

    x: Any
    y: Any
    epochs: Any
    steps: Any
    batch_size: Any
    shuffle: Any
    validation_data: Any
    validation_split: Any
    callbacks: Any
    resume: Any


class _OneEmptyBatch:
    """With no data and no `steps`, an epoch is one step."""

    length = 1
    targets = None

    def batches(self, epoch: int, skip: int = 0) -> Iterator[Batch]:
        return iter([Batch((), 1)][skip:])


class Runs:
    """One trainer's runs.

    Attributes:
        leads: Whether this process is the one that stores and shows the run.
    """

    def __init__(
        self,
        bench: Bench,
        stepper: Stepper,
        name: str,
        runs_dir: str | os.PathLike[str] | None,
        settings: dict[str, Any],
    ) -> None:
        self.trainee = checkpoints.Trainee(
            stepper.model, stepper.update.optimizer, stepper.update.masters
        )
        self.leads = True
        self._bench, self._stepper = bench, stepper
        self._name, self._runs_dir, self._settings = name, runs_dir, settings
        self._random = RandomStream(settings["seed"])
        self._shuffle_seed: int | None = settings["seed"]
        self._loop: Loop | None = None
        self._frozen_at_first: dict[str, list[str]] | None = None
        self._earlier_batch: Batch | None = None
        self._cursor, self._step, self._batch_size = Cursor(), 0, 1

    @property
    def latest_batch(self) -> Batch | None:
        return (self._loop and self._loop.latest_batch) or self._earlier_batch

    def launch(self, request: Request, in_background: bool) -> tuple[Driver, Run]:
        """Check `request`, and make the run that its driver will carry out."""
        self._earlier_batch = self.latest_batch
        team = Team()
        try:
            loop = self._make_loop(request, team)
        except BaseException:
            team.leave(failed=True)
            raise
        self._loop, self._cursor, self.leads = loop, loop.cursor, team.rank == 0
        record = loop.record
        driver = Driver(loop, self._random, in_background=in_background)
        run = Run(record, driver)
        self._bench._begin(run)
        try:
            if self._runs_dir is None or not self.leads:
                record.path = None
            else:
                loop.keeper = Keeper(record, self._runs_dir, self.trainee, self.extras)
        except BaseException:
            record.set_status("failed")
            team.leave(failed=True)
            raise
        return driver, run

    def _make_loop(self, request: Request, team: Team) -> Loop:
        if self._shuffle_seed is None:
            # Taken from MLX's state without advancing it, so that `mx.random.seed` fixes it too.
            self._shuffle_seed = zlib.crc32(repr(self._random.peek()).encode())
        job = self._job(request)  # Bad data is refused before a checkpoint changes anything.
        seed = self._shuffle_seed
        batch_size = whole_number("batch_size", request.batch_size, error=DataError)
        settings = self._settings | {
            "epochs": job.epochs,
            "steps": job.steps,
            "batch_size": batch_size,
            "shuffle": bool(request.shuffle),
            "validation_split": float(request.validation_split),
            "processes": team.size,
            "learning_rate": self._learning_rate(),
        }
        record = self._bench._new_record(self._name, settings)
        cursor = Cursor(self._cursor.epochs_begun)
        self._frozen_at_first = self._frozen_now()
        if request.resume is not None:
            record = self._resume(request.resume, record, team)
            cursor = self._cursor
            if cursor.batches and request.y is not None:
                cursor.batches = cursor.batches * self._batch_size // batch_size
        self._batch_size = self._stepper.batch_size = batch_size
        if team.size > 1:
            self._join(team)
        if self._shuffle_seed != seed:
            job = self._job(request)
        record.total_steps = job.total_steps
        return Loop(self._bench, self._stepper, job, record, cursor, team)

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
        if request.x is None and self._stepper.objective.needs_data:
            raise DataError("No x given, and this trainer's loss needs data. Call fit(x, y).")
        assert self._shuffle_seed is not None
        train: Feed
        train, validation = data.training_feeds(
            request.x,
            request.y,
            batch_size=request.batch_size,
            shuffle=request.shuffle,
            validation_data=request.validation_data,
            validation_split=request.validation_split,
            seed=self._shuffle_seed,
        )
        if request.x is None and steps is None:
            train = _OneEmptyBatch()
        return Job(train, validation, epochs, steps, self._settings["accumulate"], callbacks)

    def _join(self, team: Team) -> None:
        """Shuffle as rank 0 does, and draw other random numbers than it does."""
        assert self._shuffle_seed is not None
        self._shuffle_seed, high, low = team.from_leader([self._shuffle_seed, *self._random.peek()])
        self._random.key = [high ^ team.rank, low]

    def extras(self) -> dict[str, Any]:
        """What a checkpoint needs beside its arrays, as plain JSON."""
        cursor = self._cursor
        self._stepper.schedules.yield_to_user()
        return {
            "step": self._loop.record.step if self._loop else self._step,
            "epochs_done": cursor.epochs_done,
            "epochs_before": cursor.epochs_before,
            "batches": cursor.batches,
            "batch_size": self._batch_size,
            "sums": {name: repr(total) for name, total in cursor.means.sums.items()},
            "random_key": self._random.peek(),
            "shuffle_seed": self._shuffle_seed,
            "ended_schedules": self._stepper.schedules.dropped,
            "placement": self._bench.placement,
        } | self._freezing()

    def _frozen_now(self) -> dict[str, list[str]]:
        modules = self._stepper.model.named_modules()
        return {path: sorted(module._no_grad) for path, module in modules if module._no_grad}

    def _freezing(self) -> dict[str, Any]:
        """What was frozen when the run began and what is now, if the run has changed that."""
        first, now = self._frozen_at_first, self._frozen_now()
        return {} if first in (None, now) else {"freezing": {"first": first, "now": now}}

    def _freeze_as(self, freezing: dict[str, Any]) -> None:
        """Repeat what the run froze and unfroze, unless the user has since chosen otherwise."""
        self._frozen_at_first = freezing["first"]
        if self._frozen_now() == freezing["first"]:
            for path, module in self._stepper.model.named_modules():
                module._no_grad = set(freezing["now"].get(path, ()))

    def load(self, path: str | os.PathLike[str]) -> None:
        self._earlier_batch = self.latest_batch
        self._restore(checkpoints.load(path, self.trainee, self._parse))

    def _resume(self, path: Any, fresh: RunRecord, team: Team) -> RunRecord:
        """Rank 0 alone has the stored run. The others get its arrays before the first step."""
        record, extras = reopen(path, self.trainee, self._parse) if team.rank == 0 else (None, {})
        history = Run(record).history if record and team.size > 1 else {}
        extras, history = team.from_leader([extras, history])
        self._restore(extras)
        if "freezing" in extras:
            self._freeze_as(extras["freezing"])
        if record is not None:
            self._warn_of_ignored_rate(fresh.settings.get("learning_rate"), record)
            record.hardware = fresh.hardware
            record.settings |= {k: v for k, v in fresh.settings.items() if k != "learning_rate"}
            return record
        # There are no stored curves here, so the earlier steps have no values.
        fresh.values.extend({}, self._step)
        fresh.clock.extend({"seconds": [0.0] * self._step, "samples": [0] * self._step}, self._step)
        fresh.epochs.extend(history, self._cursor.epochs_done)
        fresh.epoch_ends = [self._step] * self._cursor.epochs_done
        return fresh

    def _warn_of_ignored_rate(self, given: float | None, record: RunRecord) -> None:
        if given in (None, record.settings.get("learning_rate"), self._learning_rate()):
            return
        if not self._stepper.schedules.active:
            logger.warning(
                "The run resumes at its checkpoint's learning rate, %s, and not at %s. To change "
                "it, call trainer.load(path), set trainer.optimizer.learning_rate, and fit.",
                self._learning_rate(),
                given,
            )

    def _learning_rate(self) -> float | None:
        with suppress(KeyError):  # Not every optimizer has one.
            return float(f"{self.trainee.optimizer.learning_rate.item():.7g}")
        return None

    def _parse(self, extras: dict[str, Any]) -> tuple[Cursor, Any]:
        """The cursor and the placement in `extras`. Raises, before anything changes, if unfit."""
        try:
            counts = ("epochs_before", "epochs_done", "batches", "step", "batch_size")
            numbers = [extras[name] for name in counts]
            high, low = extras["random_key"]
            for number in (
                *numbers,
                high,
                low,
                extras["shuffle_seed"] or 0,
                *extras["ended_schedules"],
            ):
                whole_number("A count", number, minimum=0, error=CheckpointError)
            means = Means({name: float(total) for name, total in extras["sums"].items()})
            placement = self._bench._routing.placement.from_json(extras["placement"])
        except PlacementError as error:
            raise CheckpointError(
                f"The checkpoint's placement does not fit this model. {error}"
            ) from None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"The checkpoint's training state is damaged ({error!r}). Use another checkpoint."
            ) from None
        return Cursor(numbers[0], numbers[1], numbers[2], means), placement

    def _restore(self, extras: dict[str, Any]) -> None:
        self._cursor, placement = self._parse(extras)
        self._loop, self._step, self._batch_size = None, extras["step"], extras["batch_size"]
        if extras["shuffle_seed"] is not None:
            self._shuffle_seed = extras["shuffle_seed"]
        self._random.key = list(extras["random_key"])
        set_key(self._random.key)
        self._stepper.schedules.drop(extras["ended_schedules"])
        self._stepper.schedules.remember()
        self._bench._set_placement(placement)
