"""A run or a comparison as one page that needs no network or kernel, drawn by the panels' code."""

import base64
import hashlib
import json
import os
from html import escape
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.records.comparison import Comparison
from workbench.records.record import RunRecord
from workbench.records.rows import counted
from workbench.records.store.reader import is_run
from workbench.widgets import assets
from workbench.widgets.comparison import comparison_html, page_state
from workbench.widgets.saved import run_summary
from workbench.widgets.state import State, report_state

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{title}</title>
<style>{styles}</style>
</head>
<body>
<main data-view="{view}"><noscript>{summary}</noscript></main>
<script type="application/json" id="state">{state}</script>
<!-- plotly.js, gzipped. Copyright Plotly, Inc., under the MIT license. -->
<script type="application/gzip" id="plotly">{plotly}</script>
<script>{script}</script>
</body>
</html>
"""


def write_report(record: RunRecord, path: Path) -> Path:
    """Write the report of `record` to the file `path`, making its folder if need be."""
    return _write(path, _page("report", record.name, report_state(record), run_summary(record)[1]))


def write_comparison(comparison: Comparison, path: Path) -> Path:
    title = f"Comparison of {counted(len(comparison.runs), 'run')}"
    state = {"comparison": page_state(comparison)}
    return _write(path, _page("comparison", title, state, comparison_html(comparison)))


def _write(path: Path, page: str) -> Path:
    path = path.expanduser()
    _refuse_a_runs_own_files(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A name read from a file system may hold a lone surrogate, which UTF-8 cannot encode.
        path.write_text(page, encoding="utf-8", errors="replace", newline="\n")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise WorkbenchError(
            f"Cannot write the report to {str(path)!r}: {reason}. "
            "Give the path of a file in a folder that can be written to, such as 'report.html'."
        ) from error
    return path


def _refuse_a_runs_own_files(path: Path) -> None:
    target = Path(os.path.realpath(path)) if "\0" not in str(path) else path
    if target.suffix.lower() not in (".html", ".htm") and any(map(is_run, target.parents)):
        raise WorkbenchError(
            f"Cannot write the report to {str(path)!r}: inside a run's folder, it could replace "
            "one of the run's own files. Give a name that ends in .html."
        )


def _page(view: str, title: str, state: State, summary: str) -> str:
    """`view` is from static/views.js, and `summary` is HTML for a reader without JavaScript."""
    script = f"{assets.script('page.js')}.start();"
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return _PAGE.format(
        # The page may run its own script and nothing else, and may fetch nothing.
        policy=(
            f"default-src 'none'; script-src 'sha256-{digest}' 'unsafe-eval'; "
            "style-src 'unsafe-inline'; img-src data: blob:; media-src data:"
        ),
        view=view,
        title=escape(title),
        styles=assets.styles("page.css"),
        summary=summary,
        state=json.dumps(state, allow_nan=False).replace("<", "\\u003c"),
        plotly=base64.b64encode(assets.plotly_gzip()).decode(),
        script=script,
    )
