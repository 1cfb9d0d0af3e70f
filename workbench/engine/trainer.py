"""The public trainer: a thin front over the stepper, the loop and the store."""

import asyncio
import os
from collections.abc import Callable, Sequence
from typing import Any

import mlx.nn as nn
from mlx.optimizers import Optimizer

from workbench.display import in_notebook, panels
from workbench.engine import checkpoints, data
from workbench.engine.arguments import one_of, real_number, whole_number
from workbench.engine.backend.random_state import checked_seed
from workbench.engine.data.batch import Batch
from workbench.engine.devices.device import Device
from workbench.engine.step import inference
from workbench.engine.step.objective import Objective
from workbench.engine.step.tasks import Stepper
from workbench.engine.step.update import Update
from workbench.engine.tracing.error_notes import with_short_tracebacks
from workbench.engine.tracing.plan import outline
from workbench.engine.training.controls import Driver
from workbench.engine.training.launch import Request, Runs
from workbench.engine.training.placed_model import Bench
from workbench.engine.training.progress_bar import ProgressBar
from workbench.errors import WorkbenchError
from workbench.records.events import Callback
from workbench.records.plan import Plan
from workbench.records.run import Run

PathLike = str | os.PathLike[str]


class Trainer(Bench):
    """Trains any `mlx.nn.Module` in place, with any MLX optimizer, across the GPU and the CPU.

    As a cell's last line, a trainer shows its dashboard.

    Args:
        loss: "cross_entropy" or "binary_cross_entropy" (both on logits), "mse", "mae", or
            `fn(output, target)`. A result that is not a scalar is averaged.
        objective: Instead of `loss`, `fn(model, *batch)` giving a scalar or a dict of named terms.
            Each term gets a curve, and their sum is minimised and reported as "loss".
        metrics: "accuracy", "mae", "rmse" or `fn(output, target)`, weighted by sample.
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

    Example:
        >>> trainer = wb.Trainer(model, optim.Adam(1e-3), "cross_entropy", metrics=["accuracy"])
        >>> run = trainer.fit(x, y, epochs=3, batch_size=128, validation_split=0.1)
        >>> trainer.fallbacks
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loss: str | Callable[..., Any] | None = None,
        *,
        objective: Callable[..., Any] | None = None,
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
    ) -> None:
        super().__init__(model, device, gpu, fallback, cpu_kernels)
        if not isinstance(optimizer, Optimizer):
            raise WorkbenchError(
                f"optimizer={optimizer!r} is not an MLX optimizer. Pass an instance, such as "
                "mlx.optimizers.Adam(1e-3)."
            )
        bfloat16 = one_of("precision", precision, ("float32", "bfloat16")) == "bfloat16"
        if clip_norm is not None:
            clip_norm = real_number("clip_norm", clip_norm, above=0)
        self._stepper = Stepper(
            Objective(model, loss, objective, metrics, bfloat16),
            Update(model, optimizer, clip_norm, bfloat16),
            self._routing,
            bool(compile),
        )
        self._stepper.approve = self._approve
        settings = {
            "optimizer": type(optimizer).__name__,
            "loss": self._stepper.objective.name,
            "compile": bool(compile),
            "seed": None if seed is None else checked_seed(seed),
            "clip_norm": clip_norm,
            "accumulate": whole_number("accumulate", accumulate),
            "precision": precision,
        }
        name = type(model).__name__ if name is None else str(name)
        self._runs = Runs(self, self._stepper, name, runs_dir, settings)

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer. Setting its `learning_rate` takes effect from the next step."""
        return self._stepper.update.optimizer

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
    ) -> Run:
        """Train, and block until done. Ctrl-C keeps the last whole step.

        Args:
            x: Arrays, or an iterable of batches. With none, the objective is called with no batch.
            epochs: Passes over the data; one by default.
            steps: Instead of `epochs`, a number of updates. The data is cycled as needed.
            callbacks: Callables that receive each `StepFinished` and `EpochFinished`.
            resume: A stored run to continue, up to the total of `epochs` or `steps`.
            verbose: Whether to show the dashboard in a notebook, or a bar in a terminal.
        """
        request = Request(
            x,
            y,
            epochs,
            steps,
            batch_size,
            shuffle,
            validation_data,
            validation_split,
            callbacks,
            resume,
        )
        driver, run = self._launch(request, in_background=False)
        driver.run(lambda: self._show(run) if verbose else None)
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
        request = Request(
            x,
            y,
            epochs,
            steps,
            batch_size,
            shuffle,
            validation_data,
            validation_split,
            callbacks,
            resume,
        )
        driver, run = self._launch(request, in_background=True)
        driver.start()
        if verbose and not in_notebook():
            self._show(run)
        return run

    @with_short_tracebacks
    def evaluate(self, x: Any, y: Any = None, *, batch_size: int = 32) -> dict[str, float]:
        """The loss, terms and metrics over the data, in evaluation mode."""
        feed = data.evaluation_feed(x, y, batch_size)
        self._look_again()
        return inference.evaluate(self._stepper, feed, self._note_inference)

    @with_short_tracebacks
    def predict(self, x: Any, *, batch_size: int = 32) -> Any:
        """The model's output in evaluation mode, as NumPy arrays."""
        feed = data.prediction_feed(x, batch_size)
        self._look_again()
        return inference.predict(self._stepper, feed, self._note_inference)

    @with_short_tracebacks
    def plan(self, x: Any = None, y: Any = None) -> Plan:
        """Where each op of a step would run, and why. It is a dry run that changes nothing.

        Args:
            x: All of it is one batch. With none, the latest batch trained on.
        """
        batch = self._batch_for(x, y)
        with self._stepper.on_loan(batch) as runner:
            trace = runner.probe(self._stepper.train_task, batch.parts)
        if not self._trace.ops:
            self._trace = trace
            self._outline_changed()
        return outline(self._routing, trace)

    def save(self, path: PathLike) -> None:
        """Write the weights, the optimizer, the random state and the placement to a folder."""
        checkpoints.save(path, self._runs.trainee, self._runs.extras())

    def load(self, path: PathLike) -> None:
        """Restore what `save` wrote, or a run's latest checkpoint. On an error, nothing changes."""
        self._refuse_if_running("load a checkpoint")
        self._look_again()
        self._runs.load(path)

    def _batch_for(self, x: Any, y: Any) -> Batch:
        """The batch that a question about the model is asked on."""
        self._look_again()
        if x is None and y is None and self._runs.latest_batch is not None:
            return self._runs.latest_batch
        if x is None and self._stepper.objective.needs_data:
            raise WorkbenchError(
                "There is no batch to run: no x was given, and this trainer has not trained yet. "
                "Pass one, as in x[:32], y[:32]."
            )
        return data.single_batch(x, y)

    def _look_again(self) -> None:
        self._note_caller()
        self._notice_new_layers()
        self._stepper.state.scan()
        self._stepper.runner.step = None

    def _launch(self, request: Request, *, in_background: bool) -> tuple[Driver, Run]:
        self._refuse_if_running("start another")
        self._look_again()
        return self._runs.launch(request, in_background)

    def _refuse_if_running(self, action: str) -> None:
        if record := self._live_record():
            raise WorkbenchError(
                f"Cannot {action}: this trainer is already running ({record.status} at step "
                f"{record.step}), and a model takes one run at a time. Call run.stop() first."
            )

    def _show(self, run: Run) -> None:
        if in_notebook():
            panels().follow(self)
        elif self._runs.leads:
            ProgressBar(run._record)

    def __repr__(self) -> str:
        routing = self._routing
        device = routing.devices.named(routing.default)
        text = f"Trainer of {type(self.model).__name__} on {device.name} ({device.label})"
        return f"{text}\n{self._run}" if self._run else text
