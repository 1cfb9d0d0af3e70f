"""Placement, the fallback log, a stored run and the dashboard, for a loop of the user's own."""

import asyncio
import math
import os
from contextlib import ExitStack
from time import perf_counter
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from workbench.display import in_notebook, panels
from workbench.engine.backend.hooks import intercepting
from workbench.engine.backend.mlx_errors import is_refusal
from workbench.engine.backend.observer import observed_by
from workbench.engine.checkpoints.schedule import Keeper
from workbench.engine.devices.device import Device, use_stream
from workbench.engine.findings.monitors import Divergence, MemoryGrowth
from workbench.engine.placement.rules import Placement
from workbench.engine.step.tasks import Means
from workbench.engine.tracing.trace import Trace
from workbench.engine.tracing.watch_tracer import LoopTracer
from workbench.engine.training.controls import describe_failure, status_after
from workbench.engine.training.placed_model import Bench
from workbench.errors import StopTraining, WorkbenchError
from workbench.records.logs import Fallback, Finding
from workbench.records.plan import LOSS, OPTIMIZER
from workbench.records.record import MONITORS, RunRecord
from workbench.records.run import Run

_TICK_SECONDS = 0.05


def watch(
    model: nn.Module,
    *,
    device: str = "auto",
    gpu: Device | None = None,
    fallback: str = "cpu",
    runs_dir: str | os.PathLike[str] | None = "runs",
    name: str | None = None,
    cpu_kernels: str = "auto",
    verbose: bool = True,
) -> "Session":
    """Watch a training loop of your own. The arguments mean what they do for `Trainer`.

    Example:
        >>> with wb.watch(model) as session:
        ...     session.place("encoder", "cpu")
        ...     for x, y in batches:
        ...         loss = step(x, y)
        ...         session.log(loss=loss)
    """
    name = type(model).__name__ if name is None else str(name)
    return Session(model, device, gpu, fallback, cpu_kernels, runs_dir, name, verbose)


class _Controls:
    """Pause and Stop for a loop that obeys them when it calls `log` or `tick`."""

    def __init__(self, session: "Session", record: RunRecord) -> None:
        self.bench, self._record = session, record
        self.takes_clicks = self.stopping = False

    def pause(self) -> None:
        if not self.takes_clicks:
            raise WorkbenchError(
                "Cannot pause a loop that never calls `await session.tick()`, which is where it "
                "would wait. Add that line to the loop."
            )
        self._record.set_status("paused")

    def resume(self) -> None:
        self._record.set_status("running")

    def stop(self) -> None:
        self.stopping = True

    async def wait(self) -> None:
        """The loop is the user's, so there is no task to wait for."""


