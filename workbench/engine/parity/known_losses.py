"""Where a healthy device is known to lose precision, which is worth a note and never a move."""

import math
import os
from dataclasses import replace

import mlx.core as mx
import numpy as np

from workbench.engine.backend.calls import Call, type_name
from workbench.engine.parity import measure, tolerances
from workbench.engine.parity.measure import Ruling

# Nearly twice the errors that Metal's Winograd kernel gives in each type. In float32 it needs TF32.
_WINOGRAD_ERRORS = {"float32": 0.025, "float16": 0.035, "bfloat16": 0.25}
_WINOGRAD = "Metal computes wide 3 x 3 convolutions by Winograd's method, which magnifies rounding"
_CANCELS = (
    "The CPU's form of this op loses small losses in the rounding of large logits. "
    "nn.losses.cross_entropy avoids it when the whole loss is on the CPU."
)


def excused(call: Call, ruling: Ruling) -> Ruling:
    """`ruling`, made "imprecise" if its error is one that such a call is known to have."""
    if ruling.device == "gpu" and is_winograd(call):
        dtype = type_name(mx.result_type(*call.inputs))
        has_tf32 = os.environ.get("MLX_ENABLE_TF32") != "0"
        if ruling.error <= _WINOGRAD_ERRORS.get(dtype, 0) and (dtype != "float32" or has_tf32):
            return replace(ruling, device=None, excuse="imprecise", note=_winograd_note(dtype))
    return ruling


def cancels(call: Call, on_cpu: np.ndarray, truth: np.ndarray) -> bool:
    """Whether this is the fused cross-entropy, with the CPU off by just the logits' rounding."""
    if call.op != "fast.cross_entropy":
        return False
    logits = call.argument(0, "logits")
    rounding = tolerances.epsilon([logits.dtype]) * (1 + measure.largest(measure.to_numpy(logits)))
    return measure.largest(on_cpu - truth) <= 4 * rounding + tolerances.rounding_of_a_loss(
        call, logits.dtype
    )


def without_the_cpu(of_gpu: Ruling, of_both: Ruling, in_use: str) -> Ruling:
    """For an op that `cancels`: the GPU against float64, and a note if it runs on the CPU."""
    if of_gpu.status == "agrees" and in_use == "cpu":
        return replace(of_both, device=None, excuse="imprecise", note=_CANCELS)
    return of_gpu


def _winograd_note(dtype: str) -> str:
    remedy = "start Python with MLX_ENABLE_TF32=0"
    if dtype == "float32":
        return f"{_WINOGRAD} to TF32. For full precision, {remedy}."
    return f"{_WINOGRAD} to {dtype}. For full precision, use float32 there and {remedy}."


def is_winograd(call: Call) -> bool:
    """Whether Metal may use that method for this convolution or for its gradient."""
    if call.op not in _OPTIONS or call.inputs[1].shape[1:-1] != (3, 3):
        return False
    images, weight = call.inputs[:2]
    options = [call.argument(position, name, 1) for name, position in _OPTIONS[call.op].items()]
    channels = (images.shape[-1], len(weight))
    return (
        all(np.all(np.equal(option, 1)) for option in options)
        and not any(count % 32 for count in channels)
        and sum(channels) >= 256
        and math.prod(images.shape[:-1]) >= 4096
    )


# The arguments that must be 1 for that method, and their positions.
_OPTIONS = {
    "conv2d": {"stride": 2, "dilation": 4, "groups": 5},
    "conv_transpose2d": {"stride": 2, "dilation": 4, "groups": 6},
    "conv_general": {"stride": 2, "kernel_dilation": 4, "input_dilation": 5, "groups": 6},
}
