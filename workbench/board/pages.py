"""What the board's pages show: the panels' own state, kept ready for a page that asks again."""

import secrets
from collections.abc import Collection
from pathlib import Path

from workbench.board.listing import Listing, in_order
from workbench.errors import CheckpointError, WorkbenchError
from workbench.records.comparison import Comparison
from workbench.records.run import Run
from workbench.records.sources import runs_in
from workbench.records.store import supervision
from workbench.records.store.commands import Command
from workbench.records.store.reader import load_run
from workbench.records.summary import Summary
from workbench.widgets.comparison import FIRST_DRAWN, MAX_DRAWN, curves_state, listing_state
from workbench.widgets.sections import RunSections
from workbench.widgets.state import State, notice_state

MAX_OPEN = 8  # Each holds its run's curves. A page whose run was let go has it read again.


class RunPage(RunSections):
    """One run's dashboard, for any number of browser tabs."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._edition, self._version = secrets.token_hex(8), 0
        self._shown: dict[str, tuple[int, object]] = {}
        self._notice: State | None = None

    def changes(self, edition: str, version: int) -> State:
        """The sections that differ from those of an earlier answer, which had these two values."""
        if errors := list(filter(None, self._catch_up())):
            self._notice = notice_state("\n".join(errors), "bad")
        self._version += 1
        for name, value in (self._sections() | {"notice": self._notice}).items():
            if name not in self._shown or self._shown[name][1] != value:
                self._shown[name] = self._version, value
        since = version if edition == self._edition else 0
        sections = {name: value for name, (when, value) in self._shown.items() if when > since}
        return {"edition": self._edition, "version": self._version, "sections": sections}

    def send(self, command: Command) -> None:
        self._notice = None
        assert self._remote
        try:
            self._remote.send(command)
        except WorkbenchError as error:
            self._notice = notice_state(str(error), "bad")

    def samples_at(self, moment: int) -> State:
        assert self._samples
        return self._samples.at(moment)


class Pages:
    """The table of the runs in `folder`, and the dashboards of those that are being looked at."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._listing = folder, Listing(folder)
        self._open: dict[str, RunPage] = {}
        self._curves: dict[Path | None, tuple[Summary, State]] = {}

    def table(self, drawn: Collection[str]) -> State:
        """With the curves of the runs whose folders have these names, or else of the first rows."""
        found = self._listing.read()
        if not found.runs:
            return {"comparison": None, "notices": found.notices}
        listed = in_order(found.summaries)
        named = [
            index for index in listed if (path := found.runs[index].path) and path.name in drawn
        ]
        earlier, self._curves, curves = self._curves, {}, {}
        for index in named[:MAX_DRAWN] or listed[:FIRST_DRAWN]:
            run, summary = found.runs[index], found.summaries[index]
            known, state = earlier.get(run.path, (None, {}))
            # A run that has not changed keeps its summary, the very object.
            curves[index] = state if known is summary else curves_state(run)
            self._curves[run.path] = summary, curves[index]
        return {"comparison": listing_state(Comparison(found, None, "auto"), listed, curves)}

    def run(self, name: str) -> RunPage:
        """The page of the run whose folder has this name."""
        page = self._open.pop(name, None) or RunPage(load_run(self._folder_of(name)))
        self._open = dict([*self._open.items(), (name, page)][-MAX_OPEN:])
        return page

    def _folder_of(self, name: str) -> Path:
        """A page's text is only ever compared with names, so that it cannot lead elsewhere."""
        left_behind = [path.parent for path in self.folder.glob(f"[!.]*/{supervision.FILE}")]
        for folder in [*runs_in(self.folder), *left_behind]:
            if folder.name == name:
                return folder
        raise CheckpointError(f"There is no run called {name!r} in {self.folder}.")