class Session(Bench):
    """What `watch` gives. Inside its `with` block, this thread's MLX ops follow its placement."""

    def __init__(
        self,
        model: nn.Module,
        device: str,
        gpu: Device | None,
        fallback: str,
        cpu_kernels: str,
        runs_dir: str | os.PathLike[str] | None,
        name: str,
        verbose: bool,
    ) -> None:
        super().__init__(model, device, gpu, fallback, cpu_kernels)
        self._runs_dir, self._name, self._verbose = runs_dir, name, verbose

    def __enter__(self) -> "Session":
        if self._live_record():
            raise WorkbenchError("This session is already open. Leave its `with` block first.")
        self._notice_new_layers()
        self._record = record = self._new_record(self._name, {"loop": "watch"})
        self._controls = _Controls(self, record)
        self._tracer = LoopTracer(self._routing, self._on_fallback)
        self._means, self._divergence, self._memory = Means(), Divergence(), MemoryGrowth()
        self._clock_start = self._last_tick = perf_counter()
        with ExitStack() as stack:
            if self._runs_dir is not None:
                stack.callback(Keeper(record, self._runs_dir, None).close)
            stack.push(lambda kind, error, traceback: self._finish(error))
            self._begin(Run(record, self._controls))
            if self._verbose and in_notebook():
                panels().follow(self)
            stack.enter_context(self._routing.devices.evaluating())
            stack.enter_context(use_stream(_new_stream()))
            modules = self._routing.placement.layers.by_path.values()
            stack.enter_context(intercepting(self._tracer, modules, optimizers=True))
            self._open = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> bool:
        return bool(self._open.__exit__(*exception))

    def log(self, **values: Any) -> None:
        """Record one step's numbers, such as `loss=loss`.

        Names that start with `val_` close an epoch of the history instead, with the means of the
        steps before. After the Stop button, this call leaves the `with` block.
        """
        record = self._open_record("log")
        with observed_by(None):
            numbers = {name: _number(name, value) for name, value in values.items()}
            held_out = {name: numbers.pop(name) for name in values if name.startswith("val_")}
            if numbers:
                self._add_step(numbers)
            if held_out:
                record.add_epoch(self._means.values() | held_out)
                self._means = Means()
        if self._controls.stopping:
            raise StopTraining

    async def tick(self) -> None:
        """Let the dashboard's clicks in, and wait here while paused. Call it once a step."""
        record = self._open_record("tick")
        self._controls.takes_clicks = True
        if record.status == "running" and perf_counter() < self._last_tick + _TICK_SECONDS:
            return
        with observed_by(None):
            await asyncio.sleep(0.002)
            paused_at = perf_counter()
            while record.status == "paused" and not self._controls.stopping:
                await asyncio.sleep(_TICK_SECONDS)
        self._last_tick = perf_counter()
        self._clock_start += self._last_tick - paused_at
        if self._controls.stopping:
            raise StopTraining

    def _open_record(self, method: str) -> RunRecord:
        if record := self._live_record():
            return record
        raise WorkbenchError(
            f"session.{method}() was called outside the session. Call it inside the block of "
            "`with wb.watch(model) as session:`."
        )

    def _add_step(self, values: dict[str, float]) -> None:
        record, samples = self._record, self._tracer.samples
        step = record.step + 1
        self._take_trace(step)
        self._note_fallbacks(self._trace.fallbacks.values(), step)
        self._means.add({k: v for k, v in values.items() if k not in MONITORS}, samples or 1)
        record.memory = mx.get_active_memory()
        findings = [self._memory.see(step, record.memory)]
        if math.isfinite(loss := values.get("loss", 0.0)):
            findings.append(self._divergence.see(step, loss, samples))
        else:
            message = (
                f"The loss is {loss} at step {step}. A watched loop cannot be undone; wb.Trainer "
                "would keep the last good weights and name the op. Try a lower learning rate."
            )
            findings.append(Finding("non-finite", "", step, message))
        for finding in filter(None, findings):
            self._note_finding(finding)
        record.add_step(values, perf_counter() - self._clock_start, samples)
        self._tracer.step = step + 1

    def _take_trace(self, step: int) -> None:
        trace = self._tracer.take_trace()
        # A compiled step runs no Python after its first call, and then its last trace stands.
        if any(op.layer not in (LOSS, OPTIMIZER) for op in trace.ops):
            self._note_trace(trace, step)

    def _on_fallback(self, row: Fallback) -> None:
        self._approve(Trace(fallbacks={row.cause: row}))
        self._note_fallbacks([row], self._record.step + 1, count=0)

    def _set_placement(self, placement: Placement) -> None:
        changed = placement.rules != self._routing.placement.rules
        with observed_by(None):
            super()._set_placement(placement)
            if changed and self._live_record():
                mx.set_default_stream(_new_stream())

    def _finish(self, error: BaseException | None) -> bool:
        """Close the run. Returns whether `error` was only a request to stop."""
        record, status = self._record, status_after(error)
        self._take_trace(record.step)
        if self._means.weight:
            record.add_epoch(self._means.values())
        if error is not None and is_refusal(error):
            error.add_note(
                "wb.watch cannot undo a step, so it cannot move what is refused this late. Place "
                "the layer on the CPU with session.place, or let wb.Trainer find and move the op."
            )
        if error is not None and status == "failed":
            record.error = describe_failure(error)
        record.set_status(status)
        return status == "stopped"

    def __repr__(self) -> str:
        text = f"Session watching {type(self.model).__name__}"
        return f"{text}\n{self._run}" if self._run else text


def _new_stream() -> mx.Stream:
    """A default stream under which every compiled function is traced anew.

    MLX keeps a compiled graph for each default stream. So the user's compiled step, whenever it
    was made, follows the present placement, and has its old graph back after the session.
    """
    return mx.new_stream(mx.default_device())


def _number(name: str, value: Any) -> float:
    try:
        if isinstance(value, str | bytes):
            raise TypeError
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError) as error:
        if is_refusal(error):
            raise
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise WorkbenchError(
            f"{name} is a {type(value).__name__}{shape}, and log takes one number for each name. "
            "Pass its mean, and call log outside any compiled function."
        ) from error
