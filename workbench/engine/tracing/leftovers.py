"""Notices when a step reuses an array that a failed command buffer may have spoilt."""

from collections import deque
from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx

from workbench.engine.backend.calls import Call
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.trees import arrays_in
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.errors import DeviceError

Arrays = WeakValueDictionary[int, mx.array]


class Leftovers:
    """The results of the latest passes that something still holds, such as a `functools.cache`.

    Undoing a step does not reach into such a cache, and MLX takes a spoilt array for a good one.
    """

    def __init__(self) -> None:
        # What one compiled pass caches is first computed in the next.
        self._passes: deque[Arrays] = deque(maxlen=2)
        self._suspects = Arrays()

    def observer(self, tracer: Tracer) -> Observer:
        self._passes.append(results := Arrays())
        return _Reuse(tracer, results, self._suspects)

    def distrust(self, sound: list[mx.array]) -> None:
        """Call this after a failed command buffer, with the arrays that were computed before it."""
        known = set(map(id, sound))
        for results in self._passes:
            self._suspects.update({key: a for key, a in results.items() if key not in known})


class _Reuse(Observer):
    def __init__(self, tracer: Tracer, results: Arrays, suspects: Arrays) -> None:
        super().__init__(tracer)
        self._results, self._suspects = results, suspects

    def build(self, proceed: Function, call: Call, *route: Any) -> Any:
        if self._suspects and any(id(array) in self._suspects for array in call.inputs):
            raise DeviceError(
                f"The step cannot be run again: {call.where} reads a cached array that the GPU may "
                "have been computing when its work failed. Clear that cache or restart Python, and "
                "resume the run. The weights are those of the last whole step."
            )
        result = proceed(call, *route)
        for array in arrays_in(result):
            self._results[id(array)] = array
        return result
