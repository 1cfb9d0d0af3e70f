"""The one walk of a model, which placement, rollback and checkpoints share."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import mlx.nn as nn
from mlx.optimizers import Optimizer

from workbench.engine.backend.trees import like

CONTAINERS = (dict, list, tuple, deque)


class Node:
    """A value that a walk found. `holder[key]` reads it again, or replaces it.

    Attributes:
        path: The name of its root, and then each key on the way down.
        attribute: The attribute or variable that holds it, which is the node itself unless the
            value lies in a plain container.
    """

    __slots__ = ("attribute", "holder", "key", "parent", "path", "value")

    def __init__(self, holder: Any, key: Any, parent: "Node | None" = None) -> None:
        self.holder, self.key, self.parent, self.value = holder, key, parent, holder[key]
        self.path: tuple[Any, ...] = (*parent.path, key) if parent else (key,)
        self.attribute: Node = parent.attribute if parent and is_container(parent.value) else self

    @property
    def name(self) -> str:
        """The dotted path below the root, as MLX names layers and parameters."""
        return ".".join(map(str, self.path[1:]))

    @property
    def owner(self) -> Any:
        """The layer or other object whose attribute holds the value. A root has none."""
        parent = self.attribute.parent
        return parent.value if parent else None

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
