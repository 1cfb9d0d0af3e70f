"""The sizes of a Mask R-CNN. Every shape in a step follows from these and the batch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Config:
    """The defaults suit small images and a CPU.

    Attributes:
        image_size: Images are scaled to fit a square of this side.
        pretrained: Whether the backbone is ResNet-18 with ImageNet's weights.
        widths: The channels of each backbone stage. Their strides are 4, 8, 16 and so on.
        blocks: Residual blocks in each stage.
        channels: Of the pyramid and the convolutions that follow it.
        anchor_size: The side of an anchor at stride 4. It doubles at each level.
        anchor_ratios: Heights over widths.
        anchor_samples: Anchors in each image that the loss sees, at most half of them objects.
        candidates: The best-scoring boxes that enter each suppression.
        proposals: Boxes that leave the first suppression.
        roi_samples: Regions in each image that the box head trains on.
        mask_samples: How many of those may be objects. The mask head trains on these.
        roi_size: Regions smaller than twice this are read at stride 4, and each doubling
            moves one level up.
        bin_samples: ROIAlign averages the square of this many points in each bin.
        hidden: The width of the box head.
        mask_layers: Convolutions in the mask head.
        detections: The most objects found in an image.
        batch_size: Images in a step.
        learning_rate: The schedule's peak.
    """

    image_size: int = 128
    pretrained: bool = False
    widths: tuple[int, ...] = (32, 48, 64)
    blocks: int = 1
    channels: int = 32
    anchor_size: int = 16
    anchor_ratios: tuple[float, ...] = (0.5, 1.0, 2.0)
    anchor_samples: int = 64
    candidates: int = 128
    proposals: int = 24
    roi_samples: int = 24
    mask_samples: int = 8
    roi_size: int = 24
    bin_samples: int = 1
    hidden: int = 128
    mask_layers: int = 2
    detections: int = 10
    batch_size: int = 4
    learning_rate: float = 2e-3

    @property
    def strides(self) -> tuple[int, ...]:
        """Pixels between neighbouring features, at each level of the pyramid."""
        return tuple(4 << level for level in range(len(self.widths)))


SMALL = Config()
LARGE = Config(
    image_size=512,
    pretrained=True,
    widths=(64, 128, 256, 512),
    blocks=2,
    channels=128,
    anchor_size=32,
    anchor_samples=256,
    candidates=1000,
    proposals=128,
    roi_samples=128,
    mask_samples=32,
    roi_size=56,
    bin_samples=2,
    hidden=1024,
    mask_layers=4,
    detections=50,
    batch_size=2,
    learning_rate=2e-4,
)
