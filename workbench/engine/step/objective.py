"""The user's loss, terms and metrics on one batch."""

import functools
import inspect
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map, tree_map_with_path

from workbench.engine.backend.calls import LayerCall
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.internals import set_training
from workbench.engine.backend.trees import cast
from workbench.engine.step import losses
from workbench.engine.step.means import Means, Weight
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.errors import DataError, WorkbenchError
from workbench.records.plan import LOSS

Values = dict[str, mx.array]

# Among the values, the weight of the batch, where that is not its number of samples.
COUNT = "<count>"


class Objective:
    """What is minimised and what is measured.

    Attributes:
        code: The user's functions that it calls.
        only_drawn: The names of the metrics, and of the figures that the objective has given.
    """

    def __init__(
        self, model: nn.Module, loss: Any, objective: Any, metrics: Any, bfloat16: bool
    ) -> None:
        if (loss is None) == (objective is None):
            raise WorkbenchError(
                f"{'Neither' if loss is None else 'Both'} of loss and objective given, and a "
                "trainer takes one. Pass loss='cross_entropy', or objective=fn(model, *batch)."
            )
        if objective is not None and not callable(objective):
            raise WorkbenchError(
                f"objective={objective!r} is not a function fn(model, *batch). "
                "Pass the name of a loss as loss=."
            )
        self.model = model
        self.name = loss if isinstance(loss, str) else losses.function_name(loss or objective)
        self.metrics = losses.resolve_metrics(metrics, loss)
        self._given_loss, self._objective, self.bfloat16 = loss, objective, bfloat16
        self._loss = None if loss is None else losses.resolve_loss(loss)
        given = [loss, objective, *(metric.args[0] for metric in self.metrics.values())]  # type: ignore[attr-defined]
        self.code = tuple(function for function in given if callable(function))
        self.only_drawn = set(self.metrics)

    def new_means(self) -> Means:
        """Empty means that know how each of its values is averaged."""
        kinds = {name: losses.built_in_name(metric) for name, metric in self.metrics.items()}
        # A built-in metric cannot know what the user's own count leaves out.
        built_in = () if isinstance(self._given_loss, str) else {n for n in kinds if kinds[n]}
        return Means({name for name, kind in kinds.items() if "rmse" in (name, kind)}, built_in)

    def takes(self, parts: int) -> bool:
        """Whether it can be called on a batch of that many parts. With none, it draws its own."""
        if self._loss is not None:
            return parts > 1
        try:
            inspect.signature(self._objective).bind(self.model, *range(parts))
        except TypeError:
            return False
        except ValueError:  # it has no signature to read
            pass
        return True

    def values(self, tracer: Tracer, parts: tuple[Any, ...]) -> Values:
        """The "loss", each named term, each figure and metric, and any `COUNT`, as scalars."""
        return self.values_and_output(tracer, parts)[0]

    def values_and_output(self, tracer: Tracer, parts: tuple[Any, ...]) -> tuple[Values, Any]:
        """The output is the model's first, or `None` if the objective never called it."""
        values, output = self.measured(tracer, parts)
        self.require_metrics(values)
        return values, output

    def measured(self, tracer: Tracer, parts: tuple[Any, ...]) -> tuple[Values, Any]:
        """The same, but with no metrics where there is nothing to measure them on."""
        outputs: list[Any] = []
        function = functools.partial(self._values, tracer, outputs)
        return tracer.call_layer(LayerCall(LOSS, function, parts)), next(iter(outputs), None)

    def require_metrics(self, values: Mapping[str, Any]) -> None:
        if self.metrics.keys() - values.keys():
            raise no_output_error(self.metrics)

    def weights(self, figures: dict[str, float], samples: float) -> Weight:
        """The weight of the batch in a mean. Any count is taken out of `figures`."""
        return self.checked_count(figures.pop(COUNT, samples))

    def checked_count(self, count: float) -> float:
        if not 0 <= count < math.inf:
            raise WorkbenchError(
                f"The objective gave (loss, count) with a count of {count}, which must be zero or "
                "more. It weights the batch, as a number of tokens does."
            )
        return count

    def output(self, tracer: Tracer, x: Any) -> Any:
        """The model's output for `x`."""
        with self._in_working_precision(tracer):
            return _call_model(self.model, x)

    def _values(self, tracer: Tracer, collected: list[Any], *parts: Any) -> Values:
        kept = count = None
        with self._in_working_precision(tracer) as outputs:
            if self._loss is None:
                terms = self._objective(self.model, *parts)
            else:
                x, target = _input_and_target(parts)
                outputs[:] = [_call_model(self.model, x)]
                output = losses.lone_output(self._given_loss, outputs[0], target)
                tracer.trace.check_targets = losses.target_check(self._given_loss, output, target)
                tracer.trace.require_fit(tracer.targets)
                ignoring = any(targets.has_ignored for targets in tracer.targets)
                kept, count = losses.kept_labels(self._given_loss, output, target, ignoring)
                if kept is None:
                    terms = self._loss(output, target)
                else:
                    terms = losses.mean_where_kept("cross_entropy", kept, output, target)
        collected += outputs[:1]
        terms, own_count, figures = _taken_apart(terms)
        count, values = own_count if count is None else count, _with_total(terms)
        for name, figure in figures.items():
            self._require_a_new_name(str(name), values)
            values[str(name)] = _scalar(f"The figure {name!r}", figure)
            self.only_drawn.add(str(name))
        for name in self.metrics.keys() & values.keys():
            self._require_a_new_name(name, values)
        for name, metric in self.metrics.items() if outputs and len(parts) > 1 else ():
            if kept is not None and losses.built_in_name(metric) == "accuracy":
                values[name] = losses.mean_where_kept("accuracy", kept, output, target)
            else:
                values[name] = _scalar(f"The metric {name!r}", metric(outputs[0], parts[-1]))
        return values if count is None else values | {COUNT: mx.array(count)}

    def _require_a_new_name(self, name: str, values: Values) -> None:
        if name in values:
            other = "metric" if name in self.metrics else "figure"
            raise WorkbenchError(f"A term and a {other} are both named {name!r}. Rename one.")

    @contextmanager
    def _in_working_precision(self, tracer: Tracer) -> Iterator[list[Any]]:
        """Yields a list that collects the model's outputs. The loss itself stays in float32."""
        observer = tracer.attach(lambda tracer: _ModelOutputs(tracer, self.bfloat16))
        weights = self.model.trainable_parameters() if self.bfloat16 else {}
        with tracer.unobserved("", weights):
            narrow = tree_map_with_path(_narrowed, weights)
        self.model.update(narrow)

        def widened(weight: mx.array, given: mx.array, now: mx.array) -> mx.array:
            if now is given and id(now) not in tracer.overwritten:
                return weight
            if now.shape != weight.shape:
                return now.astype(weight.dtype)
            # What the forward pass left as it was, as a clamp does, keeps its last bits.
            return mx.where(now == weight.astype(now.dtype), weight, now.astype(weight.dtype))

        try:
            yield observer.outputs
        finally:
            tracer.detach(observer)
        with tracer.unobserved("", weights):
            self.model.update(tree_map(widened, weights, narrow, self.model))


