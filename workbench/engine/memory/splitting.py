"""Finds out whether a batch gives the same result in parts as it does whole."""

import itertools
import math
from collections.abc import Callable, Sequence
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
from workbench.engine.memory.need import Purpose
from workbench.engine.memory.pooling import Pooling
from workbench.engine.memory.row_sums import RowSums, Sum, first_mixing_op
from workbench.engine.step.objective import COUNT, in_mode
from workbench.engine.step.tasks import Tasks
from workbench.engine.tracing.ceiling import TooLarge
from workbench.engine.tracing.tracer import Observer, Tracer

_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)
_SAMPLED = 2048  # values of each gradient, for the comparison
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2


@dataclass(frozen=True)
class Split:
    """What splitting a batch does.

    Attributes:
        obstacle: Why the parts would give another result, as a clause. Empty if they would not.
        caveat: What keeps the parts from being provably the same, as a sentence.
        summed: The values that are sums over the rows, and not means.
        inexact: The metrics that are no mean of the parts' own.
    """

    obstacle: str = ""
    caveat: str = ""
    summed: frozenset[str] = frozenset()
    inexact: tuple[str, ...] = ()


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
    """

    def __init__(
        self, tasks: Tasks, purpose: Purpose, batches: Sequence[Batch], run: Callable[[Work], Any]
    ) -> None:
        self._tasks, self._purpose, self._batches, self._run = tasks, purpose, batches, run
        self._tolerance, self._has_compared = _TOLERANCE, False

    @cached_property
    def verdict(self) -> Split:
        """What the graph shows, and once `allows` has been asked, what the numbers show too."""
        if (batch := self._batches[0]).size < 2:
            return Split("it has only one sample" if batch.parts else "there is no batch")
        with self._tasks.state.borrowed():
            return _or_why_not(lambda: self._read_graph(batch))

    def allows(self) -> bool:
        if not (self.verdict.obstacle or self._has_compared):
            self.verdict = _or_why_not(lambda: self._compare(self.verdict, self._batches))
            self._has_compared = True
        return not self.verdict.obstacle

    def _work(self, task: Function, batch: Batch) -> Work:
        work = self._tasks.work(task, batch).quietly()
        return replace(work, observers=(_NoChance,), checks_indices=False)

    def _read_graph(self, batch: Batch) -> Split:
        def lengths(graph: Graph) -> set[int]:
            return {n for node in read_graph(arrays_in(graph.result)).values() for n in node.shape}

        # The tuned kernels cut a batch into pieces of their own.
        routing = self._tasks.executor.routing.copy(cpu_kernels="stock")
        executor = self._tasks.executor.fork(routing, compile=False)
        # This first pass also fills any cache, which is then no change of the state.
        seen = lengths(executor.stage(self._work(self._forward, batch.take([0, 1]))))
        rows = next(n for n in _PRIMES if all(length % n for length in seen if length))
        probe, state = batch.take(np.arange(rows) % batch.size), self._tasks.state
        inputs = [array for array in arrays_in(probe.parts) if array.shape[:1] == (rows,)]
        identity, before = state.identity, state.read()
        graph = executor.stage(self._work(self._forward, probe))
        for slot, old, new in zip(state.captured.slots, before, graph.arrays, strict=False):
            if address_of(old) != address_of(new):
                return Split(f"each pass updates {slot.name!r} from its batch")
        if state.identity != identity:
            return Split("each pass changes Python values")
        if any(map(is_computed, inputs)):
            return Split(caveat="Your code reads values, so this was shown on a few rows only.")
        if obstacle := self._mixing(graph.result, inputs, rows):
            return Split(obstacle)
        if any(op.op.startswith("random.") for op in graph.trace.ops):
            return Split(caveat="Its random draws differ, as they would with another seed.")
        return Split()

    def _mixing(self, result: Any, inputs: list[mx.array], rows: int) -> str:
        nodes = read_graph(arrays_in(result), sources := set(map(address_of, inputs)))
        batch = {nodes[address] for address in sources & nodes.keys()}
        if self._purpose is Purpose.PREDICTION:
            pooling = Pooling(nodes.values(), batch, rows)
            apart = all(pooling.has_a_row_each(nodes[address_of(a)]) for a in arrays_in(result))
            return "" if apart else "its output has no row for each sample by itself"
        ends = {name: nodes[address_of(value)] for name, value in result.items()}
        if Pooling(nodes.values(), batch, rows, ends.get(COUNT)).is_a_sum(ends["loss"]):
            return ""
        return "its loss is not a mean or a sum over samples that each go by themselves"

    def _compare(self, split: Split, batches: Sequence[Batch]) -> Split:
        """Gradients show more than values do, but where memory is short, values must do."""
        tasks, too_large = [self._differentiate] * self._purpose.trains + [self._forward], 0
        for task, batch, count in itertools.product(tasks, batches, (3, 2)):
            if len(rows := _diverse_rows(batch, count)) > 1:
                pieces = [batch.take(part) for part in (rows, rows[:-1], rows[-1:])]
                try:
                    results = [self._run(self._work(task, piece)) for piece in pieces]
                except TooLarge as error:
                    too_large = error.peak
                    continue
                split = self._judge(split, results, len(rows))
                if not split.obstacle and (op := self._first_mixing_op(pieces)):
                    return Split(f"its samples affect one another, at {op}")
                return split
        if too_large:
            raise TooLarge(too_large)
        return Split("its rows are all the same, which proves nothing")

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
        summed, inexact = set(), []
        for name in parts[0]:
            weights, power = (
                sizes if name in means.by_samples else counts,
                1 + (name in means.roots),
            )
            # A part with nothing to count has no mean.
            terms = [w * part[name] ** power for w, part in zip(weights, parts, strict=True) if w]
            if _agree(whole[name] ** power, sum(terms) / (sum(weights) or 1), tolerance):
                continue
            if COUNT not in whole and _agree(whole[name], sum(p[name] for p in parts), tolerance):
                summed.add(name)
            elif name in self._tasks.objective.metrics:
                inexact.append(name)
            else:
                return Split("its parts gave another result than the whole, on a few rows")
        if _GRADIENT in whole and (_GRADIENT in summed) != ("loss" in summed):
            return Split("its parts gave another gradient than the whole, on a few rows")
        if not whole.get(_GRADIENT, whole["loss"]).any():
            return Split("the rows that were compared gave only zeros, which proves nothing")
        return replace(split, summed=frozenset(summed - {_GRADIENT}), inexact=tuple(inexact))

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


def _or_why_not(check: Callable[[], Split]) -> Split:
    try:
        return check()
    except TooLarge:
        return Split("even two samples are too large to compare with their parts")
    except Exception as error:  # Whatever it is, the whole batch does not meet it.
        return Split(
            f"it fails on fewer rows ({(str(error) or repr(error)).strip().splitlines()[0]})"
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
