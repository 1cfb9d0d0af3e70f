"""Checks indices against what they index. MLX does not, and reads or writes other memory."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from workbench.engine.backend.calls import Call, type_name
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.internals import is_in_mlxs_losses
from workbench.engine.backend.op_names import SCATTERS
from workbench.engine.backend.trees import HALF_TYPES, arrays_in
from workbench.engine.devices.device import Device
from workbench.engine.tracing.assertions import Assertion
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.errors import DataError
from workbench.records.logs import Finding

# Ops whose result holds the very values of their first input, or some of them.
_KEEPING = frozenset(
    [
        "astype",
        "reshape",
        "flatten",
        "unflatten",
        "squeeze",
        "expand_dims",
        "transpose",
        "swapaxes",
        "moveaxis",
        "stop_gradient",
        "contiguous",
    ]
)
_SELECTING = frozenset(["getitem", "take", "split", "concatenate", "stack", "round", "floor"])
# Any other op on a loss and a second array may mask a part of the loss out.
_NEVER_MASKING = ("add", "subtract", "concatenate", "stack")
_WIDE_TYPES = (mx.int32, mx.int64, mx.float32, mx.float64)
# Each of these types holds every whole number only up to here.
_EXACT_UP_TO = {"bfloat16": 256, "float16": 2048}
_PASS_IDS_APART = "Pass the ids as an integer array of their own, as in fit((ids, features), y)."


class IndexRangeError(DataError, IndexError):
    """Also an `IndexError`, as it is in NumPy and PyTorch."""


class _Origin(NamedTuple):
    """How an array came from the batch. It `is_direct` if the model had no part in it."""

    array: mx.array  # It is held so that its `id` is not reused.
    sources: frozenset[int] = frozenset()
    is_whole: bool = False
    narrowed_to: str = ""
    is_direct: bool = True


class Indices(Observer):
    """Follows the batch into each op that takes indices.

    In a compiled pass it leaves assertions. Otherwise it judges at once, since the code may
    evaluate the op at any moment: always for indices that come from the batch or from constants,
    and with `thorough` for all.
    """

    def __init__(self, tracer: Tracer, thorough: bool) -> None:
        super().__init__(tracer)
        self._thorough = thorough
        self._origins: dict[int, _Origin] = {}
        # The arrays that hold the loss of each label, with nothing masked out yet.
        self._losses: dict[int, tuple[mx.array, mx.array, str, int]] = {}

    def run(self, proceed: Function, function: Function, args: Any, code: Any) -> Any:
        for position, array in enumerate(reversed(arrays_in(args)), 1):
            self._origins[id(array)] = _Origin(array, frozenset([-position]), True)
        try:
            return proceed(function, args, code)
        finally:
            self._origins, self._losses = {}, {}

    def overwrite(self, proceed: Function, array: mx.array, value: mx.array) -> None:
        proceed(array, value)
        if origin := self._origins.get(id(value)):
            self._origins[id(array)] = origin._replace(array=array, is_whole=False)
        else:
            self._origins.pop(id(array), None)
        if loss := self._losses.get(id(value)):
            self._losses[id(array)] = (array, *loss[1:])
        else:
            self._losses.pop(id(array), None)

    def build(self, proceed: Function, call: Call, wanted: Device, reason: str) -> Any:
        result = proceed(call, wanted, reason)  # MLX refuses a malformed call first.
        where = call.where
        takes_labels = call.op == "fast.cross_entropy" or (
            call.op == "take_along_axis" and is_in_mlxs_losses(call.site)
        )
        for index, size in _indexed_axes(call):
            judge = functools.partial(_judge_range, size, where, takes_labels)
            if isinstance(index, mx.array):
                self._expect(judge, index)
                if takes_labels:
                    self._losses[id(result)] = (result, index, where, size)
            elif np.size(index):
                judge(np.asarray(index))
        self._follow_losses(call, result)
        self._follow_batch(call, where, result)
        return result

    def _expect(self, judge: Callable[[np.ndarray], Finding | None], array: mx.array) -> None:
        origin = self._origins.get(id(array))
        if origin and origin.narrowed_to:
            judge = functools.partial(_with_note_on_rounding, judge, origin.narrowed_to)
        assertion = Assertion(judge, True, *(origin[1:3] if origin else ()))
        finding = None
        if not self.tracer.compiled and (self._thorough or (origin and origin.is_direct)):
            finding = assertion.check(array)
        if self.tracer.compiled or assertion.is_whole or finding:
            self.tracer.expect(assertion, array)

    def _follow_batch(self, call: Call, where: str, result: Any) -> None:
        origins = [self._origins[id(a)] for a in call.inputs if id(a) in self._origins]
        for array in arrays_in(result) if origins or not call.inputs else ():
            moves = (
                call.op in _KEEPING | _SELECTING
                and call.inputs
                and id(call.inputs[0]) in self._origins
            )
            is_direct = sum(origin.is_direct for origin in origins) == len(call.inputs)
            # A float that the model computed, and did not just move, is an activation and no id.
            is_activation = mx.issubdtype(array.dtype, mx.inexact) and not (moves or is_direct)
            if is_activation or call.op.startswith("random."):
                continue
            narrowed = next(filter(None, (origin.narrowed_to for origin in origins)), "")
            casts = call.op == "astype" and call.inputs[0].dtype != array.dtype
            if array.dtype == mx.bool_:  # A mask loses nothing in any type.
                narrowed = ""
            elif casts and array.dtype in HALF_TYPES and call.inputs[0].dtype != mx.bool_:
                narrowed = type_name(array.dtype)
            sources = frozenset().union(*(origin.sources for origin in origins))
            keeps = call.op in _KEEPING and not (casts and array.dtype not in _WIDE_TYPES)
            is_whole = bool(keeps and moves and origins[0].is_whole and not narrowed)
            self._origins[id(array)] = _Origin(array, sources, is_whole, narrowed, is_direct)
            if casts and narrowed and mx.issubdtype(array.dtype, mx.integer):
                self._expect(functools.partial(_judge_rounding, narrowed, call.layer, where), array)

    def _follow_losses(self, call: Call, result: Any) -> None:
        """A negative label counts from the last class. That is harmless only if it is masked."""
        loss = next((self._losses[id(a)] for a in call.inputs if id(a) in self._losses), None)
        if loss is None or not isinstance(result, mx.array):
            return
        _, labels, where, classes = loss
        is_alone = sum(array.ndim > 0 for array in call.inputs) == 1
        if call.op in ("mean", "sum") and not result.ndim:
            self._expect(functools.partial(_judge_sign, classes, where), labels)
        elif call.op in _NEVER_MASKING or (
            is_alone and call.op not in ("getitem", "take", "split")
        ):
            self._losses[id(result)] = (result, labels, where, classes)


def _indexed_axes(call: Call) -> Iterator[tuple[Any, int]]:
    """Each index that `call` takes, and the length of the axis that it indexes."""
    op = call.op
    if op == "getitem" or op in SCATTERS:
        yield from _subscripts(call.args[1], call.args[0].shape)
    elif op in ("take", "take_along_axis", "put_along_axis"):
        array, axis = call.argument(0, "a"), call.argument(3 if op[0] == "p" else 2, "axis")
        yield call.argument(1, "indices"), array.size if axis is None else array.shape[axis]
    elif op == "fast.cross_entropy":
        yield call.argument(1, "targets"), call.argument(0, "logits").shape[-1]
    elif op in ("gather_mm", "gather_qmm"):
        first = 2 if op == "gather_mm" else 4
        for side, name in enumerate(("lhs_indices", "rhs_indices")):
            if (index := call.argument(first + side, name)) is not None:
                yield index, math.prod(call.args[side].shape[:-2])


def _subscripts(subscript: Any, shape: tuple[int, ...]) -> Iterator[tuple[Any, int]]:
    parts = [
        p for p in (subscript if isinstance(subscript, tuple) else (subscript,)) if p is not None
    ]
    parts = [np.asarray(part) if isinstance(part, list) else part for part in parts]
    if any(
        isinstance(part, bool) or str(getattr(part, "dtype", "")).endswith("bool") for part in parts
    ):
        return  # A mask cannot be out of range.
    skipped = next((n for n, part in enumerate(parts) if part is Ellipsis), len(parts))
    for position, part in enumerate(parts):
        if part is not Ellipsis and not isinstance(part, slice):
            yield part, shape[position if position < skipped else position - len(parts)]


def _judge_range(size: int, where: str, labels: bool, values: np.ndarray) -> None:
    low, high = int(values.min()), int(values.max())
    if -size <= low and high < size:
        return
    if labels:
        raise _label_error(high if high >= size else low, size, where)
    raise IndexRangeError(
        f"The index {high if high >= size else low} is out of range for {where}: that axis has "
        f"{size} rows, numbered from 0 to {size - 1}. MLX would use other memory without a word. "
        "Number the ids from 0, or make the table larger."
    )


def _judge_sign(classes: int, where: str, labels: np.ndarray) -> None:
    if labels.min() < 0:
        raise _label_error(int(labels.min()), classes, where)


def _label_error(label: int, classes: int, where: str) -> DataError:
    remedy = "Number the classes from 0, or give the last layer one output for each class."
    if label < 0:
        remedy = (
            "To leave labels out, mark them -100 and use loss='cross_entropy', or pass "
            "mx.maximum(labels, 0) to the loss and multiply its result by `labels >= 0`."
        )
    return IndexRangeError(
        f"The label {label} is out of range for {where}: a model with {classes} outputs takes 0 "
        f"to {classes - 1}. {remedy}"
    )


def _judge_rounding(dtype: str, layer: str, where: str, values: np.ndarray) -> Finding | None:
    if (largest := int(np.abs(values).max())) < _EXACT_UP_TO[dtype]:
        return None
    message = (
        f"Whole numbers up to about {largest} were cast to {dtype} before {where} made integers "
        f"of them, and {dtype} rounds those above {_EXACT_UP_TO[dtype]}. {_PASS_IDS_APART}"
    )
    return Finding("rounded-ids", layer, 0, message)


def _with_note_on_rounding(judge: Function, dtype: str, values: np.ndarray) -> Any:
    try:
        return judge(values)
    except DataError as error:
        error.add_note(
            f"The ids were cast to {dtype}, which may have rounded them. {_PASS_IDS_APART}"
        )
        raise
