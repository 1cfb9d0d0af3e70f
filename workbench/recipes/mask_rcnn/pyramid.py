"""The feature pyramid, which adds the upsampled coarse features to each finer level."""

import mlx.core as mx
import mlx.nn as nn

from workbench.recipes.mask_rcnn.config import Config


class Pyramid(nn.Module):
    """From the backbone's stages to levels of the same sizes and one width, finest first."""

    def __init__(self, config: Config):
        super().__init__()
        channels = config.channels
        self.lateral = [nn.Linear(width, channels) for width in config.widths]
        self.smooth = [nn.Conv2d(channels, channels, 3, padding=1) for _ in config.widths]
        self.upsample = nn.Upsample(2, "nearest")

    def __call__(self, stages: list[mx.array]) -> list[mx.array]:
        merged = [lateral(x) for lateral, x in zip(self.lateral, stages, strict=True)]
        for level in reversed(range(len(merged) - 1)):
            merged[level] = merged[level] + self.upsample(merged[level + 1])
        return [smooth(x) for smooth, x in zip(self.smooth, merged, strict=True)]
