"""What a supervised run's folder says about its supervisor."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from workbench.errors import CheckpointError
from workbench.records.store.files import header, read_versioned, replace_file, to_json
from workbench.records.store.lock import is_held

FILE, OUTPUT = "supervisor.json", "output.log"
# In the supervisor's own folder, this file asks it to end the work.
END = "end"

# In a worker, the folder of its supervisor. To that worker, a run that waits for it is not live.
own: Path | None = None


@dataclass(frozen=True)
class Link:
    """A run's tie to its supervisor.

    Attributes:
        folder: The supervisor's private folder, which it keeps locked for as long as it lives.
        state: While no process trains the run, a sentence on what is going on.
        next: The run that the same script or function began after this one.
    """

    folder: str
    state: str = ""
    next: str | None = None

    @property
    def is_alive(self) -> bool:
        return Path(self.folder) != own and is_held(Path(self.folder))


def read_link(run: Path) -> Link | None:
    """Without a readable one, a run is simply not supervised."""
    with suppress(CheckpointError, msgspec.ValidationError):
        link = msgspec.convert(read_versioned(run / FILE, "supervisor"), Link)
        return None if "\0" in link.folder + (link.next or "") else link
    return None


def write_link(run: Path, link: Link) -> None:
    replace_file(run / FILE, [to_json(header("supervisor") | vars(link))])


def change_link(run: Path, **changes: Any) -> None:
    """A run that was deleted stays deleted."""
    with suppress(OSError):
        if link := read_link(run):
            write_link(run, replace(link, **changes))
