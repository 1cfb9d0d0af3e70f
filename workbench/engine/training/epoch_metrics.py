"""Metrics that need all of the validation data at once, and are computed by NumPy."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from workbench.engine.backend.trees import cast, map_leaves
from workbench.engine.data.batch import Batch
from workbench.engine.devices.device import logger, streams, use_stream
from workbench.engine.step import losses
from workbench.engine.step.objective import no_output_error
from workbench.engine.training.outputs import joined, on_host
from workbench.engine.training.scores import Scores
from workbench.errors import DataError, WorkbenchError, suggest

Metric = str | Callable[[Any, Any], Any]


def sorted_metrics(metrics: Any, epoch_metrics: Any) -> tuple[Any, dict[str, Metric]]:
    """The `metrics` that each batch gives, and by name all that need the whole of the data."""
    if isinstance(metrics, Mapping):
        whole = {str(name): metric for name, metric in metrics.items() if _is_score(metric)}
        metrics = {name: metric for name, metric in metrics.items() if not _is_score(metric)}
    else:
        listed = losses.as_list(metrics)
        whole = {metric: metric for metric in listed if _is_score(metric)}
        metrics = [metric for metric in listed if not _is_score(metric)]
    if not isinstance(epoch_metrics, Mapping | None):
        raise WorkbenchError(
            f"epoch_metrics is a {type(epoch_metrics).__name__}, and must be a dict. Pass "
            "epoch_metrics={'name': fn(outputs, targets)}."
        )
    for name, metric in (epoch_metrics or {}).items():
        if not (callable(metric) or _is_score(metric)):
            raise WorkbenchError(
                f"epoch_metrics[{name!r}] is {metric!r}. Give a function fn(outputs, targets) of "
                f"NumPy arrays, or a name. {suggest(metric, losses.WHOLE_SET_METRICS)}"
            )
        _require_a_new_name(str(name), whole)
        whole[str(name)] = metric
    return metrics, whole


def _is_score(metric: object) -> bool:
    return isinstance(metric, str) and metric in losses.WHOLE_SET_METRICS


def _require_a_new_name(name: str, others: Mapping[str, Any]) -> None:
    if name in others:
        raise WorkbenchError(
            f"An epoch metric is named {name!r}, and so is a term or another metric. Rename one."
        )


class EpochMetrics:
    """Collects the model's outputs over one pass of `evaluate` or of validation."""

    def __init__(self, metrics: Mapping[str, Metric], loss: object) -> None:
        self.metrics, self._has_warned = metrics, loss == "binary_cross_entropy"
        self._is_multilabel: bool | None = None
        if loss in ("binary_cross_entropy", nn.losses.binary_cross_entropy):
            self._is_multilabel = True
        elif loss in ("cross_entropy", nn.losses.cross_entropy):
            self._is_multilabel = False

    def begin(self) -> "Collection":
        return Collection(self, Scores(self._is_multilabel, ranks="auc" in self.metrics.values()))

    def warn_of_probabilities(self, scores: Scores) -> None:
        cuts = any(_is_score(metric) and metric != "auc" for metric in self.metrics.values())
        if cuts and not self._has_warned and scores.look_like_probabilities:
            self._has_warned = True
            logger.warning(
                "F1, precision and recall take logits, and count an output above 0 as positive. "
                "These outputs all lie between 0 and 1. If they are probabilities, pass a function "
                "of your own in epoch_metrics."
            )


class Collection:
    """The outputs and the targets of one pass so far."""

    def __init__(self, owner: EpochMetrics, scores: Scores) -> None:
        self._owner, self._metrics, self._scores = owner, owner.metrics, scores
        self._has_scores = any(map(_is_score, self._metrics.values()))
        self._has_functions = any(map(callable, self._metrics.values()))
        self._outputs: list[tuple[int, Any]] = []
        self._targets: list[tuple[int, Any]] = []

    def add(self, outputs: list[tuple[Batch, Any]]) -> None:
        for batch, output in outputs if self._metrics else ():
            if output is None or len(batch.parts) < 2:
                raise no_output_error(self._metrics)
            with use_stream(streams.cpu):
                target = cast(batch.parts[-1], (mx.bfloat16,), mx.float32)
            if self._has_scores:
                self._scores.add(*_lone_arrays(output, target))
            if self._has_functions:
                self._outputs.append((batch.size, map_leaves(on_host, output)))
                self._targets.append((batch.size, map_leaves(on_host, target)))

    def values(self, others: Mapping[str, float]) -> dict[str, float]:
        """`others` are the figures that the same pass gave."""
        values = {}
        for name, metric in self._metrics.items():
            _require_a_new_name(name, others)
            if isinstance(metric, str):
                values[name] = self._scores.value(metric)
            else:  # Each function gets arrays of its own, which it may change.
                values[name] = _call(name, metric, joined(self._outputs), joined(self._targets))
        if self._has_scores:
            self._owner.warn_of_probabilities(self._scores)
        return values


def _lone_arrays(output: Any, target: Any) -> tuple[np.ndarray, np.ndarray]:
    output = losses.lone_output("a named metric", output, target)
    if not (isinstance(output, mx.array) and isinstance(target, mx.array)):
        raise DataError(
            "The model has several outputs, and F1, precision, recall and AUC take one. Pass a "
            "function fn(outputs, targets) in epoch_metrics."
        )
    return np.array(output), np.array(target)


def _call(name: str, metric: Callable[[Any, Any], Any], outputs: Any, targets: Any) -> float:
    try:
        value = metric(outputs, targets)
    except Exception as error:
        error.add_note(f"Raised by the epoch metric {name!r}.")
        raise
    shape = tuple(getattr(value, "shape", ()))
    value = value.item() if hasattr(value, "item") and np.prod(shape) == 1 else value
    if not isinstance(value, numbers.Real):
        raise WorkbenchError(
            f"The epoch metric {name!r} gave a {type(value).__name__}"
            f"{f' of shape {shape}' if shape else ''}, and must give one number. Return its mean."
        )
    return float(value)
