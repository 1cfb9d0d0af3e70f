"""The file through which other processes control a live run. Only the run's owner can open it.

Each line is plain JSON: a command, the note that it was taken, or its answer.
"""

import errno
import json
import os
import secrets
import stat
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from workbench.errors import WorkbenchError

FILE = "commands.jsonl"
LONGEST_COMMAND = 2**20
# They say what state the run is in, so a process that takes over a run obeys them again.
_STANDING = ("pause", "resume", "stop")

Command = dict[str, Any]

_inboxes: "weakref.WeakValueDictionary[tuple[int, ...], Inbox]" = weakref.WeakValueDictionary()


@dataclass
class _Line:
    id: str
    command: Command | None = None
    error: str | None = None  # An answer has one, which is empty if all went well.


class _File:
    """One reader's place in the file, which stays readable after its run has removed it."""

    def __init__(self, path: Path, flags: int = 0) -> None:
        flags |= os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
        self._descriptor = os.open(path, flags, 0o600)
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self.close.atexit = False  # A run that ends with its process still answers.
        facts = os.fstat(self._descriptor)
        is_private = facts.st_uid == os.geteuid() and not facts.st_mode & 0o077
        if not (stat.S_ISREG(facts.st_mode) and is_private and facts.st_nlink == 1):
            raise PermissionError(errno.EACCES, "It is not a private file of this user's")
        self.identity = facts.st_dev, facts.st_ino, os.getpid(), threading.get_ident()
        self.offset, self.size = 0, facts.st_size

    @property
    def is_removed(self) -> bool:
        return not os.fstat(self._descriptor).st_nlink

    def has_more(self) -> bool:
        return bool(os.pread(self._descriptor, 1, self.offset))

    def append(self, line: _Line) -> None:
        # The first newline ends whatever a writer that died has left half written.
        os.write(self._descriptor, f"\n{json.dumps(vars(line))}\n".encode())

    def new_lines(self) -> Iterator[_Line]:
        while text := os.pread(self._descriptor, 2 * LONGEST_COMMAND, self.offset):
            whole, newline, _ = text.rpartition(b"\n")
            if not newline and len(text) < 2 * LONGEST_COMMAND:
                return
            self.offset += len(whole) + 1 if newline else len(text)
            for line in whole.split(b"\n"):
                with suppress(ValueError, RecursionError):
                    yield msgspec.json.decode(line, type=_Line)


class Inbox:
    """The end of the process that trains.

    Args:
        takes_over: Whether to go on with the commands that an earlier worker was sent.

    Attributes:
        serve: Carries out the commands, for a sender that would otherwise wait for its own thread.
    """

    def __init__(self, folder: Path, takes_over: bool = False) -> None:
        self._path = folder / FILE
        self.serve: Callable[[], object] = lambda: None
        if not takes_over:
            self._path.unlink(missing_ok=True)
        self._file = _File(self._path, os.O_CREAT | (0 if takes_over else os.O_EXCL))
        _inboxes[self._file.identity] = self
        lines = list(self._file.new_lines())
        taken = {line.id for line in lines if line.command is None}
        answered = {line.id for line in lines if line.error is not None}
        self._waiting = [
            line
            for line in lines
            if line.command and (line.id not in taken or line.command.get("action") in _STANDING)
        ]
        for id in taken - answered - {line.id for line in self._waiting}:
            self.answer(id, "The process died while it did that, and the run has gone on without.")

    @property
    def has_news(self) -> bool:
        """Cheap enough to ask at every step."""
        if not self._waiting and self._file.has_more():
            self._waiting += (line for line in self._file.new_lines() if line.command is not None)
        return bool(self._waiting)

    def take(self) -> tuple[str, Command]:
        """The oldest command and its id, once `has_news` has said that there is one."""
        line = self._waiting.pop(0)
        with suppress(OSError):
            self._file.append(_Line(line.id))
        return line.id, line.command or {}

    def answer(self, id: str, error: str) -> None:
        with suppress(OSError):  # On a full disk, the sender gives up waiting.
            self._file.append(_Line(id, error=error[: LONGEST_COMMAND // 8]))

    def close(self) -> None:
        _inboxes.pop(self._file.identity, None)
        with suppress(OSError):
            self._path.unlink()


class Sent:
    """A command on its way to the run in `folder`."""

    def __init__(self, folder: Path, command: Command) -> None:
        self._id = secrets.token_hex(8)
        self._answer: str | None = None
        if (length := len(json.dumps(command))) > LONGEST_COMMAND:
            raise WorkbenchError(
                f"The command has {length:,} characters, and may have {LONGEST_COMMAND:,}. Name "
                "many layers with a glob."
            )
        self._file = _File(folder / FILE)
        self._file.offset = self._file.size
        self._file.append(_Line(self._id, command))
        self._inbox = _inboxes.get(self._file.identity)

    @property
    def is_for_this_thread(self) -> bool:
        """Whether the thread that sent it is the one that trains, and so must not wait."""
        return self._inbox is not None

    @property
    def is_orphaned(self) -> bool:
        """Whether its run has ended or begun anew, so that no process will take it any more."""
        return self._file.is_removed

    def answer(self) -> str | None:
        """The error, "" if it was carried out, or `None` while the run has not come to it."""
        if self._inbox:
            self._inbox.serve()
        for line in self._file.new_lines() if self._answer is None else ():
            if line.id == self._id and line.error is not None:
                self._answer = line.error
        return self._answer
