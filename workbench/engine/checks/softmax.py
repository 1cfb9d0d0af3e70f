"""Notices probabilities that are fed to a loss on logits."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from workbench.engine.calls import Call, layer_name
from workbench.records.logs import Finding
from workbench.records.plan import LOSS

_SQUASHING = ("softmax", "sigmoid")
_REARRANGING = frozenset(
    [
        "astype",
        "reshape",
        "flatten",
        "squeeze",
        "expand_dims",
        "transpose",
        "swapaxes",
        "moveaxis",
        "getitem",
    ]
)
_TAKING_LOGITS = ("logsumexp", "logaddexp", "fast.cross_entropy")


class SoftmaxWatch:
    """Follows each softmax or sigmoid output through the ops that only rearrange it."""

    def __init__(self) -> None:
        # The array is kept beside its origin, so that its `id` is not reused.
        self._probabilities: dict[int, tuple[mx.array, Call]] = {}

    def see(self, call: Call, result: Any) -> Finding | None:
        if call.op in _SQUASHING:
            self._probabilities[id(result)] = result, call
        if not call.inputs or id(call.inputs[0]) not in self._probabilities:
            return None
        _, origin = self._probabilities[id(call.inputs[0])]
        in_mlx_loss = call.site.startswith(nn.losses.__file__)
        # MLX's cross-entropy subtracts the largest logit first.
        if call.op in _REARRANGING or (in_mlx_loss and call.op == "subtract"):
            self._probabilities[id(result)] = result, origin
        elif call.op in _TAKING_LOGITS and (in_mlx_loss or call.layer == LOSS):
            where = origin.source and f" ({origin.source})"
            return Finding(
                "double-softmax",
                origin.layer,
                0,
                f"The {origin.op} in {layer_name(origin.layer)}{where} feeds a loss that expects "
                f"logits and applies its own, so the model learns slowly. Remove that {origin.op}, "
                "and apply it to the predictions instead.",
            )
        return None
