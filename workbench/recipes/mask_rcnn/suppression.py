"""Greedy non-maximum suppression with fixed shapes, so that it compiles and stays on its device."""

import mlx.core as mx

from workbench.recipes.mask_rcnn.boxes import iou, pick


def highest(scores: mx.array, count: int) -> mx.array:
    """The indices of each row's highest scores, best first.

    A partition would be cheaper, but its order is the device's choice, and a sort's is not.
    """
    return mx.argsort(-scores, axis=-1)[:, :count].astype(mx.int32)


def suppress(
    boxes: mx.array,
    usable: mx.array,
    threshold: float,
    count: int,
    groups: mx.array | None = None,
) -> tuple[mx.array, mx.array]:
    """Keep the best box, drop those that overlap it, and repeat `count` times.

    Args:
        boxes: (images, N, 4), best first.
        usable: (images, N), false for boxes to leave out.
        threshold: A box is dropped if its IoU with a kept one is above this.
        count: How many to keep.
        groups: (images, N). A box drops only those of its own group.

    Returns:
        The kept boxes' indices, (images, count), and whether each is real or padding.
    """
    images, size = usable.shape
    clashes = iou(boxes, boxes) > threshold
    if groups is not None:
        clashes = clashes & (groups[:, :, None] == groups[:, None, :])
    spared = ~(clashes | mx.eye(size, dtype=mx.bool_))
    # One more box, last in rank and never dropped, is what remains to pick when the rest are gone.
    spared = mx.pad(spared, [(0, 0), (0, 1), (0, 1)], constant_values=True)
    rank = mx.pad(usable, [(0, 0), (0, 1)], constant_values=True) * mx.arange(size + 1, 0, -1)
    image, kept = mx.arange(images), []
    for _ in range(count):
        kept.append(mx.argmax(rank, axis=1))
        rank = rank * spared[image, kept[-1]]
    indices = mx.stack(kept, 1).astype(mx.int32)
    return mx.minimum(indices, size - 1), indices < size


def kept_rows(values: mx.array, indices: mx.array, real: mx.array) -> mx.array:
    """The rows that `suppress` kept, with zeros for its padding."""
    rows = pick(values, indices)
    return mx.where(real.reshape(real.shape + (1,) * (rows.ndim - 2)), rows, 0)
