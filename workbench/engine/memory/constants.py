"""The plain numbers in a pass, which a graph hides, and how they follow the batch's size."""

import math
from numbers import Real
from typing import Any, NamedTuple

import mlx.core as mx

from workbench.engine.backend.calls import Call
from workbench.engine.backend.graph import address_of, is_computed
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.trees import arrays_in
from workbench.engine.tracing.tracer import Observer, Tracer

# In any other op, a whole number may be a length or an axis.
_ARITHMETIC = {
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power"),
    *("maximum", "minimum", "clip", "where", "less", "less_equal", "greater", "greater_equal"),
    *("equal", "not_equal"),
}


class Constant(NamedTuple):
    """What one op was given beside arrays with many values.

    Attributes:
        power: The power of the number of rows that this multiplies its result by. It is NaN where
            it follows that number in any other way.
    """

    numbers: tuple[Any, ...] = ()
    power: float = 0


class Constants(Observer):
    """Notes each op with its result, and with the numbers that it was given, by position."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self.ops: list[str] = []
        self._noted: list[tuple[mx.array, dict[int, Any]]] = []

    def built(self, proceed: Function, call: Call, *outcome: Any) -> Any:
        result = proceed(call, *outcome)
        output, numbers = arrays_in(result)[0], dict[int, Any]()
        for position, value in enumerate((*call.args, *call.kwargs.values())):
            if isinstance(value, mx.array) and value.size == 1 and is_computed(value):
                numbers[position] = value.item()
            elif isinstance(value, Real if call.op in _ARITHMETIC else float):
                numbers[position] = value
        if call.op == "mean":
            numbers = {0: output.size / (call.inputs[0].size or 1)}
        if address_of(output) in map(address_of, call.inputs):  # It gave its input back.
            numbers = {}
        self.ops.append(call.op)
        self._noted.append((output.__copy__(), numbers))
        return result

    def against(self, other: "Constants", growth: float) -> dict[int, Constant]:
        """By the address of each result. This pass has `growth` times the rows of the `other`."""
        return {
            address_of(output): Constant(tuple(now.items()), _power(op, now, before, growth))
            for op, (output, now), (_, before) in zip(
                self.ops, self._noted, other._noted, strict=True
            )
            if now
        }


def _power(op: str, now: dict[int, Any], before: dict[int, Any], growth: float) -> float:
    power = 0.0
    for position, number in now.items():
        if number == (earlier := before.get(position, number)):
            continue
        if op not in ("multiply", "divide", "mean", "astype") or not number * earlier > 0:
            return math.nan
        power += math.log(number / earlier, growth) * (-1 if (op, position) == ("divide", 1) else 1)
    return round(power) if abs(power - round(power)) < 1e-4 else math.nan
