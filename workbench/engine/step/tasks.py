"""The pieces of work that a trainer runs: a training step, an evaluation and a prediction."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from workbench.engine.backend.calls import LayerCall
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.trees import HALF_TYPES, cast, evaluate, map_arrays
from workbench.engine.data.batch import Batch, TargetRange
from workbench.engine.devices.device import streams, use_stream
from workbench.engine.execution.compiler import Compiler
from workbench.engine.execution.executor import Executor, Launch
from workbench.engine.execution.transaction import State
from workbench.engine.execution.work import Work
from workbench.engine.placement.routing import Routing
from workbench.engine.step.distributed import Ranks
from workbench.engine.step.objective import COUNT, Objective, Values, in_mode
from workbench.engine.step.schedules import Schedules
from workbench.engine.step.update import Update, read_report
from workbench.engine.tracing.trace import Trace
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.errors import WorkbenchError
from workbench.records.logs import Fallback, Finding
from workbench.records.plan import OPTIMIZER

Figures = dict[str, float]

_FRACTION = (
    "The objective gave (loss, {:.3g}), and the second item is taken as a count that weights the "
    "batch. If it is a figure such as an accuracy, pass it in metrics= instead."
)


@dataclass(slots=True)
class Outcome:
    """A training step's figures. The lists have one value for each trainable parameter."""

    values: Figures
    weight: float  # in the epoch's means
    gradient_squares: list[float]
    weight_squares: list[float]
    learning_rate: float | None
    traces: list[Trace]


class Step(NamedTuple):
    """What one update of the weights is given.

    Attributes:
        number: Its number in the run. A dry run has none.
        batch_size: The run's. Above one, a batch of one row is only an epoch's remainder.
        held_out: The range of the validation targets, which the loss must also be able to take.
    """

    batches: list[Batch]
    number: int | None = None
    batch_size: int = 1
    held_out: TargetRange | None = None


class _LoneRow(Observer):
    """BatchNorm refuses to train on one row, so there it uses its running statistics."""

    def call_layer(self, proceed: Function, call: LayerCall) -> Any:
        module, x = call.module, next(iter(call.args), None)
        tracks = isinstance(module, nn.BatchNorm) and module.training and module.track_running_stats
        if not (tracks and isinstance(x, mx.array) and x.size == module.num_features):
            return proceed(call)
        with in_mode(module, training=False):
            return proceed(call)


