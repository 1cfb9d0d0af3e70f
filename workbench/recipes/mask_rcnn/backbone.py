"""A residual network that returns the output of every stage."""

import mlx.core as mx
import mlx.nn as nn

from workbench.recipes.mask_rcnn.config import Config

# ImageNet's channels, on which the pretrained weights were fitted.
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class FrozenNorm(nn.Module):
    """Batch normalisation that keeps its statistics, as a batch of two would estimate them badly.

    Freezing an `nn.BatchNorm` is not enough: in training it still uses and stores the batch's.
    """

    def __init__(self, channels: int):
        super().__init__()
        self.weight, self.bias = mx.ones(channels), mx.zeros(channels)
        self.running_mean, self.running_var = mx.zeros(channels), mx.ones(channels)
        self.freeze()

    def __call__(self, x: mx.array) -> mx.array:
        scale = self.weight * mx.rsqrt(self.running_var + 1e-5)
        shift = self.bias - self.running_mean * scale
        # `contiguous` ends a fused kernel, which would work these out again for every pixel.
        return x * mx.contiguous(scale.astype(x.dtype)) + mx.contiguous(shift.astype(x.dtype))


class ConvNorm(nn.Module):
    """A convolution that divides the size by its stride, then normalisation."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, frozen: bool):
        super().__init__()
        self.conv = nn.Conv2d(
            inputs, outputs, kernel, stride, (kernel - stride + 1) // 2, bias=False
        )
        self.norm = FrozenNorm(outputs) if frozen else nn.BatchNorm(outputs)

    def __call__(self, x: mx.array) -> mx.array:
        return self.norm(self.conv(x))


class Block(nn.Module):
    """Two 3 x 3 convolutions, added to their input."""

    def __init__(self, inputs: int, outputs: int, stride: int, frozen: bool):
        super().__init__()
        self.first = ConvNorm(inputs, outputs, 3, stride, frozen)
        self.second = ConvNorm(outputs, outputs, 3, 1, frozen)
        if stride > 1:
            self.shortcut = ConvNorm(inputs, outputs, 1, stride, frozen)

    def __call__(self, x: mx.array) -> mx.array:
        skipped = self.shortcut(x) if "shortcut" in self else x
        return nn.relu(self.second(nn.relu(self.first(x))) + skipped)


class Backbone(nn.Module):
    """From RGB images, 0 to 255, to features at strides 4, 8, 16 and so on."""

    def __init__(self, config: Config):
        super().__init__()
        inputs, frozen = config.widths[0], config.pretrained
        if config.pretrained:
            self.stem = ConvNorm(3, inputs, 7, 2, frozen)
            self.pool = nn.MaxPool2d(3, 2, 1)
        else:  # Straight to stride 4: a layer at stride 2 would be the slowest of all.
            self.stem = ConvNorm(3, inputs, 6, 4, frozen)
        self.stages = []
        for level, width in enumerate(config.widths):
            blocks = [Block(inputs, width, 2 if level else 1, frozen)]
            blocks += [Block(width, width, 1, frozen) for _ in range(config.blocks - 1)]
            self.stages.append(nn.Sequential(*blocks))
            inputs = width

    def __call__(self, images: mx.array) -> list[mx.array]:
        x = (images / 255 - mx.array(_MEAN)) / mx.array(_DEVIATION)
        x = nn.relu(self.stem(x.astype(self.stem.conv.weight.dtype)))
        if "pool" in self:
            x = self.pool(x)
        features = []
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        return features
