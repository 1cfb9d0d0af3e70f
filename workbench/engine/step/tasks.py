"""The pieces of work that a trainer runs: a training step, an evaluation and a prediction."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from workbench.engine.backend.assumptions import GRAPH, holds
from workbench.engine.backend.calls import LayerCall
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.trees import cast, evaluate, map_arrays
from workbench.engine.data.batch import Batch, TargetRange
from workbench.engine.devices.device import streams, use_stream
from workbench.engine.execution.compiler import Compiler
from workbench.engine.execution.executor import Executor
from workbench.engine.execution.transaction import State
from workbench.engine.execution.work import Work
from workbench.engine.placement.routing import Routing
from workbench.engine.step.means import Weight
from workbench.engine.step.objective import COUNT, Objective, Values, in_mode
from workbench.engine.step.phased_objective import PhasedObjective
from workbench.engine.step.phases import Phase, flat, pruned
from workbench.engine.step.sample import Sample
from workbench.engine.step.schedules import Schedules
from workbench.engine.step.update import Update
from workbench.engine.tracing.recompute import Segment
from workbench.engine.tracing.trace import Trace
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.records.logs import Fallback, Finding
from workbench.records.plan import OPTIMIZER

Figures = dict[str, float]

_FRACTION = (
    "The objective gave (loss, {:.3g}), and the second item is taken as a count that weights the "
    "batch. If it is a figure such as an accuracy, pass it in metrics= instead."
)


@dataclass(slots=True)
class Outcome:
    """A training step's figures.

    Attributes:
        weight: That of the step in the epoch's means.
        gradient_squares: For each trainable parameter, as `read_report` gives them.
        rates: The learning rate of each group, by the name of its curve.
        peak: The bytes that the step was estimated to need.
        commit: Where the update is in place, what computes it once the step cannot be undone.
    """

    values: Figures
    weight: Weight
    gradient_squares: list[float]
    rates: Figures
    traces: list[Trace]
    peak: float = math.nan
    commit: Callable[[], object] | None = None

    @property
    def learning_rate(self) -> float | None:
        return max(self.rates.values(), default=None)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.values["loss"] + sum(self.gradient_squares))


class Step(NamedTuple):
    """What one update of the weights is given.

    Attributes:
        number: Its number in the run. A dry run has none.
        batch_size: The run's. Above one, a batch of one row is only an epoch's remainder.
        held_out: The range of the validation targets, which the loss must also be able to take.
        sample: What collects the layers' figures, if this step is sampled.
    """

    batches: list[Batch]
    number: int | None = None
    batch_size: int = 1
    held_out: TargetRange | None = None
    sample: Sample | None = None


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
        phases: Those of a step, or none if it is one pass over the whole model.
        keeps_outputs: Whether an evaluation also gives the model's output.
        tapes: Whether any training step may be sampled.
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
        roots |= {"averages": update.average.weights, "averaged": update.average.twins}
        self.state = State(roots | {"objective": objective.code})
        self.phases = update.phases if isinstance(objective, PhasedObjective) else []
        self.keeps_outputs = self.tapes = False
        self.executor = Executor(routing, self.state, Compiler(routing, self.state, compile))
        self.latest: Step | None = None
        self.full_batch: Batch | None = None
        self._full_size = 0
        self.approve, self.notify, self.log_row = approve, notify, log_row
        self._hooks: dict[str, Any] = {"approve": approve, "notify": notify, "log_row": log_row}
        self._prepared_for: object = None

    def fork(self) -> "Tasks":
        """The same on the same state, to try things in. It refuses, reports and teaches nothing."""
        fork = copy.copy(self)
        fork.executor, fork._prepared_for = self.executor.fork(), None
        fork.tapes = False
        fork._hooks = {name: getattr(Work, name) for name in self._hooks}
        vars(fork).update(fork._hooks)
        return fork

    def refresh(self) -> None:
        """Take in whatever the user's code has changed since the last call."""
        self.executor.settle()
        self.schedules.yield_to_user()
        self.state.scan()

    def begin_run(self) -> None:
        self._full_size = 0

    def note_step(self, step: Step) -> None:
        self.latest = step._replace(sample=None) if step.sample else step
        for batch in step.batches:
            self.note_batch(batch)

    def note_batch(self, batch: Batch) -> None:
        if batch.size >= self._full_size:
            self.full_batch, self._full_size = batch, batch.size

    def prepare(self, check: Callable[[], object]) -> None:
        """Get the refreshed state ready to train. `check` sees it before it is computed."""
        if self.state.identity is not self._prepared_for:
            self._prepare_update()
            check()
            evaluate(self.state.read())
            self._prepared_for = self.state.identity

    def _prepare_update(self) -> None:
        # The CPU takes every type, and these arrays are made only once.
        with use_stream(streams.cpu):
            self.update.prepare()
        self.state.scan()

    @contextmanager
    def borrowed(self, *, lazily: bool = False) -> Iterator[None]:
        """Get ready to train, and afterwards undo that and all that the block changed."""
        self._prepared_for = None
        with self.state.borrowed():
            self._prepare_update()
            evaluate(() if lazily else self.state.read())
            yield

    def work(self, task: Function, batch: Batch, step: int | None = None) -> Work:
        """`task` on `batch`, outside training."""
        targets = [batch.targets] if batch.targets else []
        return Work(task, batch.parts, step, targets=targets, columns=batch.columns, **self._hooks)

    def work_for(
        self,
        step: Step,
        batch: Batch,
        task: Function | None = None,
        recomputed: frozenset[Segment] = frozenset(),
    ) -> Work:
        """`task` on `batch`, or else a whole step, which gives the values and the report."""
        return Work(
            task or self._train,
            batch.parts,
            step.number,
            trains=True,
            targets=[known for known in (batch.targets, step.held_out) if known],
            columns=batch.columns,
            observers=(_LoneRow,) if step.batch_size > 1 else (),
            recomputed=recomputed,
            tapes=self.tapes,
            **self._hooks,
        )

    def adding_work(
        self, work: Work, total: Any, share: float, unit: float, phase: int | None = None
    ) -> Work:
        """In place of `work`, one that gives its values, and its gradients added to `total`.

        They are weighted by `share`, or where there is a count, by `unit` for each.

        Args:
            phase: The position of the one phase to run, here and below.
        """
        args = (phase, total, mx.array(share), mx.array(unit), *work.args)
        return replace(work, task=self._accumulate, args=args)

    def update_work(
        self, step: Step, gradients: Any, scale: mx.array | None = None, phase: int | None = None
    ) -> Work:
        """The update alone. It gives no values, and the report."""
        return Work(self._apply, (phase, gradients, scale), step.number, True, **self._hooks)

    def segments(self, runs: Sequence[Sequence[str]] = ()) -> frozenset[Segment]:
        """What a step recomputes: these `runs` of layers, or else those that have such a rule."""
        runs = runs or list(zip(self.executor.routing.placement.recomputed))
        return frozenset(Segment(run[0], run[-1]) for run in runs if holds(GRAPH))

    def figures(
        self, values: Values, samples: float, phase: int | None = None
    ) -> tuple[Figures, Weight]:
        """The values as numbers, and the weight of their batch."""
        figures = {name: float(value.item()) for name, value in values.items()}  # type: ignore[arg-type]
        objective = self.objective if phase is None else self._phased.parts[self.phases[phase].path]
        count = objective.weights(figures, samples)
        if isinstance(count, float) and 0 < count < 1:
            step = (self.latest.number if self.latest else None) or 0
            self.notify(Finding("fractional-count", "", step, _FRACTION.format(count)))
        return figures, count

    def complete(
        self, sample: Sample, step: Step, outcome: Outcome, before: list[mx.array]
    ) -> None:
        """After the update, add the weights to `sample`. One in place has added its own already."""
        paths = self.update.parameters
        with sample.timed():
            if not outcome.commit:
                for path, old, new in zip(paths, before, self.update.weights(), strict=False):
                    sample.measure_weight(path, old, new)
            sample.gradients = dict(zip(paths, outcome.gradient_squares, strict=False))
            sample.measure_other_weights(flat(self.model.parameters()))
            sample.measure_batch(step.batches[0].parts)

    def joined(self, outcomes: list[Outcome], samples: int) -> Outcome:
        """A step's outcome, from those of its phases."""
        values = self._phased.joined(
            {
                phase.path: outcome.values | {COUNT: outcome.weight}
                for phase, outcome in zip(self.phases, outcomes, strict=True)
            }
        )
        return Outcome(
            values,
            self.objective.weights(values, samples),
            [square for outcome in outcomes for square in outcome.gradient_squares],
            outcomes[-1].rates,
            [trace for outcome in outcomes for trace in outcome.traces],
            max(outcome.peak for outcome in outcomes),
        )

    @property
    def _phased(self) -> PhasedObjective:
        assert isinstance(self.objective, PhasedObjective)
        return self.objective

    # The tasks, which run while a tracer observes.

    def differentiate(self, tracer: Tracer, *parts: Any) -> tuple[Values, Any]:
        """The values on one batch in training mode, and the gradient of the loss.

        With phases, each weight gets that of its own phase's loss, and none is updated between.
        """
        if self.phases:
            passes = {p.path: self._differentiate_phase(tracer, p, parts) for p in self.phases}
            by_path = flat(*(own for _, own in passes.values()))
            gradients = pruned(self.model.trainable_parameters(), lambda path, _: by_path.get(path))
            return self._phased.joined({path: own for path, (own, _) in passes.items()}), gradients

        def loss_and_values() -> tuple[mx.array, Values]:
            values = self.objective.values(tracer, parts)
            return values["loss"], values

        with in_mode(self.model, training=True):
            (_, values), gradients = nn.value_and_grad(self.model, loss_and_values)()
        return values, gradients

    def _differentiate_phase(self, tracer: Tracer, phase: Phase, parts: Any) -> tuple[Values, Any]:
        def loss_and_values(weights: Any) -> tuple[mx.array, Values]:
            self.model.update(weights)
            values, _ = self._phased.of_phase(phase.path, tracer, parts)
            return values["loss"], values

        with in_mode(self.model, training=True):
            if not (weights := phase.select(self.model.trainable_parameters())):
                return loss_and_values({})[1], {}
            (_, values), gradients = mx.value_and_grad(loss_and_values)(weights)
        return values, gradients

    def _train(self, tracer: Tracer, *parts: Any) -> tuple[Values, Any]:
        if not self.phases:
            values, gradients = self.differentiate(tracer, *parts)
            return values, self.update.apply(tracer, gradients)
        by_phase, checks = {}, []
        for phase in self.phases:
            by_phase[phase.path], gradients = self._differentiate_phase(tracer, phase, parts)
            checks += (report := self.update.apply(tracer, gradients, phase))["checks"]
        return self._phased.joined(by_phase), report | {"checks": checks}

    def _apply(
        self, tracer: Tracer, phase: int | None, gradients: Any, scale: mx.array | None
    ) -> tuple[Values, Values]:
        if scale is not None:
            with tracer.unobserved(OPTIMIZER, gradients):
                gradients = map_arrays(lambda gradient: gradient * scale, gradients)
        only = None if phase is None else self.phases[phase]
        return {}, self.update.apply(tracer, gradients, only)

    def _accumulate(
        self,
        tracer: Tracer,
        phase: int | None,
        total: Any,
        share: mx.array,
        unit: mx.array,
        *parts: Any,
    ) -> Any:
        if phase is None:
            values, gradients = self.differentiate(tracer, *parts)
        else:
            values, gradients = self._differentiate_phase(tracer, self.phases[phase], parts)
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

    def evaluate(self, tracer: Tracer, *parts: Any) -> tuple[Values, Any]:
        with in_mode(self.model, training=False), self.update.average.in_model(tracer):
            values, output = self.objective.values_and_output(tracer, parts)
        return values, _for_numpy(tracer, output) if self.keeps_outputs else None

    def predict(self, tracer: Tracer, x: Any) -> Any:
        with in_mode(self.model, training=False), self.update.average.in_model(tracer):
            output = self.objective.output(tracer, x)
        return _for_numpy(tracer, output)


def _for_numpy(tracer: Tracer, output: Any) -> Any:
    with tracer.unobserved("", output):
        return cast(output, (mx.bfloat16,), mx.float32)  # NumPy has no bfloat16
