"""A run's curves at a bounded size, however long the run, with every spike kept."""

import base64
from typing import Any

import numpy as np

from workbench.records.figures import is_monitor
from workbench.records.plain import plain
from workbench.records.record import RunRecord
from workbench.records.series import Series

MAX_BUCKETS = 512
MAX_NAMES = 48
MAX_MARKERS = 40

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
    """Keeps an `Envelope` of each of a record's step and epoch values up to date."""

    def __init__(self, record: RunRecord, buckets: int = MAX_BUCKETS) -> None:
        self._record, self._envelope = record, lambda: Envelope(buckets)
        self._forget()

    def _forget(self) -> None:
        self._steps: dict[str, Envelope] = {}
        self._epochs: dict[str, Envelope] = {}
        self._seconds, self._peaks, self._id = self._envelope(), self._envelope(), self._record.id

    def state(self) -> dict[str, Any]:
        """The curves as static/curves.js reads them."""
        record = self._record
        # A resumed run may have replaced its last steps.
        if record.id != self._id or record.step < self._seconds.length:
            self._forget()
        self._seconds.extend(_new_values(record.clock, "seconds", self._seconds))
        # An epoch's mean of a step value would only repeat that value's curve.
        step_names = sorted(record.values.names, key=_rank)
        epoch_names = [name for name in record.epochs.names if name not in step_names]
        lines = [self._line(name, per_epoch=False) for name in step_names[:MAX_NAMES]]
        lines += [self._line(name, per_epoch=True) for name in epoch_names[:MAX_NAMES]]
        return {
            "lines": lines,
            "omitted": len(step_names) + len(epoch_names) - len(lines),
            "steps": _pack(self._seconds.ends, "<f8"),
            "seconds": _pack(self._seconds.high),
            "memory": self._memory(),
            "markers": [
                {"step": change.step, "text": change.summary}
                for change in record.placements[1:][-MAX_MARKERS:]
            ],
        }

    def _memory(self) -> dict[str, Any] | None:
        """The highest peak of each bucket. It is apart from the lines, whose names are users'."""
        clock = self._record.clock
        if "peak" not in clock.latest:
            return None
        self._peaks.extend(_new_values(clock, "peak", self._peaks))
        return {"peaks": _pack(self._peaks.high), "limit": self._record.memory_limit}

    def _line(self, name: str, per_epoch: bool) -> dict[str, Any]:
        record = self._record
        series = record.epochs if per_epoch else record.values
        envelope = (self._epochs if per_epoch else self._steps).setdefault(name, self._envelope())
        envelope.extend(_new_values(series, name, envelope))
        line: dict[str, Any] = {"name": name, "width": envelope.width, "mean": _pack(envelope.mean)}
        line["last"] = plain(series.latest.get(name), str)
        if envelope.width > 1:
            line |= {"low": _pack(envelope.low), "high": _pack(envelope.high)}
        if per_epoch:
            line["steps"] = _pack([record.epoch_ends[end - 1] for end in envelope.ends], "<f8")
        return line


def _rank(name: str) -> int:
    """The loss comes first and the monitors next, so that the limit on names never drops them."""
    return 0 if name == "loss" else 1 if is_monitor(name) else 2


def _new_values(series: Series, name: str, envelope: Envelope) -> np.ndarray:
    return series.column(name, envelope.length) if len(series) > envelope.length else np.empty(0)


def _pack(values: Any, dtype: str = "<f4") -> str:
    """Numbers as base64, which is smaller and quicker than a JSON list and can hold NaN."""
    limit = np.finfo(dtype).max
    return base64.b64encode(np.clip(values, -limit, limit).astype(dtype).tobytes()).decode()
