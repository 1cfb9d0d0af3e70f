"""Reads from a graph whether it treats each row of a batch by itself, and how it adds them up.

The batch has a prime number of rows, which divides no other size in the graph. So an array's shape
says whether it still has the rows apart, or has pooled them. A comparison of numbers on a few rows
cannot replace this, since what it misses on those rows may matter on the next.
"""

import enum
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from workbench.engine.backend.footprint import VIEWS
from workbench.engine.backend.graph import Node
from workbench.engine.memory.constants import Constant

_SUMS = ("Sum", "Matmul")
_LINEAR = VIEWS | {"AsType", "Sum", "Add", "Subtract", "Negative", "Concatenate", "Full"}
# A count may be kept above zero by these, with a number of at most this.
_GUARDS = {"Maximum": 1, "Add": 1e-4}
_KEEPING_ORDER = {"AsType", "Broadcast", "Reshape", "ExpandDims", "Squeeze", "StopGradient", "Copy"}


class _Kind(enum.IntEnum):
    FREE = 0  # It does not depend on the batch.
    POSITIONS = 1  # It numbers the rows, which is harmless only to pick each row from itself.
    ROWS = 2
    POOLED = 3  # It is linear in sums over the rows.
    MIXED = 4


class Growth(NamedTuple):
    """The powers of the number of rows, and of the count, with which a value grows."""

    rows: float = 0
    counts: float = 0

    def times(self, other: "Growth", power: int = 1) -> "Growth":
        return Growth(self.rows + power * other.rows, self.counts + power * other.counts)


MEAN, SUM, MEAN_BY_COUNT = Growth(0, 0), Growth(1, 0), Growth(1, -1)
_IRREGULAR = Growth(math.nan)


