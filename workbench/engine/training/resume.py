"""What a trainer carries from each run to the next, and into a checkpoint and back."""

import os
import zlib
from dataclasses import dataclass
from typing import Any

import msgspec

from workbench.engine import checkpoints
from workbench.engine.backend.internals import frozen_keys
from workbench.engine.backend.random_state import RandomStream, key_of_seed, set_key
from workbench.engine.checkpoints.layout import Count
from workbench.engine.checkpoints.schedule import reopen
from workbench.engine.devices.device import logger
from workbench.engine.placement.rules import Placement
from workbench.engine.step.distributed import Ranks
from workbench.engine.step.schedules import learning_rate_of
from workbench.engine.step.tasks import Tasks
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
        sums: The sums behind the present epoch's means.
    """

    step: Count
    epochs_done: Count
    epochs_before: Count
    batches: Count
    batch_size: Count
    sums: dict[str, float]


@dataclass
class _Stored:
    """The rest of a checkpoint's extras."""

    random_key: tuple[Count, Count]
    shuffle_seed: Count | None
    ended_schedules: list[Count]
    placement: Any


class Progress:
    """How far one trainer has come, and the random state that makes its runs repeatable."""

    def __init__(self, placed: PlacedModel, tasks: Tasks, seed: int | None) -> None:
        self.contents = checkpoints.Contents(
            tasks.model, tasks.update.optimizer, tasks.update.masters
        )
        self.cursor, self.random = (
            Cursor(0, 0, 0, 0, 1, {}),
            RandomStream(None if seed is None else key_of_seed(seed)),
        )
        self._placed, self._schedules = placed, tasks.schedules
        self._shuffle_seed = seed
        self._frozen_at_first: dict[str, list[str]] | None = None

    @property
    def shuffle_seed(self) -> int:
        if self._shuffle_seed is None:
            # Taken from MLX's state without advancing it, so that `mx.random.seed` fixes it too.
            self._shuffle_seed = zlib.crc32(repr(self.random.peek()).encode())
        return self._shuffle_seed

    def begin(self, batch_size: int) -> None:
        """Start a new run from the present weights."""
        last = self.cursor
        epochs_begun = last.epochs_before + last.epochs_done + bool(last.batches)
        self.cursor = Cursor(0, 0, epochs_begun, 0, batch_size, {})
        self._frozen_at_first = self._frozen_now()

    def join(self, ranks: Ranks) -> None:
        """Shuffle as rank 0 does, and draw other random numbers than it does."""
        self._shuffle_seed, high, low = ranks.from_leader([self.shuffle_seed, *self.random.peek()])
        self.random.key = [high ^ ranks.rank, low]

    def extras(self) -> dict[str, Any]:
        """What a checkpoint needs beside its arrays, as plain JSON."""
        self._schedules.yield_to_user()
        first, now = self._frozen_at_first, self._frozen_now()
        return vars(self.cursor) | {
            "sums": {name: repr(total) for name, total in self.cursor.sums.items()},
            "random_key": self.random.peek(),
            "shuffle_seed": self._shuffle_seed,
            "ended_schedules": self._schedules.dropped,
            "placement": self._placed.routing.placement.to_json(),
            **({} if first in (None, now) else {"freezing": {"first": first, "now": now}}),
        }

    def load(self, path: str | os.PathLike[str]) -> None:
        self._restore(checkpoints.load(path, self.contents, self._parse))

    def resume(self, path: Any, fresh: RunRecord, ranks: Ranks) -> RunRecord:
        """Restore a checkpoint, and give the record to go on with in place of `fresh`.

        Rank 0 alone has the stored run. The others get its arrays before the first step.
        """
        record, extras = reopen(path, self.contents, self._parse) if ranks.rank == 0 else (None, {})
        history = Run(record).history if record and ranks.size > 1 else {}
        extras, history = ranks.from_leader([extras, history])
        self._restore(extras)
        self._freeze_as(extras.get("freezing"))
        if record is not None:
            self._warn_of_ignored_rate(fresh.settings.get("learning_rate"), record)
            record.hardware = fresh.hardware
            record.settings |= {k: v for k, v in fresh.settings.items() if k != "learning_rate"}
            return record
        # There are no stored curves here, so the earlier steps have no values.
        step, epochs = self.cursor.step, self.cursor.epochs_done
        Steps(fresh).pad(step)
        Epochs(fresh).extend([history, {"step": [step] * epochs}], epochs)
        return fresh

    def _frozen_now(self) -> dict[str, list[str]]:
        modules = self._placed.model.named_modules()
        return {
            path: sorted(frozen_keys(module)) for path, module in modules if frozen_keys(module)
        }

    def _freeze_as(self, freezing: dict[str, Any] | None) -> None:
        """Repeat what the run froze and unfroze, unless the user has since chosen otherwise."""
        self._frozen_at_first = freezing["first"] if freezing else self._frozen_now()
        if freezing and self._frozen_now() == freezing["first"]:
            for path, module in self._placed.model.named_modules():
                frozen_keys(module).clear()
                frozen_keys(module).update(freezing["now"].get(path, ()))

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
            cursor = msgspec.convert(extras, Cursor, strict=False)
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

    def _restore(self, extras: dict[str, Any]) -> None:
        self.cursor, stored, placement = self._parse(extras)
        if stored.shuffle_seed is not None:
            self._shuffle_seed = stored.shuffle_seed
        self.random.key = list(stored.random_key)
        set_key(self.random.key)
        self._schedules.drop(stored.ended_schedules)
        self._schedules.remember()
        self._placed.set_placement(placement)
