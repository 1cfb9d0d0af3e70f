"""Placement, the fallback log, a stored run and the dashboard, for a loop of the user's own."""

import asyncio
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from workbench.display import in_notebook, panels
from workbench.engine.backend.hooks import intercepting
from workbench.engine.backend.mlx_errors import is_refusal
from workbench.engine.backend.observer import observed_by
from workbench.engine.devices.device import Device, has_gpu, make_default
from workbench.engine.kernels.buffers import trim_cache
from workbench.engine.step.means import Means
from workbench.engine.tracing.crash_probe import LiveProbe
from workbench.engine.tracing.trace import Trace
from workbench.engine.tracing.tracer import Tracer
from workbench.engine.tracing.watch_tracer import WatchedLoop
from workbench.engine.training.config import checked_config
from workbench.engine.training.front import Front
from workbench.engine.training.interrupts import process_end
from workbench.engine.training.listener import Listener
from workbench.engine.training.logged import refuse_for_curves
from workbench.engine.training.logged_values import converted
from workbench.engine.training.placed_model import PlacedModel
from workbench.engine.training.run_log import RunLog
from workbench.engine.training.sampling import checked_interval
from workbench.engine.training.supervised import writer_for
from workbench.engine.training.watched_sample import WatchedSample
from workbench.errors import StopTraining, WorkbenchError
from workbench.records.figures import is_monitor
from workbench.records.logs import Fallback, Finding
from workbench.records.plan import LOSS, OPTIMIZER
from workbench.records.record import RunRecord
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
    config: Any = None,
    stats_every: int | None = None,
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
    placed = PlacedModel(model, device, gpu, fallback, cpu_kernels)
    settings = {"config": checked_config(config), "stats_every": checked_interval(stats_every)}
    return Session(placed, runs_dir, name, verbose, settings)


class _Controls:
    """Pause and Stop for a loop that obeys them when it calls `log` or `tick`."""

    def __init__(self, session: "Session", record: RunRecord) -> None:
        self.front, self._record = session, record
        self.takes_clicks = self.stopping = False
        self.listener: Listener

    def pause(self) -> None:
        if not (self.takes_clicks or self.listener.is_serving):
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


