"""`workbench runs` and `workbench stop`."""

import os
import shlex
import sys
import warnings
from pathlib import Path

from workbench.board.listing import Listing, in_order
from workbench.errors import WorkbenchError, suggest
from workbench.records.record import LIVE_STATUSES
from workbench.records.rows import cell_text, counted
from workbench.records.run import Run
from workbench.records.store.reader import is_run, load_run
from workbench.records.summary import Summary
from workbench.records.text import shortened

_HEADER = ("run", "name", "status", "steps", "result", "fallbacks", "began")
_WIDEST_NAME = 32


def list_runs(folder: Path) -> None:
    found = Listing(folder).read()
    rows = [_row(found.summaries[index]) for index in in_order(found.summaries)]
    if rows:
        widths = [max(map(len, column)) for column in zip(_HEADER, *rows, strict=True)]
        for row in [_HEADER, *rows]:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
    elif not found.notices:
        print(f"There are no runs in {printable(str(folder))}.")
    for notice in found.notices:
        print(printable(notice), file=sys.stderr)


def _row(summary: Summary) -> list[str]:
    figure = next((name for name in (summary.monitor, "loss") if name in summary.final), None)
    result = (
        f"{shortened(figure, _WIDEST_NAME)} {cell_text(summary.final[figure])}" if figure else "-"
    )
    steps, fallbacks = summary.progress["steps"], summary.progress["fallbacks"]
    name = shortened(summary.name, _WIDEST_NAME)
    cells = _folder_name(summary), name, summary.status, steps, result, fallbacks, summary.began
    return [printable(str(cell)) for cell in cells]


def _folder_name(summary: Summary) -> str:
    return Path(summary.folder or "").name


def printable(text: str) -> str:
    """A run's files may come from anyone, and a terminal obeys control characters."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def stop_run(wanted: str, folder: Path) -> None:
    """Stop the run at the path `wanted`, or else the one of that name in `folder`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Its last line says what they would.
            print(printable(_stop(_find(wanted, folder))))
    except WorkbenchError as error:
        raise WorkbenchError(printable(str(error))) from None


def _stop(run: Run) -> str:
    if (status := run.status) not in LIVE_STATUSES:
        raise WorkbenchError(
            f"The run in {run.path} has already ended: its status is {status!r}. "
            "`workbench runs` lists the live ones first."
        )
    run.stop()
    if (status := run.status) in LIVE_STATUSES:
        return f"The run in {run.path} was told to stop, and will once its current step is over."
    return f"The run in {run.path} has ended after {counted(run.step, 'step')}: {status}."


def _find(wanted: str, folder: Path) -> Run:
    if is_run(Path(wanted)):
        return load_run(wanted)
    summaries = Listing(folder).read().summaries
    rows = [summaries[index] for index in in_order(summaries)]
    named = [row for row in rows if _folder_name(row) == wanted]
    named = named or [row for row in rows if row.name == wanted]
    live = [row for row in named if row.status in LIVE_STATUSES]
    if len(live) > 1:
        raise WorkbenchError(
            f"{len(live)} live runs are called {wanted!r}, and only one is stopped at a time. Give "
            f"one of their folders: {', '.join(shlex.quote(_folder_name(row)) for row in live)}."
        )
    if named:
        return load_run(named[0].folder or "")
    if os.sep in wanted or os.path.isdir(wanted):
        return load_run(wanted)  # It follows a folder that was left for another, or says why not.
    choices = [name for row in rows for name in (_folder_name(row), row.name)]
    remedy = "Give a run's folder, or name another folder with --runs-dir."
    raise WorkbenchError(
        f"There is no run called {wanted!r} in {folder}. "
        f"{suggest(wanted, dict.fromkeys(choices)) if choices else remedy}"
    )
