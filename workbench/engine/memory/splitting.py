"""Finds out whether a batch gives the same result in parts as it does whole."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.engine.backend.calls import Call
from workbench.engine.backend.graph import address_of, is_computed, read_graph
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.trees import HALF_TYPES, arrays_in, evaluate, host_view
from workbench.engine.data.batch import Batch
from workbench.engine.execution.work import Graph, Work
from workbench.engine.memory.constants import Constant, Constants
from workbench.engine.memory.need import Purpose
from workbench.engine.memory.pooling import SUM, Pooling
from workbench.engine.memory.row_sums import RowSums, Sum, first_mixing_op
from workbench.engine.step.losses import built_in_name
from workbench.engine.step.objective import COUNT, in_mode
from workbench.engine.step.tasks import Tasks
from workbench.engine.tracing.ceiling import TooLarge
from workbench.engine.tracing.tracer import Observer, Tracer

_SAMPLED = 2048  # values of each gradient, for the comparison
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2
_DRAWS = "Its random draws differ, as they would with another seed."
_READS_VALUES = (
    "Your code reads values, so the parts were compared on a few rows only. If the loss ranks, "
    "counts or weights samples across the batch, it now does so in each part."
)


@dataclass(frozen=True)
class Split:
    """What splitting a batch does.

    Attributes:
        obstacle: Why the parts would give another result, as a clause. Empty if they would not.
        caveat: What keeps the parts from being provably the same, as a sentence.
        summed: The values that are sums over the rows, and not means.
        inexact: The metrics and figures that are no mean of the parts' own.
        count_is_guarded: Whether a part with nothing to count still gives a count above zero.
    """

    obstacle: str = ""
    caveat: str = ""
    summed: frozenset[str] = frozenset()
    inexact: tuple[str, ...] = ()
    count_is_guarded: bool = False

    def require_a_weight(self, loss: float, count: float) -> None:
        """Raise if a part's count cannot weight it, which only its own numbers show."""
        is_lost = count < 1 and loss != 0 and not math.isnan(loss)
        if is_lost or (self.count_is_guarded and count <= 1):
            raise EmptyPart(0)


class EmptyPart(TooLarge):
    """A part had next to nothing to count, and the whole batch's mean cannot be made from it."""

    obstacle = "a part had nothing to count, and yet its loss or its count was not zero"


class _NoChance(Observer):
    """Replaces each random draw by a constant, so that a row gets the same in any batch."""

    def built(self, proceed: Function, call: Call, *outcome: Any) -> Any:
        result = proceed(call, *outcome)
        if not call.op.startswith("random.") or call.op in ("random.key", "random.split"):
            return result
        with self.tracer.unobserved(call.layer, result):
            return mx.full(result.shape, 0.5, result.dtype)


