"""tanh, erf, exp and sigmoid from plain arithmetic.

MLX's Linux build calls the C library once or more for every element of these. Arithmetic is
fused by `mx.compile` into loops that the compiler vectorises. The results are within a few
roundings of float32, and each derivative is the exact formula rather than the approximation's.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from workbench.engine.backend.trees import HALF_TYPES
from workbench.engine.kernels.base import Kernel, after, custom

# On fewer elements, building the extra ops makes an uncompiled step slower.
WORTHWHILE = 32_768

# Minimax fits of f(x) / x as a rational function of x * x, with relative errors below 2e-8.
# Both pass 1 where f reaches it in float32 and keep rising, so clipping completes them.
_TANH_SLOPE = 0.0174490228
_TANH_FRACTIONS = (
    (11.8358385, 317.706047),
    (3.09206548, 70.9244538),
    (2.03082383, 22.2858735),
    (2.00001829, 2.46740913),
)
_ERF_TOP = (1.12837915, 0.189667925, 0.0526682308, 0.00373839417, 2.85063432e-4, 2.06646669e-6)
_ERF_BOTTOM = (1.0, 0.501421604, 0.113819416, 0.0149143729, 0.00115738813, 3.82700175e-5)
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(8))
# The high part of ln 2 has few bits, so that its multiples are exact.
_LN2_HIGH = 0.6875
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this to a float32 leaves no bits for a fraction.
_ROUNDER = 1.2e7


def tanh(x: mx.array) -> mx.array:
    """The hyperbolic tangent of a float32 array."""
    return _with_slope(_tanh, lambda _, y: 1 - y * y, x)


def erf(x: mx.array) -> mx.array:
    """The error function of a float32 array."""
    return _with_slope(_erf, lambda x, _: 2 / math.sqrt(math.pi) * exp(-x * x), x)


def exp(x: mx.array) -> mx.array:
    """The exponential of a float32 array."""
    return _with_slope(_exp, lambda _, y: y, x)


def sigmoid(x: mx.array) -> mx.array:
    """The logistic function of a float32 array."""
    return _with_slope(lambda x: 1 / (1 + _exp(-x)), lambda _, y: y * (1 - y), x)


def candidate(function: Callable[[mx.array], mx.array]) -> Callable[[Any], Kernel | None]:
    """Offer `function` for float32, and for half precision through it."""

    def offer(x: Any, /) -> Kernel | None:
        if not isinstance(x, mx.array) or x.dtype not in (mx.float32, *HALF_TYPES):
            return None
        return Kernel(
            f"vectorised {function.__name__}",
            lambda x: function(x.astype(mx.float32)).astype(x.dtype),
            worthwhile=x.size >= WORTHWHILE,
        )

    return offer


def _with_slope(
    function: Callable[[mx.array], mx.array],
    slope: Callable[[mx.array, mx.array], mx.array],
    x: mx.array,
) -> mx.array:
    def again(x: mx.array) -> mx.array:
        return _with_slope(function, slope, x)

    return custom(
        function,
        lambda x, cotangent, y: cotangent * slope(x, y),
        jvp=lambda x, tangent: tangent * slope(x, again(x)),
        vmap=lambda x, axis: (again(x), axis),
    )(x)


def _tanh(x: mx.array) -> mx.array:
    square = x * x
    fractions = (top / (square + shift) for top, shift in _TANH_FRACTIONS)
    return mx.clip(x * sum(fractions, _TANH_SLOPE), -1, 1)


def _erf(x: mx.array) -> mx.array:
    x = after(mx.clip(x, -5, 5))  # Fused with the rest, this clip stops the vectoriser.
    square = x * x
    return mx.clip(x * _polynomial(_ERF_TOP, square) / _polynomial(_ERF_BOTTOM, square), -1, 1)


def _exp(x: mx.array) -> mx.array:
    # exp(x) = 2**n * exp(rest). Past the clip, 2**n is written as the bits of zero or infinity.
    x = mx.clip(x, -88, 89)
    n = (x * math.log2(math.e) + _ROUNDER) - _ROUNDER
    rest = (x - n * _LN2_HIGH) - n * _LN2_LOW
    power = ((n.astype(mx.int32) + 127) << 23).view(mx.float32)
    return power * _polynomial(_EXP_SERIES, rest)


def _polynomial(coefficients: Sequence[Any], x: mx.array) -> Any:
    """Evaluate by Estrin's scheme. Horner's would be deeper than the eleven ops that MLX fuses."""
    if len(coefficients) == 1:
        return coefficients[0]
    pairs = [coefficients[i : i + 2] for i in range(0, len(coefficients), 2)]
    return _polynomial([p[0] + p[1] * x if len(p) == 2 else p[0] for p in pairs], x * x)
