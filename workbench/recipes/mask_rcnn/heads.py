"""The second stage: a class, a better box and a mask for each region."""

import mlx.core as mx
import mlx.nn as nn

from workbench.recipes.mask_rcnn.config import Config

BOX_BINS, MASK_BINS = 7, 14
MASK_SIDE = 2 * MASK_BINS
# The box head's corrections are small, so it learns them magnified by these factors.
DELTA_SCALE = (10.0, 10.0, 5.0, 5.0)


class BoxHead(nn.Module):
    """Logits with the background first, and magnified deltas for each class."""

    def __init__(self, config: Config, classes: int):
        super().__init__()
        self.first = nn.Linear(BOX_BINS**2 * config.channels, config.hidden)
        self.second = nn.Linear(config.hidden, config.hidden)
        self.classes = nn.Linear(config.hidden, classes + 1)
        self.deltas = nn.Linear(config.hidden, 4 * classes)

    def __call__(self, crops: mx.array) -> tuple[mx.array, mx.array]:
        x = nn.relu(self.second(nn.relu(self.first(crops.flatten(2)))))
        deltas = mx.unflatten(self.deltas(x), -1, (-1, 4))
        return self.classes(x).astype(mx.float32), deltas.astype(mx.float32)


class MaskHead(nn.Module):
    """The logits of each region's mask for the class that it is given."""

    def __init__(self, config: Config, classes: int):
        super().__init__()
        channels = config.channels
        self.convs = [
            nn.Conv2d(channels, channels, 3, padding=1) for _ in range(config.mask_layers)
        ]
        # A 2 x 2 transposed convolution of stride 2: each bin becomes four pixels.
        self.upsample = nn.Linear(channels, 4 * (channels // 2))
        # A filter and a bias for each class. Looking one up spares the masks of all the others.
        self.filters = nn.Embedding(classes, channels // 2 + 1)
        if config.pretrained:  # MLX's default shrinks the signal 2.4 times in each of many layers.
            for layer in [*self.convs, self.upsample]:
                deviation = (2 / layer.weight[0].size) ** 0.5
                layer.weight = mx.random.normal(layer.weight.shape, scale=deviation)

    def __call__(self, crops: mx.array, labels: mx.array) -> mx.array:
        x = crops.flatten(0, 1)
        for conv in self.convs:
            x = nn.relu(conv(x))
        x = nn.relu(self.upsample(x)).reshape(len(x), MASK_SIDE**2, -1)
        filters = self.filters(mx.maximum(labels.flatten() - 1, 0))[..., None]
        logits = (x @ filters[:, :-1] + filters[:, -1:]).reshape(-1, MASK_BINS, MASK_BINS, 2, 2)
        logits = logits.swapaxes(2, 3).reshape(*labels.shape, MASK_SIDE, MASK_SIDE)
        return logits.astype(mx.float32)
