"""What left its device, and what looks wrong: one row for each cause."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from workbench.records.rows import Rows

Cause = tuple[str, str, str]


@dataclass(frozen=True)
class Fallback:
    """`kind` is "unsupported", "dtype", "compile", "gradient" or "no-gpu"."""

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


@dataclass(frozen=True)
class Finding:
    """A likely mistake. `message` ends with the remedy."""

    code: str
    layer: str
    step: int
    message: str


class FallbackLog:
    """The fallbacks seen so far, and how many steps each affected."""

    def __init__(self, rows: Iterable[Fallback] = ()) -> None:
        self._first = {row.cause: row for row in rows}
        self._counts = Counter({cause: row.count for cause, row in self._first.items()})

    def add(self, rows: Iterable[Fallback], step: int, count: int = 1) -> list[Fallback]:
        """Count one more step for each row. Returns the rows whose cause is new."""
        new = []
        for row in rows:
            if row.cause not in self._first:
                self._first[row.cause] = dataclasses.replace(row, first_step=step)
                new.append(row)
            self._counts[row.cause] += count
        return new

    def rows(self, note: str = "") -> Rows[Fallback]:
        counted = (
            dataclasses.replace(row, count=self._counts[cause])
            for cause, row in self._first.items()
        )
        return Rows(Fallback, counted, note)
