"""The worker's heartbeat and its note of where it is, in a mapped file that outlives a crash."""

import json
import mmap
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from workbench.records.job.orders import Position

_FILE, _BYTES = "pulse", 2**16
_BEAT, _VITALS, _LENGTH = struct.Struct("4q"), struct.Struct("3q?"), struct.Struct("I")
_VITALS_AT, _DONE_AT, _DOING_AT, _GPU_AT, _LENGTH_AT, _TEXT_AT = 32, 64, 65, 66, 68, 72
_NOTHING, _A_STEP, _AN_OP = range(3)


class Vitals(NamedTuple):
    """What a thread of the worker reads a few times a second.

    Attributes:
        ticks: How often it has done so.
        waits: Whether the worker's Python stands at a call that has MLX compute.
    """

    ticks: int
    memory: int
    peak: int
    waits: bool


@dataclass(frozen=True)
class Suspect:
    """What is being evaluated. With no `place`, that is a whole step.

    Attributes:
        place: As the engine's routing knows it.
        where: The op, its layer and the user's line, as a message names them.
    """

    place: tuple[str, ...] = ()
    device: str = ""
    where: str = ""
    is_backward: bool = False


STATISTICS = Suspect(("<statistics>", "*"), "gpu", "the sample of the layers' statistics")


class Pulse:
    """One process writes it, and the other reads it."""

    def __init__(self, job: Path, *, anew: bool = False) -> None:
        if anew:  # A process that an earlier worker forked may still have the old one.
            (job / _FILE).unlink(missing_ok=True)
            (job / _FILE).write_bytes(bytes(_BYTES))
        with (job / _FILE).open("r+b") as file:
            self._map = mmap.mmap(file.fileno(), _BYTES)
        if anew:
            self.beat(0, Position())

    def beat(self, count: int, position: Position) -> None:
        _BEAT.pack_into(self._map, 0, count, *position)

    @property
    def beats(self) -> int:
        return _BEAT.unpack_from(self._map)[0]

    @property
    def position(self) -> Position:
        return Position(*_BEAT.unpack_from(self._map)[1:])

    @property
    def vitals(self) -> Vitals:
        return Vitals(*_VITALS.unpack_from(self._map, _VITALS_AT))

    @vitals.setter
    def vitals(self, vitals: Vitals) -> None:
        _VITALS.pack_into(self._map, _VITALS_AT, *vitals)

    @property
    def is_done(self) -> bool:
        """Whether the user's code has ended, so that a crash from here on loses nothing."""
        return bool(self._map[_DONE_AT])

    def end(self) -> None:
        self._map[_DONE_AT] = 1

    @property
    def has_gpu(self) -> bool:
        """Whether the worker has used one, real or simulated."""
        return bool(self._map[_GPU_AT])

    def note_gpu(self) -> None:
        self._map[_GPU_AT] = 1

    def note(self, suspect: Suspect | None) -> None:
        """With no op to name, the text of the last one stays."""
        self._map[_DOING_AT] = _A_STEP if suspect else _NOTHING
        if suspect and suspect.place:
            text = json.dumps(vars(suspect)).encode()[: _BYTES - _TEXT_AT]
            self._map[_TEXT_AT : _TEXT_AT + len(text)] = text
            _LENGTH.pack_into(self._map, _LENGTH_AT, len(text))
            self._map[_DOING_AT] = _AN_OP

    @property
    def last_op(self) -> Suspect | None:
        (length,) = _LENGTH.unpack_from(self._map, _LENGTH_AT)
        with suppress(ValueError):  # There is none, or the worker died while it wrote.
            return msgspec.convert(json.loads(self._map[_TEXT_AT : _TEXT_AT + length]), Suspect)
        return None

    @property
    def suspect(self) -> Suspect | None:
        doing = self._map[_DOING_AT]
        return self.last_op if doing == _AN_OP else Suspect() if doing == _A_STEP else None
