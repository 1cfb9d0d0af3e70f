"""One COCO annotation as an `Instance`.

pycocotools trusts what it is given: it reads four coordinates as a box, and fills a mask from
run lengths that do not cover it. So each form is checked here before it sees one.
"""

import reprlib
from typing import Any

import numpy as np
from pycocotools import mask as run_lengths

from workbench.recipes.mask_rcnn.data.samples import Instance, bounds

# Drawing a polygon takes memory in proportion to its perimeter, even outside the image.
_FARTHEST = 10  # In sides of the image.


class Broken(ValueError):
    """What is wrong with an entry, as the end of a sentence that names it."""


def read_instance(entry: dict[str, Any], label: int, height: int, width: int) -> Instance | None:
    """The annotated object, clipped to its image, or `None` if it has no area."""
    box = _box(entry["bbox"], height, width) if entry.get("bbox") not in (None, []) else None
    crowd = entry.get("iscrowd") or 0
    if crowd not in (0, 1, "0", "1"):
        raise Broken(f"has iscrowd {reprlib.repr(crowd)}, which must be 0 or 1")
    segmentation = entry.get("segmentation")
    if not segmentation:
        if box and _is_empty(box):
            return None
        raise Broken("has no segmentation, and Mask R-CNN needs a polygon or a run-length mask")
    read = _runs if isinstance(segmentation, dict) else polygon_runs
    runs = read(segmentation, height, width)
    if runs is None or not run_lengths.area(runs):
        return None
    tight = bounds(runs)
    if box is None or _is_empty(box):
        box = tight
    elif not _agree(box, tight) or _is_corners(entry["bbox"], box, tight):
        raise Broken(
            f"has the bbox {entry['bbox']}, which must be the left, top, width and height of its "
            f"mask in pixels, about {run_lengths.toBbox(runs).tolist()}"
        )
    return Instance(label, box, runs, bool(int(crowd)))


def _box(value: Any, height: int, width: int) -> tuple[float, ...]:
    numbers = finite_numbers(value, "bbox")
    if len(numbers) != 4 or (numbers[2:] < 0).any():
        raise Broken(
            f"has the bbox {reprlib.repr(value)}, which must be [left, top, width, height]"
        )
    corners = np.concatenate([numbers[:2], numbers[:2] + numbers[2:]])
    return tuple(corners.clip(0, [width, height] * 2).tolist())


def _is_empty(box: tuple[float, ...]) -> bool:
    return box[2] <= box[0] or box[3] <= box[1]


def _agree(box: tuple[float, ...], tight: tuple[float, ...]) -> bool:
    """Whether a box touches its mask's bounding box. A box drawn by itself may be much larger."""
    return all(box[axis] <= tight[axis + 2] and tight[axis] <= box[axis + 2] for axis in (0, 1))


def _is_corners(value: Any, box: tuple[float, ...], tight: tuple[float, ...]) -> bool:
    """Whether a bbox fits its mask only as left, top, right and bottom, a common slip."""
    as_corners, as_sides = (abs(np.array(b, float) - tight).max() for b in (value, box))
    return bool(as_corners <= 1 and as_sides > 3)


def polygon_runs(value: Any, height: int, width: int) -> dict[str, Any] | None:
    """The union of polygons as run lengths, or `None` if they are only points and lines."""
    if not isinstance(value, list):
        raise Broken(f"has the segmentation {reprlib.repr(value)}, not polygons or run lengths")
    polygons = []
    for part in value if isinstance(value[0], list) else [value]:
        points = finite_numbers(part, "polygon")
        if len(points) % 2:
            raise Broken(f"has a polygon of {len(points)} numbers, which must be pairs of x and y")
        if (abs(points) > _FARTHEST * max(height, width)).any():
            raise Broken(
                f"has a polygon that reaches {abs(points).max():g}, far outside its image of "
                f"{width} x {height} pixels"
            )
        if len(points) >= 6:  # Real data sets hold stray points and lines.
            polygons.append(points.tolist())
    return run_lengths.merge(run_lengths.frPyObjects(polygons, height, width)) if polygons else None


def _runs(value: dict[str, Any], height: int, width: int) -> dict[str, Any]:
    if finite_numbers(value.get("size"), "mask size").tolist() != [height, width]:
        raise Broken(
            f"has a mask of size {reprlib.repr(value.get('size'))}, which must be its image's "
            f"height and width, {[height, width]}"
        )
    counts = value.get("counts")
    lengths = finite_numbers(
        _decompressed(counts) if isinstance(counts, str) else counts, "run lengths"
    )
    if (lengths < 0).any() or (lengths % 1).any() or lengths.sum() != height * width:
        raise Broken(
            f"has run lengths that add up to {lengths.sum():.10g}, which must be whole numbers "
            f"that cover the image's {height * width} pixels"
        )
    plain = {"size": [height, width], "counts": lengths.astype(int).tolist()}
    return run_lengths.frPyObjects(plain, height, width)


def _decompressed(text: str) -> list[int]:
    """Decode COCO's compressed run lengths.

    Each character holds five bits. From the fourth number on, each is stored as its difference
    from the number two places before.
    """
    lengths: list[int] = []
    number = shift = 0
    for character in text:
        code = ord(character) - ord("0")
        if not 0 <= code < 64 or shift > 30:
            raise Broken(f"has the counts {reprlib.repr(text)}, which are not COCO's run lengths")
        number, shift = number | (code & 31) << shift, shift + 5
        if not code & 32:  # The number's last character, whose top bit is its sign.
            number -= (1 << shift) if code & 16 else 0
            lengths.append(number + (lengths[-2] if len(lengths) > 2 else 0))
            number = shift = 0
    return lengths


def finite_numbers(value: Any, what: str) -> np.ndarray:
    """A flat list of numbers. `what` names it in the message."""
    try:
        numbers = np.array(value, float)
    except (TypeError, ValueError, OverflowError):
        numbers = np.array(np.nan)
    if numbers.ndim != 1 or not np.isfinite(numbers).all():
        raise Broken(f"has the {what} {reprlib.repr(value)}, which must be a list of numbers")
    return numbers
