"""Where the time and the memory of one training step go."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from workbench.display import HasPanel
from workbench.errors import WorkbenchError
from workbench.records.plain import plain
from workbench.records.plan import LOSS, OPTIMIZER, Hardware, device_label
from workbench.records.rows import Rows, cell_text, text_table
from workbench.records.stamp import Stamp

# The rows of `Profile.overheads`.
DATA = "data loading"
BUILDING = "graph building"
COMPILATION = "compilation"
CROSSINGS = "crossings"

# A panel cannot draw more spans than this apart. `save_trace` writes them all.
_MOST_SPANS_DRAWN = 2000
_ROWS_PRINTED = 20
_NOTICEABLE_WAIT = 0.05


@dataclass(frozen=True)
class LayerTime:
    """One layer. `total_ms` and `parameter_bytes` include its children, and the rest do not.

    Attributes:
        device: Where most of its time was spent.
        spread_ms: The interquartile range of `self_ms` over the repeats.
        shape: That of its first output. `output_bytes` covers its outputs over all calls.
        gflops: GFLOP/s in the forward pass of its own products, convolutions and attention.
        kernel: The tuned CPU kernels that it ran, or "stock".
    """

    layer: str
    parent: str | None
    type: str
    device: str
    calls: int
    forward_ms: float
    backward_ms: float
    self_ms: float
    total_ms: float
    spread_ms: float
    shape: tuple[int, ...] | None
    output_bytes: int
    parameter_bytes: int
    gflops: float | None
    kernel: str


@dataclass(frozen=True)
class OpTime:
    """The calls of one op in one layer, on one device. `shape` is that of the largest output."""

    layer: str
    op: str
    device: str
    reason: str
    calls: int
    forward_ms: float
    backward_ms: float
    total_ms: float
    spread_ms: float
    shape: tuple[int, ...] | None
    output_bytes: int
    gflops: float | None
    kernel: str
    source: str


@dataclass(frozen=True)
class Overhead:
    """Time that belongs to no layer. `paid` is "each step" or "once"."""

    name: str
    ms: float
    paid: str
    detail: str


@dataclass(frozen=True)
class Span:
    """One timed piece of work, laid end to end with the others in the order they ran."""

    layer: str
    op: str
    device: str
    phase: str
    start_ms: float
    ms: float


@dataclass(frozen=True)
class Memory:
    """A step's memory in bytes. `peak` is the sum of the first four fields, without `cache`.

    Attributes:
        activations: The most that a step allocates, with its gradients and new weights.
        other: The process's other MLX arrays, such as the batch.
        limit: The GPU's recommended working set, or else the machine's memory.
    """

    weights: int
    optimizer: int
    activations: int
    other: int
    peak: int
    cache: int
    limit: int
    limit_name: str


@dataclass(frozen=True, repr=False)
class Profile(HasPanel):
    """The result of `wb.profile`. Times are medians, in milliseconds.

    Attributes:
        step_ms: The real step, which is compiled if `compiled`.
        spread_ms: Its interquartile range.
        unfused_ms: Evaluating the whole step uncompiled, which is what the rows add up to.
        sync_ms: The fixed cost of waiting for each device, which is taken out of the rows.
        noise_ms: About how much of the rows' sum is only the variation of that cost.
        stamp: The run, step and batch that it came from.
        data_share: The part of the latest run's time spent waiting for data, if there is a run.
        accumulate: How many batches make one of the trainer's steps. The profile times one batch.
    """

    model: str
    hardware: Hardware
    batch_size: int
    accumulate: int
    compiled: bool
    repeats: int
    step_ms: float
    spread_ms: float
    unfused_ms: float
    sync_ms: dict[str, float]
    data_share: float | None
    layers: Rows[LayerTime]
    ops: Rows[OpTime]
    overheads: Rows[Overhead]
    memory: Memory
    timeline: Rows[Span]
    # Gives the trainer while it lives, so that a panel can move layers.
    find_trainer: Callable[[], Any] = field(default=lambda: None, compare=False)
    noise_ms: float = 0.0
    stamp: Stamp | None = None

    @property
    def rows_ms(self) -> float:
        """The sum of the rows, each measured by itself and never scaled."""
        return sum(row.self_ms for row in self.layers)

    @property
    def difference_ms(self) -> float:
        """`rows_ms` minus `step_ms`. It is positive where fusion and overlap save time."""
        return self.rows_ms - self.step_ms

    @property
    def summary(self) -> list[str]:
        """The findings, in a few plain sentences."""
        sentences = (_dominant, _whole_step, _data, _fallbacks, _memory)
        return [text for sentence in sentences if (text := sentence(self))]

    def compare(self, after: "Profile") -> "ProfilePair":
        """This profile beside one taken after a change."""
        if not isinstance(after, Profile):
            raise WorkbenchError(
                f"Cannot compare a profile with a {type(after).__name__}. Pass another result of "
                "wb.profile()."
            )
        return ProfilePair(self, after)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON. A long timeline is coarsened."""
        fields = {name: value for name, value in vars(self).items() if name != "find_trainer"}
        fields |= {name: getattr(self, name) for name in ("rows_ms", "difference_ms", "summary")}
        fields["taken"] = str(self.stamp or "")
        return plain(fields | {"timeline": _coarsened(self.timeline), "note": self.hardware.note})

    def save_trace(self, path: str | os.PathLike[str]) -> Path:
        """Write the timeline as Chrome trace JSON, which https://ui.perfetto.dev opens."""
        if not isinstance(path, str | os.PathLike):
            raise WorkbenchError(f"path={path!r} is not a path. Pass one such as 'step.json'.")
        metadata = {"summary": self.summary, "note": self.hardware.note}
        trace = {"traceEvents": _trace_events(self), "displayTimeUnit": "ms", "metadata": metadata}
        try:
            file = Path(path).expanduser()
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(trace), encoding="utf-8")
        except (OSError, ValueError) as error:
            raise WorkbenchError(
                f"Cannot write the trace to {str(path)!r}: {error}. Choose another file."
            ) from error
        return file

    def __repr__(self) -> str:
        columns = ("device", "calls", "forward_ms", "backward_ms", "spread_ms", "gflops", "kernel")
        busy = sorted((row for row in self.layers if row.self_ms), key=lambda row: -row.self_ms)
        cells = [
            [row.layer or "(model)", row.type, *(cell_text(getattr(row, c)) for c in columns)]
            for row in busy[:_ROWS_PRINTED]
        ]
        table = text_table(("layer", "type", *columns), cells)
        if rest := busy[_ROWS_PRINTED:]:
            table += f"\n{len(rest)} more in .layers take {ms(sum(r.self_ms for r in rest))}."
        return "\n\n".join(
            ["\n".join([*self.summary, str(self.stamp or "")]).strip(), table, repr(self.overheads)]
        )


