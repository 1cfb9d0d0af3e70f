"""A run's curves at a bounded size, however long the run, with every spike kept."""

import base64
import re
from typing import Any

import numpy as np

from workbench.records.figures import is_monitor
from workbench.records.plain import plain
from workbench.records.points import Points
from workbench.records.record import RunRecord
from workbench.records.series import Series
from workbench.widgets.step_axis import StepAxis

MAX_BUCKETS = 512
MAX_NAMES = 48
MAX_MARKERS = 40
_SHORTEST_DENSE_RUN = 20

_LOW, _HIGH, _SUM, _COUNT = range(4)


class Envelope:
    """The lowest, highest and mean value of a column over buckets of `width` consecutive values.

    Pairs of buckets merge as the column grows, so an update reads only the new values.
    Values that are not finite count as absent.
    """

    def __init__(self, buckets: int = MAX_BUCKETS) -> None:
        self._most = buckets
        self.width = 1
        self.length = 0
        self._buckets = np.empty((4, 0))

    def extend(self, values: np.ndarray) -> None:
        if not len(values):
            return
        while self.length + len(values) > self.width * self._most:
            self._buckets = _merge(self._buckets, np.arange(0, self._buckets.shape[1], 2))
            self.width *= 2
        unfilled = -self.length % self.width
        starts = np.union1d([0], np.arange(unfilled, len(values), self.width))
        finite = np.isfinite(values)
        present = np.where(finite, values, np.nan)
        news = _merge((present, present, np.where(finite, values, 0), finite), starts)
        if unfilled:
            shared = np.column_stack([self._buckets[:, -1], news[:, 0]])
            self._buckets[:, -1:] = _merge(shared, np.array([0]))
            news = news[:, 1:]
        self._buckets = np.hstack([self._buckets, news])
        self.length += len(values)

    @property
    def ends(self) -> np.ndarray:
        """For each bucket, how many values lie in it and before it."""
        return np.minimum(np.arange(1, self._buckets.shape[1] + 1) * self.width, self.length)

    @property
    def low(self) -> np.ndarray:
        return self._buckets[_LOW]

    @property
    def high(self) -> np.ndarray:
        return self._buckets[_HIGH]

    @property
    def mean(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return self._buckets[_SUM] / self._buckets[_COUNT]


def _merge(buckets: Any, starts: np.ndarray) -> np.ndarray:
    """Join the buckets from each of `starts` to the next."""
    joins = (np.fmin, np.fmax, np.add, np.add)
    with np.errstate(over="ignore", invalid="ignore"):
        rows = zip(joins, buckets, strict=True)
        return np.array([join.reduceat(row, starts, dtype=float) for join, row in rows])


class Curves:
    """Keeps an `Envelope` of each of a record's step, epoch and logged values up to date."""

    def __init__(self, record: RunRecord, buckets: int = MAX_BUCKETS) -> None:
        self._record, self._envelope = record, lambda: Envelope(buckets)
        self._forget()

    def _forget(self) -> None:
        self._steps: dict[str, Envelope] = {}
        self._epochs: dict[str, Envelope] = {}
        self._logged: dict[str, tuple[Points, Envelope]] = {}
        self._seconds, self._peaks, self._id = self._envelope(), self._envelope(), self._record.id

    def state(self) -> dict[str, Any]:
        """The curves as static/curves.js reads them."""
        record = self._record
        # A resumed run may have replaced its last steps.
        if record.id != self._id or record.step < self._seconds.length:
            self._forget()
        self._seconds.extend(_new_values(record.clock, "seconds", self._seconds))
        axis, logged = StepAxis(record), record.logged_curves()
        # An epoch's mean of a step value would only repeat that value's curve.
        step_names = sorted(record.values.names, key=_rank)
        epoch_names = [n for n in record.epochs.names if n not in step_names and n not in logged]
        if axis.is_own:
            step_names.remove("step")
        lines = [self._step_line(name) for name in step_names[:MAX_NAMES]]
        lines += [self._epoch_line(name, axis) for name in epoch_names[:MAX_NAMES]]
        lines += [self._logged_line(name, logged[name]) for name in list(logged)[:MAX_NAMES]]
        changes = [(c.step, c.summary) for c in record.placements[1:][-MAX_MARKERS:]]
        changes += [(c.step, c.summary) for c in record.freezes[-MAX_MARKERS:]]
        return {
            "lines": lines,
            "omitted": len(step_names) + len(epoch_names) + len(logged) - len(lines),
            "note": axis.note,
            "labels": _pack(axis.of(self._seconds.ends), "<f8") if axis.is_own else None,
            "steps": _pack(self._seconds.ends, "<f8"),
            "seconds": _pack(self._seconds.high),
            "memory": self._memory(),
            "markers": [
                {"step": float(axis.of(step)), "text": text}
                for step, text in sorted(changes, key=lambda change: change[0])[-MAX_MARKERS:]
            ],
        }

    def _memory(self) -> dict[str, Any] | None:
        """The highest peak of each bucket. It is apart from the lines, whose names are users'."""
        clock = self._record.clock
        if "peak" not in clock.latest:
            return None
        self._peaks.extend(_new_values(clock, "peak", self._peaks))
        return {"peaks": _pack(self._peaks.high), "limit": self._record.memory_limit}

    def _step_line(self, name: str) -> dict[str, Any]:
        series, envelope = self._record.values, self._steps.setdefault(name, self._envelope())
        envelope.extend(_new_values(series, name, envelope))
        return _line(name, envelope, series.latest.get(name))

    def _epoch_line(self, name: str, axis: StepAxis) -> dict[str, Any]:
        record, envelope = self._record, self._epochs.setdefault(name, self._envelope())
        closed = max(record.closed_epochs - envelope.length, 0)
        envelope.extend(_new_values(record.epochs, name, envelope)[:closed])
        steps = [record.epoch_ends[end - 1] for end in envelope.ends]
        line = _line(name, envelope, record.epochs.latest.get(name))
        line["steps"] = _pack(steps, "<f8")
        return line | ({"labels": _pack(axis.of(steps), "<f8")} if axis.is_own else {})

    def _logged_line(self, name: str, points: Points) -> dict[str, Any]:
        """The last point may yet be replaced, so it stays out of the envelope."""
        if self._logged.get(name, (None,))[0] is not points:
            self._logged[name] = points, self._envelope()
        envelope = self._logged[name][1]
        envelope.extend(points.since(envelope.length)[1][:-1])
        steps = [points.steps[end - 1] for end in (*envelope.ends, 0)]
        line = _line(name, envelope, points.latest, points.latest)
        # One that is logged at most steps is as noisy as the loss, and is smoothed like it.
        is_dense = 2 * len(points) > self._record.step > _SHORTEST_DENSE_RUN
        return line | {"steps": _pack(steps, "<f8"), "dense": is_dense}


def _line(name: str, envelope: Envelope, last: float | None, *more: float) -> dict[str, Any]:
    """A line of the envelope's buckets, and then of `more` single values."""
    line: dict[str, Any] = {"name": name, "width": envelope.width, "last": plain(last, str)}
    tail = np.where(np.isfinite(more), more, np.nan)
    for part in ("mean", "low", "high") if envelope.width > 1 else ("mean",):
        line[part] = _pack(np.append(getattr(envelope, part), tail))
    if is_monitor(name):
        line["monitor"] = {"caption": _caption(name), "is_rate": not name.endswith("grad_norm")}
    return line


def _caption(monitor: str) -> str:
    """Such as "critic: learning rate, group 2" for "critic/learning_rate_2"."""
    phase, _, name = monitor.rpartition("/")
    words = "gradient norm" if name == "grad_norm" else "learning rate"
    if group := re.search(r"\d+$", name):
        words += f", group {group[0]}"
    return f"{phase}: {words}" if phase else words


def _rank(name: str) -> int:
    """The loss comes first and the monitors next, so that the limit on names never drops them."""
    return 0 if name == "loss" else 1 if is_monitor(name) else 2


def _new_values(series: Series, name: str, envelope: Envelope) -> np.ndarray:
    return series.column(name, envelope.length) if len(series) > envelope.length else np.empty(0)


def _pack(values: Any, dtype: str = "<f4") -> str:
    """Numbers as base64, which is smaller and quicker than a JSON list and can hold NaN."""
    limit = np.finfo(dtype).max
    return base64.b64encode(np.clip(values, -limit, limit).astype(dtype).tobytes()).decode()
