"""Everything known about one run. The engine writes it; the store and the panels read it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from workbench.records.events import PlacementChanged, Signal
from workbench.records.logs import FallbackLog, Finding
from workbench.records.plan import Hardware, Plan
from workbench.records.series import Series

LIVE_STATUSES = ("running", "paused")

# Step values that describe the optimizer's work rather than the model's quality.
MONITORS = ("grad_norm", "learning_rate")


class RunRecord:
    """The state of a run, live or stored.

    Attributes:
        settings: Plain JSON: the trainer's and the run's arguments, and `versions`.
        total_steps: How many steps the run will take, where that is known.
        values: The loss, the terms, the metrics and the `MONITORS`, one value a step.
        clock: For each step, `seconds` of training so far and the `samples` that it took.
        epochs: One value an epoch. `epoch_ends` has the step at which each ended.
        placements: The placement at the first step, then each change.
        attachments: The latest "profile" and "check", as plain JSON.
        memory: Bytes that MLX held at the latest step.
        error: Why a failed run failed.
        changed: Sent after every step and every other change. Listeners must be quick.
        refresh: Reads what is new in the folder of a run that another process is writing.
    """

    def __init__(self, name: str, hardware: Hardware, settings: Mapping[str, Any]) -> None:
        self.name = name
        self.hardware = hardware
        self.settings = dict(settings)
        self.path: Path | None = None
        self.status = "running"
        self.total_steps: int | None = None
        self.values = Series()
        self.clock = Series()
        self.epochs = Series()
        self.epoch_ends: list[int] = []
        self.placements: list[PlacementChanged] = []
        self.fallbacks = FallbackLog()
        self.findings: list[Finding] = []
        self.plan: Plan | None = None
        self.attachments: dict[str, dict[str, Any]] = {}
        self.memory = 0
        self.error = ""
        self.changed = Signal()
        self.refresh: Callable[[], object] = lambda: None

    @property
    def step(self) -> int:
        return len(self.values)

    @property
    def live(self) -> bool:
        return self.status in LIVE_STATUSES

    @property
    def seconds(self) -> float:
        return float(self.clock.column("seconds", self.step - 1)[0]) if self.step else 0.0

    def add_step(self, values: Mapping[str, float], seconds: float, samples: int) -> None:
        self.clock.append({"seconds": seconds, "samples": samples})
        self.values.append(values)
        self.changed.send()

    def add_epoch(self, values: Mapping[str, float]) -> None:
        self.epochs.append(values)
        self.epoch_ends.append(self.step)
        self.changed.send()

    def attach(self, name: str, content: dict[str, Any]) -> None:
        self.attachments[name] = content
        self.changed.send()

    def set_status(self, status: str) -> None:
        self.status = status
        self.changed.send()
