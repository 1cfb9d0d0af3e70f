"""Notices probabilities that are fed to a loss on logits."""

from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx

from workbench.engine.backend.calls import Call, LayerCall, layer_name
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.internals import is_in_mlxs_losses
from workbench.engine.backend.trees import arrays_in
from workbench.engine.devices.device import Device
from workbench.engine.tracing.tracer import Observer, Tracer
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


class DoubleSoftmax(Observer):
    """Follows each softmax or sigmoid output through the ops that only rearrange it."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        # The array is kept beside its origin, so that its `id` is not reused.
        self._probabilities: dict[int, tuple[mx.array, Call]] = {}
        self._results: WeakValueDictionary[int, mx.array] = WeakValueDictionary()
        self._latest: Any = None

    def call_layer(self, proceed: Function, call: LayerCall) -> Any:
        result = proceed(call)
        self._adopt(arrays_in(result))
        return result

    def build(self, proceed: Function, call: Call, wanted: Device, reason: str) -> Any:
        result = proceed(call, wanted, reason)
        if finding := self._see(call, result):
            self.tracer.trace.findings.append(finding)
        return result

    def _adopt(self, arrays: list[mx.array]) -> None:
        """Recognise the latest result among `arrays`.

        A compiled function, as `nn.softmax` is, returns it under a new handle that no op made.
        """
        if id(self._latest) in self._probabilities:
            latest, origin = self._probabilities[id(self._latest)]
            for array in arrays:
                alike = (array.shape, array.dtype) == (latest.shape, latest.dtype)
                if alike and id(array) not in self._results:
                    self._probabilities[id(array)] = array, origin

    def _see(self, call: Call, result: Any) -> Finding | None:
        if is_in_mlxs_losses(call.site):
            self._adopt(call.inputs[:1])
        self._latest = result
        if isinstance(result, mx.array):
            self._results[id(result)] = result
        if call.op in _SQUASHING:
            self._probabilities[id(result)] = result, call
        if not call.inputs or id(call.inputs[0]) not in self._probabilities:
            return None
        _, origin = self._probabilities[id(call.inputs[0])]
        in_mlx_loss = is_in_mlxs_losses(call.site)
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
