"""Inference: choosing the objects, and pasting their masks back into the image."""

import mlx.core as mx
import mlx.nn as nn

from workbench.recipes.mask_rcnn.boxes import area, decode, pick
from workbench.recipes.mask_rcnn.config import Config
from workbench.recipes.mask_rcnn.heads import DELTA_SCALE
from workbench.recipes.mask_rcnn.suppression import highest, kept_rows, suppress

_LOWEST_SCORE = 0.05
_OVERLAP, _OVERLAP_WITH_MASKS = 0.5, 0.7


class Detections(nn.Module):
    """Boxes, scores and labels, best first. Spare places hold zeros."""

    def __init__(self, config: Config):
        super().__init__()
        self.config = config

    def __call__(
        self, regions: mx.array, logits: mx.array, deltas: mx.array, side: int | None = None
    ) -> tuple[mx.array, ...]:
        config, classes = self.config, deltas.shape[2]
        scores = (mx.softmax(logits, -1)[..., 1:] * (area(regions) > 0)[..., None]).flatten(1)
        best = highest(scores, config.candidates)  # Among all pairs of a region and a class.
        scores, labels = pick(scores, best), best % classes + 1
        deltas = pick(deltas.flatten(1, 2), best) / mx.array(DELTA_SCALE)
        boxes = decode(deltas, pick(regions, best // classes))
        boxes = mx.clip(boxes, 0, side or config.image_size)
        usable = (scores >= _LOWEST_SCORE) & (area(boxes) > 0)
        overlap = _OVERLAP_WITH_MASKS if config.mask_suppression else _OVERLAP
        kept = suppress(boxes, usable, overlap, config.detections, groups=labels)
        return tuple(kept_rows(values, *kept) for values in (boxes, scores, labels))


def rescored(found: dict[str, mx.array]) -> dict[str, mx.array]:
    """Weigh each score by the mean probability within its mask, which is low for a poor mask."""
    inside = found["box_masks"] > 0.5
    confidence = (found["box_masks"] * inside).sum((-2, -1)) / mx.maximum(inside.sum((-2, -1)), 1)
    return _ranked(found, found["scores"] * confidence)


def without_doubles(found: dict[str, mx.array]) -> dict[str, mx.array]:
    """Weigh each score by the share of its mask that no better mask of its class has.

    Two people side by side have boxes that overlap, and masks that do not.
    """
    masks, labels = found["masks"].flatten(2).astype(mx.float32), found["labels"]
    shared = mx.tril(masks @ masks.swapaxes(1, 2), -1) * (labels[:, :, None] == labels[:, None])
    return _ranked(found, found["scores"] * (1 - shared.max(-1) / mx.maximum(masks.sum(-1), 1)))


def _ranked(found: dict[str, mx.array], scores: mx.array) -> dict[str, mx.array]:
    # A score may have fallen to that of the padding, which stays last.
    order = highest(mx.where(found["labels"] > 0, scores, -1), scores.shape[1])
    return {name: pick(values, order) for name, values in (found | {"scores": scores}).items()}


class Paste(nn.Module):
    """Stretches each small mask over its box, to booleans of shape (..., height, width)."""

    def __call__(self, masks: mx.array, boxes: mx.array, height: int, width: int) -> mx.array:
        rows = _stretch(boxes[..., 1], boxes[..., 3], height, masks.shape[-2])
        columns = _stretch(boxes[..., 0], boxes[..., 2], width, masks.shape[-1])
        return rows @ masks @ columns.swapaxes(-1, -2) >= 0.5


def _stretch(start: mx.array, end: mx.array, pixels: int, cells: int) -> mx.array:
    """The (..., pixels, cells) matrix of linear interpolation, zero for pixels outside the box."""
    start, end = start[..., None, None], end[..., None, None]
    centres = mx.arange(pixels)[:, None] + 0.5
    at = mx.clip((centres - start) / mx.maximum(end - start, 1e-3) * cells - 0.5, 0, cells - 1)
    return mx.maximum(1 - mx.abs(at - mx.arange(cells)), 0) * ((centres >= start) & (centres < end))
