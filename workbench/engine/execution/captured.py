"""Everything that a step can read: its arrays, and the Python values around them.

The arrays become the compiled step's inputs. Compilation freezes the Python values, so they are
recorded as facts, and a step is traced again when one changes. This is the guard's quick first
line. `signature` is the second, which catches what no walk can reach.
"""

import copy
import functools
import io
import itertools
import types
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from operator import attrgetter, getitem, is_
from queue import SimpleQueue
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.engine.backend.code import names_in
from workbench.engine.backend.mlx_errors import is_failed_factorisation
from workbench.engine.backend.random_state import GENERATORS
from workbench.engine.backend.source_lines import shown_name
from workbench.engine.backend.trees import host_view
from workbench.engine.backend.walk import Node, is_container, walk
from workbench.engine.execution.reach import MAX_ITEMS, PLAIN, Reach, is_in_state, is_opaque
from workbench.records.run import Run

KeyPath = tuple[Any, ...]

_MAX_MLX_ITEMS, _MAX_CHECKSUMMED = 16, 2**17
_ADVANCING = ("__next__", "send", "readline", "get", "get_nowait")
FORM = attrgetter("shape", "dtype")


class Same:
    """Equal where `key` is. It keeps `value` alive, so that an address in `key` is not reused."""

    __slots__ = ("key", "value")

    def __init__(self, value: Any, key: Hashable = None) -> None:
        self.value, self.key = value, key or id(value)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.key == self.key


class Captured:
    """One walk from the named `roots`.

    Attributes:
        nodes: Every value in reach, by its path.
        facts: By path, what must stay the same for a compiled step to stay right.
        slots: The arrays of layers and optimizers, which a step takes in and gives back.
        buffers: The other arrays and the sets, which code can change in place.
        generators: NumPy's and Python's random generators.
        restless: What may change at each step and cannot be compared: iterators, and a live run.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        self.reach = reach = Reach()
        self.nodes: dict[KeyPath, Node] = {}
        self.facts: dict[KeyPath, Hashable] = {}
        self.slots: list[Node] = []
        self.buffers: list[Node] = []
        self.generators: list[Node] = []
        self._plain: list[Node] = []
        self._tuples: list[Node] = []
        for name in roots:
            for node in walk(Node(roots, name), reach.members):
                self._note(node)
        names = {name for function in reach.functions for name in names_in(function.__code__).lines}
        self.restless = [node for node in self._plain if _is_restless(node, names)]

        # The same in flat lists, which `still_holds` can compare without a Python loop.
        self._slot_places, self._places = _places(self.slots), _places(self._plain)
        self._forms = [FORM(node.value) for node in self.slots]
        self._values = [node.value for node in self._plain]
        self._lengths = list(map(len, reach.containers))
        self._sets = [node.value for node in self.buffers if _is_small_set(node.value)]
        self._set_items = list(map(frozenset, self._sets))
        self._arrays = [node for node in self.buffers if not _is_small_set(node.value)]
        self.has_float64 = any(dtype == mx.float64 for _, dtype in self._forms)
        for node in (*self.slots, *self._tuples):
            node.release()

    @property
    def iterators(self) -> list[Node]:
        """The restless values that the step itself uses up, and that nothing can put back."""
        return [node for node in self.restless if not is_opaque(type(node.value))]

    def read(self) -> list[mx.array]:
        return list(map(getitem, *self._slot_places))

    def write(self, arrays: list[mx.array]) -> None:
        for holder, key, array in zip(*self._slot_places, arrays, strict=True):
            holder[key] = array

    def still_holds(self) -> bool:
        """Whether a new walk would find the same. This is many times quicker than one."""
        try:
            arrays = self.read()
            return (
                all(map(is_, map(getitem, *self._places), self._values))
                and list(map(len, self.reach.containers)) == self._lengths
                and set(map(type, arrays)) <= {mx.array}
                and list(map(FORM, arrays)) == self._forms
                and self._sets == self._set_items
                and not any(map(self.has_changed, self._arrays))
                and all(_shape_of(n.holder[n.key]) == self.facts[n.path] for n in self._tuples)
            )
        except (LookupError, TypeError, ValueError):  # something has gone
            return False

    def has_changed(self, buffer: Node) -> bool:
        return _contents(buffer.value) != self.facts[buffer.path]

    def shared_slots(self, arrays: list[mx.array], positions: Sequence[int]) -> list[Node]:
        """Of the slots at `positions`, those whose handle in `arrays` is also held elsewhere."""
        holders = Counter(map(id, (*arrays, *(node.value for node in self.buffers))))
        return [self.slots[n] for n in positions if holders[id(arrays[n])] > 1]

    def large_contents(self) -> dict[KeyPath, int]:
        """Checksums of what is too large to compare at each step, though not to read at times."""
        found = {}
        for node in self._plain:
            value = node.value
            if isinstance(value, np.ndarray) and MAX_ITEMS < value.size <= _MAX_CHECKSUMMED:
                found[node.path] = zlib.crc32(value.tobytes())
            elif is_container(value) and MAX_ITEMS < len(value) <= _MAX_CHECKSUMMED:
                items = value.values() if isinstance(value, dict) else value
                found[node.path] = hash(
                    tuple(i if type(i) in (int, float) else id(i) for i in items)
                )
        return found

    def changes_since(self, before: "Captured") -> list[Node]:
        """The nodes that are new or gone, or whose fact differs."""
        old, new, nodes = before.facts, self.facts, before.nodes | self.nodes
        return [node for path, node in nodes.items() if old.get(path) != new.get(path)]

    def line_of(self, *names: str) -> str:
        """The user's last line that has one of `names`, in the first function that does."""
        for name, function in itertools.product(names, self.reach.functions):
            if line := names_in(function.__code__).lines.get(name):
                return f"{shown_name(function.__code__.co_filename)}:{line}"
        return ""

    def _note(self, node: Node) -> None:
        value, path = node.value, node.path
        self.nodes[path] = node
        if is_slot(node):
            self.slots.append(node)
            self.facts[path] = (len(self.slots), *FORM(value))
            return
        # Writing an array of a tuple makes a new tuple, so its identity says nothing.
        is_rebuilt = isinstance(value, tuple) and is_in_state(node)
        (self._tuples if is_rebuilt else self._plain).append(node)
        if isinstance(value, PLAIN):
            self.facts[path] = repr(value)
        elif isinstance(value, mx.array | np.ndarray | set | frozenset):
            self.facts[path] = _contents(value)
            self.buffers.append(node)
        elif is_container(value):
            self.facts[path] = _shape_of(value)
        elif isinstance(value, types.MethodType):  # It is a new object at each access.
            self.facts[path] = Same(value, (id(value.__func__), id(value.__self__)))
        else:
            self.facts[path] = Same(value)
            if isinstance(value, GENERATORS):
                self.generators.append(node)


