"""The arithmetic in one call of a product, a convolution or attention."""

import math

import mlx.core as mx

from workbench.engine.backend.calls import Call

_PRODUCTS = ("matmul", "quantized_matmul", "gather_mm", "gather_qmm", "inner")
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "conv_general")
_TRANSPOSED = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")


def forward_flops(call: Call, output: mx.array) -> int:
    """Two for each multiply-add of the textbook algorithm, or 0 for any other op."""

    def shape(position: int, *keywords: str) -> tuple[int, ...]:
        given = [*call.args[position : position + 1], *map(call.kwargs.get, keywords)]
        return next((value.shape for value in given if isinstance(value, mx.array)), ()) or (0,)

    if call.op in _PRODUCTS:
        return 2 * output.size * shape(0, "a", "x")[-1]
    if call.op == "addmm":
        return 2 * output.size * shape(1, "a")[-1]
    if call.op in _CONVOLUTIONS:
        return 2 * output.size * math.prod(shape(1, "weight")[1:])
    if call.op in _TRANSPOSED:
        return 2 * math.prod(shape(0, "input")[:-1]) * math.prod(shape(1, "weight"))
    if call.op == "fast.scaled_dot_product_attention":
        return 2 * (math.prod(shape(0, "q")) + output.size) * shape(1, "k")[-2]
    return 0
