"""What is to be run, in the private folder that a supervisor keeps locked while it lives."""

import json
import secrets
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

_FILE = "job.json"
# The pickled function of a job that has no `words`, and what it raised.
FUNCTION, ERROR = "function.pickle", "error.txt"
REFUSAL = "refusal.txt"  # Why a worker has ended itself, to be started again.


@dataclass(frozen=True)
class Job:
    """A script or a module with its arguments as `words`, or else a function.

    Attributes:
        seed: For the generators that the user's code leaves unseeded, so that each worker draws
            the same.
        path: The `sys.path` under which the function was pickled.
        cells: By the file of each notebook cell that it comes from, that cell's name and text.
        notebook: The notebook or the script that launched it.
    """

    name: str
    words: list[str] = field(default_factory=list)
    is_module: bool = False
    seed: int = field(default_factory=lambda: secrets.randbits(32))
    path: list[str] = field(default_factory=list)
    cells: dict[str, tuple[str, str]] = field(default_factory=dict)
    notebook: str | None = None

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(vars(self)))

    @classmethod
    def read(cls, folder: Path) -> "Job":
        return msgspec.convert(json.loads((folder / _FILE).read_text()), cls)


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="workbench-job-")).resolve()


def command(module: str, *arguments: object) -> list[str]:
    """-P keeps the user's files, such as a random.py, from shadowing what we import."""
    return [sys.executable, "-P", "-m", f"workbench.supervisor.{module}", *map(str, arguments)]


def say(text: str, *, on_a_new_line: bool = False) -> None:
    with suppress(OSError):  # The terminal may be gone, or the disk full.
        print("\n" * on_a_new_line + f"workbench: {text}", file=sys.stderr, flush=True)
