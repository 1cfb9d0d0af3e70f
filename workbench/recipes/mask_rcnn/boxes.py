"""Boxes as (left, top, right, bottom) on the last axis, in pixels from the image's corner."""

import math

import mlx.core as mx

# Keeps the division and the logarithm finite for a box with no area.
_TINY = 1e-3
# An untrained head may ask for any growth, and its exponential would overflow.
_MOST_GROWTH = math.log(64)


def area(boxes: mx.array) -> mx.array:
    """Zero for a box that is empty or inside out."""
    return mx.maximum(boxes[..., 2:] - boxes[..., :2], 0).prod(-1)


def intersection(rows: mx.array, columns: mx.array) -> mx.array:
    """The area shared by each pair, from (..., N, 4) and (..., M, 4) to (..., N, M)."""

    def shared(axis: int) -> mx.array:
        start = mx.maximum(rows[..., :, None, axis], columns[..., None, :, axis])
        end = mx.minimum(rows[..., :, None, axis + 2], columns[..., None, :, axis + 2])
        return mx.maximum(end - start, 0)

    return shared(0) * shared(1)


def iou(rows: mx.array, columns: mx.array) -> mx.array:
    """Intersection over union for each pair."""
    shared = intersection(rows, columns)
    union = area(rows)[..., :, None] + area(columns)[..., None, :] - shared
    return shared / mx.maximum(union, _TINY)


def covered(rows: mx.array, columns: mx.array) -> mx.array:
    """The fraction of each column's box that lies in each row's."""
    return intersection(rows, columns) / mx.maximum(area(columns), _TINY)[..., None, :]


def encode(boxes: mx.array, references: mx.array) -> mx.array:
    """The shift of the centre, in sides of the reference, and the logarithm of the growth."""
    (centre, sides), (from_centre, from_sides) = _centred(boxes), _centred(references)
    return mx.concatenate([(centre - from_centre) / from_sides, mx.log(sides / from_sides)], -1)


def decode(deltas: mx.array, references: mx.array) -> mx.array:
    """The inverse of `encode`."""
    centre, sides = _centred(references)
    centre = centre + deltas[..., :2] * sides
    half = sides * mx.exp(mx.minimum(deltas[..., 2:], _MOST_GROWTH)) / 2
    return mx.concatenate([centre - half, centre + half], -1)


def relative(boxes: mx.array, frames: mx.array) -> mx.array:
    """Each box in coordinates that run from 0 to 1 across its frame."""
    _, sides = _centred(frames)
    return (boxes - mx.tile(frames[..., :2], 2)) / mx.tile(sides, 2)


def mirrored(boxes: mx.array, width: int) -> mx.array:
    """Where each box is in the mirror image."""
    left, top, right, bottom = mx.split(boxes, 4, -1)
    return mx.concatenate([width - right, top, width - left, bottom], -1)


def pick(values: mx.array, indices: mx.array) -> mx.array:
    """Each image's own rows, from (images, N, ...) and (images, K) to (images, K, ...)."""
    return values[mx.arange(len(values))[:, None], indices]


def _centred(boxes: mx.array) -> tuple[mx.array, mx.array]:
    start, end = boxes[..., :2], boxes[..., 2:]
    return (start + end) / 2, mx.maximum(end - start, _TINY)
