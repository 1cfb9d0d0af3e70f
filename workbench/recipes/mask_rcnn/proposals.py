"""From scored anchors to a short list of regions."""

import mlx.core as mx
import mlx.nn as nn

from workbench.recipes.mask_rcnn.boxes import area, decode, pick
from workbench.recipes.mask_rcnn.config import Config
from workbench.recipes.mask_rcnn.suppression import highest, kept_rows, suppress

_OVERLAP = 0.6


class Proposals(nn.Module):
    """The best distinct boxes, (images, proposals, 4). Spare places hold boxes of no area."""

    def __init__(self, config: Config):
        super().__init__()
        self.config = config

    def __call__(
        self, anchors: mx.array, logits: mx.array, deltas: mx.array, side: int | None = None
    ) -> mx.array:
        # The second stage takes regions as given: no gradient returns through their corners.
        logits, deltas = mx.stop_gradient(logits), mx.stop_gradient(deltas)
        best = highest(logits, self.config.candidates)
        boxes = decode(pick(deltas, best), anchors[best])
        boxes = mx.clip(boxes, 0, side or self.config.image_size)
        return kept_rows(boxes, *suppress(boxes, area(boxes) >= 1, _OVERLAP, self.config.proposals))
