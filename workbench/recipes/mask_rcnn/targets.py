"""The training targets of each stage: boxes are matched to objects, and a few are sampled."""

from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from workbench.recipes.mask_rcnn.boxes import area, covered, encode, iou, pick, relative
from workbench.recipes.mask_rcnn.config import Config
from workbench.recipes.mask_rcnn.roi_align import crop
from workbench.recipes.mask_rcnn.suppression import highest

# Labels. Classes count from 1.
BACKGROUND, CROWD = 0, -1


class Targets(NamedTuple):
    """A fixed number of sampled boxes for each image, objects first.

    Attributes:
        indices: Which of the given boxes each is.
        boxes: Their corners.
        matches: The object that each overlaps most.
        labels: That object's class, or `BACKGROUND`.
        deltas: The correction from the box to that object.
        used: False for padding, where there were too few to sample.
    """

    indices: mx.array
    boxes: mx.array
    matches: mx.array
    labels: mx.array
    deltas: mx.array
    used: mx.array


class Sampler(nn.Module):
    """Draws `count` boxes: up to `positives` on objects, and the rest on the background.

    A box is on an object from an IoU of `high`, and on the background below `low` unless it is
    mostly inside a crowd. With `rescue`, an object's best box is on it whatever their IoU.
    """

    def __init__(self, count: int, positives: int, *, low: float, high: float, rescue: bool):
        super().__init__()
        self.count, self.positives = count, positives
        self.low, self.high, self.rescue = low, high, rescue

    def __call__(self, boxes: mx.array, objects: mx.array, labels: mx.array) -> Targets:
        boxes = mx.broadcast_to(boxes, (len(objects), *boxes.shape[-2:]))
        overlaps = iou(objects, boxes) * (labels > BACKGROUND)[..., None]
        best = overlaps.max(1)
        positive = best >= self.high
        if self.rescue:
            nearest = (overlaps >= overlaps.max(2, keepdims=True)) & (overlaps > 0)
            positive = positive | nearest.any(1)
        crowded = (covered(objects, boxes) * (labels == CROWD)[..., None]).max(1) > 0.5
        negative = (best < self.low) & ~positive & ~crowded & (area(boxes) > 0)

        indices, on_object, used = self._draw(positive, negative)
        boxes = pick(boxes, indices)
        matches = pick(overlaps.swapaxes(1, 2), indices).argmax(-1).astype(mx.int32)
        return Targets(
            indices,
            boxes,
            matches,
            mx.where(on_object, pick(labels, matches), BACKGROUND),
            mx.where(on_object[..., None], encode(pick(objects, matches), boxes), 0),
            used,
        )

    def _draw(self, positive: mx.array, negative: mx.array) -> tuple[mx.array, ...]:
        """Sample by ranking random numbers. Selecting by a mask would give a variable shape."""
        lots = mx.random.uniform(shape=positive.shape)
        first = highest(mx.where(positive, lots, -1), self.positives)
        second = highest(mx.where(negative, lots, -1), self.count)
        ranks = mx.concatenate([2 * pick(positive, first), pick(negative, second)], 1)
        order = highest(ranks, self.count)
        ranks = pick(ranks, order)
        return pick(mx.concatenate([first, second], 1), order), ranks == 2, ranks > 0


def anchor_sampler(config: Config) -> Sampler:
    """The sampler of the first stage."""
    count = config.anchor_samples
    return Sampler(count, count // 2, low=0.3, high=0.6, rescue=True)


def roi_sampler(config: Config) -> Sampler:
    """The sampler of the second stage."""
    objects = max(config.roi_objects, config.mask_samples)
    return Sampler(config.roi_samples, objects, low=0.5, high=0.5, rescue=False)


class MaskTargets(nn.Module):
    """The part of its object's mask that each region sees, as (images, regions, side, side)."""

    def __init__(self, side: int):
        super().__init__()
        self.side = side

    def __call__(
        self, regions: mx.array, matches: mx.array, objects: mx.array, masks: mx.array
    ) -> mx.array:
        # A mask spans its object's box. The empty border is what a sample outside it reads.
        inner = masks.shape[-1]
        padded = mx.pad(pick(masks, matches), [(0, 0), (0, 0), (1, 1), (1, 1)])
        starts = mx.arange(matches.size).reshape(matches.shape) * (inner + 2) ** 2
        within = relative(regions, pick(objects, matches)) * inner + 1
        table = padded.reshape(-1, 1).astype(mx.float32)
        return crop(table, starts, mx.array(padded.shape[2:]), within, self.side, 1)[..., 0] >= 0.5
