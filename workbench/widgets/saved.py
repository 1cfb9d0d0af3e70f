"""Plain HTML and text: what a saved notebook shows when there is no kernel to run a panel.

An untrusted notebook drops the SVG and keeps the tables, so the tables hold the results too.
"""

from collections.abc import Sequence
from html import escape

import numpy as np

from workbench.records.conditions import placement_history
from workbench.records.figures import is_monitor
from workbench.records.logs import Fallback
from workbench.records.profile import size
from workbench.records.record import RunRecord
from workbench.records.rows import Rows, cell_text, counted, text_table
from workbench.widgets.curves import Envelope
from workbench.widgets.step_axis import StepAxis

MAX_ROWS = 500
MAX_FIGURES = 24

SCRIPT_LIMITS = (
    "This is a plain MLX script, so it has no checkpoints or resume, epochs, validation, Profile, "
    "Autoplace or Check. Training with wb.Trainer gives them."
)

_WIDEST_CELL = 60
_LEFT = 'style="text-align:left"'
_UNBROKEN = 'style="text-align:left;white-space:nowrap;max-width:none"'


def table_html(header: Sequence[str], cells: Sequence[Sequence[str]]) -> str:
    """A table. Columns of sentences go under their row, where they have the whole width."""
    columns = range(len(header))
    wide = [index for index in columns if any(len(row[index]) > _WIDEST_CELL for row in cells)]
    narrow = [index for index in columns if index not in wide]

    def line(tag: str, texts: Sequence[str]) -> str:
        row = "".join(f"<{tag} {_UNBROKEN}>{escape(texts[i])}</{tag}>" for i in narrow)
        return f"<tr>{row}</tr>"

    def sentences(texts: Sequence[str]) -> str:
        parts = [f"<i>{escape(header[i])}:</i> {escape(texts[i])}" for i in wide if texts[i]]
        cell = f'<td colspan="{max(len(narrow), 1)}" {_LEFT}>{"<br>".join(parts)}</td>'
        return f"<tr>{cell}</tr>" if parts else ""

    body = "".join(line("td", texts) + sentences(texts) for texts in cells)
    head = f"<thead>{line('th', header)}</thead>"
    return f'<table style="margin-left:0;table-layout:auto">{head}<tbody>{body}</tbody></table>'


def rows_html(rows: Rows) -> str:
    cells = rows[:MAX_ROWS].cells()
    notes = [rows.note] if rows.note else []
    if len(rows) > MAX_ROWS:
        notes.insert(0, f"{len(rows) - MAX_ROWS} more rows. print() or to_pandas() gives them all.")
    table = table_html(rows.columns, cells) if cells else "<p>(no rows)</p>"
    return without_math(
        f'<div style="max-height:420px;overflow:auto">{table}</div>'
        + "".join(f"<p><small>{escape(note)}</small></p>" for note in notes)
    )


def without_math(html: str) -> str:
    """Keeps Jupyter from typesetting a name that holds dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


def text_html(text: str) -> str:
    return f'<pre style="white-space:pre;overflow:auto">{escape(text)}</pre>'


def run_summary(record: RunRecord) -> tuple[str, str]:
    """A run's results as text and as HTML."""
    status = f"was {record.status}" if record.live else record.status
    title = (
        f"Run {record.name!r}: {status}, {counted(record.step, 'step')} in {record.seconds:.1f} s"
    )
    findings = [row for row in record.findings if row.message not in record.error]
    figures = _figures(record)
    header = (
        "",
        "last step",
        "last validation" if record.settings.get("validate_every") else "last epoch",
    )
    remarks = [
        record.error,
        record.notice,
        limits_line(record),
        _memory_line(record),
        *_sample_lines(record),
        *(f"Placement from step {step}: {text}" for step, text in placement_history(record)[-5:]),
        *(f"From step {change.step}: {change.summary}" for change in record.freezes[-5:]),
        *(f"Finding, {row.code} at step {row.step}: {row.message}" for row in findings),
        *map(_fallback_line, record.fallbacks.rows()[:MAX_FIGURES]),
        f"Stored in {record.path}" if record.path else "",
        _follow_line(record),
        f"If it was cut short: {line}" if record.live and (line := resume_line(record)) else "",
        record.hardware.note,
    ]
    remarks = [remark for remark in remarks if remark]
    text = "\n".join([title, *([text_table(header, figures)] if figures else []), *remarks])
    html = (
        f'<p><b>{escape(title)}</b></p><div style="display:flex;flex-wrap:wrap;gap:24px">'
        f"{_curve(record)}{table_html(header, figures) if figures else ''}</div>"
        f"<ul>{''.join(map(_item, remarks))}</ul>"
    )
    return text, html


