"""Takes an epoch's batches a step at a time, and the next ones early where that is harmless."""

import gc
import inspect
import itertools
import types
from collections.abc import Iterator
from time import perf_counter

import mlx.nn as nn
from mlx.optimizers import Optimizer

from workbench.engine.backend.mlx_errors import is_incurable
from workbench.engine.backend.walk import Node, walk
from workbench.engine.data.batch import Batch
from workbench.engine.execution.reach import Reach


class Groups:
    """An epoch's batches in groups, one group a step.

    Attributes:
        seconds: How long the latest group took to make.
    """

    def __init__(self, batches: Iterator[Batch], size: int) -> None:
        self._batches, self._size = batches, size
        self._ready: list[Batch] | BaseException | None = None
        self.seconds = 0.0

    @property
    def is_ready(self) -> bool:
        return self._ready is not None

    def prefetch(self) -> list[Batch]:
        """Make the next group. An error waits for `take`, so the step under way can finish."""
        if self._ready is None:
            began = perf_counter()
            try:
                self._ready = list(itertools.islice(self._batches, self._size))
            except BaseException as error:
                if isinstance(error, Exception) and is_incurable(error):
                    raise  # It may be that step's own failure, which MLX reports only once.
                self._ready = error
            self.seconds = perf_counter() - began
        return self._ready if isinstance(self._ready, list) else []

    def take(self) -> list[Batch]:
        self.prefetch()
        group, self._ready = self._ready or [], None
        if isinstance(group, BaseException):
            raise group
        return group


def can_see_training(source: object) -> bool:
    """Whether the code of an iterable can reach a layer, an optimizer, a trainer or a run."""
    return type(source) not in (list, tuple) and any(
        isinstance(node.value, nn.Module | Optimizer)
        or str(type(node.value).__module__).startswith(("workbench.engine", "workbench.records"))
        for node in walk(Node({"data": source}, "data"), _ReachOfIterators().members)
    )


class _ReachOfIterators(Reach):
    """Also goes into a generator under way, and into wrappers such as `map` and `islice`."""

    def _outside(self, node: Node) -> list[Node]:
        value = node.value
        if inspect.isgenerator(value) and (frame := value.gi_frame):
            cells = tuple(types.CellType() for _ in frame.f_code.co_freevars)
            function = types.FunctionType(frame.f_code, frame.f_globals, closure=cells)
            held = [function, value.gi_yieldfrom, *frame.f_locals.values()]
        elif isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools"):
            held = gc.get_referents(value)
        else:
            return super()._outside(node)
        return [Node(held, index, node) for index in range(len(held))]
