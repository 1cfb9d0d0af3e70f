"""What a trainer carries from each run to the next, and into a checkpoint and back."""

import os
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from workbench.engine import checkpoints
from workbench.engine.backend.random_state import RandomStream, key_of_seed, set_key
from workbench.engine.backend.trees import arrays_in
from workbench.engine.checkpoints.carried import Carried
from workbench.engine.checkpoints.host_random import HostRandom
from workbench.engine.checkpoints.layout import Count
from workbench.engine.checkpoints.schedule import reopen, rows_done
from workbench.engine.checkpoints.surroundings import Surroundings
from workbench.engine.data.batch import Batch, Feed
from workbench.engine.data.iterable_feed import IterableFeed
from workbench.engine.devices.device import logger
from workbench.engine.placement.rules import Placement, Rule
from workbench.engine.step.distributed import Ranks
from workbench.engine.step.rates import learning_rate_of
from workbench.engine.step.tasks import Tasks
from workbench.engine.training.freezing import Weight, by_layer, weights_of
from workbench.engine.training.job import Job
from workbench.engine.training.placed_model import PlacedModel
from workbench.errors import CheckpointError, PlacementError
from workbench.records.record import RunRecord
from workbench.records.run import Run
from workbench.records.store.curves import Epochs, Steps


@dataclass
class Cursor:
    """Where a run stands in its data.

    Attributes:
        epochs_before: The epochs of this trainer's earlier runs, so that this one shuffles anew.
        batches: How many batches of the present epoch are done.
        sums: With `weights`, what the means of the history's next row are made from.
        has_cut_a_callback: Whether an error or an interrupt ended the run inside a callback.
        rows_done: How many rows the history has. With `validate_every`, those are not epochs.
        checksum: That of the latest batch of an iterable, as of the latest checkpoint.
    """

    step: Count
    epochs_done: Count
    epochs_before: Count
    batches: Count
    batch_size: Count
    sums: dict[str, float]
    weights: dict[str, float] = field(default_factory=dict)
    has_cut_a_callback: bool = False
    checksum: int | None = None
    rows_done: Count = 0


@dataclass
class Terms:
    """How long a run was asked to be and how to be judged, and the fingerprint of its data."""

    epochs: int | None = None
    steps: int | None = None
    data: str | None = None
    validate_every: int | None = None
    monitor: str | None = None
    mode: str = "auto"
    judged_by: tuple[str | None, str] | None = None  # What came of those, or of an `EarlyStopping`.


@dataclass
class _Freezing:
    """Each layer's frozen attributes, when the run began and at the checkpoint.

    Attributes:
        at_step: Those during the last step, if they have changed since.
        by: The items of `Freezing.frozen_by`.
    """

    first: dict[str, list[str]]
    now: dict[str, list[str]]
    at_step: dict[str, list[str]] | None = None
    by: list[tuple[str, str, str | None]] = field(default_factory=list)


@dataclass
class _Stored:
    """The rest of a checkpoint's extras."""

    random_key: tuple[Count, Count]
    shuffle_seed: Count | None
    ended_schedules: list[Count]
    placement: Any
    freezing: _Freezing | None = None
    terms: Terms = field(default_factory=Terms)
    host_random: dict[str, Any] = field(default_factory=dict)
    unseen_change: str = ""


