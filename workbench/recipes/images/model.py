"""ResNet with a new head."""

import mlx.core as mx
import mlx.nn as nn

from workbench.recipes import mask_rcnn
from workbench.recipes.images.config import Config
from workbench.recipes.mask_rcnn.backbone import Backbone


class PictureNet(nn.Module):
    """From RGB pixels, 0 to 255, to logits. At first only the head trains."""

    def __init__(self, classes: int, config: Config):
        super().__init__()
        # `pretrained` asks for ResNet's own stem, and for norms that keep their statistics.
        layers = mask_rcnn.Config(pretrained=True, widths=config.widths, blocks=config.blocks)
        self.backbone = Backbone(layers)
        self.backbone.freeze()
        self.head = nn.Linear(config.widths[-1], classes)

    def __call__(self, pixels: mx.array) -> mx.array:
        return self.head(self.backbone(pixels)[-1].mean(axis=(1, 2)))

    def unfreeze_stages(self, count: int) -> None:
        """Let the convolutions of the last stages train. A plain `unfreeze` frees the norms too."""
        for stage in self.backbone.stages[::-1][:count]:
            for layer in stage.modules():
                if isinstance(layer, nn.Conv2d):
                    layer.unfreeze()