class Pooling:
    """How each node of a graph depends on the `rows` rows of the `batch`'s nodes.

    Args:
        nodes: The graph, with inputs first.
        constants: Those of its ops, by the address of the result.
        count: The number that weights the batch. A sum may be divided by that, and by no other sum.
    """

    def __init__(
        self,
        nodes: Iterable[Node],
        constants: Mapping[int, Constant],
        batch: set[Node],
        weights: set[Node],
        rows: int,
        count: Node | None = None,
    ) -> None:
        self._rows, self._count, self._constants = rows, count, constants
        self._kinds: dict[Node, _Kind] = {}
        self._growths: dict[Node, Growth] = {}
        self._digests: dict[Node, int] = {}
        self._from_weights: set[Node] = set()
        nodes = list(nodes)
        for node in nodes:  # Two calls of `mask.sum()` are the same count.
            inputs = tuple(self._digests[source] for source in node.inputs)
            given = constants.get(node.address, Constant())[:2]
            is_source = node in weights or (node.size > 1 and not node.primitive)
            source = node.address if is_source else 0
            self._digests[node] = hash((node.primitive, node.shape, inputs, source, given))
            if node.primitive == "AsType" and node.inputs[0].itemsize == 1:  # a mask, as numbers
                self._digests[node] = inputs[0]
            if source or not self._from_weights.isdisjoint(node.inputs):
                self._from_weights.add(node)
        for node in nodes:
            self._kinds[node] = _Kind.ROWS if node in batch else self._kind(node)
            own = Growth(constants.get(node.address, Constant()).power + self._pools(node))
            self._growths[node] = self._growth(node).times(own)

    def growth_of(self, node: Node) -> Growth | None:
        """`None` unless `node` is made of sums over the rows, each of which goes by itself."""
        growth = self._growths[node]
        if self._kinds[node] == _Kind.FREE and growth == MEAN:
            return self.mean
        return growth if self._kinds[node] in (_Kind.FREE, _Kind.POOLED) else None

    @property
    def mean(self) -> Growth:
        """That of a value which the count weights rightly."""
        is_counted = self._count is not None and self._kinds[self._count] != _Kind.FREE
        return MEAN_BY_COUNT if is_counted else MEAN

    @property
    def count_is_guarded(self) -> bool:
        """Whether the count itself is kept above zero, so that an empty part's is not its own."""
        return self._count is not None and self._unguarded(self._count)[1]

    def has_a_row_each(self, node: Node) -> bool:
        is_apart = self._kinds[node] == _Kind.ROWS and self._growths[node] == MEAN
        return is_apart and self._has_rows(node, 1)

    def _has_rows(self, node: Node, axes: int | None = None) -> bool:
        return any(length and length % self._rows == 0 for length in node.shape[:axes])

    def _pools(self, node: Node) -> bool:
        takes_rows = any(map(self._has_rows, node.inputs))
        return node.primitive in _SUMS and takes_rows and not self._has_rows(node)

    def _kind(self, node: Node) -> _Kind:
        kinds = [self._kinds[source] for source in node.inputs]
        kind, has_rows = max(kinds, default=_Kind.FREE), self._has_rows(node)
        if kind == _Kind.MIXED or (has_rows and self._tells_rows_apart(node, kinds)):
            return _Kind.MIXED
        if node.primitive == "Arange" and has_rows:
            return _Kind.POSITIONS
        if kind == _Kind.POSITIONS:
            return kind if node.primitive in _KEEPING_ORDER else _Kind.MIXED
        if kind == _Kind.ROWS and not has_rows:
            return _Kind.POOLED if node.primitive in _SUMS else _Kind.MIXED
        if kind == _Kind.ROWS and node.size % self._rows**2 == 0:  # Each row meets each other.
            return _Kind.MIXED
        if kind == _Kind.POOLED and (has_rows or not self._is_linear(node, kinds)):
            return _Kind.MIXED
        return kind

    def _tells_rows_apart(self, node: Node, kinds: list[_Kind]) -> bool:
        """Whether a row of `node` depends on where in the batch it is, or on another row."""
        name, with_rows = node.primitive, list(map(self._has_rows, node.inputs))
        if name == "Gather" or (name.startswith("Scatter") and "Axis" not in name):
            indices = slice(1, None if name == "Gather" else -1)
            if not with_rows[0]:  # A table is looked up.
                return _Kind.POSITIONS in kinds
            return any(with_rows[indices]) and _Kind.POSITIONS not in kinds[indices]
        if name == "SliceUpdate" and not all(with_rows):
            return True
        if _Kind.POSITIONS in kinds:
            return name not in _KEEPING_ORDER
        return not any(with_rows) and name not in ("Broadcast", "Arange")

    def _is_linear(self, node: Node, kinds: list[_Kind]) -> bool:
        if _Kind.ROWS in kinds:
            return False
        if node.primitive == "Divide":
            return kinds[1] == _Kind.FREE or self._is_the_count(node.inputs[1])
        if node.primitive in ("Multiply", "Matmul"):
            return _Kind.FREE in kinds
        return node.primitive in _LINEAR or self._is_the_count(node)

    def _growth(self, node: Node) -> Growth:
        """What its inputs give it. Terms that grow differently cannot be weighted as one."""
        growths = [self._growths[source] for source in node.inputs]
        if node.primitive == "Divide":
            by_count = self._kinds[node.inputs[1]] == _Kind.POOLED
            return growths[0].times(Growth(0, 1) if by_count else growths[1], -1)
        if node.primitive in ("Multiply", "Matmul"):
            return growths[0].times(growths[1])
        if node.primitive not in _LINEAR and self._kinds[node] != _Kind.POOLED:
            return MEAN if all(growth == MEAN for growth in growths) else _IRREGULAR
        terms = {self._growths[n] for n in node.inputs if self._kinds[n] != _Kind.FREE}
        # A plain number, such as the zero that a sum starts from, has no gradient.
        others = {
            self._growths[n]
            for n in node.inputs
            if self._kinds[n] == _Kind.FREE
            and (n in self._from_weights or self._growths[n] != MEAN)
        }
        if len(terms) > 1 or len({sum(growth) for growth in terms | others}) > 1:
            return _IRREGULAR
        return next(iter(terms or others), MEAN)

    def _is_the_count(self, node: Node) -> bool:
        count = self._count
        return count is not None and self._unguarded(node)[0] == self._unguarded(count)[0]

    def _unguarded(self, node: Node) -> tuple[int, bool]:
        """The digest of the sum that `node` stands for, and whether it is kept above zero."""
        is_guarded = False
        while node.primitive in VIEWS or node.primitive in ("AsType", *_GUARDS):
            pooled = [source for source in node.inputs if self._kinds.get(source) != _Kind.FREE]
            numbers = self._constants.get(node.address, Constant()).numbers
            if most := _GUARDS.get(node.primitive):
                if not (numbers and all(0 <= number <= most for number in numbers)):
                    break
                is_guarded = True
            if len(pooled) != 1:
                break
            node = pooled[0]
        return self._digests[node], is_guarded
