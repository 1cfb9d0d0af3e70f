"""The public trainer: a thin front over the placed model, its tasks and its log."""

import asyncio
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import mlx.nn as nn
from mlx.optimizers import Optimizer

from workbench.display import in_notebook, panels
from workbench.engine import checkpoints, data
from workbench.engine.arguments import byte_size, one_of, real_number, whole_number
from workbench.engine.backend.lookout import lookout
from workbench.engine.backend.observer import current
from workbench.engine.backend.random_state import Key, checked_seed
from workbench.engine.checkpoints.contents import optimizer_name
from workbench.engine.checkpoints.schedule import run_folder
from workbench.engine.devices.device import Device
from workbench.engine.memory.planner import Planner
from workbench.engine.memory.runner import Runner
from workbench.engine.step.dry_run import DryRun
from workbench.engine.step.phased_objective import objective_for
from workbench.engine.step.phases import Phases, phases_of
from workbench.engine.step.tasks import Tasks
from workbench.engine.step.update import Update
from workbench.engine.tracing.error_notes import with_short_tracebacks
from workbench.engine.tracing.plan import plan_of
from workbench.engine.training import inference
from workbench.engine.training.config import checked_config
from workbench.engine.training.controls import LoopControls
from workbench.engine.training.epoch_metrics import EpochMetrics, sorted_metrics
from workbench.engine.training.front import Front
from workbench.engine.training.launch import Launcher, Request
from workbench.engine.training.logged import log_between_steps
from workbench.engine.training.placed_model import PlacedModel
from workbench.engine.training.progress_bar import ProgressBar
from workbench.engine.training.run_log import RunLog
from workbench.engine.training.sampling import can_tape, checked_interval
from workbench.engine.training.trial_step import trial_step
from workbench.errors import WorkbenchError
from workbench.records.events import Callback
from workbench.records.plan import Plan
from workbench.records.run import Run, record_of

PathLike = str | os.PathLike[str]