@dataclass(frozen=True)
class LayerChange:
    """A layer's own time in two profiles. `None` where one of them lacks the layer."""

    layer: str
    before_device: str | None
    after_device: str | None
    before_ms: float | None
    after_ms: float | None
    change_ms: float


@dataclass(frozen=True, repr=False)
class ProfilePair(HasPanel):
    """Two profiles side by side."""

    before: Profile
    after: Profile

    @property
    def layers(self) -> Rows[LayerChange]:
        """The layers that took time, the largest change first."""
        old, new = ({row.layer: row for row in side.layers} for side in (self.before, self.after))
        rows = []
        for path in old | new:
            first, second = (side.get(path) for side in (old, new))
            devices = (first and first.device, second and second.device)
            times = (first.self_ms if first else None, second.self_ms if second else None)
            if any(times):
                rows.append(LayerChange(path, *devices, *times, (times[1] or 0) - (times[0] or 0)))  # type: ignore[arg-type]
        note = self.before.hardware.note or self.after.hardware.note
        return Rows(LayerChange, sorted(rows, key=lambda row: -abs(row.change_ms)), note)

    @property
    def summary(self) -> list[str]:
        return pair_summary(self.before.to_dict(), self.after.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON."""
        return {
            "before": self.before.to_dict(),
            "after": self.after.to_dict(),
            "layers": plain(self.layers),
            "summary": self.summary,
            "note": self.layers.note,
        }

    def __repr__(self) -> str:
        return "\n".join([*self.summary, "", repr(self.layers[:_ROWS_PRINTED])])


def pair_summary(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """What changed between two profiles, which are given as plain JSON."""
    old, new = before["step_ms"], after["step_ms"]
    verdict = f"{abs(new - old) / old:.0%} {'more' if new > old else 'less'}"
    if abs(new - old) <= before["spread_ms"] + after["spread_ms"]:
        verdict = "which is within the noise"
    sentences = [f"A step went from {ms(old)} to {ms(new)}, {verdict}."]
    shapes: list[Any] = [(side.get("stamp") or {}).get("batch") for side in (before, after)]
    sizes = [[before["batch_size"]], [after["batch_size"]]]
    batches = shapes if sizes[0] == sizes[1] and all(shapes) else sizes
    if batches[0] != batches[1]:
        first, second = (" x ".join(map(str, batch)) for batch in batches)
        sentences.append(f"The batch went from {first} to {second}. The times are not comparable.")
    return sentences


def ms(value: float) -> str:
    """Format a time in milliseconds, with its unit."""
    return f"{value:,.0f} ms" if value >= 99.5 else f"{value:.3g} ms"


def size(count: float) -> str:
    """Format a number of bytes as kB, MB or GB."""
    if count < 1e6:
        return f"{count / 1e3:,.1f} kB"
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def _dominant(profile: Profile) -> str:
    row = max(profile.layers, key=lambda row: row.self_ms)
    if not row.self_ms:
        return "No layer takes long enough to be timed by itself. Profile a larger batch."
    # Rows that add up to far more than the same graph takes at once are mostly waiting too.
    if max(profile.noise_ms, profile.rows_ms - profile.unfused_ms) > profile.rows_ms / 2:
        return (
            "The rows are mostly the noise of waiting for the device, because the ops are too "
            "short to be timed one by one. They do not show which layer is slow. Profile a larger "
            "batch."
        )
    parts = {LOSS: "The loss", OPTIMIZER: "The optimizer", "": "The model's own code"}
    name = parts.get(row.layer, f"Layer {row.layer} ({row.type})")
    op = max((op for op in profile.ops if op.layer == row.layer), key=lambda op: op.total_ms)
    device = device_label(op.device, profile.hardware)
    kernel = "" if op.kernel == "stock" else f", with the kernel {op.kernel!r}"
    return (
        f"{name} takes the most: {ms(row.self_ms)}, {row.self_ms / profile.rows_ms:.0%} of the "
        f"rows. Its slowest op is {op.op}, on the {device}{kernel}."
    )


def _whole_step(profile: Profile) -> str:
    difference = profile.difference_ms
    text = (
        f"A step on a batch of {profile.batch_size} takes {ms(profile.step_ms)} "
        f"{'compiled' if profile.compiled else 'uncompiled'}. The rows are timed one op at a time, "
        f"unfused, and add up to {ms(profile.rows_ms)}, which is {ms(abs(difference))} "
        f"{'more' if difference > 0 else 'less'}."
    )
    if profile.accumulate > 1:
        text += f" A step of this trainer runs the model on {profile.accumulate} such batches."
    return text


def _data(profile: Profile) -> str:
    share = profile.data_share
    if share is None:
        return ""
    if share < _NOTICEABLE_WAIT:
        return f"The run does not wait for data ({share:.1%} of its time)."
    return (
        f"The run waits for data for {share:.0%} of its time. Prepare the batches in advance, or "
        "load them in workers."
    )


def _fallbacks(profile: Profile) -> str:
    moved = [op for op in profile.ops if op.reason == "fallback"]
    if not moved or profile.hardware.gpu is None:
        return ""
    names = ", ".join(list(dict.fromkeys(op.op for op in moved))[:3])
    crossings = sum(row.ms for row in profile.overheads if row.name == CROSSINGS)
    return (
        f"The ops that fell back ({names}) take {ms(sum(op.total_ms for op in moved))}, and the "
        f"step's crossings between devices about {ms(crossings)}."
    )


def _memory(profile: Profile) -> str:
    memory = profile.memory
    share = memory.peak / memory.limit
    return (
        f"Memory peaks at {size(memory.peak)}, {'under 1%' if share < 0.01 else f'{share:.0%}'} of "
        f"{memory.limit_name} ({size(memory.limit)})."
    )


def _coarsened(spans: Rows[Span]) -> list[Span]:
    """The spans, with runs of those too short to see joined where they share a device."""
    if len(spans) <= _MOST_SPANS_DRAWN:
        return list(spans)
    shortest = 2 * (spans[-1].start_ms + spans[-1].ms) / _MOST_SPANS_DRAWN
    joined = [spans[0]]
    for span in spans[1:]:
        last = joined[-1]
        if max(last.ms, span.ms) < shortest and last.device == span.device:
            longer = max(last, span, key=lambda span: span.ms)
            joined[-1] = replace(
                longer, op="(several)", start_ms=last.start_ms, ms=last.ms + span.ms
            )
        else:
            joined.append(span)
    return joined


def _trace_events(profile: Profile) -> list[dict[str, Any]]:
    """One thread for each device. Times are whole nanoseconds, so that no two spans overlap."""
    lanes = {"gpu": 1, "cpu": 2}
    title = f"{profile.model}: one step, unfused"
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": 1, "tid": 0, "args": {"name": title}}
    ]
    for device in sorted({span.device for span in profile.timeline}):
        lane = {"name": device_label(device, profile.hardware)}
        events.append(
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": lanes[device], "args": lane}
        )
    for span in profile.timeline:
        start, end = round(span.start_ms * 1e6), round((span.start_ms + span.ms) * 1e6)
        events.append(
            {
                "ph": "X",
                "name": f"{span.layer or 'model'}: {span.op}",
                "cat": span.phase,
                "pid": 1,
                "tid": lanes[span.device],
                "ts": start / 1000,
                "dur": max(end - start - 2, 0) / 1000,
                "args": {"layer": span.layer, "op": span.op, "phase": span.phase},
            }
        )
    return events
