"""Several runs side by side: their figures, their speed, what was set differently, and who won."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from workbench.display import HasPanel, data_frame, panels
from workbench.errors import WorkbenchError
from workbench.records.conditions import differences, unused
from workbench.records.plan import SIMULATED_NOTE
from workbench.records.ranking import EXTREME, Ranking, direction, rank
from workbench.records.record import FINAL_STEPS
from workbench.records.rows import cell_text, counted
from workbench.records.run import Run
from workbench.records.sources import Found, Source, read_runs
from workbench.records.summary import Summary
from workbench.records.text import runs_table

MAX_RUNS = 5_000
PRINTED_RUNS = 20
PRINTED_COLUMNS = 50  # Of settings, and again of figures.
LISTED_NOTICES = 5

_DERIVED = ("parameters", "trainable_parameters", "effective_batch_size")

BASIS = (
    f"A last training figure is the mean of the last {FINAL_STEPS} steps, or of the last fifth of "
    "a shorter run. A last validation figure is the last epoch's. Speeds are the median step's."
)


@dataclass(frozen=True)
class Column:
    """How a column is shown.

    Attributes:
        name: Its key in `Comparison.columns`.
        kind: "run", "last", "best", "setting", "folder" or "date".
        subject: The figure or setting that it is about, whatever a clash has made of its name.
    """

    name: str
    kind: str
    subject: str


@dataclass(frozen=True)
class Layout:
    """What every view of a comparison shows: the columns and runs in order, and its remarks."""

    columns: list[Column]
    order: list[int]
    ranking: Ranking
    notices: list[str]
    footnotes: list[str]

    def columns_within(self, most: int) -> list[Column]:
        """The columns, with no more than `most` of settings and as many of figures."""
        settings = [column for column in self.columns if column.kind == "setting"]
        figures = [column for column in self.columns if column.kind in ("best", "last")]
        omitted = {*settings[most:], *figures[most:]}
        return [column for column in self.columns if column not in omitted]


class Comparison(HasPanel):
    """Runs as they stood when they were compared.

    Attributes:
        runs: The runs, in the order given.
        labels: A different name for each run.
        columns: For each figure, and each setting that differs, one value for each run.
        note: That a GPU was simulated, if one was.
        notices: Each run that was skipped or is partly damaged, and why.
    """

    def __init__(self, found: Found, monitor: str | None, mode: str) -> None:
        rows = found.summaries
        self.runs, self.notices = tuple(found.runs), tuple(found.notices)
        self.labels = _labels([row.name for row in rows])
        self.note = SIMULATED_NOTE if any(row.simulated for row in rows) else ""
        ranking = rank(rows, self.labels, monitor, mode)
        columns = _columns(rows, ranking)
        self.columns = {column.name: values for column, values in columns.items()}
        self._layout = Layout(
            columns=_in_reading_order(list(columns), ranking.monitor),
            order=list(dict.fromkeys([*ranking.ranked, *range(len(rows))])),
            ranking=ranking,
            notices=_first_notices(self.notices),
            footnotes=list(filter(None, [BASIS, _unrecorded(rows), self.note])),
        )

    @property
    def best(self) -> Run:
        """The run that won. It warns if runs were left out, and raises if none could win."""
        ranking = self._layout.ranking
        message = " ".join([ranking.verdict, *ranking.caveats])
        if not ranking.ranked:
            raise WorkbenchError(message)
        if ranking.caveats:
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return self.runs[ranking.ranked[0]]

    def to_pandas(self) -> Any:
        """A `pandas.DataFrame` with one row for each run."""
        frame = data_frame({name: _exact(values) for name, values in self.columns.items()})
        from workbench.records.spreadsheet import guarded  # It needs pandas, which is optional.

        frame.index = list(self.labels)
        frame.index.name = "run"
        frame = guarded(frame)
        frame.attrs["note"] = self.note
        return frame

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write a self-contained page that opens with no network or kernel."""
        return panels().write_comparison(self, Path(path))

    def __repr__(self) -> str:
        above, labels, cells, below = excerpt(self)
        return "\n".join([*above, runs_table(labels, cells), *below])


def compare(
    runs: Source | Iterable[Source], *, monitor: str | None = None, mode: str = "auto"
) -> Comparison:
    """Tabulate several runs' results and what differs, overlay their curves, and name the winner.

    Args:
        runs: Runs, the folders of stored runs, or a folder that holds stored runs.
        monitor: The figure whose best value wins. By default, the one that the runs monitored.
        mode: "min" or "max". "auto" takes it from the runs, or else from the figure's name.

    Example:
        >>> wb.compare([cpu_run, gpu_run])
        >>> wb.compare("runs", monitor="val_accuracy").best.settings["config"]
        >>> wb.compare("runs").to_pandas().sort_values("best val_loss")
    """
    if not isinstance(monitor, str | None):
        raise WorkbenchError(f"monitor={monitor!r} is not a figure's name. Try 'val_loss'.")
    if mode not in ("auto", "min", "max"):
        raise WorkbenchError(f"mode={mode!r} is not a direction. Pass 'min', 'max' or 'auto'.")
    found = read_runs(runs, MAX_RUNS)
    if found.notices:
        warnings.warn("\n".join(_first_notices(found.notices)), RuntimeWarning, stacklevel=2)
    return Comparison(found, monitor, mode)


