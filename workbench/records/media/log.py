"""Which samples a run has, where their bytes are, and which go when there are too many."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from workbench.errors import CheckpointError
from workbench.records.media.content import FILE_PATTERN, Content, file_name

logger = logging.getLogger("workbench")

MAX_SAMPLES = 10_000
MAX_BYTES = 4 * 10**9
MAX_HELD_BYTES = 250 * 10**6
_LEFT_AFTER_THINNING = 0.8  # Of the limit, so that the next sample does not reach it again.
_MOST_NOTES = 10  # Names may be new at every step.


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """One sample, without its bytes.

    Attributes:
        id: Grows with each sample.
        moment: Its place on the slider, which samples of one step and label share.
        serial: How many steps had a sample of its name before it.
        stride: When it was logged, one in this many of its name was being kept.
        epoch: The row of the history that was being closed, or 0. See `Points.epochs`.
        label: The `step=` of a watched loop.
    """

    id: int
    name: str
    kind: Literal["text", "image", "audio", "figure"]
    file: Annotated[str, msgspec.Meta(pattern=FILE_PATTERN)]
    size: int
    about: str
    step: int
    moment: int
    serial: int
    stride: Annotated[int, msgspec.Meta(ge=1)] = 1
    epoch: int = 0
    label: int | float | None = None
    note: str = ""

    @property
    def shown_step(self) -> int | float:
        return self.step if self.label is None else self.label


class MediaLog:
    """The samples of one run, in the order in which they were logged.

    Attributes:
        entries: By their ids.
        files: How many entries have each file.
        held: The bytes of the files that are on no disk.
        folders: Where the others are. A run that goes on from another looks in that one's too.
        changes: How many times the entries have changed.
    """

    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self.files: Counter[str] = Counter()
        self.held: dict[str, bytes] = {}
        self.folders: list[Path] = []
        self.changes = 0
        self._by_name: dict[str, list[Entry]] = {}
        self._strides: dict[str, int] = {}
        self._next_id = self._bytes = self._held_bytes = 0
        self._noted: set[str] = set()
        self._has_thinned = False

    def visible(self) -> list[Entry]:
        """Of the entries of one name and moment, only the last."""
        last = {(entry.name, entry.moment): entry for entry in list(self.entries.values())}
        return list(last.values())

    def add(self, name: str, content: Content, step: int, epoch: int, label: float | None) -> None:
        """Add a sample, in place of any that has this name at this step."""
        moment = serial = 0
        if last := next(reversed(self.entries.values()), None):
            moment = last.moment + ((last.step, last.label) != (step, label))
        stride, replaced = self._strides.get(name, 1), []
        if own := self._by_name.get(name):
            serial = own[-1].serial + (own[-1].moment != moment)
            latest = [entry for entry in own[-3:] if entry.moment == own[-1].moment]
            if own[-1].moment == moment:
                replaced = [entry for entry in latest if entry.epoch == epoch]
            elif own[-1].serial % stride:  # It was kept only for being the latest.
                replaced = latest
        file = file_name(content.kind, content.data)
        if file not in self.files:
            self.held[file] = content.data
            self._held_bytes += len(content.data)
        facts = (content.kind, file, len(content.data), content.about, step, moment, serial, stride)
        self.put(Entry(self._next_id, name, *facts, epoch, label, content.note))  # type: ignore[arg-type]
        self.drop(replaced)
        if content.note and name not in self._noted and len(self._noted) < _MOST_NOTES:
            self._noted.add(name)
            logger.warning("The %s %r at step %d: %s", content.kind, name, step, content.note)

    def put(self, entry: Entry) -> None:
        self.entries[entry.id] = entry
        self._by_name.setdefault(entry.name, []).append(entry)
        self._strides[entry.name] = entry.stride
        self.files[entry.file] += 1
        self._next_id = max(self._next_id, entry.id + 1)
        self._bytes += entry.size
        self.changes += 1

    def drop(self, entries: Iterable[Entry]) -> None:
        gone = list(entries)
        for entry in gone:
            del self.entries[entry.id]
            self._bytes -= entry.size
            self.files[entry.file] -= 1
            if not self.files[entry.file]:
                del self.files[entry.file]
                self.release(entry.file)
            self.changes += 1
        for name in {entry.name for entry in gone}:
            self._by_name[name] = [each for each in self._by_name[name] if each.id in self.entries]
            if not self._by_name[name]:
                del self._by_name[name], self._strides[name]

    def release(self, file: str) -> None:
        """Stop holding a file's bytes in memory."""
        self._held_bytes -= len(self.held.pop(file, b""))

    def read(self, entry: Entry) -> bytes:
        if (held := self.held.get(entry.file)) is not None:
            return held
        problem = "is missing"
        for folder in self.folders:
            try:
                data = (folder / entry.file).read_bytes()
            except OSError:
                continue
            if file_name(entry.kind, data) == entry.file:
                return data
            problem = "is damaged"
        what = f"The {entry.kind} {entry.name!r} of step {entry.shown_step}"
        if entry.file not in self.files or not self.folders:
            raise CheckpointError(f"{what} has since been replaced or thinned out. Read run.media.")
        raise CheckpointError(
            f"{what} cannot be read: {self.folders[0] / entry.file} {problem}. Restore it from a "
            "copy, or open the run again if it has been moved or resumed."
        )

    def keep_within_limits(self) -> bool:
        """Gives whether any sample had to go."""
        before = self.changes
        if self._held_bytes > MAX_HELD_BYTES:
            limit = f"{MAX_HELD_BYTES / 1e6:g} MB in memory, as they are not stored"
            self._thin(lambda entry: entry.size * (entry.file in self.held), MAX_HELD_BYTES, limit)
        if self._bytes > MAX_BYTES:
            self._thin(lambda entry: entry.size, MAX_BYTES, f"{MAX_BYTES / 1e9:g} GB")
        if len(self.entries) > MAX_SAMPLES:
            self._thin(lambda entry: 1, MAX_SAMPLES, f"{MAX_SAMPLES:,}")
        return self.changes != before

    def _thin(self, weigh: Callable[[Entry], int], limit: int, in_words: str) -> None:
        """Drop every other sample of the names that weigh most, until there is room again."""
        if not self._has_thinned:
            self._has_thinned = True
            logger.warning(
                "The run's samples have reached their limit of %s. From now on they are thinned "
                "evenly, and the latest is kept. To keep them all, log fewer or smaller ones.",
                in_words,
            )
        while sum(map(weigh, self.entries.values())) > _LEFT_AFTER_THINNING * limit:
            spare = {
                name: [e for e in own if weigh(e) and e.serial not in (0, own[-1].serial)]
                for name, own in self._by_name.items()
            }
            weights = {name: sum(map(weigh, entries)) for name, entries in spare.items()}
            if heaviest := max(weights.values()):
                for name in (name for name in weights if 2 * weights[name] > heaviest):
                    stride = self._strides[name] = 2 * self._strides[name]
                    self.drop(entry for entry in spare[name] if entry.serial % stride)
            elif older := [entry for entry in self.entries.values() if weigh(entry)][-2::-2]:
                self.drop(older)  # Each sample has a name of its own.
            else:
                return
