"""Finds the first op that gives a row other values in a batch than it does in a part of it.

A loss and its gradient can hide that. An untrained model hardly depends on its input, so rows that
are blended before it, as by mixup, give nearly the same gradient as rows that are not.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from workbench.engine.backend.calls import Call, layer_name
from workbench.engine.backend.graph import address_of
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.trees import arrays_in, host_view
from workbench.engine.tracing.tracer import Observer, Tracer

_MOST_ELEMENTS = 1 << 24


class Sum(NamedTuple):
    """A sum over one op's result, which adds up over the parts if each row goes by itself."""

    op: str
    layer: str
    size: int
    total: float
    scales: bool


class RowSums(Observer):
    """Computes each result that does not follow from the weights alone, and notes its `Sum`."""

    def __init__(self, tracer: Tracer, batch: Any) -> None:
        super().__init__(tracer)
        self.sums: list[Sum] = []
        self._from_batch = set(map(address_of, arrays_in(batch)))

    def built(self, proceed: Function, call: Call, *outcome: Any) -> Any:
        result = proceed(call, *outcome)
        outputs, total = arrays_in(result), np.nan
        if not call.inputs or not self._from_batch.isdisjoint(map(address_of, call.inputs)):
            self._from_batch.update(map(address_of, outputs))
            if mx.issubdtype(outputs[0].dtype, mx.floating) and outputs[0].size <= _MOST_ELEMENTS:
                with suppress(ValueError):  # Inside `mx.vmap`, an array has no value.
                    total = self._total(call.layer, outputs[0])
        scales = call.op in ("multiply", "divide") and sum(a.size > 1 for a in call.inputs) < 2
        self.sums.append(Sum(call.op, call.layer, outputs[0].size, total, scales))
        return result

    def _total(self, layer: str, array: mx.array) -> float:
        with self.tracer.unobserved(layer, array):
            values = np.nan_to_num(host_view(array.astype(mx.float32)), posinf=0, neginf=0)
        return float(np.log1p(np.abs(values)).sum(dtype=np.float64))


def first_mixing_op(passes: Sequence[list[Sum]], rows: int, tolerance: float) -> str:
    """`passes` are on `rows` rows, on all but the last of those, and on the last."""
    for whole, most, last in zip(*passes, strict=False):
        if not whole.op == most.op == last.op:
            break
        has_rows = whole.size == most.size + last.size == rows * last.size
        if has_rows and abs(whole.total - most.total - last.total) > tolerance * whole.total:
            # A mean may divide by the number of rows before it adds them up.
            return "" if whole.scales else f"{whole.op} in {layer_name(whole.layer)}"
    return ""