def _item(remark: str) -> str:
    """A stack keeps its lines."""
    first, _, rest = remark.partition("\n")
    return f"<li>{escape(first)}{text_html(rest) if rest else ''}</li>"


def limits_line(record: RunRecord) -> str:
    return SCRIPT_LIMITS if record.settings.get("loop") == "script" else ""


def _follow_line(record: RunRecord) -> str:
    if not (record.live and record.remote):
        return ""
    return f"It may still be training: wb.load_run({str(record.path)!r})"


def _memory_line(record: RunRecord) -> str:
    if (peak := record.highest_peak()) is None:
        return ""
    limit = f", against a limit of {size(record.memory_limit)}" if record.memory_limit else ""
    return f"Peak memory: {size(peak)}{limit}"


def _sample_lines(record: RunRecord) -> list[str]:
    """The latest sample of each name, in a few words."""
    latest = list({entry.name: entry for entry in record.media.entries.values()}.values())
    return [
        f"The {entry.kind} {entry.name!r} at step {entry.shown_step}: {entry.about}"
        for entry in latest[-MAX_FIGURES:]
    ]


def _fallback_line(row: Fallback) -> str:
    everywhere = "the whole step" if row.op == "*" else "any layer"
    layer = {"": "the model", "*": everywhere}.get(row.layer, row.layer)
    what = row.cure or (layer if row.op == "*" else f"{row.op} in {layer}")
    return f"Fallback, {what} ({row.kind}): {row.message}"


def resume_line(record: RunRecord) -> str:
    """The call that goes on with a stored run, or "" if none can."""
    if record.path is None or record.settings.get("loop") in ("watch", "script"):
        return ""
    if record.is_supervised and not record.step:  # Its function may never have come to `fit`.
        return ""
    settings, defaults = record.settings, {"batch_size": 32, "shuffle": True, "validation_split": 0}
    given = settings.get("data", ["x", "y"])
    arguments = [f"{name}={name}" if name == "validation_data" else name for name in given]
    if settings.get("shuffle") is not None:  # Only arrays are shuffled and cut into batches.
        changed = [name for name, default in defaults.items() if settings.get(name) != default]
        arguments += [f"{name}={settings.get(name)!r}" for name in changed]
    return f"trainer.fit({', '.join([*arguments, f'resume={str(record.path)!r}'])})"


def _figures(record: RunRecord) -> list[list[str]]:
    """Rows of a name, its value at the last step and its value at the last epoch."""
    logged = {name: points.latest for name, points in record.logged_curves().items()}
    names = list(dict.fromkeys([*record.values.names, *record.epochs.names, *logged]))[:MAX_FIGURES]
    by_step, by_epoch = record.values.latest | logged, record.last_epoch
    rows = [(name, by_step.get(name), by_epoch.get(name)) for name in names]
    return [list(map(cell_text, row)) for row in rows]


def _curve(record: RunRecord) -> str:
    """The loss as a small SVG: its mean, inside the band between its extremes."""
    axis = StepAxis(record)
    names = [n for n in record.values.names if not (is_monitor(n) or (axis.is_own and n == "step"))]
    if not names:
        return ""
    name = "loss" if "loss" in names else names[0]
    envelope = Envelope()
    envelope.extend(record.values.column(name))
    present = np.isfinite(envelope.mean)
    if present.sum() < 2:
        return ""
    first, last = axis.of([0, envelope.length])
    x = 56 + 400 * (axis.of(envelope.ends[present]) - first) / (last - first)
    low, high, mean = envelope.low[present], envelope.high[present], envelope.mean[present]
    bottom, top = low.min(), high.max()

    def points(x: np.ndarray, values: np.ndarray) -> str:
        y = 150 - 130 * (values - bottom) / (top - bottom or 1)
        return " ".join(f"{across:.0f},{down:.0f}" for across, down in zip(x, y, strict=True))

    labels = [(50, 24, "end", f"{top:.3g}"), (50, 152, "end", f"{bottom:.3g}")]
    labels += [(56, 12, "start", name), (456, 166, "end", f"step {last:.12g}")]
    return (
        '<svg width="464" height="170" viewBox="0 0 464 170" font-size="11" fill="currentColor">'
        '<path d="M56 18V152H458" fill="none" stroke="currentColor" opacity="0.25"/>'
        f'<polygon points="{points(x, high)} {points(x[::-1], low[::-1])}" fill="#12a3a8" '
        f'opacity="0.25"/><polyline points="{points(x, mean)}" fill="none" stroke="#12a3a8"/>'
        + "".join(
            f'<text x="{across}" y="{down}" text-anchor="{anchor}">{escape(text)}</text>'
            for across, down, anchor, text in labels
        )
        + "</svg>"
    )
