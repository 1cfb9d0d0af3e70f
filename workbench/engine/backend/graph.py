"""Reads a lazy graph with the size of every array, which MLX shows to C++ alone.

`mx.export_to_dot` leaves out the shapes, and `mx.export_function` refuses custom functions. So this
reads the fields that MLX's public header `array.h` declares, and never writes to them. Their places
are found on arrays whose contents are known, and `assumptions` tests the outcome.
"""

import ctypes
import functools
import io
import math
import os
import re
import struct
import sys
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from workbench.engine.backend.observer import observed_by

_WORD, _HANDLE = 8, 16  # The bytes of a pointer, and of an `array`, which is one shared pointer.
_LONGEST_RECORD = 512
_LABEL = re.compile(r'^\{ (\d+) \[label ="([^"]+)"', re.MULTILINE)


@dataclass(eq=False, slots=True)
class Node:
    """One array. A source, which is computed already or is a placeholder, has no `primitive`.

    Attributes:
        address: The same for all handles on the array, for as long as it lives.
        primitive: MLX's name for it, such as "Sum". Every fused kernel is "Compiled".
        outputs: All that its primitive computes, in order.
        is_placeholder: Whether it is a source with no value, as in `mx.compile` and `mx.vmap`.
    """

    address: int
    shape: tuple[int, ...]
    itemsize: int
    primitive: str = ""
    inputs: list["Node"] = field(default_factory=list, repr=False)
    outputs: list["Node"] = field(default_factory=list, repr=False)
    is_placeholder: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize


class _Record(NamedTuple):
    node: Node
    primitive: int
    inputs: tuple[int, ...]
    siblings: tuple[int, ...]
    position: int
    is_lazy: bool
    is_tracer: bool


def address_of(array: mx.array) -> int:
    """What `Node.address` is for `array`."""
    handle = array.__copy__()  # A new handle holds its pointer in itself, at a stated offset.
    offset = ctypes.c_int32.from_address(id(handle) + object.__basicsize__).value
    if not 0 < offset < mx.array.__basicsize__:
        raise ValueError("This is not the layout of an MLX array.")
    return _word(id(handle) + offset)


def read_graph(ends: Iterable[mx.array], sources: Container[int] = ()) -> dict[int, Node]:
    """All that leads from `sources` to `ends`, by address and with inputs first."""
    names = _names(ends := list(ends))
    nodes: dict[int, Node] = {}
    pending: list[int | _Record] = [address_of(end) for end in reversed(ends)]
    while pending:
        if not isinstance(item := pending.pop(), int):
            _link(item, names[item.primitive], nodes)
        elif item not in nodes:
            record = _read(item)
            if record.primitive and record.is_lazy and item not in sources:
                pending += [record, *reversed(record.inputs)]
            else:
                nodes[item] = record.node
    return nodes


def ancestors(ends: Iterable[Node], known: Container[Node] = ()) -> set[Node]:
    """`ends` and all that leads to them, except by way of the `known`."""
    found, pending = set[Node](), list(ends)
    while pending:
        if (node := pending.pop()) not in found and node not in known:
            found.add(node)
            pending += [*node.inputs, *node.outputs]
    return found


def is_computed(array: mx.array) -> bool:
    return not _read(address_of(array)).is_lazy


def is_traced(array: mx.array) -> bool:
    """Whether `array` was built inside a transform, from what that was given."""
    return _read(address_of(array)).is_tracer


def is_differentiated(array: mx.array) -> bool:
    """Whether a transform that is under way can ask for the gradient of `array`."""
    primal, stopped = _gradient_marks()
    seen, pending = set[int](), deque([address_of(array)])
    while pending:
        if (record := _read(pending.popleft())).primitive:
            if (kind := _word(record.primitive)) == primal:
                return True
            if kind != stopped:
                pending += [address for address in record.inputs if address not in seen]
                seen.update(record.inputs)
        elif record.is_tracer and not record.is_lazy:  # A computed primal gets no primitive.
            return True
    return False


