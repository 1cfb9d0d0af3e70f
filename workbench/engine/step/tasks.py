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
from workbench.engine.execution.compiler import Compiler, Work
from workbench.engine.execution.executor import Executor, Launch
from workbench.engine.execution.transaction import State
from workbench.engine.placement.routing import Routing
from workbench.engine.step.distributed import Ranks
from workbench.engine.step.losses import ROOT_METRIC
from workbench.engine.step.objective import Objective, Values, in_mode
from workbench.engine.step.schedules import Schedules
from workbench.engine.step.update import Update, read_report
from workbench.engine.tracing.trace import Trace
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.records.plan import OPTIMIZER


class Means:
    """Named values averaged over batches, each weighted by its samples."""

    _WEIGHT = ""

    def __init__(self, sums: dict[str, float] | None = None) -> None:
        self.sums = {} if sums is None else sums

    def add(self, values: dict[str, float], weight: float) -> None:
        for name, value in values.items():
            value = value * value if name == ROOT_METRIC else value
            self.sums[name] = self.sums.get(name, 0.0) + value * weight
        self.sums[self._WEIGHT] = self.weight + weight

    @property
    def weight(self) -> float:
        return self.sums.get(self._WEIGHT, 0.0)

    def values(self) -> dict[str, float]:
        means = {name: total / self.weight for name, total in self.sums.items() if name}
        if ROOT_METRIC in means:
            means[ROOT_METRIC] = math.sqrt(means[ROOT_METRIC])
        return means


@dataclass(slots=True)
class Outcome:
    """A training step's figures. The lists have one value for each trainable parameter."""

    values: dict[str, float]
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

    Attributes:
        latest: The training step that was launched last.
    """

    def __init__(
        self,
        objective: Objective,
        update: Update,
        routing: Routing,
        compile: bool,
        accumulate: int,
        approve: Callable[[Trace], object],
    ) -> None:
        self.model, self.objective, self.update = objective.model, objective, update
        self.schedules, self.accumulate = Schedules(update.optimizer), accumulate
        roots = {"model": self.model, "optimizer": update.optimizer, "masters": update.masters}
        self.state = State(roots | {"objective": objective.code})
        self.executor = Executor(routing, self.state, Compiler(routing, self.state, compile))
        self.latest: Step | None = None
        self._approve = approve
        self._prepared_for: object = None

    def prepare(self) -> None:
        """Get the scanned state ready to train."""
        self.schedules.yield_to_user()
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
        targets = [known for known in (batch.targets, step.held_out) if known]
        observers = (_LoneRow,) if step.batch_size > 1 else ()
        return Work(self._train, batch.parts, step.number, targets, observers, self._approve)

    def launch(self, step: Step, ranks: Ranks) -> Callable[[], Outcome]:
        """Start one update, as if on all of the step's batches. The result waits for its end."""
        self.latest, batches, executor = step, step.batches, self.executor
        if len(batches) == 1 and ranks.size == 1:
            return functools.partial(
                self._outcome, executor.launch(self.work_for(step, batches[0]))
            )
        samples = sum(batch.size if batch.parts else ranks.size for batch in batches)
        means, traces, gradients = Means(), [], None
        for shard in map(ranks.shard, batches):
            if shard.size:
                args = (gradients, mx.array(ranks.size * shard.size / samples), *shard.parts)
                work = replace(self.work_for(step, shard), task=self._accumulate, args=args)
                (values, gradients), trace = executor.run(work)
                means.add(_floats(values), shard.size)
                traces.append(trace)
        if gradients is None:
            weights = self.model.trainable_parameters()
            with use_stream(streams.cpu):
                gradients = map_arrays(mx.zeros_like, cast(weights, HALF_TYPES, mx.float32))
        values = Means(ranks.total_of_values(means.sums)).values()
        work = Work(self._apply, (ranks.mean(gradients),), step.number, approve=self._approve)
        return functools.partial(self._outcome, executor.launch(work), values, traces)

    def _outcome(
        self, launch: Launch, means: dict[str, float] | None = None, traces: Sequence[Trace] = ()
    ) -> Outcome:
        (values, report), trace = self.executor.finish(launch)
        return Outcome(means or _floats(values), *read_report(report), [*traces, trace])

    def evaluate(self, batch: Batch, step: int | None = None) -> tuple[dict[str, float], Trace]:
        targets = [batch.targets] if batch.targets else []
        work = Work(self._evaluate, batch.parts, step, targets, approve=self._approve)
        values, trace = self.executor.run(work)
        return _floats(values), trace

    def predict(self, batch: Batch) -> tuple[Any, Trace]:
        return self.executor.run(Work(self._predict, batch.parts[:1], approve=self._approve))

    # The tasks, which run while a tracer observes.

    def differentiate(self, tracer: Tracer, *parts: Any) -> tuple[Values, Any]:
        """The values on one batch in training mode, and the gradient of the loss."""
        weights = self.model.trainable_parameters()

        def loss_and_values() -> tuple[mx.array, Values]:
            values = self.objective.values(tracer, parts)
            return values["loss"], values

        with in_mode(self.model, training=True):
            (_, values), gradients = nn.value_and_grad(self.model, loss_and_values)()
        self.model.update(weights)
        return values, gradients

    def _train(self, tracer: Tracer, *parts: Any) -> tuple[Values, Values]:
        values, gradients = self.differentiate(tracer, *parts)
        return values, self.update.apply(tracer, gradients)

    def _apply(self, tracer: Tracer, gradients: Any) -> tuple[Values, Values]:
        return {}, self.update.apply(tracer, gradients)

    def _accumulate(self, tracer: Tracer, total: Any, share: mx.array, *parts: Any) -> Any:
        values, gradients = self.differentiate(tracer, *parts)
        with tracer.unobserved(OPTIMIZER, gradients):
            gradients = map_arrays(lambda gradient: gradient * share, gradients)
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


def _floats(values: Values) -> dict[str, float]:
    return {name: float(value.item()) for name, value in values.items()}  # type: ignore[arg-type]
