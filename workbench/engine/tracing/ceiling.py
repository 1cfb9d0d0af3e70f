"""Ends a pass at an op that asks for more memory than there is.

An uncompiled pass may evaluate at any line, before its whole graph can be weighed. On the CPU, an
allocation that fails is a segmentation fault.
"""

from typing import Any

import mlx.core as mx

from workbench.engine.backend.calls import Call
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.trees import arrays_in
from workbench.engine.tracing.tracer import Observer, Tracer

_REPEATING_VIEWS = ("broadcast_to", "broadcast_arrays", "as_strided", "meshgrid")


class TooLarge(BaseException):
    """A pass needs at least `peak` bytes. It is not an `Exception`, so no model can swallow it."""

    def __init__(self, peak: int) -> None:
        super().__init__(peak)
        self.peak = peak


class Ceiling(Observer):
    def __init__(self, tracer: Tracer, ceiling: int) -> None:
        super().__init__(tracer)
        self._ceiling = ceiling

    def built(self, proceed: Function, call: Call, *outcome: Any) -> Any:
        result = proceed(call, *outcome)
        made = sum(array.nbytes for array in arrays_in(result))
        if call.op in _REPEATING_VIEWS or made <= max([a.nbytes for a in call.inputs], default=0):
            made = 0
        if (peak := mx.get_active_memory() + made) > self._ceiling:
            raise TooLarge(peak)
        return result
