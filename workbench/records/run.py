"""`Run`, through which users read a run's results and control a live one."""

import asyncio
import copy
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from workbench.display import HasPanel, data_frame, panels
from workbench.errors import PlacementError, WorkbenchError
from workbench.records.layer_stats import LayerStat
from workbench.records.logs import Fallback, Finding
from workbench.records.media.rows import Sample, Samples
from workbench.records.record import RunRecord
from workbench.records.rows import Rows, counted


class Controls(Protocol):
    """The interface of the object that is training a run in this process."""

    @property
    def takes_clicks(self) -> bool:
        """False while the run blocks the event loop, so that a click could not reach it."""

    @property
    def front(self) -> Any:
        """The trainer or the session, for as long as it exists."""

    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def stop(self) -> None: ...
    async def wait(self) -> None: ...


class Run(HasPanel):
    """One call of `fit` or `start`, in this process or another, or reopened by `load_run`.

    Example:
        >>> run = trainer.start(x, y, epochs=3)
        >>> run.pause(); run.resume()
        >>> await run
        >>> run.history["loss"]
    """

    def __init__(self, record: RunRecord, controls: Controls | None = None) -> None:
        self._record = record
        self._controls = controls

    def _latest(self) -> RunRecord:
        self._record.refresh()
        while self._record.successor:
            self._record = self._record.successor
        return self._record

    @property
    def name(self) -> str:
        return self._latest().name

    @property
    def path(self) -> Path | None:
        """The run's folder, or `None` if it is not stored."""
        return self._latest().path

    @property
    def status(self) -> str:
        """One of running, paused, finished, stopped, interrupted, failed and crashed."""
        return self._latest().status

    @property
    def step(self) -> int:
        """How many steps are complete."""
        return self._latest().step

    @property
    def seconds(self) -> float:
        """The time spent training, without pauses."""
        return self._latest().seconds

    @property
    def step_ms(self) -> float:
        """The median time of a step in milliseconds, or NaN before the first."""
        times, _ = self._latest().timed_steps()
        return 1000 * float(np.median(times)) if len(times) else float("nan")

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of everything that the run was given, with the user's own under "config"."""
        return copy.deepcopy(self._latest().settings)

    @property
    def history(self) -> dict[str, list[float]]:
        """One value for each epoch, by name. Validation names start with `val_`."""
        return {name: values.tolist() for name, values in self._latest().epochs.columns().items()}

    @property
    def steps(self) -> dict[str, np.ndarray]:
        """One value for each step, by name. What `log` was given has NaN at the other steps."""
        record = self._latest()
        logged = {n: points.column(record.step) for n, points in record.logged_curves().items()}
        return record.values.columns() | logged

    @property
    def media(self) -> Rows[Sample]:
        """The texts, images, audio and figures that were logged: `name`, `step`, `kind`, `value`.

        Example:
            >>> answers = [row.value for row in run.media if row.name == "answer"]
        """
        return Samples(self._latest().media)

    @property
    def layer_stats(self) -> Rows[LayerStat]:
        """Each layer's gradient, weights, update and output at the steps that were sampled.

        Example:
            >>> frame = run.layer_stats.to_pandas()
            >>> frame.pivot(index="step", columns="layer", values="output_std")
        """
        return self._latest().layer_stats.rows(self._record.hardware.note)

    @property
    def fallbacks(self) -> Rows[Fallback]:
        """What left its device or was done to save memory during this run, and why."""
        return self._latest().fallbacks.rows(self._record.hardware.note)

    @property
    def findings(self) -> Rows[Finding]:
        """The likely mistakes that this run noticed."""
        return Rows(Finding, self._latest().findings, self._record.hardware.note)

    def pause(self) -> None:
        """Hold the run after the current step."""
        self._control("pause")

    def resume(self) -> None:
        """Go on after `pause`."""
        self._control("resume")

    def stop(self) -> None:
        """End the run after the current step, keeping its weights."""
        self._control("stop")

    def place(self, layers: Any, device: Any, *, op: str | None = None) -> None:
        """As `Trainer.place`. A run in another process takes paths, globs and module classes.

        Example:
            >>> wb.load_run("runs/digits-20260301-101500").place("encoder", "cpu")
        """
        record = self._latest()
        if self._controls and (front := self._controls.front) and front.run is self:
            front.place(layers, device, op=op)
        elif record.live and record.remote:
            word = device if isinstance(device, str) else getattr(device, "type", device)
            command = {"action": "place", "layer": _selectors(layers), "op": op and str(op)}
            record.remote.carry_out(command | {"device": str(getattr(word, "name", word))})
        else:
            raise WorkbenchError(
                f"Cannot place layers in the run {self.name!r}, whose status is "
                f"{record.status!r}. Call place on the trainer that resumes it."
            )

    def _control(self, action: str) -> None:
        if not (record := self._latest()).live:
            return
        if self._controls is not None:
            getattr(self._controls, action)()
        elif record.remote:
            record.remote.carry_out({"action": action})

    def __await__(self) -> Generator[Any, None, "Run"]:
        return self._wait().__await__()

    async def _wait(self) -> "Run":
        if self._controls is not None:
            await self._controls.wait()
        while self._latest().live:
            await asyncio.sleep(0.25)
        return self

    def to_pandas(self) -> Any:
        """The steps as a `pandas.DataFrame`, indexed by step."""
        frame = data_frame(self.steps)
        frame.index = (frame.index + 1).rename("step")
        return frame

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write a self-contained report that opens with no network or kernel."""
        return panels().write_report(self._latest(), Path(path))

    def __repr__(self) -> str:
        record = self._latest()
        parts = [f"Run {self.name!r}: {record.status}", counted(record.step, "step")]
        parts += [f"{name} {value:.4g}" for name, value in record.final_values().items()]
        return ", ".join(parts) + (" (simulated GPU)" if record.hardware.simulated else "")


def _selectors(layers: Any) -> Any:
    """`layers` as text, which is all that goes to another process."""
    if isinstance(layers, list | tuple):
        return [_selectors(each) for each in layers]
    if isinstance(layers, type):
        return f"class:{layers.__name__}"
    if not isinstance(layers, str):
        raise PlacementError(
            f"Cannot place a {type(layers).__name__} in another process, which has layers of its "
            "own. Pass a layer's path, a glob or a module class."
        )
    return layers


def record_of(run: Run) -> RunRecord:
    """The record behind a run, for the engine and the panels. Users read it through the `Run`."""
    return run._record


def controls_of(run: Run) -> Controls | None:
    return run._controls
