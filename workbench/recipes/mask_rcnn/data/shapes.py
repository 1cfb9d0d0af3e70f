"""Circles, squares and triangles that hide parts of each other, drawn from a seed."""

import numpy as np

from workbench.recipes.mask_rcnn.data.samples import Dataset, Instance, Sample, bounds, compress

CLASSES = ["circle", "square", "triangle"]
SIDE = 128
_RADII = (10, 28)
_LEAST_VISIBLE = 0.5
_LEAST_CONTRAST = 60  # Distance in RGB from every other colour in the image.
_NOISE = 8


def shapes(train: int = 500, held_out: int = 50, seed: int = 0) -> Dataset:
    """Images of 128 x 128 with one to four shapes. Each part has a random stream of its own."""
    parts = [
        [_draw(np.random.default_rng([seed, part, index])) for index in range(count)]
        for part, count in enumerate([train, held_out])
    ]
    return Dataset("generated shapes", CLASSES, *parts)


def _draw(rng: np.random.Generator) -> Sample:
    count = rng.integers(1, 5)
    labels: list[int] = []
    areas: list[int] = []
    owners = np.zeros((SIDE, SIDE), np.intp)  # The shape on top at each pixel, counted from 1.
    while len(labels) < count:
        label = int(rng.integers(len(CLASSES))) + 1
        outline = _outline(CLASSES[label - 1], rng)
        visible = np.bincount(owners[~outline], minlength=len(labels) + 1)[1:]
        if (visible >= _LEAST_VISIBLE * np.array(areas)).all():
            labels.append(label)
            areas.append(int(outline.sum()))
            owners[outline] = len(labels)

    pixels = _colours(len(labels) + 1, rng)[owners] + rng.normal(0, _NOISE, (SIDE, SIDE, 3))
    masks = [compress(owners == owner + 1) for owner in range(len(labels))]
    instances = [Instance(n, bounds(runs), runs) for n, runs in zip(labels, masks, strict=True)]
    return Sample(SIDE, SIDE, pixels.clip(0, 255).astype(np.uint8).copy, instances)


def _outline(kind: str, rng: np.random.Generator) -> np.ndarray:
    radius = rng.uniform(*_RADII)
    left, top = rng.uniform(radius, SIDE - radius, 2)
    centres = np.arange(SIDE) + 0.5
    x, y = (centres[None] - left) / radius, (centres[:, None] - top) / radius
    if kind == "circle":
        return x**2 + y**2 <= 1
    if kind == "square":
        return (abs(x) <= 1) & (abs(y) <= 1)
    return (abs(x) <= (y + 1) / 2) & (y <= 1)


def _colours(count: int, rng: np.random.Generator) -> np.ndarray:
    colours: list[np.ndarray] = []
    while len(colours) < count:
        colour = rng.uniform(0, 255, 3)
        if all(np.linalg.norm(colour - other) >= _LEAST_CONTRAST for other in colours):
            colours.append(colour)
    return np.array(colours)
