"""The sizes of a Mask R-CNN. Every shape in a step follows from these and the batch."""

from dataclasses import dataclass, replace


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
        mask_samples: How many of those the mask head trains on, objects first.
        roi_size: Regions smaller than twice this are read at stride 4, and each doubling
            moves one level up.
        bin_samples: ROIAlign averages the square of this many points in each bin.
        hidden: The width of the box head.
        mask_layers: Convolutions in the mask head.
        detections: The most objects found in an image.
        batch_size: Images in a step.
        learning_rate: The schedule's peak.
        roi_objects: How many of the `roi_samples` may be objects, if more than `mask_samples`.
        crop: If set, training sees a window with this share of the image's side, at a random
            place and zoom and in altered colours.
        scaled_rates: Whether each array's learning rate follows the size of its weights.
        rpn_box_weight: The factor on the loss `rpn_box`.
        mask_weight: The factor on the loss `mask`.
        both_ways: Whether inference averages the heads over the image and its mirror image.
        mask_scoring: Whether a detection's score is multiplied by the confidence of its mask.
        mask_suppression: Whether boxes may overlap more, as in a crowd, and a detection instead
            loses the share of its score that a better mask of its class covers.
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
    roi_objects: int = 0
    crop: float | None = None
    scaled_rates: bool = False
    rpn_box_weight: float = 1.0
    mask_weight: float = 1.0
    both_ways: bool = False
    mask_scoring: bool = False
    mask_suppression: bool = False

    @property
    def strides(self) -> tuple[int, ...]:
        """Pixels between neighbouring features, at each level of the pyramid."""
        return tuple(4 << level for level in range(len(self.widths)))

    @property
    def window(self) -> int:
        """The side of a training image: a whole number of the coarsest level's features."""
        if self.crop is None:
            return self.image_size
        return max(1, round(self.crop * self.image_size / self.strides[-1])) * self.strides[-1]


SMALL = Config()
LARGE = Config(
    image_size=352,
    pretrained=True,
    widths=(64, 128, 256, 512),
    blocks=2,
    channels=128,
    anchor_size=32,
    anchor_samples=256,
    candidates=600,
    proposals=96,
    roi_samples=48,
    mask_samples=8,
    roi_size=56,
    bin_samples=1,
    hidden=1024,
    mask_layers=4,
    detections=50,
    batch_size=2,
    learning_rate=6e-4,
    roi_objects=16,
    crop=0.75,
    scaled_rates=True,
    rpn_box_weight=0.25,
    mask_weight=2.0,
    both_ways=True,
    mask_scoring=True,
    mask_suppression=True,
)
# What `large` meant for the runs that stored no configuration. Its layers are those of `LARGE`.
FIRST_LARGE = replace(
    LARGE,
    image_size=512,
    candidates=1000,
    proposals=128,
    roi_samples=128,
    mask_samples=32,
    bin_samples=2,
    learning_rate=2e-4,
    roi_objects=0,
    crop=None,
    scaled_rates=False,
    rpn_box_weight=1.0,
    mask_weight=1.0,
    both_ways=False,
    mask_scoring=False,
    mask_suppression=False,
)
