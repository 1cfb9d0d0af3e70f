"""The plain numbers in a pass, which a graph hides, and how they follow the batch's size."""

import math
from numbers import Real
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from workbench.engine.backend.calls import Call
from workbench.engine.backend.graph import address_of, is_computed
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.trees import arrays_in, map_arrays
from workbench.engine.tracing.tracer import Observer, Tracer

# In any other op, a whole number may be a length or an axis.
_ARITHMETIC = {
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power"),
    *("maximum", "minimum", "clip", "where", "less", "less_equal", "greater", "greater_equal"),
    *("equal", "not_equal"),
}
# These keep an array's shape, and work along one axis: its place among the arguments, and default.
_ALONG_AN_AXIS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("sort", "argsort"), (1, -1)),
    **dict.fromkeys(("partition", "argpartition", "take_along_axis"), (2, -1)),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"), (1, None)),
    **dict.fromkeys(("softmax", "flip"), (1, None)),
    "put_along_axis": (3, None),
}


class Constant(NamedTuple):
    """What one op was given beside arrays with many values.

    Attributes:
        numbers: Those that it computes with.
        arguments: All of them as a text, with axes and slices.
        power: The power of the number of rows that this multiplies its result by. It is NaN where
            it follows that number in any other way, or where the op works along the rows.
    """

    numbers: tuple[Any, ...] = ()
    arguments: str = ""
    power: float = 0


class _Noted(NamedTuple):
    op: str
    output: mx.array
    numbers: dict[int, Any]
    arguments: str
    lengths: list[int]


class Constants(Observer):
    """Notes each op with its result, and with the numbers that it was given, by position."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self._noted: list[_Noted] = []

    @property
    def ops(self) -> list[str]:
        return [noted.op for noted in self._noted]

    def built(self, proceed: Function, call: Call, *outcome: Any) -> Any:
        result = proceed(call, *outcome)
        output, numbers = arrays_in(result)[0].__copy__(), dict[int, Any]()
        for position, value in enumerate((*call.args, *call.kwargs.values())):
            if isinstance(value, mx.array) and value.size == 1 and is_computed(value):
                numbers[position] = value.item()
            elif isinstance(value, Real if call.op in _ARITHMETIC else float):
                numbers[position] = value
        if call.op == "mean":
            numbers = {0: output.size / (call.inputs[0].size or 1)}
        arguments = repr(map_arrays(lambda _: None, (call.args, call.kwargs)))
        if address_of(output) in map(address_of, call.inputs):  # It gave its input back.
            arguments = ""
        self._noted.append(_Noted(call.op, output, numbers, arguments, _lengths_crossed(call)))
        return result

    def against(self, on_two: "Constants", rows: int) -> dict[int, Constant]:
        """By the address of each result. This pass is on `rows` rows, and the other on two."""
        return {
            address_of(now.output): Constant(
                tuple(now.numbers.values()),
                now.arguments,
                math.nan
                if any(length and length % rows == 0 for length in now.lengths)
                else _power(now.op, now.numbers, before.numbers, rows / 2),
            )
            for now, before in zip(self._noted, on_two._noted, strict=True)
            if now.arguments
        }


def _lengths_crossed(call: Call) -> list[int]:
    """Those of the axes along which `call` reorders or combines values, and keeps the shape."""
    shape = call.inputs[0].shape if call.inputs else ()
    if call.op in _ALONG_AN_AXIS and shape:
        position, default = _ALONG_AN_AXIS[call.op]
        axes = call.argument(position, "axis", default)
        return list(shape) if axes is None else [shape[axis] for axis in np.atleast_1d(axes)]
    if call.op != "getitem":
        return []
    index = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
    items = [item for item in index if item is not None]
    ellipsis = next((n for n, item in enumerate(items) if item is ...), len(items))
    return [
        shape[n if n < ellipsis else n - len(items)]
        for n, item in enumerate(items)
        if isinstance(item, slice) and (item.step or 1) < 0
    ]


def _power(op: str, now: dict[int, Any], before: dict[int, Any], growth: float) -> float:
    power = 0.0
    for position, number in now.items():
        if number == (earlier := before.get(position, number)):
            continue
        if op not in ("multiply", "divide", "mean", "astype") or not number * earlier > 0:
            return math.nan
        power += math.log(number / earlier, growth) * (-1 if (op, position) == ("divide", 1) else 1)
    return round(power) if abs(power - round(power)) < 1e-4 else math.nan
