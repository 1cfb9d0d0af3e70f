"""A convolution and both its gradients as matrix products, with bounded scratch memory.

Unfolding every window would copy the input once per tap. Here only the axes after the first
spatial one are unfolded, and that first axis (the rows) is moved outermost. Each row of the kernel
then sees one contiguous slab of the copy, so the result is a short sum of BLAS products.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from workbench.engine.kernels.base import after

# The unfolded copy is made this much at a time, or one sample at a time if a sample is larger.
SCRATCH_BYTES = 4 << 20


class Axis(NamedTuple):
    """Output `o` of `outputs` reads, for each tap, the input at `o * stride + offsets[tap]`."""

    inputs: int
    outputs: int
    stride: int
    offsets: tuple[int, ...]

    def positions(self) -> np.ndarray:
        """Those input positions, by output and tap. Any outside the input stand for zeros."""
        return np.arange(self.outputs)[:, None] * self.stride + self.offsets


Geometry = tuple[Axis, ...]

# Under this extra axis the whole kernel is one row, and moving the rows outermost is free.
_ONE_ROW = Axis(1, 1, 1, (0,))


def is_thin(channels: int, axes: Geometry) -> bool:
    """Whether a row of the kernel has so few terms that BLAS would mostly wait for memory."""
    return channels * math.prod(len(axis.offsets) for axis in axes[1:]) < 32


def correlate(x: mx.array, weight: mx.array, axes: Geometry) -> mx.array:
    """The convolution of `x` (batch, ..., in) with `weight` (out, ..., in)."""
    rows = len(_sliced(x, axes)[0].offsets)
    by_row = mx.contiguous(weight.reshape(len(weight), rows, -1).swapaxes(0, 1))
    return _sum_of_products(x, by_row.swapaxes(1, 2), axes)


def weight_gradient(x: mx.array, cotangent: mx.array, axes: Geometry) -> mx.array:
    """The gradient of `correlate` for its weight."""
    sliced, filters = _sliced(x, axes), cotangent.shape[-1]
    by_row = cotangent.reshape(len(x), sliced[0].outputs, -1)
    totals: list[mx.array] = []
    for part in _parts(x, sliced):
        earlier = totals or [cotangent]
        slabs = _slabs(after(x[part], *earlier), sliced)
        flat = after(by_row[part], *earlier).swapaxes(0, 1).reshape(-1, filters).T
        if totals:
            totals = [mx.addmm(t, flat, slab) for t, slab in zip(totals, slabs, strict=True)]
        else:
            totals = [flat @ slab for slab in slabs]
    return mx.stack(totals, axis=1).reshape(filters, *(len(axis.offsets) for axis in axes), -1)


def input_gradient(cotangent: mx.array, weight: mx.array, axes: Geometry) -> mx.array:
    """The gradient of `correlate` for its input, which is also the transposed convolution.

    Inputs a stride apart meet the same few taps. Each such phase is a convolution of its own, so
    no time goes into multiplying by the zeros between a strided convolution's outputs.
    """
    channels = weight.shape[-1]
    shape = (len(cotangent), *(axis.inputs for axis in axes), channels)
    result = mx.zeros(shape, weight.dtype)
    for phase in itertools.product(*(_phases(axis) for axis in axes)):
        places, taps, geometry = zip(*phase, strict=True)
        kernel = mx.moveaxis(weight, 0, -2)[taps]
        by_row = kernel.reshape(len(_sliced(cotangent, geometry)[0].offsets), -1, channels)
        piece = _sum_of_products(cotangent, mx.contiguous(by_row), geometry)
        if piece.shape == shape:
            return piece
        result[(slice(None), *places)] = piece
    return result


def _sum_of_products(x: mx.array, kernel: mx.array, axes: Geometry) -> mx.array:
    """The convolution of `x` with a `kernel` of shape (row, taps and channels, filter)."""
    sliced, pieces = _sliced(x, axes), []
    kernel_rows, previous = [kernel[row] for row in range(len(kernel))], kernel
    for part in _parts(x, sliced):
        # Left to itself, MLX would unfold every part before it used any.
        slabs = _slabs(after(x[part], previous), sliced)
        total = slabs[0] @ kernel_rows[0]
        for slab, kernel_row in zip(slabs[1:], kernel_rows[1:], strict=True):
            total = mx.addmm(total, slab, kernel_row)
        pieces.append(total.reshape(sliced[0].outputs, len(x[part]), -1).swapaxes(0, 1))
        previous = total
    return mx.contiguous(mx.concatenate(pieces)).reshape(
        len(x), *(axis.outputs for axis in axes), -1
    )


def _sliced(x: mx.array, axes: Geometry) -> Geometry:
    """The axes, led by the one that is cut into slabs instead of being unfolded."""
    whole = len(axes[0].offsets) == 1 or is_thin(x.shape[-1], axes)
    return (_ONE_ROW, *axes) if whole else axes


def _phases(axis: Axis) -> Iterator[tuple[slice, slice, Axis]]:
    """For each phase: its inputs, the taps that meet them, and its own convolution."""
    for first in range(min(axis.stride, axis.inputs)):
        taps = [t for t, offset in enumerate(axis.offsets) if (first - offset) % axis.stride == 0]
        if taps:
            offsets = tuple((first - axis.offsets[tap]) // axis.stride for tap in taps)
            count = len(range(first, axis.inputs, axis.stride))
            evenly = slice(taps[0], taps[-1] + 1, taps[1] - taps[0] if taps[1:] else 1)
            yield slice(first, None, axis.stride), evenly, Axis(axis.outputs, count, 1, offsets)


def _parts(x: mx.array, axes: Geometry) -> list[slice]:
    """Nearly equal parts of the batch, each of which unfolds within the scratch limit."""
    sample_bytes = _sources(axes, 1)[0].size * x.shape[-1] * x.itemsize
    count = math.ceil(len(x) / max(1, SCRATCH_BYTES // sample_bytes))
    size = math.ceil(len(x) / count)
    return [slice(start, start + size) for start in range(0, len(x), size)]


def _slabs(x: mx.array, axes: Geometry) -> list[mx.array]:
    """For each kernel row, a matrix of (row, sample, other positions) by (taps, channels)."""
    sources, starts, padded = _sources(axes, len(x))
    pixels = x.reshape(-1, x.shape[-1])
    if padded:
        pixels = mx.concatenate([pixels, mx.zeros((1, x.shape[-1]), x.dtype)])
    unfolded = mx.take(pixels, sources, axis=0).reshape(*sources.shape[:2], -1)
    return [unfolded[start : start + axes[0].outputs].flatten(0, 1) for start in starts]


@functools.lru_cache(maxsize=64)
def _sources(axes: Geometry, samples: int) -> tuple[mx.array, list[int], bool]:
    """The pixels of the unfolded copy, where each slab starts, and whether any is padding."""
    first, *others = axes
    # Sorted by phase, the rows that one tap reads are neighbours whatever the stride.
    rows = sorted(set(first.positions().flat), key=lambda row: (row % first.stride, row))
    index = np.array(rows)[:, None, None]
    inside = np.broadcast_to((index >= 0) & (index < first.inputs), (len(rows), samples, 1))
    index = index + first.inputs * np.arange(samples)[:, None]
    for axis in others:
        at = axis.positions()[:, None, :]
        index = index[:, :, None, :, None] * axis.inputs + at
        inside = inside[:, :, None, :, None] & (at >= 0) & (at < axis.inputs)
        shape = (len(rows), index.shape[1] * axis.outputs, -1)
        index, inside = index.reshape(shape), inside.reshape(shape)
    zeros = samples * math.prod(axis.inputs for axis in axes)
    sources = mx.array(np.where(inside, index, zeros).astype(np.uint32))
    return sources, [rows.index(offset) for offset in first.offsets], not inside.all()
