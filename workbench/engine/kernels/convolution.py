"""Which convolutions the tuned kernel takes, and how they are differentiated."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from workbench.engine.backend.trees import HALF_TYPES
from workbench.engine.kernels import unfolding
from workbench.engine.kernels.base import Kernel, custom
from workbench.engine.kernels.unfolding import Axis, Geometry

# Each group, and each row of the kernel, is a product of its own.
_MOST_GROUPS, _MOST_ROWS = 8, 64
# MLX unfolds a dense, undilated convolution itself, which is as fast until the copy leaves the
# cache. For any other it loops over pixels, forward or backward, and loses from a small size on.
_WORTHWHILE_UNFOLDED, _WORTHWHILE_MULTIPLICATIONS = 2_000_000, 500_000
_WORTHWHILE_FILTERS = 8
# An input with this few channels is probably an image, which seldom needs a gradient.
_FEW_CHANNELS = 4


def plain(
    x: mx.array,
    weight: mx.array,
    /,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Kernel | None:
    """For `conv1d`, `conv2d` and `conv3d`."""
    return general(x, weight, stride, padding, dilation, groups=groups)


def general(
    x: mx.array,
    weight: mx.array,
    /,
    stride: Any = 1,
    padding: Any = 0,
    kernel_dilation: Any = 1,
    input_dilation: Any = 1,
    groups: int = 1,
    flip: bool = False,
) -> Kernel | None:
    """For `conv_general`."""
    uneven = isinstance(padding, Sequence) and any(isinstance(p, Sequence) for p in padding)
    before, after = padding if uneven else (padding, padding)
    settings = _per_axis(x, weight, stride, before, after, kernel_dilation, input_dilation)
    if not _accepts(x, weight, groups) or any(spread != 1 for *_, spread in settings):
        return None
    axes = []
    for size, taps, step, low, high, gap, _ in settings:
        offsets = tuple(tap * gap - low for tap in range(taps))
        outputs = (size + high - offsets[-1] - 1) // step + 1
        axes.append(Axis(size, outputs, step, offsets[::-1] if flip else offsets))
    return _kernel(lambda x, weight: _convolve(x, weight, tuple(axes)), x, weight, groups, axes)


def transposed(
    x: mx.array,
    weight: mx.array,
    /,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    output_padding: Any = 0,
    groups: int = 1,
) -> Kernel | None:
    """For `conv_transpose1d`, `2d` and `3d`: the input gradient of the convolution they undo."""
    if not _accepts(x, weight, groups):
        return None
    axes = []
    for size, taps, step, low, gap, extra in _per_axis(
        x, weight, stride, padding, dilation, output_padding
    ):
        if not 0 <= low <= (taps - 1) * gap or extra < 0:
            return None  # MLX crops the input then, by a rule of its own.
        offsets = tuple(tap * gap - low for tap in range(taps))
        axes.append(Axis((size - 1) * step + offsets[-1] - low + extra + 1, size, step, offsets))

    def spread(x: mx.array, weight: mx.array) -> mx.array:
        return _input_gradient(x, weight.swapaxes(0, -1), tuple(axes))

    return _kernel(spread, x, weight, groups, axes)


def _accepts(x: mx.array, weight: mx.array, groups: int) -> bool:
    real = (mx.float32, mx.float64, *HALF_TYPES)
    if groups > _MOST_GROUPS or weight.shape[1] > _MOST_ROWS:
        return False
    return all(a.size and a.dtype in real for a in (x, weight))


def _per_axis(x: mx.array, weight: mx.array, *settings: Any) -> list[tuple[int, ...]]:
    """For each spatial axis: its size, its number of taps, and its value of each setting."""
    lists = [list(value) if isinstance(value, Sequence) else [value] for value in settings]
    lists = [values * (x.ndim - 2) if len(values) == 1 else values for values in lists]
    return list(zip(x.shape[1:-1], weight.shape[1:-1], *lists, strict=True))


def _kernel(
    one_group: Callable[..., mx.array], x: mx.array, weight: mx.array, groups: int, axes: list[Axis]
) -> Kernel | None:
    if any(min(axis.inputs, axis.outputs) < 1 for axis in axes):
        return None

    def run(x: mx.array, weight: mx.array, /, *_: Any, **__: Any) -> mx.array:
        dtype = mx.result_type(x, weight)
        x, weight = (a.astype(mx.float32 if dtype in HALF_TYPES else dtype) for a in (x, weight))
        if groups == 1:
            return one_group(x, weight).astype(dtype)
        pieces = map(one_group, mx.split(x, groups, axis=-1), mx.split(weight, groups))
        return mx.concatenate(list(pieces), axis=-1).astype(dtype)

    multiplications = len(x) * weight.size * math.prod(axis.outputs for axis in axes)
    spacing = [abs(a.offsets[1] - a.offsets[0]) for a in axes if a.offsets[1:]]
    if max(groups, *spacing, *(axis.stride for axis in axes)) > 1:
        depthwise = groups > 1 and weight.shape[-1] == 1
        worthwhile = multiplications >= _WORTHWHILE_MULTIPLICATIONS and not depthwise
    else:
        # The input's gradient unfolds the output, where the other two unfold the input.
        filters, channels = len(weight), weight.shape[-1]
        unfolded = multiplications // (
            filters if channels <= _FEW_CHANNELS else min(filters, channels)
        )
        worthwhile = unfolded >= _WORTHWHILE_UNFOLDED and filters >= _WORTHWHILE_FILTERS
    return Kernel("unfolded convolution", run, worthwhile)


def _convolve(x: mx.array, weight: mx.array, axes: Geometry) -> mx.array:
    if all(a.offsets == tuple(range(a.stride)) and a.inputs == a.outputs * a.stride for a in axes):
        return _tiled(x, weight, axes)
    channels, has_rows = x.shape[-1], len(axes) > 1 and len(axes[0].offsets) > 1
    if has_rows and channels <= _FEW_CHANNELS and unfolding.is_thin(channels, axes):
        return _rows_as_channels(x, weight, axes)
    return _correlate(x, weight, axes)


def _tiled(x: mx.array, weight: mx.array, axes: Geometry) -> mx.array:
    """Windows that tile the input, as in a patch embedding or a 1x1 kernel, are one product."""
    tiles = x.reshape(len(x), *(size for a in axes for size in (a.outputs, a.stride)), -1)
    last = tiles.ndim - 1
    tiles = tiles.transpose(0, *range(1, last, 2), *range(2, last, 2), last)
    return tiles.flatten(len(axes) + 1) @ weight.flatten(1).T


def _rows_as_channels(x: mx.array, weight: mx.array, axes: Geometry) -> mx.array:
    """Pixels of a few channels are slow to copy one by one, so stack the kernel's rows in them."""
    rows = axes[0]
    last = (rows.outputs - 1) * rows.stride
    before, after = max(0, -min(rows.offsets)), max(0, last + max(rows.offsets) + 1 - rows.inputs)
    if before or after:
        x = mx.pad(x, [(0, 0), (before, after)] + [(0, 0)] * len(axes))
    starts = [before + offset for offset in rows.offsets]
    x = mx.concatenate([x[:, start : start + last + 1 : rows.stride] for start in starts], -1)
    weight = mx.moveaxis(weight, 1, -2).flatten(-2)[:, None]
    return _correlate(x, weight, (Axis(rows.outputs, rows.outputs, 1, (0,)), *axes[1:]))


# The gradients of each of these three are the other two, so every order of derivative is tuned.


def _correlate(x: mx.array, weight: mx.array, axes: Geometry) -> mx.array:
    return custom(
        lambda x, weight: unfolding.correlate(x, weight, axes),
        lambda x, weight, g, _: (_input_gradient(g, weight, axes), _weight_gradient(x, g, axes)),
    )(x, weight)


def _input_gradient(g: mx.array, weight: mx.array, axes: Geometry) -> mx.array:
    return custom(
        lambda g, weight: unfolding.input_gradient(g, weight, axes),
        lambda g, weight, x, _: (_correlate(x, weight, axes), _weight_gradient(x, g, axes)),
    )(g, weight)


def _weight_gradient(x: mx.array, g: mx.array, axes: Geometry) -> mx.array:
    return custom(
        lambda x, g: unfolding.weight_gradient(x, g, axes),
        lambda x, g, weight, _: (_input_gradient(g, weight, axes), _correlate(x, weight, axes)),
    )(x, g)