class Trainer(Front):
    """Trains any `mlx.nn.Module` in place, with any MLX optimizer, across the GPU and the CPU.

    As a cell's last line, a trainer shows its dashboard.

    Args:
        optimizer: An optimizer, or a dict of them by layer path. With a dict here or as
            `objective`, a step trains those layers one after another, as a GAN needs.
        loss: "cross_entropy" or "binary_cross_entropy" (both on logits), "mse", "mae", or
            `fn(output, target)`. A result that is not a scalar is averaged.
        objective: Instead of `loss`, `fn(model, *batch)` giving a scalar or a dict of named terms.
            Each term gets a curve, and their sum is minimised and reported as "loss". It may give
            `(loss, count)`, and the count then weights the batch in `accumulate` and in means,
            or `(loss, {name: figure})`, whose figures are drawn and not minimised.
        metrics: "accuracy", "mae", "rmse" or `fn(output, target)`, weighted by sample. "f1",
            "precision", "recall" and "auc" are measured over the whole validation set.
        device: Where ops run unless a rule says otherwise: "gpu", "cpu", or "auto" for the GPU
            where there is one.
        gpu: What "gpu" means: `None` for this machine's, or a `SimulatedGPU`.
        fallback: "cpu" moves what a device refuses. "error" raises `FallbackError` instead.
        compile: Whether to compile the step.
        seed: Fixes shuffling and MLX's random state.
        runs_dir: Where runs are stored. `None` stores nothing.
        name: The runs' name. By default, the model's class.
        clip_norm: The largest norm of the whole gradient.
        accumulate: How many batches make one step.
        precision: "bfloat16" computes the model in that type, and keeps float32 weights.
        cpu_kernels: "tuned", "stock", or "auto" for tuned ones where those measured faster.
        memory_limit: Bytes, or a text such as "6GB", that a step is kept under by splitting its
            batch or recomputing layers. By default it is the GPU's recommended working set, or
            else the machine's memory.
        config: A dict or a dataclass of your own, stored as `run.settings["config"]`.
        epoch_metrics: By name, each `fn(outputs, targets)` of NumPy arrays that hold the whole
            validation set.
        ema: The decay of a moving average of the weights, such as 0.999. Validation, `evaluate`
            and `predict` then use that, and `averaged` has it.
        stats_every: The steps between samples of `run.layer_stats`, on which the layers' health is
            judged. By default they are chosen to take about 1% of the time. 0 takes none.

    Example:
        >>> trainer = wb.Trainer(model, optim.Adam(1e-3), "cross_entropy", metrics=["accuracy"])
        >>> run = trainer.fit(x, y, epochs=3, batch_size=128, validation_split=0.1)
        >>> trainer.fallbacks
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Mapping[str, Optimizer],
        loss: str | Callable[..., Any] | None = None,
        *,
        objective: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
        metrics: Any = (),
        device: str = "auto",
        gpu: Device | None = None,
        fallback: str = "cpu",
        compile: bool = True,
        seed: int | None = None,
        runs_dir: PathLike | None = "runs",
        name: str | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        precision: str = "float32",
        cpu_kernels: str = "auto",
        memory_limit: int | str | None = None,
        config: Any = None,
        epoch_metrics: Mapping[str, Any] | None = None,
        ema: float | None = None,
        stats_every: int | None = None,
    ) -> None:
        self._placed = placed = PlacedModel(model, device, gpu, fallback, cpu_kernels)
        self._log = RunLog(placed)
        super().__init__(self._log)
        phases = phases_of(model, optimizer, objective)
        optimizer = optimizer if isinstance(optimizer, Optimizer) else Phases(phases)
        bfloat16 = one_of("precision", precision, ("float32", "bfloat16")) == "bfloat16"
        if clip_norm is not None:
            clip_norm = real_number("clip_norm", clip_norm, above=0)
        ema = None if ema is None else real_number("ema", ema, minimum=0, below=1)
        metrics, whole_set = sorted_metrics(metrics, epoch_metrics)
        self._epoch_metrics = EpochMetrics(whole_set, loss)
        self._tasks = Tasks(
            objective_for(model, loss, objective, metrics, bfloat16, [p.path for p in phases]),
            Update(model, phases, optimizer, clip_norm, bfloat16, ema),
            placed.routing,
            bool(compile),
            whole_number("accumulate", accumulate),
            placed.approve,
            self._log.note_finding,
            self._log.note_row,
        )
        stats_every = checked_interval(stats_every)
        self._tasks.keeps_outputs, self._tasks.tapes = bool(whole_set), can_tape(stats_every)
        limit = None if memory_limit is None else byte_size("memory_limit", memory_limit)
        self._planner = Planner(self._tasks, limit, may_cure=not placed.raises_on_fallback)
        self._runner = Runner(self._tasks, self._planner)
        settings = {
            "optimizer": _name_of(optimizer),
            "loss": self._tasks.objective.name,
            "compile": bool(compile),
            "seed": None if seed is None else checked_seed(seed),
            "clip_norm": clip_norm,
            "accumulate": self._tasks.accumulate,
            "precision": precision,
            "memory_limit": limit,
            "ema": ema,
            "stats_every": stats_every,
            "config": checked_config(config),
        }
        name = type(model).__name__ if name is None else str(name)
        self._launcher = Launcher(
            self._log, self._runner, self._epoch_metrics, name, runs_dir, settings
        )

    @property
    def optimizer(self) -> Any:
        """The optimizer, or those of the phases by path.

        Setting its `learning_rate` takes effect from the next step. Where there are several groups,
        a number sets them all, and `*=` keeps their ratios.
        """
        return self._tasks.update.optimizer

    @property
    def averaged(self) -> nn.Module | None:
        """With `ema`, a module that has the averaged weights and follows them as training goes."""
        average = self._tasks.update.average
        if not (self._log.live or current.observer):
            average.yield_to_user()
        return None if average.decay is None else average.module()

    @with_short_tracebacks
    def fit(
        self,
        x: Any = None,
        y: Any = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int = 32,
        shuffle: bool = True,
        validation_data: Any = None,
        validation_split: float = 0.0,
        callbacks: Sequence[Callback] = (),
        resume: PathLike | None = None,
        verbose: bool = True,
        validate_every: int | None = None,
        monitor: str | None = None,
        mode: str = "auto",
    ) -> Run:
        """Train, and block until done. Ctrl-C keeps the last whole step.

        Args:
            x: Arrays, or an iterable of batches. With none, the objective is called with no batch.
            epochs: Passes over the data; one by default.
            steps: Instead of `epochs`, a number of updates. The data is cycled as needed.
            callbacks: Callables that receive each `StepFinished` and `EpochFinished`.
            resume: A stored run to continue, up to the total of `epochs` or `steps`, or with
                neither up to its own length.
            verbose: Whether to show the dashboard in a notebook, or a bar in a terminal.
            validate_every: Steps between validations, in place of one for each epoch. Each closes
                a row of `run.history`, with an `EpochFinished`.
            monitor: The figure that the `best` checkpoint goes by. By default it is that of an
                `EarlyStopping`, or else "val_loss".
            mode: Whether its "min" or its "max" is best. "auto" knows the usual names.
        """
        validation = (validation_data, validation_split)
        batches, judging = (batch_size, shuffle, validation), (validate_every, monitor, mode)
        request = Request(x, y, epochs, steps, *batches, callbacks, resume, *judging)
        controls, run = self._launch(request, in_background=False)
        controls.run(lambda: self._show(controls, run) if verbose else None)
        return run

    @with_short_tracebacks
    def start(
        self,
        x: Any = None,
        y: Any = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int = 32,
        shuffle: bool = True,
        validation_data: Any = None,
        validation_split: float = 0.0,
        callbacks: Sequence[Callback] = (),
        resume: PathLike | None = None,
        verbose: bool = True,
        validate_every: int | None = None,
        monitor: str | None = None,
        mode: str = "auto",
    ) -> Run:
        """Like `fit`, but return at once and train on the running event loop.

        The dashboard's controls and other cells work meanwhile. `await run` waits for the end.
        """
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise WorkbenchError(
                "start() trains on a running event loop, as in a notebook, and there is none "
                "here. In a script, call fit() instead."
            ) from None
        validation = (validation_data, validation_split)
        batches, judging = (batch_size, shuffle, validation), (validate_every, monitor, mode)
        request = Request(x, y, epochs, steps, *batches, callbacks, resume, *judging)
        controls, run = self._launch(request, in_background=True)
        controls.start()
        if verbose and not in_notebook():
            self._show(controls, run)
        return run

    @with_short_tracebacks
    def evaluate(self, x: Any, y: Any = None, *, batch_size: int = 32) -> dict[str, float]:
        """The loss, terms and metrics over the data, in evaluation mode."""
        feed = data.evaluation_feed(x, y, batch_size)
        self._refresh()
        return inference.evaluate(self._runner, feed, self._epoch_metrics, self._log.note_inference)

    @with_short_tracebacks
    def predict(self, x: Any, *, batch_size: int = 32) -> Any:
        """The model's output in evaluation mode, as NumPy arrays."""
        feed = data.prediction_feed(x, batch_size)
        self._refresh()
        return inference.predict(self._runner, feed, self._log.note_inference)

    @with_short_tracebacks
    def plan(self, x: Any = None, y: Any = None) -> Plan:
        """Where each op of a step would run, and why. It is a dry run that changes nothing.

        Args:
            x: All of it is one batch. With none, the latest full batch trained on.
        """
        with dry_run(self, x, y) as step:
            trace = step.rehearse(lambda tracer: tracer.trace)
        if not self._placed.trace.ops:
            self._placed.set_trace(trace, replan=True)
        return plan_of(self._placed.routing, trace)

    def log(self, /, **values: Any) -> None:
        """Record numbers, text, images, audio or plotly figures at the run's present step.

        Call it from a callback or a cell. A number is a point on a curve, and during
        `EpochFinished` it also joins that row of `run.history`. The rest goes to `run.media`.

        Example:
            >>> trainer.log(bleu=score, answer=text, digit=image)
        """
        log_between_steps(self._log, values)

    def recompute(self, layers: Any, enabled: bool | None = True) -> None:
        """From the next step on, keep no activations in `layers`, and compute them again instead.

        That saves memory in the backward pass, for about one more forward pass of those layers.
        It is a rule, and is saved with the placement.

        Args:
            layers: As for `place`. The model, or a stack of blocks, stands for its children.
            enabled: False forbids recomputing them, even where memory is short. `None` removes
                the rule.

        Example:
            >>> trainer.recompute("encoder.layers.*")
        """
        self._placed.notice_new_layers()
        self._placed.set_placement(self._placed.routing.placement.with_recompute(layers, enabled))

    def save(self, path: PathLike) -> None:
        """Write the weights, the optimizer, the random state and the placement to a folder."""
        progress = self._launcher.progress
        if not self._log.live:
            self._tasks.update.average.yield_to_user()
        checkpoints.save(path, progress.contents, progress.extras())

    def load(self, path: PathLike) -> None:
        """Restore what `save` wrote, or a run's latest checkpoint. On an error, nothing changes."""
        self._refuse_if_running("load a checkpoint")
        self._refresh()
        self._launcher.progress.load(path)
        self._log.loaded_run = run_folder(path)

    def _refresh(self) -> None:
        """The user's code has run since the last call, and may have changed anything."""
        self._tasks.state.scan()
        self._planner.require_room_for_state(trains=False)
        if not self._log.live:
            self._tasks.update.average.yield_to_user()
        self._tasks.refresh()
        self._placed.refresh()

    def _launch(self, request: Request, *, in_background: bool) -> tuple[LoopControls, Run]:
        self._refuse_if_running("start another")
        self._refresh()
        controls = self._launcher.launch(request, self, in_background)
        assert self.run
        return controls, self.run

    def _refuse_if_running(self, action: str) -> None:
        if record := self._log.live:
            raise WorkbenchError(
                f"Cannot {action}: this trainer is already running ({record.status} at step "
                f"{record.step}), and a model takes one run at a time. Call run.stop() first."
            )

    def _show(self, controls: LoopControls, run: Run) -> None:
        if in_notebook():
            panels().follow(self)
        elif controls.leads and not lookout.orders.placeholder:  # A bar would flood its log.
            ProgressBar(record_of(run))

    def __repr__(self) -> str:
        routing = self._placed.routing
        device = routing.devices.named(routing.default)
        text = f"Trainer of {type(self.model).__name__} on {device.name} ({device.label})"
        return f"{text}\n{self.run}" if self.run else text


