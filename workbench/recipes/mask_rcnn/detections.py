"""Inference: choosing the objects, and pasting their masks back into the image."""

import mlx.core as mx
import mlx.nn as nn

from workbench.recipes.mask_rcnn.boxes import area, decode, pick
from workbench.recipes.mask_rcnn.config import Config
from workbench.recipes.mask_rcnn.heads import DELTA_SCALE
from workbench.recipes.mask_rcnn.suppression import highest, kept_rows, suppress

_LOWEST_SCORE, _OVERLAP = 0.05, 0.5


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
        kept = suppress(boxes, usable, _OVERLAP, config.detections, groups=labels)
        return tuple(kept_rows(values, *kept) for values in (boxes, scores, labels))


def rescored(found: dict[str, mx.array]) -> dict[str, mx.array]:
    """Weigh each score by the mean probability within its mask, which is low for a poor mask."""
    inside = found["box_masks"] > 0.5
    confidence = (found["box_masks"] * inside).sum((-2, -1)) / mx.maximum(inside.sum((-2, -1)), 1)
    scores = found["scores"] * confidence
    order = highest(scores, scores.shape[1])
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
