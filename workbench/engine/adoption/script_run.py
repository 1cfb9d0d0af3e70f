"""One model of a script, and the run that it gets at its first update."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from workbench.engine.adoption.events import LOSS_NAME, Event
from workbench.engine.adoption.steps import MOST_LOSSES, Loop, Step
from workbench.engine.adoption.weak_model import WeakPlacedModel
from workbench.engine.devices.device import logger
from workbench.engine.tracing.trace import Trace
from workbench.engine.training.front import Front
from workbench.engine.training.listener import Listener
from workbench.engine.training.run_log import RunLog
from workbench.engine.training.supervised import writer_for
from workbench.records.logs import Fallback, Finding
from workbench.records.record import RunRecord
from workbench.records.run import Run

# The first step also makes the optimizer's state.
_STEPS_TRACED = 2
# A script that evaluates ahead may still be waiting for its latest steps.
_STEPS_AHEAD = 2
_NO_LOSS = (
    "An update came with no loss that can be told to be its own, so the curve has a gap there. To "
    "have it drawn, take the gradient with nn.value_and_grad(model, ...)."
)
_MIXED = (
    "Several optimizers take turns on this model, and each update counts as a step, so the curves "
    "alternate between their losses and rates. With a module for each, they get a run each."
)


class _Controls:
    takes_clicks = False

    def __init__(self, front: "ScriptRun", record: RunRecord) -> None:
        self.front, self._record = front, record

    def pause(self) -> None:
        self.front.is_paused = True
        self._record.set_status("paused")

    def resume(self) -> None:
        self.front.is_paused = False
        self._record.set_status("running")

    def stop(self) -> None:
        self.front.is_stopping = True

    async def wait(self) -> None:
        """The loop is the script's, so there is no task to wait for."""


class ScriptRun(Front):
    """Nothing here keeps the model alive.

    Attributes:
        losses: Those since the latest update.
        optimizer_id: That of the latest optimizer whose update had a loss.
        rows: The model's fallbacks, from before the run began too.
        loop: The one that took the latest step.
        traces_wanted: For how many more steps the ops are recorded for the plan.
    """

    def __init__(self, model: nn.Module, number: int) -> None:
        self.placed = WeakPlacedModel(model)
        self.log = RunLog(self.placed)
        super().__init__(self.log)
        self.number, self.tracers = number, threading.local()
        self.losses: deque[Event] = deque(maxlen=MOST_LOSSES)
        self.rows: list[Fallback] = []
        self.loop, self.traces_wanted = Loop(), _STEPS_TRACED
        self.has_begun = self.is_paused = self.is_stopping = False
        self.optimizer_id: int | None = None
        self.last_active = perf_counter()
        self._steps: deque[Step] = deque()
        self._trace: Trace | None = None
        is_wrapper = not any(isinstance(value, mx.array) for value in model.values())
        self._kind, self._inner = type(model), list(map(weakref.ref, model.modules()[1:]))
        self._inner *= is_wrapper
        self._optimizers: list[int] = []
        self._open, self._has_ended = ExitStack(), False

    @property
    def next_step(self) -> int:
        return (self.run.step if self.run else 0) + len(self._steps) + 1

    def has_layer(self, module: object) -> bool:
        layers = self.placed.routing.placement.layers
        paths = layers.paths_of(module)  # These go by its id, which a freed layer may have had.
        return bool(paths) and layers.by_path.get(paths[0]) is module

    @property
    def is_freed(self) -> bool:
        """A mere wrapper around layers that live on may be made again."""
        return self.model is None and not self._wrapped()

    def is_remade_as(self, model: nn.Module) -> bool:
        if self.model is not None or type(model) is not self._kind:
            return False
        wrapped, inner = self._wrapped(), model.modules()[1:]
        return bool(wrapped) and set(map(id, wrapped)) == set(map(id, inner))

    def _wrapped(self) -> list[nn.Module]:
        layers = [layer() for layer in self._inner]
        return [] if any(layer is None for layer in layers) else layers  # type: ignore[return-value]

    def begin(self, name: str, runs_dir: Path, rows: Iterable[Fallback]) -> None:
        """`rows` are the fallbacks that the script has met outside its models."""
        self.has_begun = True
        record = self.log.new_record(name, {"loop": "script", "stats_every": 0})
        if writer := writer_for(record, runs_dir):
            self._open.callback(writer.close)
        self.log.begin(Run(record, _Controls(self, record)))
        record.fallbacks.add([*rows, *self.rows], 1, count=0)
        self.listener = Listener(self, lambda _: writer.flush() if writer else None)
        self._open.callback(self.listener.close)
        if record.path:
            logger.warning(
                "workbench: The run of %s is stored in %s. A plain script has no checkpoints and "
                "no resume: after a crash it starts again from its beginning.",
                *(record.settings["model"], record.path),
            )

    def has_command(self) -> bool:
        try:
            return self.is_paused or self.is_stopping or self.listener.has_news()
        except OSError:  # Its disk has gone, and the training has not.
            return False

    def note_row(self, row: Fallback) -> None:
        if record := self.log.live:
            record.fallbacks.add([row], self.next_step, count=0)
            record.changed.send()

    def note_trace(self, trace: Trace) -> None:
        self.traces_wanted -= 1
        self._trace = trace

    def add(self, step: Step) -> None:
        if self._has_ended:
            return
        self.loop, self.last_active = step.report.loop, step.report.ended
        if trace := self._trace:
            self._trace = None
            self.placed.notice_new_layers()
            self.log.note_trace(trace, self.next_step)
        self._check_step(step)
        self._steps.append(step)

    def _check_step(self, step: Step) -> None:
        """Say so, once, where the curves are not what the user would expect."""
        optimizer = step.update.optimizer
        if not (step.losses or self.log.has("no-loss")):
            self.log.note_finding(Finding("no-loss", "", self.next_step, _NO_LOSS))
        if self._optimizers[-1:] != [optimizer]:
            if optimizer in self._optimizers:
                self.log.note_finding(Finding("mixed-curves", "", self.next_step, _MIXED))
            self._optimizers = [*self._optimizers[-7:], optimizer]

    def write_steps(self, *, waits: bool) -> None:
        steps = self._steps
        while steps and (waits or steps[0].report.is_computed or len(steps) > _STEPS_AHEAD):
            step = steps.popleft()
            values, samples = step.read()
            self._check_loss(values.get(LOSS_NAME, 0.0))
            self.log.add_step(values, samples, ended=step.report.ended)

    def _check_loss(self, loss: float) -> None:
        if not (math.isfinite(loss) or self.log.has("non-finite")) and self.run:
            step = self.run.step + 1
            message = (
                f"The loss is {loss} at step {step}. A script's step cannot be undone; wb.Trainer "
                "would keep the last good weights and name the op. Try a lower learning rate."
            )
            self.log.note_finding(Finding("non-finite", "", step, message))

    def save_weights(self) -> None:
        if (record := self.log.live) is None or record.path is None or self.model is None:
            return
        weights = dict(tree_flatten(self.model.parameters()))
        has_float64 = any(array.dtype == mx.float64 for array in weights.values())  # type: ignore[attr-defined]
        file = record.path / ("weights.npz" if has_float64 else "weights.safetensors")
        with mx.stream(mx.cpu):
            self.model.save_weights(str(file))
        logger.warning(
            "workbench: Stopped after step %d. The weights are in %s.", record.step, file
        )

    def end(self, cause: BaseException | None) -> None:
        with self._open:
            self._has_ended = True
            self._steps.clear()
            self.losses.clear()
            if self.log.live:
                self.log.end(cause)
