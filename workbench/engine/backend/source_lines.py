"""Which line of the user's code is running, or raised an error."""

import contextlib
import functools
import itertools
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType

import mlx.nn

_PACKAGE = Path(__file__).parents[2]
_OURS = (
    *(str(_PACKAGE / part) for part in ("engine", "profiler", "supervisor", "widgets")),
    contextlib.__file__,
)
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_LIBRARIES = (*_OURS, str(Path(mlx.nn.__file__).parents[1]) + "/")

# In a worker, the names of the cells that its function came from, by their files.
cell_names: dict[str, str] = {}


@functools.lru_cache(maxsize=1024)
def is_engine(filename: str) -> bool:
    return filename.startswith(_OURS)


@functools.lru_cache(maxsize=1024)
def is_library(filename: str) -> bool:
    """Whether a file belongs to MLX or to the engine, rather than to the user."""
    return filename.startswith(_LIBRARIES)


def is_installed(filename: str) -> bool:
    """Whether a file belongs to Python itself or to an installed package."""
    return filename.startswith((*_INSTALLED, "<frozen "))


@functools.lru_cache(maxsize=1024)
def shown_name(filename: str) -> str:
    """A file as its user knows it. A notebook's cell has a temporary file, and is "Cell In[7]"."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    name = cell_names.get(filename, filename)
    return " ".join((shell and shell.compile.format_code_name(filename)) or [name])


def callers(boundary: FrameType | None = None) -> tuple[str, str]:
    """The nearest line outside the engine, and the nearest of the user's, short of `boundary`."""
    site = ""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not boundary:
        filename = frame.f_code.co_filename
        if not is_engine(filename):
            site = site or f"{filename}:{frame.f_lineno}"
            if not is_library(filename):
                return site, f"{shown_name(filename)}:{frame.f_lineno}"
        frame = frame.f_back
    return site, ""


def call_site(ours: int) -> tuple[CodeType, int]:
    """The nearest instruction outside the engine, which has at least `ours` frames above it."""
    frame = sys._getframe(ours + 1)
    while frame.f_back and is_engine(frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def running_lines() -> list[tuple[str, int]]:
    """The file and the line at which each thread stands."""
    return [(f.f_code.co_filename, f.f_lineno or 0) for f in sys._current_frames().values()]


def stack_level_of_user() -> int:
    """The `stacklevel` with which the caller's warning names the user's own line."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return 1 + len(list(itertools.takewhile(lambda f: is_engine(f.f_code.co_filename), frames)))


def raising_line(error: BaseException) -> str:
    """The innermost line of the user's own code in a traceback, with its text, if there is one."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not (is_library(f.filename) or is_installed(f.filename))]
    return f"{shown_name(own[-1].filename)}:{own[-1].lineno}: {own[-1].line}" if own else ""


def last_user_line(lines: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost of the user's lines in a traceback."""
    files = [(frame.f_code.co_filename, number) for frame, number in lines]
    users = [f"{shown_name(file)}:{number}" for file, number in files if not is_library(file)]
    return users[-1] if users else ""
