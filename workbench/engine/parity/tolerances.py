"""How far two correct devices may differ on an op, by its types and the size of its sums."""

import math
from collections.abc import Iterable

import mlx.core as mx

from workbench.engine.backend.calls import Call
from workbench.engine.backend.trees import HALF_TYPES, is_float


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# M5 and CUDA round the float32 operands of these to TF32's 10 bits.
_PRODUCTS = _names(
    "matmul addmm einsum tensordot inner vecdot gather_mm block_masked_mm segmented_mm "
    "quantized_matmul gather_qmm convolve conv1d conv2d conv3d conv_general conv_transpose1d "
    "conv_transpose2d conv_transpose3d fast.scaled_dot_product_attention"
)
# These sum along an axis that their result keeps.
_ALONG_AN_AXIS = _names(
    "softmax cumsum cumprod logcumsumexp hadamard_transform fast.layer_norm fast.rms_norm"
)
_REDUCTIONS = _names(
    "sum mean var std prod trace logsumexp linalg.norm at.add at.subtract fast.cross_entropy"
)
# Where these saturate, their gradient is what rounding leaves of a difference.
_SATURATING = _names(
    "tanh sigmoid erf softmax logsumexp logaddexp fast.cross_entropy "
    "fast.scaled_dot_product_attention"
)
# These round an angle that may be large, or use Metal's fast sine.
_COARSE = _names("fast.rope")
# These round to a whole number, so that a last bit can change a few of their values.
_ROUNDING = ("random.", "quantize")

FLOAT32 = 1e-4
TF32 = 3e-3
# Below 1%, so that an error of that size is caught however long the sum is.
_MOST_IN_FLOAT32 = 4e-3
_MOST_IN_HALF = 0.25
_MOST_TERMS_DROPPED = 4096
_SHARE_OF_WHOLE_NUMBERS = 1e-3


def epsilon(dtypes: Iterable[mx.Dtype]) -> float:
    """The spacing at 1 of the coarsest of these types, and at least float32's."""
    return max(
        float(mx.finfo(t).eps) for t in (mx.float32, *dtypes) if t in (mx.float32, *HALF_TYPES)
    )


def is_half(eps: float) -> bool:
    return eps > 1e-6


def accumulates(op: str) -> bool:
    """Whether `op` adds up many of its inputs, which may cancel."""
    return op in _PRODUCTS or op in _ALONG_AN_AXIS or op in _REDUCTIONS


def saturates(op: str) -> bool:
    return op in _SATURATING


def of_op(call: Call, result: mx.array, outputs: list[mx.array]) -> float:
    """The tolerance for `result`, which is one of the op's `outputs` or an input's gradient."""
    if not mx.issubdtype(result.dtype, mx.inexact):
        return _SHARE_OF_WHOLE_NUMBERS if call.op.startswith(_ROUNDING) else 0.0
    arrays = [*call.inputs, *outputs]
    terms = max(array.size for array in arrays) / max(result.size, 1)
    if call.op in _PRODUCTS or call.op in _ALONG_AN_AXIS or call.op.startswith("fft."):
        terms = max([terms, *(length for array in arrays for length in array.shape)])
    eps = epsilon(array.dtype for array in arrays if is_float(array))
    if is_half(eps):
        if call.op in _PRODUCTS and result.ndim > 1:
            return 8 * eps  # its sums are in float32, unlike those for a bias's gradient
        return min(eps * (4 + math.sqrt(terms)), _MOST_IN_HALF)
    # Rounding errors mostly add like a random walk, but a CPU's running sum also drifts.
    tolerance = FLOAT32 + eps * (8 * math.sqrt(terms) + terms / 8)
    least = TF32 if call.op in _PRODUCTS or call.op in _COARSE else 0.0
    return min(max(tolerance, least), _MOST_IN_FLOAT32)


def rounding_of_a_loss(call: Call, dtype: mx.Dtype) -> float:
    """A small loss is the logarithm of a sum just above 1, which may drop each class's term."""
    classes = max(max(array.shape[-1:], default=1) for array in call.inputs)
    return 4 * epsilon([dtype]) + min(classes / 2, _MOST_TERMS_DROPPED) * epsilon([])


def floor_of(call: Call, result: mx.array, phase: str, tolerance: float) -> float:
    """The size below which `result` is too small to be measured against itself."""
    if call.op == "fast.cross_entropy" or (call.op, phase) == ("logsumexp", "forward"):
        return rounding_of_a_loss(call, result.dtype) / tolerance
    if phase == "backward" and call.op in _SATURATING:
        return 4 * epsilon([result.dtype]) / tolerance  # incoming gradients are about 1
    return 2.0**-14 if result.dtype == mx.float16 else 0.0  # its smallest normal number


def of_layer(dtypes: Iterable[mx.Dtype]) -> float:
    """The tolerance for a layer's own code, whose ops and sums are not known."""
    eps = epsilon(dtypes)
    return 16 * eps if is_half(eps) else TF32
