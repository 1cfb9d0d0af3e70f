"""The region proposal network."""

import mlx.core as mx
import mlx.nn as nn

from workbench.recipes.mask_rcnn.config import Config


class RegionProposalNetwork(nn.Module):
    """For each anchor, the logit that it holds an object and the deltas that would fit it."""

    def __init__(self, config: Config):
        super().__init__()
        self.conv = nn.Conv2d(config.channels, config.channels, 3, padding=1)
        self.output = nn.Linear(config.channels, 5 * len(config.anchor_ratios))

    def __call__(self, levels: list[mx.array]) -> tuple[mx.array, mx.array]:
        rows = [self.output(nn.relu(self.conv(x))).reshape(len(x), -1, 5) for x in levels]
        joined = mx.concatenate(rows, 1).astype(mx.float32)
        return joined[..., 0], joined[..., 1:]
