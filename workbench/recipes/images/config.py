"""The sizes and rates of a fine-tuning."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Config:
    """The defaults suit photographs, from a few dozen to many thousands.

    Attributes:
        size: The side of the square that the network sees.
        pretrained: Whether to start from ImageNet's weights, which fit only the default widths.
        widths: The channels of each stage of the backbone.
        blocks: Residual blocks in each stage.
        tuned_stages: How many of the last stages are unfrozen.
        head_share: The share of the steps in which only the head trains.
        head_rate: The head's peak learning rate.
        backbone_rate: That of the unfrozen stages. It is high, as their weights are about 0.2.
        batch_size: Pictures in a step.
    """

    size: int = 160
    pretrained: bool = True
    widths: tuple[int, ...] = (64, 128, 256, 512)
    blocks: int = 2
    tuned_stages: int = 2
    head_share: float = 0.15
    head_rate: float = 5e-3
    backbone_rate: float = 1e-3
    batch_size: int = 32


DEFAULT = Config()
LARGE = Config(size=224)  # The size at which the weights were published.
MINIATURE = Config(size=16, pretrained=False, widths=(4, 8), blocks=1, tuned_stages=1, batch_size=8)
