"""Samples of any size as batches of one shape, read as they are needed."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from workbench.recipes.mask_rcnn.config import Config
from workbench.recipes.mask_rcnn.data.augmentation import random_view
from workbench.recipes.mask_rcnn.data.samples import Instance, Sample
from workbench.recipes.mask_rcnn.targets import CROWD

# A mask is kept stretched over its box, so its size does not grow with the image's.
_MASK_SIDE = 56


class Batches:
    """An iterable of (images, boxes, labels, masks), the arguments of `MaskRCNN.losses`.

    With a `seed`, each pass has a new order and mirrors half of the images. If the configuration
    has a `crop`, it also takes a new view of each.
    """

    def __init__(self, samples: Sequence[Sample], config: Config, seed: int | None = None):
        self._samples, self._config = samples, config
        self._rng = None if seed is None else np.random.default_rng(seed)
        self._slots = max([1, *(len(sample.instances) for sample in samples)])

    def __len__(self) -> int:
        return math.ceil(len(self._samples) / self._config.batch_size)

    def __iter__(self) -> Iterator[tuple[np.ndarray, ...]]:
        count, size = len(self._samples), self._config.batch_size
        order, mirrored = np.arange(count), np.zeros(count, bool)
        if self._rng is not None:
            order, mirrored = self._rng.permutation(count), self._rng.random(count) < 0.5
        for start in range(0, count, size):
            rows = [self._row(self._samples[i], mirrored[i]) for i in order[start : start + size]]
            yield tuple(np.stack(column) for column in zip(*rows, strict=True))

    def _row(self, sample: Sample, mirrored: bool) -> tuple[np.ndarray, ...]:
        side = self._config.image_size
        if self._rng is not None and self._config.crop is not None:
            sample, side = random_view(sample, self._config, self._rng), self._config.window
        image, scale = fitted(sample.pixels(), side)
        boxes, labels = np.zeros((self._slots, 4), np.float32), np.zeros(self._slots, np.int32)
        masks = np.zeros((self._slots, _MASK_SIDE, _MASK_SIDE), bool)
        for slot, instance in enumerate(sample.instances):
            boxes[slot] = instance.box * scale
            labels[slot] = CROWD if instance.crowd else instance.label
            masks[slot] = _within_box(instance)
        if mirrored:
            boxes[:, [0, 2]] = side - boxes[:, [2, 0]]
            image, masks = image[:, ::-1], masks[..., ::-1]
        return image, boxes, labels, masks


def fitted(pixels: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """The image scaled into the top left of a black square, and the factors that scale a box."""
    height, width = pixels.shape[:2]
    columns, rows = (
        max(1, round(length * side / max(height, width))) for length in (width, height)
    )
    square = np.zeros((side, side, 3), np.uint8)
    image = Image.fromarray(pixels).convert("RGB")
    square[:rows, :columns] = np.asarray(image.resize((columns, rows), Image.Resampling.BILINEAR))
    return square, np.array([columns / width, rows / height] * 2)


def _within_box(instance: Instance) -> np.ndarray:
    left, top, right, bottom = instance.box
    mask, steps = instance.mask(), (np.arange(_MASK_SIDE) + 0.5) / _MASK_SIDE
    rows = (top + (bottom - top) * steps).astype(int).clip(0, mask.shape[0] - 1)
    columns = (left + (right - left) * steps).astype(int).clip(0, mask.shape[1] - 1)
    return mask[np.ix_(rows, columns)]
