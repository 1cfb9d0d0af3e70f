"""The one walk of a model, which placement, rollback and checkpoints share."""

import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import mlx.nn as nn
from mlx.optimizers import Optimizer

from workbench.engine.backend.trees import like

CONTAINERS = (dict, list, tuple, deque)


class Node:
    """A value that a walk found. `holder[key]` reads it again, or replaces it.

    Attributes:
        path: The name of its root, and then each key on the way down.
    """

    __slots__ = ("_attribute", "holder", "key", "parent", "path", "value")

    def __init__(self, holder: Any, key: Any, parent: "Node | None" = None) -> None:
        self.holder, self.key, self.parent, self.value = holder, key, parent, holder[key]
        self.path: tuple[Any, ...] = (*parent.path, key) if parent else (key,)
        self._attribute = parent.attribute if parent and is_container(parent.value) else None

    def release(self) -> None:
        """Stop holding the value, which would keep old weights in memory. It is then read anew."""
        del self.value

    def __getattr__(self, name: str) -> Any:
        if name != "value":
            raise AttributeError(name)
        with suppress(LookupError, TypeError):  # It may be gone.
            return self.holder[self.key]

    @property
    def attribute(self) -> "Node":
        """The attribute or variable that holds it: itself, unless it lies in a plain container."""
        return self._attribute or self

    @property
    def name(self) -> str:
        """The dotted path below the root, as MLX names layers and parameters."""
        return ".".join(map(str, self.path[1:]))

    @property
    def full_name(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def owner(self) -> Any:
        """The layer or other object whose attribute holds the value. A root has none."""
        parent = self.attribute.parent
        return parent.value if parent else None

    def assign(self, value: Any) -> None:
        """Put `value` in this node's place. A class's namespace cannot be written directly."""
        if isinstance(self.holder, types.MappingProxyType):
            setattr(self.owner, self.key, value)
        else:
            self.holder[self.key] = value

    def ancestors(self) -> Iterator["Node"]:
        node = self.parent
        while node:
            yield node
            node = node.parent

    @property
    def is_cycle(self) -> bool:
        return any(node.value is self.value for node in self.ancestors())


class _InTuple:
    """Lets an item of a tuple be replaced, by replacing the tuple."""

    def __init__(self, node: Node) -> None:
        self._holder, self._key = node.holder, node.key

    def __getitem__(self, index: int) -> Any:
        return self._holder[self._key][index]

    def __setitem__(self, index: int, value: Any) -> None:
        old = self._holder[self._key]
        self._holder[self._key] = like(old, [*old[:index], value, *old[index + 1 :]])


def is_container(value: object) -> bool:
    return isinstance(value, CONTAINERS) and not isinstance(value, nn.Module)


def members(node: Node) -> list[Node]:
    """The items of a container, or the attributes of a layer or an optimizer."""
    value, found = node.value, []
    if isinstance(value, CONTAINERS):
        holder = _InTuple(node) if isinstance(value, tuple) else value
        keys = dict.keys(value) if isinstance(value, dict) else range(len(value))
        found += [Node(holder, key, node) for key in keys]
    if isinstance(value, nn.Module | Optimizer):
        found += [Node(vars(value), name, node) for name in vars(value)]
    return found


def walk(root: Node, members: Callable[[Node], list[Node]] = members) -> Iterator[Node]:
    """Every value from `root` down, in the order of definition and under each of its paths."""
    stack = [root]
    while stack:
        yield (node := stack.pop())
        if (found := members(node)) and not node.is_cycle:
            stack += reversed(found)


def walk_model(model: nn.Module) -> Iterator[Node]:
    return walk(Node({"model": model}, "model"))
