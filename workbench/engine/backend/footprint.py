"""Works out the memory that evaluating a graph takes, by following MLX's own rules on paper.

MLX orders a graph breadth first from its ends, allocates each result as it queues the op, and
frees an input once the op has run. It queues about ten batches of ops ahead of the device, unless
it is over its memory limit, and then it waits.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from workbench.engine.backend.graph import Node

_WIDEST_QUEUE = 20  # of the search that orders a graph
_BATCHES_AHEAD, _BATCHES_AHEAD_WHEN_WAITING = 10.5, 1
# What ends a batch: calls on the CPU, and kernels or the elements that they touch on a GPU.
_CALLS, _KERNELS, _ELEMENTS = 10, 45, 45 << 20

_STRIDED_VIEWS = {"Transpose", "Slice", "Split", "AsStrided", "Broadcast", "BroadcastAxes"}
_RESHAPES = {"Reshape", "Flatten", "Unflatten", "View", "Contiguous"}
_PLAIN_VIEWS = {"Copy", "StopGradient", "ExpandDims", "Squeeze", "Depends", "CustomTransforms"}
VIEWS = _STRIDED_VIEWS | _RESHAPES | _PLAIN_VIEWS
PRODUCTS = {"Matmul", "AddMM", "QuantizedMatmul", "GatherMM", "GatherQMM", "BlockMaskedMM"}
# These always write a new buffer. The others can take over that of an input of the same size.
_NEVER_IN_PLACE = PRODUCTS | {
    *("Convolution", "Gather", "GatherAxis", "Concatenate", "Pad", "Full", "Sort", "ArgSort"),
    *("RandomBits", "Arange", "FFT", "ScaledDotProductAttention", "CustomKernel"),
}
_DENSE, _SWAPPED, _STRIDED = range(3)


class Footprint(NamedTuple):
    """Bytes beyond those of a graph's sources.

    Attributes:
        peak: The most that is held at once.
        least: The same, if MLX is made to wait for the device.
        largest: The largest single buffer.
    """

    peak: int = 0
    least: int = 0
    largest: int = 0


@dataclass(eq=False, slots=True)
class _Buffer:
    nbytes: int
    holders: int = 0


def footprint(ends: list[Node], *, on_cpu: bool) -> Footprint:
    """What evaluating `ends` takes. `on_cpu` is for wherever the CPU's kernels do the work."""
    order = evaluation_order(ends)
    ahead, waiting = (
        _Evaluation(order, ends, on_cpu, batches)
        for batches in (_BATCHES_AHEAD, _BATCHES_AHEAD_WHEN_WAITING)
    )
    return Footprint(max(ahead.peak, waiting.peak), waiting.peak, ahead.largest)


def evaluation_order(ends: list[Node]) -> list[Node]:
    """The first output of each primitive, in the order in which `mx.eval` queues them."""
    root, readers = Node(0, (), 0, "Synchronizer", ends), Counter[Node]()
    pending = [root]
    while pending:
        for node in pending.pop().inputs:
            if node.primitive:
                readers[first := node.outputs[0]] += 1
                pending += [first] * (readers[first] == 1)
    tape, postponed, done = [root], list[tuple[Node, int]](), 0
    while done < len(tape) or postponed:
        reader, start = (tape[done], 0) if done < len(tape) else postponed.pop()
        done = min(done + 1, len(tape))
        for position in range(start, len(reader.inputs)):
            if not (node := reader.inputs[position]).primitive:
                continue
            if len(tape) - done >= _WIDEST_QUEUE:
                postponed.append((reader, position))
                break
            readers[first := node.outputs[0]] -= 1
            tape += [first] * (not readers[first])
    return tape[:0:-1]


def viewed_input(node: Node) -> Node:
    """The input whose memory a view shares."""
    if node.primitive not in ("Depends", "CustomTransforms"):
        return node.inputs[0]
    position = node.outputs.index(node)
    return node.inputs[position - len(node.outputs) * (node.primitive != "Depends")]


def arithmetic(nodes: Iterable[Node]) -> float:
    """A rough measure of the time that `nodes` take, in elements written."""
    terms_per_element = 50  # A product runs about that much faster than a pass over memory.

    def cost(node: Node) -> float:
        if node.primitive == "Convolution":
            return node.size * (1 + math.prod(node.inputs[1].shape[1:]) / terms_per_element)
        if node.primitive in PRODUCTS:
            return node.size * (1 + node.inputs[0].shape[-1] / terms_per_element)
        return max(array.size for array in (node, *node.inputs))

    return sum(cost(node) for node in nodes if node.primitive and node.primitive not in VIEWS)


