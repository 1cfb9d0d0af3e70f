"""Measures in NumPy how far apart two results are, and decides which device is wrong."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.engine.backend.trees import evaluate
from workbench.engine.devices.device import streams
from workbench.records.check import NAN_ON_BOTH

# Metal flushes denormals to zero, so values below this count as zero.
NEGLIGIBLE = 1e-30
# A prime, so that the noise lines up with no axis of an array.
_NOISE_PERIOD = 65_521


def to_numpy(array: mx.array) -> np.ndarray:
    """The values of `array`, shared with it where NumPy has the type."""
    if array.dtype in (mx.bfloat16, mx.float16):
        array = array.astype(mx.float32, stream=streams.cpu)
    evaluate(array)
    return np.asarray(array) if array.size else np.zeros(array.shape, np.float32)


@functools.cache
def _noise_table() -> np.ndarray:
    # Multiples of 1/128 are exact in every type, so each device and the referee get the same.
    random = np.random.default_rng(0)
    sizes, signs = random.integers(32, 129, _NOISE_PERIOD), random.choice([-1, 1], _NOISE_PERIOD)
    return (sizes * signs / 128).astype(np.float32)


def noise(shape: tuple[int, ...], draw: int = 0) -> np.ndarray:
    """Repeatable values from -1 to 1, none near 0. Fresh draws would cost more than most ops."""
    size, start = math.prod(shape), 997 * draw % (_NOISE_PERIOD // 2)
    table = _noise_table()
    if start + size <= _NOISE_PERIOD:
        return table[start : start + size].reshape(shape)
    return np.resize(np.roll(table, -start), shape)


def shaken(array: mx.array, share: float, draw: int = 0) -> mx.array:
    """`array` with each value perturbed by up to `share` of itself."""
    values = to_numpy(array)
    factor = 1 + share * noise(array.shape, draw).astype(values.dtype)
    with np.errstate(over="ignore"):
        return from_numpy(values * factor, array.dtype)


def from_numpy(values: Any, dtype: mx.Dtype) -> mx.array:
    with mx.stream(streams.cpu):
        return mx.array(np.asarray(values), dtype=dtype)


def largest(values: np.ndarray) -> float:
    """The largest finite magnitude."""
    magnitudes = np.abs(values)
    top = float(magnitudes.max(initial=0))
    return top if math.isfinite(top) else float(magnitudes[np.isfinite(values)].max(initial=0))


def error(value: np.ndarray, truth: np.ndarray, floor: float = 0.0) -> float:
    """The largest difference as a share of the largest true value, or of `floor` if that is more.

    For whole numbers it is the share of values that differ.
    """
    if value.shape != truth.shape:
        return math.inf
    if np.array_equal(value, truth):
        return 0.0
    if truth.dtype.kind not in "fc":
        return float(np.mean(value != truth))
    with np.errstate(invalid="ignore", over="ignore"):
        difference = float(np.abs(value - truth).max())
        if not math.isfinite(difference):
            finite = np.isfinite(value) & np.isfinite(truth)
            if not np.array_equal(value[~finite], truth[~finite], equal_nan=True):
                return math.inf
            difference = float(np.abs(value[finite] - truth[finite]).max(initial=0))
    return difference / max(largest(truth), floor, NEGLIGIBLE)


@dataclass(frozen=True)
class Ruling:
    """The outcome of one comparison.

    Attributes:
        device: The one at fault, if the referee could tell.
        excuse: A status that holds whatever the error is.
    """

    error: float
    tolerance: float
    device: str | None = None
    note: str = ""
    excuse: str = ""

    @property
    def status(self) -> str:
        return self.excuse or ("differs" if self.error > self.tolerance else "agrees")

    @property
    def figures(self) -> tuple[float | None, float | None]:
        """The error and the tolerance, as a row shows them."""
        return (None, None) if self.status == "skipped" else (self.error, self.tolerance)

    def unless_nan(self, both_have_nan: bool) -> "Ruling":
        """NaN on both sides would hide any error, so it is no agreement."""
        is_hollow = both_have_nan and self.status == "agrees"
        return replace(self, excuse="skipped", note=NAN_ON_BOTH) if is_hollow else self


def share_a_nan(first: np.ndarray, second: np.ndarray) -> bool:
    return first.dtype.kind in "fc" and bool(np.isnan(first).any() and np.isnan(second).any())


def rule(
    results: Mapping[str, np.ndarray], truth: np.ndarray | None, tolerance: float, floor: float = 0
) -> Ruling:
    """Judge the "cpu" and "gpu" results against the referee's `truth`."""
    return _rule(results, truth, tolerance, floor).unless_nan(share_a_nan(*results.values()))


def _rule(
    results: Mapping[str, np.ndarray], truth: np.ndarray | None, tolerance: float, floor: float
) -> Ruling:
    apart = error(results["gpu"], results["cpu"], floor)
    if apart <= tolerance:
        return Ruling(apart, tolerance)
    if truth is None:
        return Ruling(apart, tolerance, note="The referee cannot compute this in float64.")
    errors = {device: error(result, truth, floor) for device, result in results.items()}
    better, worse = sorted(errors, key=errors.__getitem__)
    if errors[worse] <= tolerance:
        return Ruling(errors[worse], tolerance)
    if errors[better] <= tolerance or errors[worse] > 4 * errors[better]:
        return Ruling(errors[worse], tolerance, worse)
    return Ruling(apart, tolerance, note="Both devices are far from the result in float64.")