class SplitCheck:
    """Looks at the graph for a few rows, and then compares their numbers. It changes nothing.

    Args:
        batches: The batch, and then any smaller ones of the same data.
        run: A function that gives a work's result, or raises `TooLarge` if that does not fit.
        ceiling: The active bytes past which nothing can be computed.
    """

    def __init__(
        self,
        tasks: Tasks,
        purpose: Purpose,
        batches: Sequence[Batch],
        run: Callable[[Work], Any],
        ceiling: int,
    ) -> None:
        self._tasks, self._purpose, self._batches, self._run = tasks, purpose, batches, run
        self._tolerance, self._has_compared, self._ceiling = _TOLERANCE, False, ceiling

    @cached_property
    def verdict(self) -> Split:
        """What the graph shows, and once `allows` has been asked, what the numbers show too."""
        if (batch := self._batches[0]).size < 2:
            return Split("it has only one sample" if batch.parts else "there is no batch")
        with self._tasks.state.borrowed():
            return self._or_why_not(lambda: self._read_graph(batch))

    def allows(self) -> bool:
        if not (self.verdict.obstacle or self._has_compared):
            self.verdict = self._or_why_not(lambda: self._compare(self.verdict, self._batches))
            self._has_compared = True
        return not self.verdict.obstacle

    def _or_why_not(self, check: Callable[[], Split]) -> Split:
        try:
            return check()
        except TooLarge:
            return Split("even two samples are too large to compare with their parts")
        except Exception as error:
            reason = (str(error) or repr(error)).strip().splitlines()[0]
        # If the whole batch meets an error too, that is the user's own, and is what they need.
        work = self._work(self._forward, self._batches[0], computes=False)
        with suppress(TooLarge):
            executor = self._tasks.executor.fork(compile=False)
            executor.inspect(replace(work, ceiling=self._ceiling), lambda graph: None)
        return Split(f"it fails on fewer rows ({reason})")

    def _work(self, task: Function, batch: Batch, computes: bool = True) -> Work:
        work = replace(self._tasks.work(task, batch).quietly(), columns=())
        return replace(work, observers=(_NoChance,), checks_indices=computes)

    def _read_graph(self, batch: Batch) -> Split:
        """The graph is never computed, so it can have as many rows as the batch has, and more."""
        # The tuned kernels cut a batch into pieces of their own.
        routing, state = self._tasks.executor.routing.copy(cpu_kernels="stock"), self._tasks.state
        executor, passes = self._tasks.executor.fork(routing, compile=False), list[Constants]()

        def task(tracer: Tracer, *parts: Any) -> Any:
            passes.append(tracer.attach(Constants))
            return self._forward(tracer, *parts)

        def build(rows: int) -> tuple[Graph, list[mx.array], Constants]:
            probe = batch.take(np.arange(rows) % batch.size)
            inputs = [array for array in arrays_in(probe.parts) if array.shape[:1] == (rows,)]
            return executor.stage(self._work(task, probe, computes=False)), inputs, passes[-1]

        build(2)  # This fills any cache, which is then no change of the state.
        identity, before = state.identity, state.read()
        graph, inputs, on_two = build(2)
        for slot, old, new in zip(state.captured.slots, before, graph.arrays, strict=False):
            if address_of(old) != address_of(new):
                return Split(f"each pass updates {slot.name!r} from its batch")
        if state.identity != identity:
            return Split("each pass changes Python values")
        if any(map(is_computed, inputs)):
            return Split(caveat=_READS_VALUES)
        lengths = {n for node in read_graph(arrays_in(graph.result)).values() for n in node.shape}
        graph, inputs, on_all = build(rows := _prime_from(batch.size, lengths))
        if on_all.ops != on_two.ops:
            return Split("it runs other ops on fewer samples")
        split = self._read_pooling(graph.result, inputs, rows, on_all.against(on_two, rows))
        draws = any(op.startswith("random.") for op in on_all.ops)
        return replace(split, caveat=_DRAWS) if draws else split

    def _read_pooling(
        self, result: Any, inputs: list[mx.array], rows: int, constants: dict[int, Constant]
    ) -> Split:
        trainable = arrays_in(self._tasks.model.trainable_parameters())
        sources = [set(map(address_of, arrays)) for arrays in (inputs, trainable)]
        nodes = read_graph(arrays_in(result), sources[0] | sources[1])
        batch, weights = ({nodes[address] for address in some & nodes.keys()} for some in sources)
        if self._purpose is Purpose.PREDICTION:
            pooling = Pooling(nodes.values(), constants, batch, weights, rows)
            apart = all(pooling.has_a_row_each(nodes[address_of(a)]) for a in arrays_in(result))
            return Split("" if apart else "its output has no row for each sample by itself")
        ends = {name: nodes[address_of(value)] for name, value in result.items()}
        count = ends.pop(COUNT, None)
        pooling = Pooling(nodes.values(), constants, batch, weights, rows, count)
        objective, summed, inexact = self._tasks.objective, set(), []
        for name, node in ends.items():
            growth, metric = pooling.growth_of(node), objective.metrics.get(name)
            if growth == pooling.mean or (metric and built_in_name(metric)):
                continue
            if growth == SUM and count is None:
                summed.add(name)
            elif name in objective.only_drawn:
                inexact.append(name)
            else:
                return Split(
                    "its loss is not one mean or sum over samples that each go by themselves"
                )
        return Split("", "", frozenset(summed), tuple(inexact), pooling.count_is_guarded)

    def _compare(self, split: Split, batches: Sequence[Batch]) -> Split:
        """Gradients show more than values do, but where memory is short, values must do."""
        tasks, too_large = [self._differentiate] * self._purpose.trains + [self._forward], False
        for task, batch, count in itertools.product(tasks, batches, (3, 2)):
            if len(rows := _diverse_rows(batch, count)) > 1:
                pieces = [batch.take(part) for part in (rows, rows[:-1], rows[-1:])]
                try:
                    results = [self._run(self._work(task, piece)) for piece in pieces]
                except TooLarge:
                    too_large = True
                    continue
                split = self._judge(split, results, len(rows))
                if not split.obstacle and (op := self._first_mixing_op(pieces)):
                    return Split(f"its samples affect one another, at {op}")
                return split
        return _unproven(
            split, "two samples are too large" if too_large else "its rows are all alike"
        )

    def _first_mixing_op(self, pieces: list[Batch]) -> str:
        passes: list[list[Sum]] = []

        def task(tracer: Tracer, *parts: Any) -> None:
            sums = tracer.attach(lambda tracer: RowSums(tracer, parts)).sums
            self._forward(tracer, *parts)
            passes.append(sums)

        for piece in pieces:
            self._run(self._work(task, piece))
        return first_mixing_op(passes, pieces[0].size, self._tolerance)

    def _judge(self, split: Split, results: list[Any], rows: int) -> Split:
        tolerance = self._tolerance
        if self._purpose is Purpose.PREDICTION:
            outputs = zip(*(map(_numbers, arrays_in(result)) for result in results), strict=True)
            same = all(_agree(all_, np.concatenate(parts), tolerance) for all_, *parts in outputs)
            return split if same else Split("its parts gave other outputs than the whole")
        whole, *parts = ({name: _numbers(a) for name, a in result.items()} for result in results)
        sizes, means = (rows - 1, 1), self._tasks.objective.new_means()
        counts = [float(part.pop(COUNT, n)) for part, n in zip(parts, sizes, strict=True)]
        summed, inexact, metrics = (
            set(split.summed),
            [*split.inexact],
            self._tasks.objective.only_drawn,
        )
        for name in (name for name in parts[0] if name not in inexact):
            weights, power = (
                sizes if name in means.by_samples else counts,
                1 + (name in means.roots),
            )
            # A part with nothing to count has no mean.
            terms = [w * part[name] ** power for w, part in zip(weights, parts, strict=True) if w]
            mean = sum(terms) / (sum(weights) or 1)
            if name not in summed and _agree(whole[name] ** power, mean, tolerance):
                continue
            if COUNT not in whole and _agree(whole[name], sum(p[name] for p in parts), tolerance):
                summed.add(name)
            elif name in metrics:
                summed.discard(name)
                inexact.append(name)
            else:
                return Split("its parts gave another result than the whole, on a few rows")
        if summed - metrics and not summed >= whole.keys() & {"loss", _GRADIENT}:
            return Split("its parts gave another gradient than the whole, on a few rows")
        split = replace(split, summed=frozenset(summed - {_GRADIENT}), inexact=tuple(inexact))
        is_zero = not whole.get(_GRADIENT, whole["loss"]).any()
        return _unproven(split, "a few rows give only zeros") if is_zero else split

    # The tasks.

    def _forward(self, tracer: Tracer, *parts: Any) -> Any:
        tasks = self._tasks
        if self._purpose is Purpose.PREDICTION:
            result = tasks.predict(tracer, *parts)
        else:
            with in_mode(tasks.model, training=self._purpose.trains):
                result = tasks.objective.values(tracer, parts)
        if any("float16" in op.dtype for op in tracer.trace.ops):
            self._tolerance = _HALF_TOLERANCE
        return result

    def _differentiate(self, tracer: Tracer, *parts: Any) -> Any:
        """The values, and a sample of each gradient."""
        values, gradients = self._tasks.differentiate(tracer, *parts)
        flat = []
        with tracer.unobserved("", gradients):
            for gradient in arrays_in(gradients):
                sample = gradient.flatten()[:: math.ceil(gradient.size / _SAMPLED) or 1]
                flat.append(sample.astype(mx.float32))
            return values | {_GRADIENT: mx.concatenate(flat)}


