"""Reads from a graph whether it treats each row of a batch by itself.

The batch has a prime number of rows, which divides no other size in the graph. So an array's shape
says whether it still has the rows apart, or has pooled them. A comparison of numbers on a few rows
cannot replace this, since what it misses on those rows may matter on the next.
"""

import enum
from collections.abc import Iterable

from workbench.engine.backend.footprint import VIEWS
from workbench.engine.backend.graph import Node

_SUMS = ("Sum", "Matmul")
_LINEAR = VIEWS | {"AsType", "Sum", "Add", "Subtract", "Negative", "Concatenate", "Full"}
# A count may pass through these on its way to the division, as to be kept above zero.
_GUARDS = VIEWS | {"AsType", "Maximum", "Add"}


class _Kind(enum.IntEnum):
    FREE = 0  # It does not depend on the batch.
    ROWS = 1
    POOLED = 2  # It is linear in sums over the rows.
    MIXED = 3


class Pooling:
    """How each node of a graph depends on the `rows` rows of the `batch`'s nodes.

    Args:
        nodes: The graph, with inputs first.
        count: The number that weights the batch. A sum may be divided by that, and by no other sum.
    """

    def __init__(
        self, nodes: Iterable[Node], batch: set[Node], rows: int, count: Node | None = None
    ) -> None:
        self._rows, self._count = rows, count
        self._kinds: dict[Node, _Kind] = {}
        self._digests: dict[Node, int] = {}
        nodes = list(nodes)
        for node in nodes:
            # Two calls of `mask.sum()` are the same count. Constants have no values here.
            inputs = tuple(self._digests[source] for source in node.inputs)
            source = node.address if node.size > 1 and not node.primitive else 0
            self._digests[node] = hash((node.primitive, node.shape, inputs, source))
        for node in nodes:
            self._kinds[node] = _Kind.ROWS if node in batch else self._kind(node)

    def is_a_sum(self, node: Node) -> bool:
        """Whether `node` is made of sums over the rows, each of which goes by itself."""
        return self._kinds[node] in (_Kind.FREE, _Kind.POOLED)

    def has_a_row_each(self, node: Node) -> bool:
        return self._kinds[node] == _Kind.ROWS and bool(node.shape) and self._has_rows(node, 1)

    def _has_rows(self, node: Node, axes: int | None = None) -> bool:
        return any(length % self._rows == 0 for length in node.shape[:axes])

    def _kind(self, node: Node) -> _Kind:
        kinds = [self._kinds[source] for source in node.inputs]
        kind = max(kinds, default=_Kind.FREE)
        if kind == _Kind.ROWS and not self._has_rows(node):
            return _Kind.POOLED if node.primitive in _SUMS else _Kind.MIXED
        if kind == _Kind.ROWS and node.size % self._rows**2 == 0:  # Each row meets each other.
            return _Kind.MIXED
        if kind == _Kind.POOLED and (self._has_rows(node) or not self._is_linear(node, kinds)):
            return _Kind.MIXED
        return kind

    def _is_linear(self, node: Node, kinds: list[_Kind]) -> bool:
        if _Kind.ROWS in kinds:
            return False
        if node.primitive == "Divide":
            return kinds[1] == _Kind.FREE or self._is_the_count(node.inputs[1])
        if node.primitive in ("Multiply", "Matmul"):
            return _Kind.FREE in kinds
        return node.primitive in _LINEAR or self._is_the_count(node)

    def _is_the_count(self, node: Node) -> bool:
        return self._count is not None and self._unguarded(node) == self._unguarded(self._count)

    def _unguarded(self, node: Node) -> int:
        while node.primitive in _GUARDS:
            pooled = [source for source in node.inputs if self._kinds.get(source) != _Kind.FREE]
            if len(pooled) != 1:
                break
            node = pooled[0]
        return self._digests[node]
