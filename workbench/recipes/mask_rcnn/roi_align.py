"""ROIAlign: a fixed grid of bilinear samples from each region. Its gradient is a scatter."""

from itertools import accumulate, product

import mlx.core as mx
import mlx.nn as nn

from workbench.recipes.mask_rcnn.boxes import area
from workbench.recipes.mask_rcnn.config import Config


class ROIAlign(nn.Module):
    """Crops each box from the level that suits its size, to (images, boxes, bins, bins, channels).

    All levels of all images form one table, so a box's level only changes the rows that it reads.
    Splitting the boxes by level would give shapes that depend on the data, some of them empty.
    """

    def __init__(self, config: Config, bins: int):
        super().__init__()
        self.config, self.bins = config, bins

    def __call__(self, levels: list[mx.array], boxes: mx.array) -> mx.array:
        table = mx.concatenate([x.flatten(1, 2) for x in levels], 1)
        starts = [0, *accumulate(x.shape[1] * x.shape[2] for x in levels[:-1])]
        level = assign_levels(boxes, self.config.roi_size, len(levels))
        return crop(
            table.flatten(0, 1),
            mx.arange(len(table))[:, None] * table.shape[1] + mx.array(starts)[level],
            mx.array([x.shape[1:3] for x in levels])[level],
            boxes / mx.array(self.config.strides)[level][..., None],
            self.bins,
            self.config.bin_samples,
        )


def assign_levels(boxes: mx.array, roi_size: int, levels: int) -> mx.array:
    """floor(log2(side / roi_size)) within the pyramid, by comparisons, which no device rounds."""
    limits = mx.array([float(roi_size << level) ** 2 for level in range(1, levels)])
    return (area(boxes)[..., None] >= limits).sum(-1)


def crop(
    table: mx.array, starts: mx.array, shapes: mx.array, boxes: mx.array, bins: int, samples: int
) -> mx.array:
    """Average `samples` x `samples` bilinear samples in each of a box's `bins` x `bins` bins.

    A feature lies at the centre of its cell, and a sample beyond the edge takes the edge's value.

    Args:
        table: (rows, channels): maps, each flattened row by row, end to end.
        starts: (...), the row of the table at which each box's map starts.
        shapes: (..., 2), the height and width of each box's map.
        boxes: (..., 4), in cells of that map.
        bins: The side of the result.
        samples: Points along each side of a bin.
    """
    height, width = shapes[..., :1], shapes[..., 1:]
    rows = _neighbours(boxes[..., 1:2], boxes[..., 3:4], height, bins * samples)
    columns = _neighbours(boxes[..., 0:1], boxes[..., 2:3], width, bins * samples)
    indices, weights = [], []
    for (row, row_weight), (column, column_weight) in product(rows, columns):
        indices.append((starts[..., None] + row * width)[..., :, None] + column[..., None, :])
        weights.append(row_weight[..., :, None] * column_weight[..., None, :])
    corners = mx.take(table, mx.stack(indices), axis=0)
    points = (corners * mx.stack(weights)[..., None].astype(table.dtype)).sum(0)
    if samples == 1:
        return points
    return points.reshape(*starts.shape, bins, samples, bins, samples, -1).mean((-4, -2))


def _neighbours(
    start: mx.array, end: mx.array, size: mx.array, count: int
) -> list[tuple[mx.array, mx.array]]:
    """The cells before and after each of `count` evenly spaced points, and their weights."""
    at = mx.clip(start + (end - start) * (mx.arange(count) + 0.5) / count - 0.5, 0, size - 1)
    before = mx.floor(at)
    # Clipped as an integer too: MLX checks no index, and a diverged model's boxes are NaN.
    index = mx.clip(before.astype(mx.int32), 0, size - 1)
    return [(index, 1 - (at - before)), (mx.minimum(index + 1, size - 1), at - before)]