class Progress:
    """How far one trainer has come, and the random state that makes its runs repeatable.

    Attributes:
        terms: Those of the latest run, or of the checkpoint that was restored since.
        latest_batch: The batch that the live run's iterable gave for its latest whole step.
    """

    def __init__(self, placed: PlacedModel, tasks: Tasks, seed: int | None) -> None:
        self._carried, update = Carried(tasks.state), tasks.update
        self.contents = checkpoints.Contents(
            tasks.model,
            update.optimizer,
            update.masters,
            carried=self._carried,
            averages=update.average.weights,
        )
        self.cursor, self.terms = Cursor(0, 0, 0, 0, 1, {}), Terms()
        self.random = RandomStream(None if seed is None else key_of_seed(seed))
        self.latest_batch: Batch | None = None
        self.host_random, self._compiler = HostRandom(), tasks.executor.compiler
        self._placed, self._schedules, self._average = placed, tasks.schedules, update.average
        self._shuffle_seed, self._freezing = seed, placed.freezing
        self._note_batch = tasks.note_batch
        self._frozen_at_first: dict[str, list[str]] | None = None
        self._frozen_at_end: dict[str, list[str]] | None = None
        self._rules_at_end: tuple[Rule, ...] = ()

    @property
    def shuffle_seed(self) -> int:
        if self._shuffle_seed is None:
            # Taken from MLX's state without advancing it, so that `mx.random.seed` fixes it too.
            self._shuffle_seed = zlib.crc32(repr(self.random.peek()).encode())
        return self._shuffle_seed

    def start_afresh(self, batch_size: int) -> None:
        """Make the next run a new one, from the present weights."""
        last = self.cursor
        epochs_begun = last.epochs_before + last.epochs_done + bool(last.batches)
        self.cursor = Cursor(0, 0, epochs_begun, 0, batch_size, {})
        self._frozen_at_first = by_layer(self._freezing.now())

    def begin(self, terms: Terms) -> None:
        self.terms = terms
        self._carried.begin()
        # A new process cannot make these again, so a checkpoint needs more than their fingerprint.
        toggled = (weight for weight, by in self._freezing.frozen_by.items() if by is not None)
        self.contents.overwritten.update(".".join(filter(None, weight)) for weight in toggled)

    def batches_left(self, feed: Feed) -> Iterator[Batch]:
        """The rest of the present epoch, with the random state that an unbroken run had."""
        cursor, random, around = self.cursor, self.host_random, self.contents.surroundings
        epoch = cursor.epochs_before + cursor.epochs_done + 1
        batches = feed.batches(epoch, max(cursor.batches - 1, 0))
        if not cursor.batches:
            random.begin_epoch()
            if around:
                around.begin_epoch()
            return batches
        with random.replaying_epoch():
            last = next(batches, None)  # The feed reads and skips the others on its way there.
        if around:
            around.catch_up()
        if last:  # All that is left may be the epoch's remainder.
            self._note_batch(last)
        if last and last.rows is None and cursor.checksum not in (None, last.checksum()):
            logger.warning(
                "Batch %d of the data is not the one that the run was trained on, so the rest of "
                "this epoch may repeat or miss samples.",
                cursor.batches,
            )
        return batches

    def pass_used_batches(self, feed: Feed) -> None:
        """Take what an earlier worker took, since the next run may go on with the same data."""
        around = self.contents.surroundings
        is_iterator = isinstance(feed, IterableFeed) and isinstance(feed.source, Iterator)
        if self.cursor.batches and (is_iterator or (around and around.has_changed_data)):
            self.batches_left(feed)

    def end_epoch(self) -> None:
        self.cursor.epochs_done, self.cursor.batches = self.cursor.epochs_done + 1, 0
        if self.contents.surroundings:
            self.contents.surroundings.end_epoch()

    def end(self) -> None:
        self._carried.end()
        self.latest_batch = self.contents.surroundings = None
        self._rules_at_end = self._placed.routing.placement.rules
        self._frozen_at_end, self._freezing.was_toggled = by_layer(self._freezing.now()), False

    def join(self, ranks: Ranks) -> None:
        """Shuffle as rank 0 does, and draw other random numbers than it does."""
        self._shuffle_seed, high, low = ranks.from_leader([self.shuffle_seed, *self.random.peek()])
        self.random.key = [high ^ ranks.rank, low]

    def extras(self) -> dict[str, Any]:
        """What a checkpoint needs beside its arrays, as plain JSON."""
        self._schedules.yield_to_user()
        if self.latest_batch:
            self.cursor.checksum = self.latest_batch.checksum()
        return vars(self.cursor) | {
            "sums": {name: repr(total) for name, total in self.cursor.sums.items()},
            "random_key": self.random.peek(),
            "shuffle_seed": self._shuffle_seed,
            "ended_schedules": self._schedules.dropped,
            "placement": self._placed.routing.placement.to_json(),
            "freezing": vars(self._freezing_to_store()),
            "terms": vars(self.terms),
            "host_random": self.host_random.take(),
            "unseen_change": self._compiler.unseen_change,
        }

    def _freezing_to_store(self) -> _Freezing:
        freezing, first = self._freezing, self._frozen_at_first
        now, at_step = by_layer(freezing.now()), by_layer(freezing.at(self.cursor.step))
        by = [(*weight, layer) for weight, layer in freezing.causes().items()]
        return _Freezing(
            now if first is None else first, now, None if at_step == now else at_step, by
        )

    def load(self, path: str | os.PathLike[str]) -> None:
        stored = self._restore(checkpoints.load(path, self.contents, self._parse))
        if stored.freezing:
            before = self._freezing.now()
            self._restore_freezing(stored.freezing, stored.freezing.now, {})
            self._placed.replan()
            self._frozen_at_first = stored.freezing.first
            if before - self._freezing.now():
                logger.warning(
                    "The checkpoint has unfrozen layers that were frozen here. To keep them "
                    "frozen, call freeze() after load()."
                )

    def resume(self, path: Any, fresh: RunRecord, ranks: Ranks) -> RunRecord:
        """Restore a checkpoint, and give the stored record, or else `fresh`, to go on with.

        Rank 0 alone has the stored run. The others get its arrays before the first step.
        """
        placement = self._placed.routing.placement
        record, extras = reopen(path, self.contents, self._parse) if ranks.rank == 0 else (None, {})
        if record and "terms" not in extras:
            extras["terms"] = {name: record.settings.get(name) for name in ("epochs", "steps")}
        history = Run(record).history if record and ranks.size > 1 else {}
        if ranks.size > 1:
            values = self._carried.take()["values"].items()
            python = {name: value for name, value in values if not arrays_in(value)}
            extras, history, python = ranks.from_leader([extras, history, python])
            if ranks.rank:
                self._carried.restore({"values": python, "lost": []}, everything=True)
        stored = self._restore(extras, placement)
        self.host_random.restore(stored.host_random)
        if self._average.decay and self.cursor.step and not (self._average.weights or ranks.rank):
            logger.warning("The checkpoint has no averaged weights, so their average starts here.")
        if stored.unseen_change:
            logger.warning(
                "The checkpoint may not restore what %s reads, which the run changed in a place "
                "that the trainer cannot watch.",
                stored.unseen_change,
            )
        if self.cursor.has_cut_a_callback:
            self.cursor.has_cut_a_callback = False
            logger.warning(
                "The run ended inside a callback after step %d, and that call is not repeated. If "
                "it had something left to change, such as the learning rate, do that by hand.",
                self.cursor.step,
            )
        self._resume_freezing(stored.freezing)
        if record is not None:
            self._warn_of_ignored_rate(fresh.settings.get("learning_rate"), record)
            return record
        # There are no stored curves here, so the earlier steps have no values.
        step, epochs = self.cursor.step, self.cursor.rows_done
        Steps(fresh).pad(step)
        Epochs(fresh).extend([history, {"step": [step] * epochs}], epochs)
        return fresh

    def follow(self, job: Job) -> None:
        """Have the checkpoints of this run hold what its callbacks and its loaders keep."""
        contents, loader = self.contents, _loader_of(job.train)
        others = [each for each in (*job.callbacks, _loader_of(job.validation)) if each is not None]
        if others or loader is not None:
            contents.surroundings = Surroundings(contents.model, contents.optimizer, others, loader)

    def replay(self, path: Any, fresh: RunRecord, ranks: Ranks, had_resumed: bool) -> RunRecord:
        """As `resume`, for the very call that began the run: the user has changed nothing since."""
        is_shared = self.random.key is None and not had_resumed
        self._rules_at_end = self._placed.routing.placement.rules
        self._frozen_at_end = by_layer(self._freezing.now())
        record = self.resume(path, fresh, ranks)
        if is_shared:
            self.random.key = None
        return record

    def _resume_freezing(self, stored: _Freezing | None) -> None:
        """Repeat what the run froze and unfroze, unless the user has since chosen otherwise."""
        now = by_layer(self._freezing.now())
        self._frozen_at_first = stored.first if stored else now
        if stored is None:
            self._freezing.go_on_from(self.cursor.step, weights_of(now))
            return
        # A toggle may have put back the very state in which the run began.
        has_chosen = self._freezing.was_toggled and self._frozen_at_end is not None
        if now == self._frozen_at_end or (now == stored.first and not has_chosen):
            self._restore_freezing(stored, stored.now, {})
        else:
            self._restore_freezing(stored, now, self._freezing.frozen_by)

    def _restore_freezing(
        self, stored: _Freezing, frozen: dict[str, list[str]], by: Mapping[Weight, str | None]
    ) -> None:
        self._freezing.put(weights_of(frozen))
        self._freezing.notice({(path, key): layer for path, key, layer in stored.by} | dict(by))
        trained = stored.now if stored.at_step is None else stored.at_step
        self._freezing.go_on_from(self.cursor.step, weights_of(trained))

    def _warn_of_ignored_rate(self, given: float | None, record: RunRecord) -> None:
        rate = learning_rate_of(self.contents.optimizer)
        if (
            given not in (None, record.settings.get("learning_rate"), rate)
            and not self._schedules.active
        ):
            logger.warning(
                "The run resumes at its checkpoint's learning rate, %s, and not at %s. To change "
                "it, call trainer.load(path), set trainer.optimizer.learning_rate, and fit.",
                rate,
                given,
            )

    def _parse(self, extras: dict[str, Any]) -> tuple[Cursor, _Stored, Placement]:
        """The parts of `extras`. If they do not fit, this raises before anything has changed."""
        try:
            cursor = msgspec.convert(
                extras | {"rows_done": rows_done(extras)}, Cursor, strict=False
            )
            stored = msgspec.convert(extras, _Stored, strict=False)
            return cursor, stored, self._placed.routing.placement.from_json(stored.placement)
        except PlacementError as error:
            raise CheckpointError(
                f"The checkpoint's placement does not fit this model. {error}"
            ) from None
        except msgspec.ValidationError as error:
            raise CheckpointError(
                f"The checkpoint's training state is damaged ({error}). Use another checkpoint."
            ) from None

    def _restore(self, extras: dict[str, Any], users: Placement | None = None) -> _Stored:
        """Take in `extras`. What the user has changed in the rules of `users` stands."""
        self.cursor, stored, placement = self._parse(extras)
        if not self.cursor.weights:  # Format 1 has one weight for all names.
            weight = self.cursor.sums.pop("", 0.0)
            self.cursor.weights = dict.fromkeys(self.cursor.sums, weight)
        self.terms = stored.terms
        if self._average.decay is None and self._average.weights:
            logger.warning(
                "The checkpoint was validated with averaged weights, which this trainer leaves "
                "out. To have them, make it with ema=."
            )
            self._average.weights.clear()
        self._average.remember_model()
        if stored.shuffle_seed is not None:
            self._shuffle_seed = stored.shuffle_seed
        self.random.key = list(stored.random_key)
        set_key(self.random.key)
        self._schedules.restore(stored.ended_schedules)
        self._placed.set_placement(
            placement.with_changes(self._rules_at_end, users) if users else placement
        )
        self._rules_at_end = placement.rules
        return stored


def _loader_of(feed: Feed | None) -> object:
    """A list keeps nothing, and an iterator is brought to its place by reading it."""
    source = feed.source if isinstance(feed, IterableFeed) else None
    return None if isinstance(source, list | Iterator) else source