_GRADIENT = "<gradient>"


def _unproven(split: Split, reason: str) -> Split:
    """Where numbers prove nothing, the graph's word is left, if there was a graph to read."""
    if split.caveat == _READS_VALUES:
        return Split(f"its parts cannot be compared with the whole: {reason}")
    caveat = f"Its graph treats each row by itself, but no numbers confirm that: {reason}."
    return replace(split, caveat=f"{caveat} {split.caveat}".strip())


def _prime_from(least: int, lengths: set[int]) -> int:
    """An odd prime that divides none of `lengths`."""
    return next(
        n
        for n in itertools.count(max(least, 3))
        if all(n % d for d in range(2, math.isqrt(n) + 1)) and all(m % n for m in lengths if m)
    )


def few_rows(batch: Batch) -> Batch:
    """As much of `batch` as a comparison needs, in memory of its own."""
    evaluate((few := batch.take(_diverse_rows(batch, 3))).parts)
    return few


def _diverse_rows(batch: Batch, count: int) -> list[int]:
    """Up to `count` rows that differ. Among them are those with the most and the least padding."""
    tables = [
        host_view(array).reshape(batch.size, -1)
        for array in arrays_in(batch.parts)
        if array.shape[:1] == (batch.size,)
    ]
    changes = sum(np.count_nonzero(table[:, 1:] != table[:, :-1], axis=1) for table in tables)
    order = np.argsort(changes, kind="stable").tolist()
    distinct: dict[bytes, int] = {}
    for row in (order[-1], order[0], *order):
        distinct.setdefault(b"".join(table[row].tobytes() for table in tables), row)
        if len(distinct) == count:
            break
    return list(distinct.values())


def _numbers(array: mx.array) -> np.ndarray:
    wide = array.astype(mx.float32, stream=mx.cpu) if array.dtype in HALF_TYPES else array
    return np.array(wide) * np.float64(1)


def _agree(whole: np.ndarray, joined: Any, tolerance: float) -> bool:
    return bool(np.linalg.norm(whole - joined) <= tolerance * np.linalg.norm(whole))
