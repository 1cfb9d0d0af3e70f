"""An optimizer for new heads on a pretrained backbone."""

from typing import Any

import mlx.core as mx
import mlx.optimizers as optim

_USUAL_SIZE = 0.03
_LEAST_FACTOR, _MOST_FACTOR = 0.25, 3.0


class AdamW(optim.AdamW):
    """Bias-corrected AdamW, with each array's rate in proportion to its root mean square.

    The pretrained filters are thirty times as large as the box head's weights, so a single rate
    would either leave them as they are or wreck the head. The state is that of MLX's AdamW, and
    so is the name, by which a checkpoint knows its optimizer.
    """

    def apply_single(
        self, gradient: mx.array, parameter: mx.array, state: dict[str, Any]
    ) -> mx.array:
        (first, second), flat = self.betas, parameter.flatten().astype(mx.float32)
        size = mx.sqrt(flat @ flat / flat.size)
        rate = self.learning_rate * mx.clip(size / _USUAL_SIZE, _LEAST_FACTOR, _MOST_FACTOR)
        stride = rate * mx.sqrt(1 - second**self.step) / (1 - first**self.step)
        # `contiguous` ends a fused kernel, which would work these out again for every weight.
        kept, stride, gradient = (
            mx.contiguous(value.astype(parameter.dtype))
            for value in (1 - rate * self.weight_decay, stride, gradient)
        )
        mean = state["m"] = first * state["m"] + (1 - first) * gradient
        square = state["v"] = second * state["v"] + (1 - second) * mx.square(gradient)
        mean, square = mx.contiguous(mean), mx.contiguous(square)
        return kept * parameter - stride * mean / (mx.sqrt(square) + self.eps)
