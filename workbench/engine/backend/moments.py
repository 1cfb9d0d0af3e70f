"""Sums over an array's values, a block at a time, so that they take little memory.

NumPy reads the memory in place, in float64. Only a GPU is quicker, and only for a large array.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.engine.backend.trees import host_view

_HOST_BLOCK, _GPU_BLOCK, _LEAST_FOR_GPU = 2**15, 2**22, 2**18
_ROW = 1024  # MLX adds in float32, so NumPy adds the sums of short rows.
_SAMPLED = 2048
_GOLDEN = (np.arange(_SAMPLED) * (math.sqrt(5) - 1) / 2) % 1  # It falls in step with no axis.


@dataclass(slots=True)
class Moments:
    """What is known of some values.

    Attributes:
        spread: The sum of their squared distances from the mean.
        sample: Up to a few thousand of them, evenly spread.
    """

    count: int
    mean: float
    spread: float
    zeros: float
    low: float
    high: float
    sample: np.ndarray

    @property
    def std(self) -> float:
        return math.sqrt(self.spread / self.count)

    @property
    def rms(self) -> float:
        return math.hypot(self.mean, self.std)

    def __add__(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        own = _SAMPLED * self.count // count
        return Moments(
            count,
            (self.mean * self.count + other.mean * other.count) / count,
            self.spread + other.spread + gap * gap * self.count * other.count / count,
            self.zeros + other.zeros,
            min(self.low, other.low),
            max(self.high, other.high),
            np.concatenate([self.sample[:own], other.sample[: _SAMPLED - own]]),
        )


@np.errstate(all="ignore")
def moments_of(array: mx.array) -> Moments:
    """Those of a real array that is not empty. The default device does the large sums."""
    parts = []
    for (block,) in _blocks(array):
        mean, ends = _sum(block) / block.size, (block.min().item(), block.max().item())
        sums = _sum_of_squares(block - mean), _sum(block == 0)
        parts.append(Moments(block.size, mean, *sums, *ends, _GOLDEN[:0]))
    moments = sum(parts[1:], parts[0])
    positions = (_GOLDEN * array.size).astype(int) if array.size > _SAMPLED else slice(None)
    moments.sample = _floats(host_view(array).flat[positions], array.dtype)
    return moments


@np.errstate(all="ignore")
def squared_norm(array: mx.array, origin: mx.array | None = None) -> float:
    """Of `array`, or of its difference from an `origin` of the same shape."""
    if array.dtype == mx.complex64:
        array = array if origin is None else array - origin
        return squared_norm(array.real) + squared_norm(array.imag)
    if origin is None:
        return sum(_sum_of_squares(block) for (block,) in _blocks(array))
    return sum(_sum_of_squares(block - start) for block, start in _blocks(array, origin))


@np.errstate(all="ignore")
def has_related_rows(matrix: mx.array) -> bool:
    """Whether its rows are more alike than chance makes them, as they are after training."""
    if len(matrix) < 2 or matrix.dtype == mx.complex64:
        return False
    rows = host_view(matrix)[:32]
    rows = _floats(rows.reshape(len(rows), -1)[:, :: rows[0].size // 512 + 1], matrix.dtype)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    cosines = np.einsum("ik,jk", rows, rows)[np.triu_indices(len(rows), 1)]
    # For random rows, each of these is about a chi-square with a mean of 1 and a variance of 2.
    squares = rows.shape[1] * np.nan_to_num(cosines) ** 2
    return bool(squares.mean() > 1 + 4 * math.sqrt(2 / len(squares)))


def _blocks(*arrays: mx.array) -> Iterator[list[Any]]:
    size, has_float64 = arrays[0].size, any(array.dtype == mx.float64 for array in arrays)
    if size >= _LEAST_FOR_GPU and not has_float64 and mx.default_device() == mx.gpu:
        flat, end = [array.reshape(-1) for array in arrays], size - size % _ROW
        # A block's squares take memory, so it is a small part of the array.
        block = min(max(size // 16 // _ROW * _ROW, _LEAST_FOR_GPU), _GPU_BLOCK)
        for start in range(0, end, block):
            part = slice(start, min(start + block, end))
            yield [array[part].astype(mx.float32).reshape(-1, _ROW) for array in flat]
        arrays, size = tuple(array[end:] for array in flat), size - end
    views = list(map(host_view, arrays)) if size else []
    if size > _HOST_BLOCK:
        for blocks in np.nditer(views, ["external_loop", "buffered"], buffersize=_HOST_BLOCK):
            pairs = zip(blocks if arrays[1:] else [blocks], arrays, strict=True)
            yield [_floats(block, array.dtype) for block, array in pairs]
    elif size:
        yield [_floats(v.ravel(), array.dtype) for v, array in zip(views, arrays, strict=True)]


def _floats(values: Any, dtype: mx.Dtype) -> np.ndarray:
    if dtype == mx.bfloat16:
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float64)


def _sum(block: Any) -> float:
    if isinstance(block, mx.array):
        return float(np.array(block.sum(axis=1)).sum(dtype=np.float64))
    return float(np.count_nonzero(block) if block.dtype == bool else block.sum())


def _sum_of_squares(block: Any) -> float:
    # `np.dot` would wake the BLAS's threads, which then spin beside the step.
    is_mlxs = isinstance(block, mx.array)
    return _sum(block.square()) if is_mlxs else float(np.einsum("i,i", block, block))
