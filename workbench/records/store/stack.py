"""The Python stack of a process that has died, as `faulthandler` writes it."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

FILE = "crash.txt"

_FATAL = re.compile(r"^Fatal Python error: (.*)$", re.MULTILINE)
_THREAD = re.compile(r"^(Current thread|Thread) .*\n((?: {2}.*\n?)*)", re.MULTILINE)
_FRAME = re.compile(r'^ {2}File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_PLUMBING = re.compile(r"/workbench/(engine|supervisor)/|/contextlib\.py$|^<frozen ")
_KERNEL = re.compile(r"/(IPython|ipykernel)/")
_MOST_BYTES, _MOST_FRAMES = 2**20, 12


class Frame(NamedTuple):
    file: str
    line: str
    function: str


class Stack(NamedTuple):
    """`cause` is Python's name for the signal, and `frames` has the innermost call first."""

    cause: str
    frames: list[Frame]

    def __str__(self) -> str:
        """The frames that tell a user something, in the order of a traceback."""
        ends = (n for n, frame in enumerate(self.frames) if n and _KERNEL.search(frame.file))
        frames = self.frames[: next(ends, None)]
        shown = frames[:1] + [frame for frame in frames[1:] if not _PLUMBING.search(frame.file)]
        lines = ['  File "{}", line {}, in {}'.format(*frame) for frame in shown[:_MOST_FRAMES]]
        return "\n".join(["Python's stack (most recent call last):", *lines[::-1]]) * bool(lines)


def read_stack(path: Path) -> Stack:
    """That of the thread that crashed, or of the main thread if that was one of MLX's."""
    text = ""
    with suppress(OSError):
        if path.is_file():
            with path.open(errors="replace") as file:
                text = file.read(_MOST_BYTES)
    threads = _THREAD.findall(text)
    current = [lines for kind, lines in threads if kind == "Current thread"]
    lines = (current or [lines for _, lines in threads] or [""])[-1]
    cause = _FATAL.search(text)
    return Stack(cause[1] if cause else "", [Frame(*found) for found in _FRAME.findall(lines)])