def is_slot(node: Node) -> bool:
    return isinstance(node.value, mx.array) and is_in_state(node)


def names_in_use(captured: Captured) -> set[str]:
    """The names in the step's code. A method counts only if other such code names it."""
    methods, names = defaultdict[str, list[Any]](list), set[str]()
    pending: list[Any] = []
    followed = set(map(id, captured.reach.functions))
    for node in captured.nodes.values():
        if id(node.value) in followed:
            way = (node, *node.ancestors())
            name = next((n.key for n in way if isinstance(n.holder, types.MappingProxyType)), "__")
            (pending if name.startswith("__") else methods[name]).append(node.value)
    while pending:
        names |= (named := set(names_in(pending.pop().__code__).lines))
        pending += [method for name in named for method in methods.pop(name, ())]
    return names


def _places(nodes: list[Node]) -> tuple[list[Any], list[Any]]:
    return [node.holder for node in nodes], [node.key for node in nodes]


def _is_restless(node: Node, names: set[str]) -> bool:
    if is_opaque(type(node.value)):
        holds_a_run = "run" in names and hasattr(type(node.value), "fit")
        return "step" in names and (holds_a_run or isinstance(node.value, Run))
    if isinstance(node.value, io.IOBase) and (node.value.closed or not node.value.readable()):
        return False
    is_used = isinstance(node.owner, types.FunctionType | functools.partial) or (
        node.key == "__self__" and getattr(node.owner, "__name__", "") in _ADVANCING
    )
    is_named = is_used or node.attribute.key in names
    return is_named and (hasattr(type(node.value), "__next__") or type(node.value) is SimpleQueue)


def _is_small_set(value: object) -> bool:
    return isinstance(value, set | frozenset) and len(value) <= MAX_ITEMS


def _shape_of(container: Any) -> Hashable:
    """The fact for a container. The walk does not go through a large one of plain values."""
    if len(container) > MAX_ITEMS:
        return Same(container, (id(container), len(container)))
    return type(container), len(container)  # type: ignore[return-value]


def _contents(value: Any) -> Hashable:
    """The fact for an array or a set, which can be changed in place."""
    if isinstance(value, set | frozenset):
        return frozenset(value) if _is_small_set(value) else len(value)
    if isinstance(value, np.ndarray):
        return (value.shape, value.tobytes()) if value.size <= MAX_ITEMS else Same(value)
    try:
        memory = host_view(value)
    except (ValueError, RuntimeError) as error:  # An array left over from a trace has no value.
        if is_failed_factorisation(error):
            raise  # MLX reports that only once.
        return Same(value)
    if value.size <= _MAX_MLX_ITEMS:
        return *FORM(value), memory.tobytes()
    # MLX never writes to memory that another handle holds, so the address stands for the values.
    return Same(copy.copy(value), (*FORM(value), memory.ctypes.data, memory.strides))
