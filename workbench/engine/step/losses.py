"""The built-in losses and metrics, and the matching of targets to outputs."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from workbench.engine.backend.trees import fields_of, is_float
from workbench.engine.data.batch import IGNORED, TargetRange
from workbench.errors import DataError, WorkbenchError, suggest

Measure = Callable[[Any, Any], Any]


def matched(output: Any, target: Any) -> Any:
    """`target`, with a last axis of one added or removed if that is all it differs by.

    MLX would broadcast (N,) against (N, 1) to (N, N), and train on that without a word.
    """
    arrays = isinstance(output, mx.array) and isinstance(target, mx.array)
    if arrays and (output.shape == (*target.shape, 1) or target.shape == (*output.shape, 1)):
        return target.reshape(output.shape)
    return target


def widened(array: mx.array) -> mx.array:
    """float16 as float32: a sum over a batch soon passes its largest value, 65,504."""
    return array.astype(mx.float32) if array.dtype == mx.float16 else array


def _elementwise(output: mx.array, target: mx.array) -> mx.array:
    target = matched(output, target)
    if target.shape != output.shape:
        raise DataError(
            f"The model's output has shape {output.shape} and the target {target.shape}, and this "
            "loss or metric needs them equal. Reshape one, or for class labels use 'cross_entropy'."
        )
    return target


def _is_one_hot(logits: mx.array, target: mx.array) -> bool:
    return target.shape == logits.shape and logits.ndim > 1 and logits.shape[-1] > 1


def _labels(logits: mx.array, target: mx.array) -> mx.array:
    if target.shape == (*logits.shape[:-1], 1):
        target = target.squeeze(-1)
    if logits.ndim < 2 or target.shape != logits.shape[:-1]:
        raise DataError(
            f"The model's output has shape {logits.shape} and the labels {target.shape}. Class "
            "labels need one score for each class on the output's last axis, and one label for "
            "each row of scores. For a single logit, use loss='binary_cross_entropy'."
        )
    return target if mx.issubdtype(target.dtype, mx.integer) else target.astype(mx.int32)


def _cross_entropy(logits: mx.array, target: mx.array) -> mx.array:
    if _is_one_hot(logits, target):
        target = target if is_float(target) else target.astype(logits.dtype)
    else:
        target = _labels(logits, target)
    return nn.losses.cross_entropy(logits, target, reduction="mean")


def lone_output(loss: object, output: Any, target: Any) -> Any:
    """For a named loss, the array inside an output that wraps just one. Otherwise `output`."""
    wraps = isinstance(loss, str) and isinstance(target, mx.array)
    return _pairs(output, target)[0][0] if wraps else output


def kept_labels(loss: object, output: Any, target: Any, ignoring: bool) -> tuple[Any, Any]:
    """For the named cross-entropy: which labels count if some are `IGNORED`, and how many do."""
    arrays = isinstance(output, mx.array) and isinstance(target, mx.array)
    if loss != "cross_entropy" or not arrays or _is_one_hot(output, target):
        return None, None
    labels = _labels(output, target)
    if ignoring:
        return (kept := labels != IGNORED), kept.sum()
    return None, labels.size if labels.ndim > 1 else None


def mean_where_kept(measure: str, kept: mx.array, logits: mx.array, target: mx.array) -> mx.array:
    """The "cross_entropy" or the "accuracy" over the `kept` labels. With none, it is zero."""
    logits, labels = widened(logits), mx.where(kept, _labels(logits, target), 0)
    if measure == "accuracy":
        each = mx.argmax(logits, axis=-1) == labels
    else:
        each = nn.losses.cross_entropy(logits, labels)
        each.sum()  # This is never computed. Its trace has the labels checked for other negatives.
    return mx.where(kept, each, 0).astype(mx.float32).sum() / mx.maximum(kept.sum(), 1)


def _binary_cross_entropy(logits: mx.array, target: mx.array) -> mx.array:
    return nn.losses.binary_cross_entropy(logits, _elementwise(logits, target), reduction="mean")


def _mse(output: mx.array, target: mx.array) -> mx.array:
    return nn.losses.mse_loss(output, _elementwise(output, target), reduction="mean")


def _mae(output: mx.array, target: mx.array) -> mx.array:
    return nn.losses.l1_loss(output, _elementwise(output, target), reduction="mean")


def _rmse(output: mx.array, target: mx.array) -> mx.array:
    return mx.sqrt(_mse(output, target))


def _binary_accuracy(logits: mx.array, target: mx.array) -> mx.array:
    return mx.mean((logits > 0) == (_elementwise(logits, target) > 0.5))


def _accuracy(logits: mx.array, target: mx.array) -> mx.array:
    if logits.ndim < 2 or logits.shape[-1] == 1:
        return _binary_accuracy(logits, target)
    labels = mx.argmax(target, axis=-1) if _is_one_hot(logits, target) else _labels(logits, target)
    return mx.mean(mx.argmax(logits, axis=-1) == labels)


def _accuracy_by_targets(logits: mx.array, target: mx.array) -> mx.array:
    """With any other loss, only the targets say whether a sample has one class or many."""
    if not _is_one_hot(logits, target):
        return _accuracy(logits, target)
    one_class_each = (mx.abs(target.sum(axis=-1) - 1) < 0.01).all()
    return mx.where(one_class_each, _accuracy(logits, target), _binary_accuracy(logits, target))


_LOSSES = {
    "cross_entropy": _cross_entropy,
    "binary_cross_entropy": _binary_cross_entropy,
    "mse": _mse,
    "mae": _mae,
}
_METRICS = {"accuracy": _accuracy, "mae": _mae, "rmse": _rmse}
# These are no mean over batches, so NumPy computes them from all of the outputs.
WHOLE_SET_METRICS = ("f1", "precision", "recall", "auc")
_IGNORING: dict[Measure, str] = {_cross_entropy: "cross_entropy", _accuracy: "accuracy"}


def _pairs(output: Any, target: Any) -> list[tuple[mx.array, mx.array]]:
    """Each output of a model that has several, with its target."""
    if isinstance(output, mx.array) and isinstance(target, mx.array):
        return [(output, target)]
    fields = output._asdict() if hasattr(output, "_fields") else fields_of(output) or output
    if isinstance(fields, dict) and isinstance(target, dict) and target.keys() <= fields.keys():
        return [pair for key in target for pair in _pairs(fields[key], target[key])]
    if fields_of(output) or (hasattr(output, "_fields") and isinstance(target, mx.array)):
        declared = getattr(output, "__dataclass_fields__", fields)
        given = [value for name, value in fields.items() if value is not None and name in declared]
        return _pairs(
            given[0] if len(given) == 1 and isinstance(target, mx.array) else given, target
        )
    sequences = isinstance(output, tuple | list) and isinstance(target, tuple | list)
    if sequences and len(output) == len(target):
        return [pair for parts in zip(output, target, strict=True) for pair in _pairs(*parts)]
    raise DataError(
        f"The model gives {_describe(output)} and the target is {_describe(target)}. A named loss "
        "or metric needs one target for each output. Pass a function fn(output, target) instead."
    )


def _describe(value: Any) -> str:
    if isinstance(value, dict):
        return f"a dict of {list(value)}"
    if isinstance(value, tuple | list):
        return f"{len(value)} arrays"
    return "one array" if isinstance(value, mx.array) else f"a {type(value).__name__}"


def _over_outputs(measure: Measure, average: bool, output: Any, target: Any) -> mx.array:
    if measure in _IGNORING and not (isinstance(output, mx.array) and isinstance(target, mx.array)):
        measure = functools.partial(_always_ignoring, measure)
    first, *others = (measure(widened(out), known) for out, known in _pairs(output, target))
    total = sum(others, first)
    return total / (1 + len(others)) if average and others else total


def _always_ignoring(measure: Measure, logits: mx.array, target: mx.array) -> mx.array:
    """For one of several outputs, where it is not known in advance if a label is `IGNORED`."""
    if logits.ndim < 2 or logits.shape[-1] == 1 or _is_one_hot(logits, target):
        return measure(logits, target)
    return mean_where_kept(_IGNORING[measure], _labels(logits, target) != IGNORED, logits, target)


def _with_matched_target(function: Measure, output: Any, target: Any) -> Any:
    return function(output, matched(output, target))


def _resolve(kind: str, value: object, named: Mapping[str, Measure]) -> Measure:
    if callable(value):
        return functools.partial(_with_matched_target, value)
    if isinstance(value, str) and value in named:
        return functools.partial(_over_outputs, named[value], kind == "metric")
    raise WorkbenchError(
        f"{value!r} is not a {kind}. Give a name or a function fn(output, target). "
        + suggest(value, [*named, *(WHOLE_SET_METRICS if kind == "metric" else ())])
    )


def resolve_loss(loss: object) -> Measure:
    return _resolve("loss", loss, _LOSSES)


def resolve_metrics(metrics: Any, loss: object) -> dict[str, Measure]:
    """The metrics by the name of their curves."""
    named = dict(_METRICS)
    if loss in ("binary_cross_entropy", nn.losses.binary_cross_entropy):
        named["accuracy"] = _binary_accuracy
    elif loss not in ("cross_entropy", nn.losses.cross_entropy):
        named["accuracy"] = _accuracy_by_targets
    if isinstance(metrics, Mapping):
        return {str(name): _resolve("metric", metric, named) for name, metric in metrics.items()}
    resolved: dict[str, Measure] = {}
    for metric in as_list(metrics):
        name = base = metric if isinstance(metric, str) else function_name(metric)
        number = len(resolved)
        while name in resolved:
            name = f"{base}_{(number := number + 1)}"
        resolved[name] = _resolve("metric", metric, named)
    return resolved


def built_in_name(metric: Measure) -> str:
    """The name by which the user asked for a resolved metric, or "" for their own function."""
    function = metric.args[0]  # type: ignore[attr-defined]
    return next((name for name, known in _METRICS.items() if known is function), "")


def as_list(values: Any) -> list[Any]:
    """One value or several, as a list."""
    if values is None:
        return []
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )


def function_name(function: object) -> str:
    function = getattr(function, "func", function)
    name = getattr(function, "__name__", type(function).__name__)
    return "metric" if name == "<lambda>" else name


def target_check(loss: object, output: Any, target: Any) -> Callable[[TargetRange], None] | None:
    """What raises for targets that `loss` cannot take. MLX would give a plausible value."""
    if not (isinstance(output, mx.array) and isinstance(target, mx.array) and output.ndim):
        return None
    if loss == "cross_entropy" or loss is nn.losses.cross_entropy:
        if not _is_one_hot(output, target):
            return functools.partial(_check_labels, output.shape[-1], isinstance(loss, str))
    elif loss != "binary_cross_entropy":
        return None
    return functools.partial(_check_probabilities, function_name(loss) if callable(loss) else loss)


def _check_labels(classes: int, can_ignore: bool, targets: TargetRange) -> None:
    if not targets.whole:
        raise DataError(
            f"The labels, from {targets.low:g} to {targets.high:g}, are not all whole numbers, as "
            "class labels must be. For a quantity, use loss='mse'."
        )
    low = targets.lowest_label if can_ignore and targets.has_ignored else targets.low
    if (low or 0) < 0 or targets.high >= classes:
        raise DataError(
            f"The labels run from {low:.0f} to {targets.high:.0f}, and a model with "
            f"{classes} outputs takes 0 to {classes - 1}. Number the classes from 0, or give the "
            "last layer one output for each class. loss='cross_entropy' leaves out labels of -100."
        )


def _check_probabilities(loss: object, targets: TargetRange) -> None:
    if targets.low < 0 or targets.high > 1:
        raise DataError(
            f"The targets run from {targets.low:g} to {targets.high:g}, and {loss!r} with targets "
            "shaped like the output takes 0 to 1. Recode them, or pass class labels to "
            "'cross_entropy'."
        )