def _narrowed(path: str, weight: mx.array) -> mx.array:
    """BatchNorm's statistics count as trainable after `unfreeze`, and would stall in bfloat16."""
    is_statistic = path.rpartition(".")[2] in ("running_mean", "running_var")
    return weight if is_statistic else cast(weight, (mx.float32,), mx.bfloat16)


class _ModelOutputs(Observer):
    """Collects what the model returns. With `bfloat16`, it casts on the way in and back out."""

    def __init__(self, tracer: Tracer, bfloat16: bool) -> None:
        super().__init__(tracer)
        self.outputs: list[Any] = []
        self._bfloat16 = bfloat16

    def call_layer(self, proceed: Function, call: LayerCall) -> Any:
        def collected(*args: Any, **kwargs: Any) -> Any:
            if self._bfloat16:
                args, kwargs = cast((args, kwargs), (mx.float32,), mx.bfloat16)
            output = call.function(*args, **kwargs)
            self.outputs.append(
                cast(output, (mx.bfloat16,), mx.float32) if self._bfloat16 else output
            )
            return self.outputs[-1]

        is_the_model = call.path == "" and call.method == "__call__"
        return proceed(replace(call, function=collected) if is_the_model else call)


def _call_model(model: nn.Module, x: Any) -> Any:
    if isinstance(x, dict):
        return model(**x)
    return model(*x) if isinstance(x, tuple | list) else model(x)


