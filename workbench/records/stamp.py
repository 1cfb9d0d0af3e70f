"""Where a measurement came from."""

import time
from dataclasses import dataclass, field
from typing import Any

Rules = list[dict[str, Any]]


def now() -> str:
    """The local time, as panels and reports show it."""
    return time.strftime("%Y-%m-%d %H:%M:%S")


@dataclass(frozen=True)
class Stamp:
    """The run, step and batch of a profile, a check or an automatic placement.

    Attributes:
        run: The name of the trainer's latest run, or `None` before its first.
        run_id: The `RunRecord.id` of the run that it speaks for, or "" before there is one.
        batch: The shape of the batch's first array, or `None` for an objective with no data.
        rules: The placement's rules, as plain JSON.
    """

    run: str | None = None
    run_id: str = ""
    step: int = 0
    batch: tuple[int, ...] | None = None
    rules: Rules = field(default_factory=list)
    time: str = field(default_factory=now)

    @property
    def batch_text(self) -> str:
        return " x ".join(map(str, self.batch or ()))

    def __str__(self) -> str:
        when = "before training" if self.run is None else f"at step {self.step} of {self.run!r}"
        batch = f", on a batch of {self.batch_text}" if self.batch else ""
        return f"Taken {when}{batch} ({self.time})."