class Tasks:
    """Runs a model, an objective and an optimizer through an `Executor`.

    Args:
        accumulate: How many batches make one step.
        approve: A function that sees each trace before it is evaluated, and may raise.
        notify: A function that receives each finding.
        log_row: A function that receives each fallback that no trace holds, and its step.

    Attributes:
        latest: The training step that was launched last.
        full_batch: The latest of that run's largest batches, and so never an epoch's remainder.
    """

    def __init__(
        self,
        objective: Objective,
        update: Update,
        routing: Routing,
        compile: bool,
        accumulate: int,
        approve: Callable[[Trace], object],
        notify: Callable[[Finding], object],
        log_row: Callable[[Fallback, int | None], object],
    ) -> None:
        self.model, self.objective, self.update = objective.model, objective, update
        self.schedules, self.accumulate = Schedules(update.optimizer), accumulate
        roots = {"model": self.model, "optimizer": update.optimizer, "masters": update.masters}
        self.state = State(roots | {"objective": objective.code})
        self.executor = Executor(routing, self.state, Compiler(routing, self.state, compile))
        self.latest: Step | None = None
        self.full_batch: Batch | None = None
        self._full_size = 0
        self._notify = notify
        self._hooks: dict[str, Any] = {"approve": approve, "notify": notify, "log_row": log_row}
        self._last_work: Work | None = None
        self._prepared_for: object = None

    def refresh(self) -> None:
        """Take in whatever the user's code has changed since the last call."""
        self.executor.settle()
        self.schedules.yield_to_user()
        self.state.scan()

    def begin_run(self) -> None:
        self._full_size = 0

    def note_batch(self, batch: Batch) -> None:
        if batch.size >= self._full_size:
            self.full_batch, self._full_size = batch, batch.size

    def prepare(self) -> None:
        """Get the refreshed state ready to train."""
        if self.state.identity is not self._prepared_for:
            self._prepare_update()
            self._prepared_for = self.state.identity

    def _prepare_update(self) -> None:
        # The CPU takes every type, and these arrays are made only once.
        with use_stream(streams.cpu):
            self.update.prepare()
        self.state.scan()
        evaluate(self.state.read())

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Get ready to train, and afterwards undo that and all that the block changed."""
        self._prepared_for = None
        with self.state.borrowed():
            self._prepare_update()
            yield

    def work_for(self, step: Step, batch: Batch) -> Work:
        """A whole training step on `batch`. Its result is the values and the update's report."""
        observers = (_LoneRow,) if step.batch_size > 1 else ()
        return self._work(
            self._train, batch, step.number, step.held_out, trains=True, observers=observers
        )

    def launch(self, step: Step, ranks: Ranks) -> Callable[[], Outcome]:
        """Start one update, as if on all of the step's batches. The result waits for its end."""
        self.latest, batches, executor = step, step.batches, self.executor
        for batch in batches:
            self.note_batch(batch)
        if len(batches) == 1 and ranks.size == 1:
            self._last_work = self.work_for(step, batches[0])
            return functools.partial(
                self._outcome, executor.launch(self._last_work), batches[0].size
            )
        samples = sum(batch.size if batch.parts else ranks.size for batch in batches)
        means, traces, gradients = self.objective.new_means(), [], None
        for shard in map(ranks.shard, batches):
            if shard.size:
                shares = mx.array(ranks.size * shard.size / samples), mx.array(ranks.size / samples)
                args = (gradients, *shares, *shard.parts)
                work = replace(self.work_for(step, shard), task=self._accumulate, args=args)
                (values, gradients), trace = executor.run(work)
                means.add(*self._figures(values, shard.size), shard.size)
                traces.append(trace)
                # The first is kept, since the later ones hold a copy of the gradients.
                self._last_work = self._last_work if traces[1:] else work
        if gradients is None:
            weights = self.model.trainable_parameters()
            with use_stream(streams.cpu):
                gradients = map_arrays(mx.zeros_like, cast(weights, HALF_TYPES, mx.float32))
        means = means.over(ranks)
        count = means.weights["loss"]
        # The shares were of the samples, as the total of the counts was not known yet.
        scale = None if count in (samples, 0) else mx.array(samples / count)
        work = Work(self._apply, (ranks.mean(gradients), scale), step.number, True, **self._hooks)
        return functools.partial(
            self._outcome, executor.launch(work), count, means.values(empty=0.0), traces
        )

    def _outcome(
        self,
        launch: Launch,
        weight: float,
        means: Figures | None = None,
        traces: Sequence[Trace] = (),
    ) -> Outcome:
        (values, report), trace = self.executor.finish(launch)
        if not means:
            means, weight = self._figures(values, weight)
        return Outcome(means, weight, *read_report(report), [*traces, trace])

    def check_last_steps(self) -> None:
        """After a run, find out whether its last steps ran on a stale graph."""
        if self._last_work:
            self.refresh()
            self.executor.check_last(self._last_work)
            self._last_work = None

    def evaluate(self, batch: Batch, step: int | None = None) -> tuple[Figures, float, Trace]:
        """The values on `batch`, its weight in a mean, and the trace."""
        values, trace = self._run(self._work(self._evaluate, batch, step))
        return *self._figures(values, batch.size), trace

    def predict(self, batch: Batch) -> tuple[Any, Trace]:
        return self._run(self._work(self._predict, batch, None))

    def _run(self, work: Work) -> tuple[Any, Trace]:
        result = self.executor.run(work)
        self.schedules.remember()  # Every array of the state has a new handle now.
        return result

    def _work(
        self,
        task: Function,
        batch: Batch,
        step: int | None,
        *others: TargetRange | None,
        **options: Any,
    ) -> Work:
        targets = [known for known in (batch.targets, *others) if known]
        return Work(
            task,
            batch.parts,
            step,
            targets=targets,
            columns=batch.columns,
            **self._hooks,
            **options,
        )

    def _figures(self, values: Values, samples: float) -> tuple[Figures, float]:
        """The values as numbers, and the weight of their batch."""
        figures = {name: float(value.item()) for name, value in values.items()}  # type: ignore[arg-type]
        count = figures.pop(COUNT, samples)
        if not 0 <= count < math.inf:
            raise WorkbenchError(
                f"The objective gave (loss, count) with a count of {count}, which must be zero or "
                "more. It weights the batch, as a number of tokens does."
            )
        if 0 < count < 1:
            step = (self.latest.number if self.latest else None) or 0
            self._notify(Finding("fractional-count", "", step, _FRACTION.format(count)))
        return figures, count

    # The tasks, which run while a tracer observes.

    def differentiate(self, tracer: Tracer, *parts: Any) -> tuple[Values, Any]:
        """The values on one batch in training mode, and the gradient of the loss."""

        def loss_and_values() -> tuple[mx.array, Values]:
            values = self.objective.values(tracer, parts)
            return values["loss"], values

        with in_mode(self.model, training=True):
            (_, values), gradients = nn.value_and_grad(self.model, loss_and_values)()
        return values, gradients

    def _train(self, tracer: Tracer, *parts: Any) -> tuple[Values, Values]:
        values, gradients = self.differentiate(tracer, *parts)
        return values, self.update.apply(tracer, gradients)

    def _apply(
        self, tracer: Tracer, gradients: Any, scale: mx.array | None
    ) -> tuple[Values, Values]:
        if scale is not None:
            with tracer.unobserved(OPTIMIZER, gradients):
                gradients = map_arrays(lambda gradient: gradient * scale, gradients)
        return {}, self.update.apply(tracer, gradients)

    def _accumulate(
        self, tracer: Tracer, total: Any, share: mx.array, unit: mx.array, *parts: Any
    ) -> Any:
        """Add a batch's gradients to `total`, weighted by `share`, or by `unit` for each count."""
        values, gradients = self.differentiate(tracer, *parts)
        with tracer.unobserved(OPTIMIZER, gradients):
            if (count := values.get(COUNT)) is None:
                gradients = map_arrays(lambda gradient: gradient * share, gradients)
            else:
                gradients = map_arrays(
                    lambda g: mx.where(count > 0, g * (count * unit), 0), gradients
                )
            if total is not None:
                gradients = tree_map(mx.add, gradients, total)
        return values, gradients

    def _evaluate(self, tracer: Tracer, *parts: Any) -> Values:
        with in_mode(self.model, training=False):
            return self.objective.values(tracer, parts)

    def _predict(self, tracer: Tracer, x: Any) -> Any:
        with in_mode(self.model, training=False):
            output = self.objective.output(tracer, x)
        with tracer.unobserved("", output):
            return cast(output, (mx.bfloat16,), mx.float32)  # NumPy has no bfloat16