def layout_of(comparison: Comparison) -> Layout:
    return comparison._layout


def excerpt(comparison: Comparison) -> tuple[list[str], list[str], dict[str, list[str]], list[str]]:
    """For the plain views: the lines above, the leading runs' labels and cells, and those below."""
    layout = layout_of(comparison)
    shown = layout.order[:PRINTED_RUNS]
    cells = {
        column.name: [_text(comparison.columns[column.name][index], column) for index in shown]
        for column in layout.columns_within(PRINTED_COLUMNS)
    }
    more = {"run": len(layout.order) - len(shown), "column": len(layout.columns) - len(cells)}
    rest = " and ".join(counted(count, f"more {noun}") for noun, count in more.items() if count)
    return (
        [layout.ranking.verdict, *layout.ranking.caveats, *layout.notices],
        [comparison.labels[index] for index in shown],
        cells,
        [*([f"to_pandas() has {rest}."] if rest else []), *layout.footnotes],
    )


def _exact(values: list[Any]) -> Any:
    """Beside a gap pandas makes floats of integers, and two large seeds would become one."""
    is_large = any(type(value) is int and abs(value) > 2**53 for value in values)
    return (
        np.array(values, object)
        if is_large and not any(type(v) is list for v in values)
        else values
    )


def _text(value: Any, column: Column) -> str:
    if column.kind == "folder" and value:
        return Path(value).name
    # Four digits could make two settings that differ look alike.
    return f"{value:.7g}" if column.kind == "setting" and type(value) is float else cell_text(value)


def _labels(names: Sequence[str]) -> tuple[str, ...]:
    """Each run's name, numbered where runs share one."""
    totals, numbers = Counter(names), Counter[str]()
    labels = []
    for name in names:
        label = name
        while totals[name] > 1 and label in totals:
            numbers[name] += 1
            label = f"{name} ({numbers[name]})"
        labels.append(label)
    return tuple(labels)


def _columns(rows: Sequence[Summary], ranking: Ranking) -> dict[Column, list[Any]]:
    """Of two columns with one name the earlier keeps it, so new kinds of column go last."""
    columns: dict[Column, list[Any]] = {}
    taken: set[str] = set()

    def add(kind: str, table: Mapping[str, list[Any]], prefix: str, subject: str = "") -> None:
        for name, values in table.items():
            free = unused(f"{prefix}{name}" if name in taken else name, taken)
            taken.add(free)
            columns[Column(free, kind, subject or name)] = values

    add("run", _by_name([row.progress for row in rows]), "")
    add("run", _by_name([row.memory for row in rows]), "")
    add("last", _by_name([row.final for row in rows]), "final ")
    add("setting", differences([row.conditions for row in rows]), "setting ")
    for name in dict.fromkeys(name for row in rows for name in row.extremes):
        mode = ranking.mode if name == ranking.monitor else direction(name, rows)
        # With no direction there is no best, and the reader gets both ends.
        for end, word in ({mode: "best"} if mode else EXTREME).items():
            add("best", {f"{word} {name}": [row.best(name, end) for row in rows]}, "", name)
    add("date", {"date": [row.began for row in rows]}, "run ")
    add("folder", {"folder": [row.folder for row in rows]}, "run ")
    return columns


def _by_name(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _in_reading_order(columns: Sequence[Column], monitor: str) -> list[Column]:
    """The status and the result, what was set, the other figures, and then the rest."""
    figures = {column.subject: place for place, column in enumerate(columns)}

    def place(column: Column) -> tuple[int, ...]:
        if column.kind in ("best", "last"):
            group = 1 if column.subject == monitor else 3
            return group, figures[column.subject], column.kind == "last"
        if column.kind == "setting":
            return 2, not column.subject.startswith("config."), column.subject in _DERIVED
        return (0 if column.name == "status" else 4,)

    return sorted(columns, key=place)


def _first_notices(notices: Sequence[str]) -> list[str]:
    more = len(notices) - LISTED_NOTICES
    rest = [f"The comparison's `notices` has {more} more."] if more > 0 else []
    return [*notices[:LISTED_NOTICES], *rest]


def _unrecorded(rows: Sequence[Summary]) -> str:
    # A plain script has no config, and a supervised run has no settings until it begins to train.
    rows = [r for r in rows if r.progress["steps"] and r.conditions.values.get("loop") != "script"]
    older = sum("config" in row.conditions.unrecorded for row in rows)
    if older in (0, len(rows)):
        return ""
    return (
        f"An earlier release stored {counted(older, 'run')}, without settings such as the config "
        "and the optimizer's. Those are compared among the other runs only."
    )
