"""The fixed boxes from which proposals start."""

import mlx.core as mx
import mlx.nn as nn

from workbench.recipes.mask_rcnn.config import Config


class Anchors(nn.Module):
    """A box of each ratio on every feature, ordered by level, row, column and ratio."""

    def __init__(self, config: Config):
        super().__init__()
        self.config = config

    def __call__(self, levels: list[mx.array]) -> mx.array:
        shapes = [(ratio**-0.5, ratio**0.5) for ratio in self.config.anchor_ratios]
        corners = mx.array([(-w / 2, -h / 2, w / 2, h / 2) for w, h in shapes])
        anchors = []
        for level, (features, stride) in enumerate(zip(levels, self.config.strides, strict=True)):
            rows, columns = features.shape[1:3]
            x, y = mx.meshgrid(mx.arange(columns) + 0.5, mx.arange(rows) + 0.5)
            centres = mx.stack([x, y, x, y], -1).reshape(-1, 1, 4) * stride
            anchors.append((centres + corners * (self.config.anchor_size << level)).reshape(-1, 4))
        return mx.concatenate(anchors)
