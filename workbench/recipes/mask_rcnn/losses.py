"""The five losses. Each is a mean over the samples that count, and zero if none does."""

import mlx.core as mx
import mlx.nn as nn

from workbench.recipes.mask_rcnn.boxes import pick
from workbench.recipes.mask_rcnn.heads import DELTA_SCALE
from workbench.recipes.mask_rcnn.targets import BACKGROUND, Targets


def proposal_losses(logits: mx.array, deltas: mx.array, targets: Targets) -> dict[str, mx.array]:
    """The objectness loss and the box regression loss of the sampled anchors."""
    on_object = targets.labels > BACKGROUND
    logits, deltas = pick(logits, targets.indices), pick(deltas, targets.indices)
    wrong = nn.losses.binary_cross_entropy(logits, on_object, reduction="none")
    misplaced = nn.losses.smooth_l1_loss(deltas, targets.deltas, 1 / 9, reduction="none")
    return {
        "rpn_class": _mean(wrong, targets.used),
        "rpn_box": _mean(misplaced.sum(-1), on_object),
    }


def box_losses(logits: mx.array, deltas: mx.array, targets: Targets) -> dict[str, mx.array]:
    """The classification loss of the sampled regions, and the box loss for their true class."""
    own_class = mx.maximum(targets.labels - 1, 0)[..., None, None]
    deltas = mx.take_along_axis(deltas, own_class, axis=2).squeeze(2)
    wanted = targets.deltas * mx.array(DELTA_SCALE)
    misplaced = nn.losses.smooth_l1_loss(deltas, wanted, reduction="none")
    return {
        "class": _mean(nn.losses.cross_entropy(logits, targets.labels), targets.used),
        "box": _mean(misplaced.mean(-1), targets.labels > BACKGROUND),
    }


def mask_loss(logits: mx.array, wanted: mx.array, labels: mx.array) -> mx.array:
    """The binary cross-entropy over the pixels of each region that is on an object."""
    wrong = nn.losses.binary_cross_entropy(logits, wanted, reduction="none")
    return _mean(wrong.mean((-2, -1)), labels > BACKGROUND)


def _mean(values: mx.array, counted: mx.array) -> mx.array:
    return mx.where(counted, values, 0).sum() / mx.maximum(counted.sum(), 1)
