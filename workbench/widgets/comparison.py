"""A comparison as static/compare.js draws it. The table is sent whole, and curves within bounds."""

import json
import math
import warnings
from html import escape
from pathlib import Path
from typing import Any

from workbench.errors import CheckpointError
from workbench.records.comparison import Column, Comparison, excerpt, layout_of
from workbench.records.conditions import checksum
from workbench.records.record import RunRecord
from workbench.records.rows import counted
from workbench.records.run import Run, record_of
from workbench.records.sources import UnopenedRun
from workbench.records.store.reader import read_record
from workbench.records.text import shortened
from workbench.widgets.curves import MAX_BUCKETS, Curves
from workbench.widgets.panel import Panel
from workbench.widgets.saved import table_html
from workbench.widgets.state import State

FIRST_DRAWN = 8
MAX_DRAWN = 40
MAX_COLUMNS = 100  # Of settings, and again of figures.
MAX_TEXT = 300
PAGE_POINTS = 64_000  # In one curve of every run together.
PAGE_CURVE_BYTES = 20_000_000

_LEAST_BUCKETS = 32
_LARGEST_EXACT = 2**53  # JavaScript would round a greater whole number, such as a seed.


def comparison_panel(comparison: Comparison) -> Panel:
    """The leading runs' curves go with the table, and the browser asks for any others."""
    first = layout_of(comparison).order[:FIRST_DRAWN]
    curves = {index: curves_state(comparison.runs[index]) for index in first}
    panel = Panel("comparison", comparison=_state(comparison, curves))
    # Jupyter keeps every widget for good, so this one holds stored runs only by their folders.
    sources = [run.path or record_of(run) for run in comparison.runs]

    def receive(panel: Panel, command: dict[str, Any], buffers: object) -> None:
        if command.get("action") == "curves":
            wanted = command["runs"][:MAX_DRAWN]
            panel.update({"curves": {str(index): _curves(sources[index]) for index in wanted}})

    panel.on_msg(receive)
    return panel


def page_state(comparison: Comparison) -> State:
    """A page can ask for nothing, so it has every run's curves, coarser the more there are."""
    buckets = max(min(PAGE_POINTS // len(comparison.runs), MAX_BUCKETS), _LEAST_BUCKETS)
    curves, room = {}, PAGE_CURVE_BYTES
    for place, index in enumerate(layout_of(comparison).order):
        if room <= 0:
            break
        source = _source(comparison.runs[index])
        curves[index] = _curves(source, MAX_BUCKETS if place < FIRST_DRAWN else buckets)
        room -= len(json.dumps(curves[index]))
    return _state(comparison, curves)


def listing_state(comparison: Comparison, listed: list[int], curves: dict[int, State]) -> State:
    """The board's table. Its runs change, so the page knows each by the name of its folder.

    Args:
        listed: The runs in the order of the rows.
    """
    state = _state(comparison, curves)
    leading = {"status": 0, "steps": 1, "loss": 2, "date": 3}
    state["columns"].sort(key=lambda column: leading.get(column["name"], len(leading)))
    # The runs of a folder may have nothing to do with each other, so none is called the winner.
    state |= {"ranked": 0, "result": None, "verdict": "", "notices": layout_of(comparison).notices}
    folders = [run.path and run.path.name for run in comparison.runs]
    return state | {"listed": listed, "folders": folders}


def comparison_html(comparison: Comparison) -> str:
    """The leading runs as plain HTML, for where no script runs."""
    (verdict, *above), labels, cells, below = excerpt(comparison)
    rows = zip(["run", *labels], *([name, *texts] for name, texts in cells.items()), strict=True)
    header, *body = ([shortened(cell, 60) for cell in row] for row in rows)
    return (
        f"<p><b>{escape(verdict)}</b></p>"
        + "".join(f"<p>{escape(line)}</p>" for line in above)
        + f'<div style="overflow:auto">{table_html(header, body)}</div>'
        + "".join(f"<p><small>{escape(line)}</small></p>" for line in below)
    )


def _state(comparison: Comparison, curves: dict[int, State]) -> State:
    layout = layout_of(comparison)
    ranking = layout.ranking
    columns = layout.columns_within(MAX_COLUMNS)
    omitted = len(layout.columns) - len(columns)
    # With no direction there is no best value, and the last one stands for the result.
    result = ("best" if ranking.mode else "last", ranking.monitor)
    more = [f"to_pandas() has {counted(omitted, 'more column')}."] if omitted else []
    return {
        "labels": [_cell(label) for label in comparison.labels],
        "columns": [_column(column, comparison.columns[column.name]) for column in columns],
        "result": next((one.name for one in columns if (one.kind, one.subject) == result), None),
        "order": layout.order,
        "ranked": len(ranking.ranked),
        "verdict": ranking.verdict,
        "notices": [*ranking.caveats, *layout.notices],
        "footnotes": [*more, *layout.footnotes],
        "curves": {str(index): state for index, state in curves.items()},
        "first_drawn": FIRST_DRAWN,
        "max_drawn": MAX_DRAWN,
    }


def _column(column: Column, values: list[Any]) -> State:
    return {
        "name": column.name,
        "title": f"last {column.subject}" if column.kind == "last" else column.name,
        "kind": column.kind,
        "numeric": all(value is None or _is_number(value) for value in values),
        "cells": [_cell(value) for value in values],
    }


def _is_number(value: object) -> bool:
    if isinstance(value, int):
        return not isinstance(value, bool) and abs(value) <= _LARGEST_EXACT
    return isinstance(value, float)


def _cell(value: Any) -> float | str | None:
    if value is None:
        return None
    if _is_number(value):
        return value if math.isfinite(value) else json.dumps(value)  # As Number() reads them.
    text, half = str(value), MAX_TEXT // 2
    return text if len(text) <= MAX_TEXT else f"{text[:half]}…{checksum(text)}…{text[-half:]}"


def curves_state(run: Run) -> State:
    return _curves(_source(run))


def _source(run: Run) -> RunRecord | Path:
    """Opening a run that the comparison has let go would keep it in memory."""
    return run.path if isinstance(run, UnopenedRun) else record_of(run)


def _curves(source: RunRecord | Path, buckets: int = MAX_BUCKETS) -> State:
    if isinstance(source, RunRecord):
        return Curves(source, buckets).state()
    try:
        with warnings.catch_warnings(action="ignore"):  # The comparison has told of any damage.
            record = read_record(source, with_layers=False)
    except CheckpointError as problem:
        return {"problem": str(problem)}
    return Curves(record, buckets).state()
