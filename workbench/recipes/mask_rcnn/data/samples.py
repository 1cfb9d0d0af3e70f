"""Annotated images, whatever their source."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask as run_lengths


@dataclass(frozen=True)
class Instance:
    """One object, or one crowd of them.

    Attributes:
        label: Its class, counted from 1.
        box: Left, top, right and bottom, in the image's own pixels.
        runs: Its mask over the whole image, in COCO's compressed run lengths.
        crowd: Whether it is many objects, which are neither learned nor counted as mistakes.
    """

    label: int
    box: tuple[float, ...]
    runs: dict[str, Any]
    crowd: bool = False

    def mask(self) -> np.ndarray:
        """Zeros and ones, shaped (height, width)."""
        return run_lengths.decode(self.runs)


@dataclass(frozen=True)
class Sample:
    """An image and its objects. `pixels()` reads it as (height, width, 3) bytes."""

    height: int
    width: int
    pixels: Callable[[], np.ndarray]
    instances: list[Instance]


@dataclass(frozen=True)
class Dataset:
    """Samples to train on and samples held out. The class with label `n` is `classes[n - 1]`."""

    name: str
    classes: list[str]
    train: list[Sample]
    held_out: list[Sample]


def compress(mask: np.ndarray) -> dict[str, Any]:
    """A boolean mask as COCO's run lengths."""
    return run_lengths.encode(np.asfortranarray(mask, np.uint8))


def bounds(runs: dict[str, Any]) -> tuple[float, ...]:
    """The smallest box around a compressed mask."""
    left, top, width, height = run_lengths.toBbox(runs).tolist()
    return left, top, left + width, top + height