def _name_of(optimizer: Optimizer) -> str:
    is_phased = isinstance(optimizer, Phases)
    return optimizer_name(optimizer) if is_phased else type(optimizer).__name__


def tasks_of(trainer: Trainer) -> Tasks:
    return trainer._tasks


def planner_of(trainer: Trainer) -> Planner:
    return trainer._planner


def has_a_batch(trainer: Trainer) -> bool:
    """Whether a dry run can do without an `x`."""
    return bool(trainer._tasks.full_batch or trainer._tasks.objective.takes(0))


def random_key_of(trainer: Trainer) -> Key:
    return trainer._launcher.progress.random.peek()


@contextmanager
def aside(trainer: Trainer) -> Iterator[None]:
    """For a tool's work on a trainer, which does not count as the time of a live run."""
    if not isinstance(trainer, Trainer):
        raise WorkbenchError(
            f"This tool was given a {type(trainer).__name__}, and needs a wb.Trainer for the loss "
            "and the devices. Pass a wb.Trainer(model, optimizer, loss)."
        )
    trainer._refresh()
    log, began = trainer._log, perf_counter()
    try:
        yield
    finally:
        if log.live and log.live.status == "running":  # A pause is left out already.
            log.leave_out(perf_counter() - began)


@contextmanager
def dry_run(trainer: Trainer, x: Any, y: Any, *, only_to_weigh: bool = False) -> Iterator[DryRun]:
    """A step to try on `x` and `y`, or else on as much of the latest full batch as needs no cure.

    Afterwards the trainer is as if nothing had run, and so is the clock of a live run.

    Args:
        only_to_weigh: The step will not be computed, so it may be of any size.
    """
    with aside(trainer), trial_step(trainer._runner, x, y, only_to_weigh) as step:
        yield step