@functools.cache
def _gradient_marks() -> tuple[int, int]:
    """The classes of the primitives that begin and stop a gradient, by their tables of methods."""
    kinds: list[int] = []

    def function(primal: mx.array) -> mx.array:
        marked = [primal, mx.stop_gradient(primal)]
        kinds.extend(_word(_read(address_of(array)).primitive) for array in marked)
        return primal

    with observed_by(None), mx.stream(mx.cpu):
        mx.grad(function)(mx.array(1.0) + 1)
    return kinds[0], kinds[1]


def _link(record: _Record, name: str, nodes: dict[int, Node]) -> None:
    records = sorted([record, *map(_read, record.siblings)], key=lambda each: each.position)
    inputs, outputs = [nodes[address] for address in record.inputs], [r.node for r in records]
    for node in outputs:
        node.primitive, node.inputs, node.outputs = name, inputs, outputs
        nodes.setdefault(node.address, node)


def _names(ends: list[mx.array]) -> dict[int, str]:
    """The drawing of a graph gives each primitive's address beside its name."""
    mx.export_to_dot(drawing := io.StringIO(), ends)
    return {
        int(address): "Compiled" if name.startswith("Compiled") else name
        for address, name in _LABEL.findall(drawing.getvalue())
    }


def _read(address: int) -> _Record:
    layout = _layout()
    first, last, itemsize, primitive, status, is_tracer, *vectors, position = layout.unpack(
        _bytes_at(address, layout.size)
    )
    shape = tuple(memoryview(_bytes_at(first, last - first)).cast("i"))
    inputs, siblings = (
        tuple(memoryview(_bytes_at(start, end - start)).cast("Q")[::2]) if start else ()
        for start, end in (vectors[:2], vectors[2:])
    )
    node = Node(address, shape, itemsize, is_placeholder=status == 0 and not primitive)
    return _Record(node, primitive, inputs, siblings, position, status == 0, is_tracer)


@functools.cache
def _layout() -> struct.Struct:
    """Finds the shape, the count of elements and the inputs. The other fields lie beside those."""
    with observed_by(None):
        sample = mx.concatenate([mx.zeros((101, 7), stream=mx.cpu)] * 3, stream=mx.cpu)
    address, places = address_of(sample), range(0, _LONGEST_RECORD, _WORD)
    # A short shape is stored just behind the pointers to it, and the count comes after its room.
    # The pointer alone does not tell, as stale bytes in a field's padding may look like one.
    sizes = struct.pack("2i", *sample.shape)
    shape = next(
        n
        for n in places
        if _word(address + n) == (start := address + n + 3 * _WORD)
        and _bytes_at(start, len(sizes)) == sizes
    )
    size = next(n for n in places if n > shape + 8 * _WORD and _word(address + n) == sample.size)
    inputs = next(
        n
        for n in places
        if n > size and _word(address + n + _WORD) - _word(address + n) == 3 * _HANDLE
    )
    ends, dtype, primitive, status = f"{shape}x2Q{size - shape - _WORD}x", "4xB3x", "Q8x", "i"
    is_tracer, vectors = f"{inputs - size - 84}x?47x", "2Q8x2Q8x"
    return struct.Struct(f"={ends}{dtype}{primitive}{status}{is_tracer}{vectors}I")


def _word(address: int) -> int:
    return int.from_bytes(_bytes_at(address, _WORD), sys.byteorder)


_bytes_at: Callable[[int, int], bytes] = ctypes.string_at


@contextmanager
def cautiously() -> Iterator[None]:
    """For a test of another MLX: read through a pipe, where a wrong address is only an error."""
    global _bytes_at
    source, sink = os.pipe()

    def through_the_pipe(address: int, length: int) -> bytes:
        if not 0 <= length <= _LONGEST_RECORD:
            raise ValueError("This is not the layout of an MLX array.")
        written = os.write(sink, (ctypes.c_char * length).from_address(address))
        return os.read(source, written) if written else b""

    _bytes_at = through_the_pipe
    try:
        yield
    finally:
        _bytes_at = ctypes.string_at
        os.close(source)
        os.close(sink)