class Session(Front):
    """What `watch` gives. Inside its `with` block, this thread's MLX ops follow its placement."""

    def __init__(
        self,
        placed: PlacedModel,
        runs_dir: str | os.PathLike[str] | None,
        name: str,
        verbose: bool,
        settings: dict[str, Any],
    ) -> None:
        self._placed, self._log = placed, RunLog(placed)
        super().__init__(self._log)
        self._runs_dir, self._name, self._verbose = runs_dir, name, verbose
        self._settings = {"loop": "watch"} | settings
        placed.changed.connect(self._follow_placement)

    def __enter__(self) -> "Session":
        if self._log.live:
            raise WorkbenchError("This session is already open. Leave its `with` block first.")
        self._placed.notice_new_layers()
        routing = self._placed.routing
        self._record = record = self._log.new_record(self._name, self._settings)
        self._controls, self._rules = _Controls(self, record), routing.placement.rules
        self._loop = Tracer(routing).attach(lambda tracer: WatchedLoop(tracer, self._on_fallback))
        self._means, self._last_tick = Means(), perf_counter()
        self._watched: WatchedSample | None = None
        self._label: float | None = None  # The latest `step=`.
        with ExitStack() as stack:
            if writer := writer_for(record, self._runs_dir):
                stack.callback(writer.close)
            self._log.begin(Run(record, self._controls))
            stack.push(lambda kind, error, traceback: self._finish(error))
            self._controls.listener = Listener(self, lambda _: writer.flush() if writer else None)
            stack.callback(self._controls.listener.close)
            process_end.add(self._log.end)
            stack.callback(process_end.remove, self._log.end)
            if self._verbose and in_notebook():
                panels().follow(self)
            stack.enter_context(routing.devices.evaluating())
            stack.enter_context(_defaults_restored())
            stack.callback(mx.clear_cache)
            self._renew_default_stream()
            self._probe = LiveProbe(self._loop.tracer)
            stack.callback(self._probe.close)
            self._begin_sample()
            stack.callback(self._end_sample)
            modules = routing.placement.layers.by_path.values()
            stack.enter_context(intercepting(self._loop.tracer, modules, optimizers=True))
            self._open = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> bool:
        return bool(self._open.__exit__(*exception))

    def log(self, /, **values: Any) -> None:
        """Record one step's numbers, such as `loss=loss`, and any text, image, audio or figure.

        Names that start with `val_` close an epoch of the history instead, with the means of the
        steps before. After the Stop button, this call leaves the `with` block.

        `step=` is a number like any other, and also labels the plots and the samples. A call with
        no other number than that beside its samples adds no step.
        """
        record = self._open_record("log")
        with observed_by(None):
            numbers, samples = converted(values)
            refuse_for_curves(record, samples)
            label = numbers.get("step", math.nan)
            if samples and numbers.keys() == {"step"}:
                numbers = {}
            held_out = {n: numbers.pop(n) for n in list(numbers) if n.startswith("val_")}
            if numbers:
                self._add_step(numbers)
            if math.isfinite(label):
                self._label = int(label) if label.is_integer() else label
            if samples:
                record.log({}, samples, self._label)
            if held_out:
                record.add_epoch(self._means.values() | held_out)
                self._means = Means()
            if not self._controls.takes_clicks:  # Otherwise a pause must wait in `tick`.
                self._controls.listener.serve_while_paused(lambda: self._controls.stopping)
        if self._controls.stopping:
            raise StopTraining

    async def tick(self) -> None:
        """Let the dashboard's clicks in, and wait here while paused. Call it once a step."""
        record = self._open_record("tick")
        self._controls.takes_clicks = True
        with observed_by(None):
            self._controls.listener.serve()
        is_soon = perf_counter() < self._last_tick + _TICK_SECONDS
        if record.status == "running" and is_soon and not self._controls.stopping:
            return
        with observed_by(None):
            await asyncio.sleep(0.002)
            paused_at = perf_counter()
            while record.status == "paused" and not self._controls.stopping:
                await asyncio.sleep(_TICK_SECONDS)
                self._controls.listener.serve()
        self._last_tick = perf_counter()
        self._log.leave_out(self._last_tick - paused_at)
        if self._controls.stopping:
            raise StopTraining

    def _open_record(self, method: str) -> RunRecord:
        if record := self._log.live:
            return record
        raise WorkbenchError(
            f"session.{method}() was called outside the session. Call it inside the block of "
            "`with wb.watch(model) as session:`."
        )

    def _add_step(self, values: dict[str, float]) -> None:
        step, samples = self._record.step + 1, self._loop.samples
        self._take_trace(step)
        watched = self._end_sample()
        sample = watched.finish() if watched else None
        self._means.add({k: v for k, v in values.items() if not is_monitor(k)}, samples or 1)
        if not (math.isfinite(loss := values.get("loss", 0.0)) or self._log.has("non-finite")):
            message = (
                f"The loss is {loss} at step {step}. A watched loop cannot be undone; wb.Trainer "
                "would keep the last good weights and name the op. Try a lower learning rate."
            )
            finding = Finding("non-finite", "", step, message)
            self._log.note_finding(self._log.traced_back(finding, sample))
        self._log.add_step(values, samples, sample=sample, rate=watched.rate if watched else None)
        del watched, sample
        self._begin_sample()
        trim_cache(self._placed.routing.devices.named("auto").working_set)

    def _begin_sample(self) -> None:
        self._probe.begin_step(step := self._record.step + 1)
        if self._log.health.schedule.is_due(step):
            self._watched = self._loop.tracer.attach(lambda t: WatchedSample(t, step))

    def _end_sample(self) -> WatchedSample | None:
        watched, self._watched = self._watched, None
        if watched:
            self._loop.tracer.detach(watched)
        return watched

    def _take_trace(self, step: int) -> None:
        trace = self._loop.take_trace(next_step=step + 1)
        # A compiled step runs no Python after its first call, and then its last trace stands.
        if any(op.layer not in (LOSS, OPTIMIZER) for op in trace.ops):
            self._log.note_trace(trace, step)

    def _on_fallback(self, row: Fallback) -> None:
        self._placed.approve(Trace(fallbacks={row.cause: row}))
        self._log.note_fallbacks([row], self._record.step + 1, count=0)

    def _follow_placement(self) -> None:
        rules = self._placed.routing.placement.rules
        if self._log.live and rules != self._rules:
            self._rules = rules
            self._renew_default_stream()

    def _renew_default_stream(self) -> None:
        """Make the loss's device the default, with a stream under which nothing is compiled yet.

        MLX keeps a compiled graph for each default stream. So the user's compiled step, whenever it
        was made, follows the present placement, and has its old graph back after the session.
        """
        with observed_by(None):
            device = self._placed.routing.device_of(LOSS).stream.device
            keeps = self._loop.tracer.is_under_users_stream
            make_default(mx.new_stream(mx.default_device() if keeps else device))

    def _finish(self, error: BaseException | None) -> bool:
        """Close the run. Returns whether `error` was only a request to stop."""
        self._take_trace(self._record.step)
        if self._means.sums:
            self._record.add_epoch(self._means.values())
        if error is not None and is_refusal(error):
            error.add_note(
                "wb.watch cannot undo a step, so it cannot move what is refused this late. Place "
                "the layer on the CPU with session.place, or let wb.Trainer find and move the op."
            )
        self._log.end(error)
        return isinstance(error, StopTraining)

    def __repr__(self) -> str:
        text = f"Session watching {type(self.model).__name__}"
        return f"{text}\n{self.run}" if self.run else text


@contextmanager
def _defaults_restored() -> Iterator[None]:
    """Put back MLX's default device and the default stream of each device."""
    device = mx.default_device()
    kept = [mx.default_stream(each) for each in (mx.cpu, mx.gpu)[: 1 + has_gpu()]]
    try:
        yield
    finally:
        for stream in kept:
            mx.set_default_stream(stream)
        mx.set_default_device(device)