def _input_and_target(parts: tuple[Any, ...]) -> tuple[Any, Any]:
    if len(parts) < 2:
        raise DataError(
            "A loss compares the model's output with a target, and this data has no y. Pass y, "
            "yield (x, y) batches, or give the trainer objective=fn(model, *batch) instead."
        )
    return parts[0] if len(parts) == 2 else parts[:-1], parts[-1]


def no_output_error(metrics: Iterable[str]) -> WorkbenchError:
    return WorkbenchError(
        f"The metrics {list(metrics)} need the model's output and a target, so the objective must "
        "call model(x) and the data must include y. Or leave them out."
    )


def _taken_apart(result: Any) -> tuple[Any, Any, Mapping[Any, Any]]:
    """The loss or the terms, any count, and the figures. `lora.objective` attaches its count."""
    items = list(result) if isinstance(result, tuple) else [result]
    figures = items.pop() if items[1:] and isinstance(items[-1], Mapping) else {}
    if len(items) == 1:
        (terms,) = items
        return (
            terms,
            getattr(terms, "count", None) if isinstance(terms, mx.array) else None,
            figures,
        )
    count = items[1] if len(items) == 2 else None
    if isinstance(count, numbers.Real):
        return items[0], float(count), figures
    if not (isinstance(count, mx.array) and count.size == 1):
        raise WorkbenchError(
            f"The objective gave a tuple of {len(result)} that is not (loss, count), where the "
            "count is one number, such as the tokens in the batch, or (loss, {name: figure}). "
            "Return several terms as a dict."
        )
    return items[0], mx.stop_gradient(count).reshape(()), figures


def _with_total(terms: Any) -> Values:
    if not isinstance(terms, dict):
        return {"loss": _scalar("The loss", terms)}
    values = {str(name): _scalar(f"The term {name!r}", term) for name, term in terms.items()}
    if not values or ("loss" in values and len(values) > 1):
        raise WorkbenchError(
            f"The objective gave the terms {list(values)}. It needs at least one, and 'loss' is "
            "the name of their sum. Return only the parts, under other names."
        )
    first, *others = values.values()
    return {"loss": sum(others, first), **values}


def _scalar(what: str, value: Any) -> mx.array:
    if isinstance(value, numbers.Real) and what != "The loss":
        return mx.array(float(value))
    if not isinstance(value, mx.array) and what.startswith("The figure"):
        raise WorkbenchError(
            f"{what} is a {type(value).__name__}, and must be a number or an MLX array. For text "
            "and images, call trainer.log from a callback."
        )
    if not isinstance(value, mx.array):
        raise WorkbenchError(
            f"{what} is a {type(value).__name__}, and must be an MLX array so that it has a "
            "gradient. Compute it with mlx.core's ops, and return several terms as a dict."
        )
    return losses.widened(value).mean() if value.ndim else value


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Switch a model's mode for a while. One that is training keeps layers that were set apart."""
    if training and model.training:
        yield
        return
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes:
            set_training(module, mode)
