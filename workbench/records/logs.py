"""The rows that report what the engine did about an obstacle, and likely mistakes in a run."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from workbench.records.rows import Rows

Cause = tuple[str, str, str]

_MEMORY_CURES = {
    "split": "batch split",
    "recompute": "layers recomputed",
    "wait": "device paced",
    "limit": "limit lowered",
}


@dataclass(frozen=True)
class Fallback:
    """One cause of a fallback.

    `kind` is "unsupported", "dtype", "compile", "gradient", "memory", "retry", "crash" or "no-gpu".
    The `op` of a "memory" row is the cure: "split", "recompute", "wait" or a lower "limit".
    """

    layer: str
    op: str
    kind: str
    from_device: str
    to_device: str
    message: str
    remedy: str
    source: str
    first_step: int = 0
    count: int = 0

    @property
    def cause(self) -> Cause:
        return self.layer, self.op, self.kind

    @property
    def cure(self) -> str:
        """What was done to save memory, in two words, or "" for any other row."""
        return _MEMORY_CURES.get(self.op, self.op) if self.kind == "memory" else ""


@dataclass(frozen=True)
class Finding:
    """A likely mistake. `message` ends with the remedy."""

    code: str
    layer: str
    step: int
    message: str


class FallbackLog:
    """The fallbacks of one run, and how many steps each affected. `stored` are from its folder."""

    def __init__(self, stored: Iterable[Fallback] = ()) -> None:
        self._stored = list(stored)
        self._first: dict[Cause, Fallback] = {}
        self._counts: Counter[Cause] = Counter()

    def add(self, rows: Iterable[Fallback], step: int, count: int = 1) -> list[Fallback]:
        """Count one more step for each row. Returns the rows whose cause is new."""
        new = []
        for row in rows:
            if row.cause not in self._first:
                self._first[row.cause] = replace(row, first_step=step)
                new.append(row)
            self._counts[row.cause] += count
        return new

    def added(self) -> list[Fallback]:
        return [replace(row, count=self._counts[cause]) for cause, row in self._first.items()]

    def rows(self, note: str = "") -> Rows[Fallback]:
        return Rows(Fallback, merged(self._stored, self.added()), note)


def merged(earlier: list[Fallback], later: list[Fallback]) -> list[Fallback]:
    """Join two logs. A cause that is in both keeps its earlier row, with the counts summed."""
    rows = {row.cause: row for row in earlier}
    for row in later:
        known = rows.get(row.cause)
        rows[row.cause] = replace(known, count=known.count + row.count) if known else row
    return list(rows.values())
