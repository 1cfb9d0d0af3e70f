"""F1, precision, recall and AUC over all of some data, as scikit-learn defines them."""

import math
from collections.abc import Iterable

import numpy as np

from workbench.engine.data.batch import IGNORED
from workbench.errors import DataError


class Scores:
    """Takes logits, whose last axis is the classes, a batch at a time.

    With one or two classes a score is that of class 1. With more, or with several labels for each
    sample, it is the mean over the classes.

    Args:
        is_multilabel: For targets shaped like the logits. With `None`, the targets decide.
        ranks: Whether the AUC is wanted, for which every logit must be kept.
    """

    def __init__(self, is_multilabel: bool | None, ranks: bool) -> None:
        self._is_multilabel, self._ranks = is_multilabel, ranks
        self._logits: list[np.ndarray] = []
        self._predicted: list[np.ndarray] = []
        self._targets: list[np.ndarray] = []
        self._classes, self._has_nan, self._may_be_masks = 0, False, False

    @property
    def look_like_probabilities(self) -> bool:
        """Whether the outputs that were held against zero all lie between 0 and 1."""
        is_cut_at_zero = self._targets[0].ndim == 2 and self._has_several_labels()
        return is_cut_at_zero and all(((part >= 0) & (part <= 1)).all() for part in self._logits)

    def add(self, logits: np.ndarray, targets: np.ndarray) -> None:
        logits = logits[:, None] if logits.ndim == 1 else logits
        self._classes, rows = logits.shape[-1], logits.shape[:-1]
        if targets.shape not in (logits.shape, rows, (*rows, 1)):
            raise DataError(
                f"The model's output has shape {logits.shape} and the target {targets.shape}. F1, "
                "precision, recall and AUC need a logit for each class on the last axis, and a "
                "label for each row of logits. For anything else, pass a function in epoch_metrics."
            )
        self._may_be_masks = logits.ndim == 3
        logits = logits.reshape(-1, self._classes)
        has_columns = targets.size == logits.size
        targets = targets.reshape(logits.shape if has_columns else -1)
        kept = (targets != IGNORED).reshape(len(logits), -1).any(axis=1)
        logits, targets = logits[kept], targets[kept]
        highest = 1 if has_columns else self._classes - 1
        self._require_classes(targets[targets != IGNORED], highest, has_columns)
        self._has_nan |= bool(np.isnan(logits).any())
        self._targets.append(targets)
        self._predicted.append(logits.argmax(axis=1))
        if has_columns or self._ranks:
            self._logits.append(logits)

    def _require_classes(self, targets: np.ndarray, highest: int, has_columns: bool) -> None:
        lowest = -1 if has_columns else 0  # A hinge loss has the labels -1 and 1.
        if targets.size and not lowest <= targets.min() <= targets.max() <= highest:
            raise DataError(
                f"The targets run from {targets.min():g} to {targets.max():g}, and F1, precision, "
                f"recall and AUC of {self._classes} outputs take the classes 0 to {highest}. "
                "Recode them, or pass a function in epoch_metrics."
            )

    def _has_several_labels(self) -> bool:
        if self._classes == 1:
            return True
        if self._is_multilabel is not None:
            return self._is_multilabel
        return not all(np.allclose(part.sum(axis=1), 1, atol=0.01) for part in self._targets)

    def value(self, name: str) -> float:
        targets = np.concatenate(self._targets)
        if self._has_nan or not len(targets):
            return math.nan
        if targets.ndim == 2 and self._has_several_labels():
            logits = np.concatenate(self._logits)
            if self._may_be_masks:  # The columns of a picture are no classes.
                logits, targets = logits.reshape(-1, 1), targets.reshape(-1, 1)
            truth, kept = targets > 0.5, targets != IGNORED
            if name == "auc":
                columns = (map(np.compress, kept.T, each.T) for each in (logits, truth))
                return _mean_auc(*columns)
            guess = (logits > 0) & kept
            return _mean(name, (guess & truth).sum(axis=0), guess.sum(axis=0), truth.sum(axis=0))
        labels = targets.argmax(axis=1) if targets.ndim == 2 else targets.astype(np.int64)
        predicted = np.concatenate(self._predicted)
        classes = [1] if self._classes == 2 else np.union1d(labels, predicted)
        if name == "auc":
            shares = _log_shares(np.concatenate(self._logits))
            return _mean_auc((shares[:, n] for n in classes), (labels == n for n in classes))
        groups = (labels[labels == predicted], predicted, labels)
        return _mean(name, *(np.bincount(g, minlength=self._classes)[classes] for g in groups))


def _mean(name: str, hits: np.ndarray, predicted: np.ndarray, actual: np.ndarray) -> float:
    """From the counts of each class. Where there is nothing to divide by, a class scores zero."""
    total = {"precision": predicted, "recall": actual, "f1": (predicted + actual) / 2}[name]
    return float(np.mean(hits / np.where(total, total, 1)))


def _log_shares(logits: np.ndarray) -> np.ndarray:
    """Whatever ranks the samples as their softmax would, without its rounding to 0 and 1."""
    logits = logits.astype(np.float64)
    if (logits >= 0).all() and np.allclose(logits.sum(axis=1), 1, atol=1e-4):
        return logits  # The model has a softmax of its own.
    if logits.shape[1] == 2:
        return logits - logits[:, ::-1]
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def _mean_auc(scores: Iterable[np.ndarray], truths: Iterable[np.ndarray]) -> float:
    """A class has no curve unless some samples belong to it and some do not."""
    areas = [_auc(s, t) for s, t in zip(scores, truths, strict=True) if t.any() and not t.all()]
    return float(np.mean(areas)) if areas else math.nan


def _auc(scores: np.ndarray, truth: np.ndarray) -> float:
    """The chance that a positive sample outscores a negative one. A tie counts half."""
    negatives, positives = np.sort(scores[~truth]), scores[truth]
    beaten = np.searchsorted(negatives, positives) + np.searchsorted(negatives, positives, "right")
    return float(beaten.mean() / 2 / len(negatives))
