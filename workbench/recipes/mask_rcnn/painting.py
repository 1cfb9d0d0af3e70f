"""Pictures of the masks that the model finds, for a run's samples."""

from collections.abc import Callable, Sequence
from itertools import cycle

import numpy as np
from PIL import Image

import workbench as wb
from workbench.recipes.mask_rcnn.data.samples import Instance, Sample
from workbench.recipes.mask_rcnn.scoring import detect

_COLOURS = np.array([(18, 163, 168), (224, 85, 154), (99, 112, 240), (224, 138, 30), (90, 168, 67)])
_LEAST_SCORE = 0.5
_TALLEST = 256


def log_masks(
    trainer: wb.Trainer, samples: Sequence[Sample], *, count: int = 4
) -> Callable[[object], None]:
    """A callback that logs the image "masks" after each epoch.

    It has the first `count` samples side by side, with the masks that the model finds in them
    above their true masks.
    """
    shown = samples[:count]

    def callback(event: object) -> None:
        if isinstance(event, wb.EpochFinished) and shown:
            height = min(max(sample.height for sample in shown), _TALLEST)
            trainer.log(masks=np.hstack([_column(trainer, sample, height) for sample in shown]))

    return callback


def _column(trainer: wb.Trainer, sample: Sample, height: int) -> np.ndarray:
    pixels = sample.pixels()
    found = [each.instance for each in detect(trainer, pixels) if each.score >= _LEAST_SCORE]
    width = min(max(round(height * sample.width / sample.height), 1), 4 * height)
    pictures = (_painted(pixels, instances) for instances in (found, sample.instances))
    return np.vstack([np.array(Image.fromarray(p).resize((width, height))) for p in pictures])


def _painted(pixels: np.ndarray, instances: Sequence[Instance]) -> np.ndarray:
    """The image in grey, with each mask in a colour."""
    picture = np.atleast_3d(pixels).mean(-1, keepdims=True).repeat(3, -1) / 2
    for instance, colour in zip(instances, cycle(_COLOURS)):
        picture[instance.mask() > 0] += 0.7 * colour
    return picture.clip(0, 255).astype(np.uint8)
