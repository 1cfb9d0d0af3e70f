"""The pieces of work that a trainer runs: a training step, an evaluation and a prediction."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from workbench.engine.backend.trees import HALF_TYPES, arrays_in, cast, evaluate, map_arrays
from workbench.engine.data.batch import Batch, TargetRange
from workbench.engine.devices.device import streams, use_stream
from workbench.engine.execution.executor import Runner, Task
from workbench.engine.execution.transaction import State, Transaction
from workbench.engine.execution.why_uncompiled import MODEL
from workbench.engine.placement.routing import Routing
from workbench.engine.step.distributed import Team
from workbench.engine.step.losses import ROOT_METRIC
from workbench.engine.step.objective import Objective, Values, in_mode
from workbench.engine.step.update import Schedules, Update, read_report
from workbench.engine.tracing.trace import Trace
from workbench.engine.tracing.tracer import Tracer
from workbench.records.plan import OPTIMIZER


class Means:
    """Named values averaged over batches, each weighted by its samples."""

    _WEIGHT = ""

    def __init__(self, sums: dict[str, float] | None = None) -> None:
        self.sums = dict(sums or {})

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


class Stepper:
    """Runs a model, an objective and an optimizer through a `Runner`.

    Attributes:
        train_task: One whole step on the parts of a batch. It gives the values and the report.
        approve: Sees each trace before it is evaluated, and may raise.
        batch_size: The run's. Above one, a batch of one row is only an epoch's remainder.
    """

    def __init__(
        self, objective: Objective, update: Update, routing: Routing, compile: bool
    ) -> None:
        self.model = objective.model
        self.objective, self.update = objective, update
        self.schedules = Schedules(update.optimizer)
        roots = {MODEL: self.model, "optimizer": update.optimizer, "masters": update.masters}
        self.state = State(roots, objective.code)
        self.runner = Runner(routing, self.state, compile)
        self.approve: Callable[[Trace], object] = lambda trace: None
        self.batch_size = 1
        self.train_task = Task(self._train, objective.code)
        self._accumulate_task = Task(self._accumulate, objective.code)
        self._apply_task = Task(update.apply)
        self._evaluate_task = Task(self._evaluate, objective.code)
        self._predict_task = Task(self._predict)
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
    def on_loan(self, batch: Batch) -> Iterator[Runner]:
        """A runner for trying steps on `batch`. Whatever they change is undone afterwards."""
        self.expect(batch.targets)
        with Transaction(self.state) as transaction:
            self.state.before_python()
            try:
                self._prepare_update()
                yield self.runner.fork()
            finally:
                transaction.undo(python_too=True)
                transaction.keep()
                self._prepared_for = None

    def expect(self, *targets: TargetRange | None) -> None:
        self.objective.targets = [known for known in targets if known is not None]

    def train(
        self, batches: list[Batch], team: Team, meanwhile: Callable[[], object] | None
    ) -> Outcome:
        """One update of the weights, as if on all of `batches` at once."""
        if len(batches) == 1 and team.size == 1:
            (values, report), trace = self._run(self.train_task, batches[0].parts, meanwhile)
            return Outcome(_floats(values), *read_report(report), [trace])
        samples = sum(batch.size if batch.parts else team.size for batch in batches)
        means, traces, gradients = Means(), [], None
        for shard in (team.shard(batch) for batch in batches):
            if shard.size:
                args = (gradients, mx.array(shard.size / samples), *shard.parts)
                (values, gradients), trace = self._run(self._accumulate_task, args)
                means.add(_floats(values), shard.size)
                traces.append(trace)
        if gradients is None:
            weights = self.model.trainable_parameters()
            with use_stream(streams.cpu):
                gradients = map_arrays(mx.zeros_like, cast(weights, HALF_TYPES, mx.float32))
        values = Means(team.total_of_values(means.sums)).values()
        report, trace = self._run(self._apply_task, (team.total(gradients),), meanwhile)
        return Outcome(values, *read_report(report), [*traces, trace])

    def evaluate(self, batch: Batch) -> tuple[dict[str, float], Trace]:
        self.expect(batch.targets)
        values, trace = self._run(self._evaluate_task, batch.parts)
        return _floats(values), trace

    def predict(self, batch: Batch) -> tuple[Any, Trace]:
        return self._run(self._predict_task, batch.parts[:1])

    def _run(
        self, task: Task, args: tuple[Any, ...], meanwhile: Callable[[], object] | None = None
    ) -> tuple[Any, Trace]:
        return self.runner.run(task, args, self._approve, meanwhile)

    def _approve(self, trace: Trace) -> None:
        self.objective.check_targets(trace)
        self.approve(trace)

    # The tasks, which run while a tracer observes.

    def differentiate(self, tracer: Tracer, *parts: Any) -> tuple[Values, Any]:
        """The values on one batch in training mode, and the gradient of the loss."""
        weights = self.model.trainable_parameters()
        tracer.allows_lone_row = self.batch_size > 1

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

    def _accumulate(self, tracer: Tracer, total: Any, share: mx.array, *parts: Any) -> Any:
        values, gradients = self.differentiate(tracer, *parts)
        with tracer.unobserved(OPTIMIZER, gradients):
            gradients = map_arrays(lambda gradient: gradient * share, gradients)
            if total is not None:
                earlier = iter(arrays_in(total))
                gradients = map_arrays(lambda gradient: gradient + next(earlier), gradients)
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