class _Evaluation:
    """One evaluation, with the queue at most `batches` ahead of the device."""

    def __init__(self, order: list[Node], ends: list[Node], on_cpu: bool, batches: float) -> None:
        self.peak = self.largest = self._held = 0
        self._on_cpu = on_cpu
        self._reads_left = Counter([*ends, *(node for op in order for node in op.inputs)])
        self._buffers: dict[Node, _Buffer] = {}
        self._layouts: dict[Node, int] = {}
        queue, queued = deque[tuple[float, list[_Buffer]]](), 0.0
        for op in order:
            queue.append(self._queue(op))
            queued += queue[-1][0]
            while queued > batches:
                share, buffers = queue.popleft()
                queued -= share
                self._release(buffers)

    def _queue(self, op: Node) -> tuple[float, list[_Buffer]]:
        """Allocate for `op`. Gives its share of a batch, and the buffers that it keeps alive."""
        self._reads_left.subtract(op.inputs)
        spent = [
            n for n in dict.fromkeys(op.inputs) if n in self._buffers and not self._reads_left[n]
        ]
        is_view = op.primitive in VIEWS and not (op.primitive in _RESHAPES and self._copies(op))
        donors = [] if is_view or op.primitive in _NEVER_IN_PLACE else spent.copy()
        for node in op.outputs:
            buffer = self._view(node) if is_view else self._result(node, donors)
            if buffer:
                self._buffers[node] = buffer
                buffer.holders += 1
        own = self._buffers.get(op)
        in_use = [
            b for n in (*op.inputs, *op.outputs) if (b := self._buffers.get(n)) and b is not own
        ]
        in_use += [self._allocate(nbytes) for nbytes in self._temporaries(op)]
        for buffer in in_use:
            buffer.holders += 1
        unread = [
            node for node in op.outputs if node in self._buffers and not self._reads_left[node]
        ]
        self._release([self._buffers.pop(node) for node in (*spent, *unread)])
        if self._on_cpu:
            return (1 if is_view else 2) / _CALLS, in_use
        elements = sum(node.size for node in (*op.inputs, *op.outputs))
        return 0 if is_view else min(1 / _KERNELS + elements / _ELEMENTS, 1), in_use

    def _copies(self, op: Node) -> bool:
        """Whether a reshape has to copy. Splitting an axis never does."""
        source = op.inputs[0]
        merges = sum(n > 1 for n in op.shape) <= sum(n > 1 for n in source.shape)
        is_needed = op.primitive == "Contiguous" or (merges and op.shape != source.shape)
        return is_needed and self._layouts.get(source, _DENSE) != _DENSE

    def _view(self, node: Node) -> _Buffer | None:
        source = viewed_input(node)
        layout, shape = self._layouts.get(source, _DENSE), source.shape
        if node.primitive == "Transpose" and node.shape == (*shape[:-2], *shape[:-3:-1]):
            layout = {_DENSE: _SWAPPED, _SWAPPED: _DENSE}.get(layout, _STRIDED)
        elif node.primitive == "Transpose":
            layout = _STRIDED
        elif node.primitive in _STRIDED_VIEWS and node.shape[1:] != shape[1:]:
            is_repeated = node.primitive == "Broadcast" and node.shape[-2:] == shape[-2:]
            layout = layout if is_repeated else _STRIDED
        self._layouts[node] = layout
        return self._buffers.get(source)

    def _result(self, node: Node, donors: list[Node]) -> _Buffer:
        for donor in donors:
            buffer = self._buffers[donor]
            fits = donor.shape == node.shape and buffer.nbytes == node.nbytes
            if fits and buffer.holders == 1 and self._layouts.get(donor, _DENSE) != _STRIDED:
                return buffer
        return self._allocate(node.nbytes)

    def _temporaries(self, op: Node) -> list[int]:
        """The copies that a kernel makes for itself."""
        if op.primitive in ("Matmul", "AddMM"):
            copied = [n for n in op.inputs[:2] if self._layouts.get(n) == _STRIDED]
            return [node.nbytes for node in copied] * self._on_cpu
        if op.primitive == "Convolution" and self._on_cpu:
            image, weight = op.inputs
            if image.shape[-1] == weight.shape[-1]:  # It pads the image, and unfolds every window.
                return [image.nbytes, op.size // op.shape[-1] * weight.nbytes // weight.shape[0]]
        return []

    def _allocate(self, nbytes: int) -> _Buffer:
        self._held += nbytes
        self.peak, self.largest = max(self.peak, self._held), max(self.largest, nbytes)
        return _Buffer(nbytes)

    def _release(self, buffers: list[_Buffer]) -> None:
        for buffer in buffers:
            buffer.holders -= 1
            self._held -= 0 if buffer.holders else buffer.nbytes
