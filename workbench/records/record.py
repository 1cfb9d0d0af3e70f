"""Everything known about one run. The engine writes it; the store and the panels read it."""

import math
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from workbench.records.events import FreezingChanged, PlacementChanged, Signal
from workbench.records.figures import is_monitor
from workbench.records.layer_stats import LayerStats
from workbench.records.logs import FallbackLog, Finding
from workbench.records.media.content import Content
from workbench.records.media.log import MediaLog
from workbench.records.plan import Hardware, Plan
from workbench.records.points import Points
from workbench.records.series import Series
from workbench.records.stamp import now

LIVE_STATUSES = ("running", "paused")

EARLIER_PROFILE = "earlier profile"
# A final training figure is a mean over this many steps, or over the run's last fifth if shorter.
FINAL_STEPS = 50


class RunRecord:
    """The state of a run, live or stored.

    Attributes:
        id: Tells this run from others of the same name. A resumed run gets a new one.
        read_as: The `id` that its folder had when it was read to be resumed.
        began: The local time at which it began, which a resume in its own folder keeps.
        settings: Plain JSON: the trainer's and the run's arguments, and `versions`.
        total_steps: How many steps the run will take, where that is known.
        values: The loss, the terms, the metrics and the monitors, one value a step.
        clock: For each step, `seconds` of training so far, the `samples` that it took, and its
            `peak` in bytes. A watched loop, and a run of an early release, has no such column.
        epochs: One value an epoch. `epoch_ends` has the step at which each ended.
        own_epoch_names: Those that the trainer itself has put into an epoch, in this process.
        logged: The numbers given to `Trainer.log`, by name.
        media: The texts, images, sounds and figures that were logged.
        layer_stats: Each layer's figures at the steps that were sampled.
        placements: The placement at the first step, then each change.
        freezes: Each change of what is frozen, after the first step.
        attachments: The latest "profile", "check" and "autoplace", and the `EARLIER_PROFILE`.
        memory: Bytes that MLX held after the latest step.
        memory_limit: The bytes that its steps are kept under, where that is known.
        error: Why a failed or crashed run ended.
        notice: While a supervisor keeps it live and no process trains it, what is going on.
        offers: What its trainer can be asked from another process, as `commands.offers` gives it.
        is_supervised: Whether it was read from a folder that names a supervisor.
        successor: For a run that is followed, the one that took its place.
        writes: Whether this process holds its folder.
        changed: Sent after every step and every other change. Listeners must be quick.
        is_on_show: Whether a cell has shown it since it began, so its error need not be printed.
        remote: For a run that was opened from its folder, the `Remote` that controls it.
        refresh: Reads what is new in the folder of a run that another process is writing.
        owns_folder: Whether changes are still stored in `path`, once the run has ended.
    """

    def __init__(self, name: str, hardware: Hardware, settings: Mapping[str, Any]) -> None:
        self.name, self.id, self.began = name, secrets.token_hex(4), now()
        self.hardware, self.read_as = hardware, ""
        self.settings = dict(settings)
        self.path: Path | None = None
        self.status = "running"
        self.total_steps: int | None = None
        self.values = Series()
        self.clock = Series()
        self.epochs = Series()
        self.epoch_ends: list[int] = []
        self.own_epoch_names: set[str] = set()
        self.logged: dict[str, Points] = {}
        self.media = MediaLog()
        self.layer_stats = LayerStats()
        self.placements: list[PlacementChanged] = []
        self.freezes: list[FreezingChanged] = []
        self.fallbacks = FallbackLog()
        self.findings: list[Finding] = []
        self.plan: Plan | None = None
        self.attachments: dict[str, dict[str, Any]] = {}
        self.memory = 0
        self.memory_limit: int | None = None
        self.error = self.notice = ""
        self.offers: dict[str, Any] = {}
        self.is_supervised = self.writes = False
        self.successor: RunRecord | None = None
        self.is_on_show = False
        self.changed = Signal()
        self.remote: Any = None
        self.refresh: Callable[[], object] = lambda: None
        self.owns_folder: Callable[[], bool] = lambda: False
        self._open_epoch: dict[str, float] | None = None

    @property
    def step(self) -> int:
        return len(self.values)

    @property
    def live(self) -> bool:
        return self.status in LIVE_STATUSES

    @property
    def seconds(self) -> float:
        return float(self.clock.column("seconds", self.step - 1)[0]) if self.step else 0.0

    @property
    def last_epoch(self) -> dict[str, float]:
        """Its figures. A watched loop logs each at its own pace, so there each one's latest."""
        return self.epochs.latest if self.settings.get("loop") == "watch" else self.epochs.last

    @property
    def closed_epochs(self) -> int:
        """How many epochs can no longer change. A signal can end a run inside `closing_epoch`."""
        return len(self.epoch_ends) - (self._open_epoch is not None and self.live)

    def logged_curves(self) -> dict[str, Points]:
        """`logged`, where a name that a later step has taken for itself is told apart."""
        taken = set(self.values.names) | self.own_epoch_names
        return {f"{n} (logged)" if n in taken else n: points for n, points in self.logged.items()}

    def timed_steps(self, start: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The seconds and the samples of each step from index `start` on, where they are known.

        They are not for the steps before a resume from `trainer.save`, which keeps no curves.
        """
        if start >= self.step:
            return np.empty(0), np.empty(0)
        ends = self.clock.column("seconds", max(start - 1, 0))
        times = np.diff(ends) if start else np.diff(ends, prepend=0)
        return times[times > 0], self.clock.column("samples", start)[times > 0]

    def highest_peak(self) -> float | None:
        """The most bytes that any step held at once, where that is known."""
        if "peak" not in self.clock.latest:
            return None
        return float(np.nanmax(self.clock.column("peak")))

    def final_values(self) -> dict[str, float]:
        """Where each figure ended: a mean of the last steps, or else its latest value.

        An epoch's mean would not do for the former, as it may cover the whole of a short run.
        """
        start = self.step - max(min(FINAL_STEPS, self.step // 5), 1)
        final = {name: v for name, v in self.values.latest.items() if not is_monitor(name)}
        for name, latest in final.items():
            values = self.values.column(name, start)
            if (present := ~np.isnan(values)).any() and not math.isnan(latest):
                weights = np.maximum(self.clock.column("samples", start), 1)
                with np.errstate(invalid="ignore"):
                    final[name] = float(np.average(values[present], weights=weights[present]))
        others = self.last_epoch | {n: points.latest for n, points in self.logged_curves().items()}
        return final | {n: v for n, v in others.items() if n not in final and not is_monitor(n)}

    def add_step(
        self, values: Mapping[str, float], seconds: float, samples: int, peak: float = math.nan
    ) -> None:
        clock = {"seconds": seconds, "samples": samples}
        if not math.isnan(peak):
            clock["peak"] = peak
        self.clock.append(clock)
        self.values.append(values)
        self.changed.send()

    def add_epoch(self, values: Mapping[str, float]) -> None:
        self.epochs.append(values)
        self.epoch_ends.append(self.step)
        self.changed.send()

    @contextmanager
    def closing_epoch(self, values: dict[str, float]) -> Iterator[None]:
        """Add an epoch. What is logged inside the block joins it, and `values` too."""
        self.own_epoch_names.update(values)
        self._open_epoch = values
        try:
            self.add_epoch(values)
            yield
        finally:
            self._open_epoch = None
            self.changed.send()

    def log(
        self,
        numbers: Mapping[str, float],
        samples: Mapping[str, Content],
        label: float | None = None,
    ) -> None:
        """Add the user's values at the present step. `label` is a watched loop's own step."""
        epoch = 0
        if self._open_epoch is not None:
            epoch = len(self.epoch_ends)
            self._open_epoch.update(numbers)
            self.epochs.add_to_last(numbers)
        for name, value in numbers.items():
            if name not in self.logged:
                self.logged[name] = Points()
            self.logged[name].add(self.step, epoch, value)
        for name, content in samples.items():
            self.media.add(name, content, self.step, epoch, label)
        self.changed.send()
        # Only now, since the writer has taken out of memory what it could.
        if samples and self.media.keep_within_limits():
            self.changed.send()

    def forget_logged_after(self, step: int, epochs: int) -> None:
        """Drop what was logged after `step`, or during an epoch after the first `epochs`."""
        kept = {name: points.up_to(step, epochs) for name, points in self.logged.items()}
        self.logged = {name: points for name, points in kept.items() if points}
        entries = self.media.entries.values()
        self.media.drop(entry for entry in entries if entry.step > step or entry.epoch > epochs)

    def attach(self, name: str, content: dict[str, Any]) -> None:
        self.attachments[name] = content
        self.changed.send()

    def set_status(self, status: str) -> None:
        self.status = status
        self.changed.send()
