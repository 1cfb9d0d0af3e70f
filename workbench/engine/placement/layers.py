"""The layers of a model, by path and by identity."""

from collections import deque

import mlx.core as mx
import mlx.nn as nn

from workbench.engine.backend.internals import frozen_keys
from workbench.engine.backend.walk import Node, members, walk, walk_model
from workbench.records.plan import LOSS, OPTIMIZER


class Layers:
    """Every module of a model, in the order it was defined. A shared one has several paths.

    Modules are dicts: unhashable, falsy when empty, and equal when their contents are. So they
    are only ever keyed by path or by `id`.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.by_path: dict[str, nn.Module] = {}
        self.parents: dict[str, str | None] = {LOSS: None, OPTIMIZER: None}
        self._paths: dict[int, list[str]] = {}
        for node in walk_model(model):
            if isinstance(node.value, nn.Module) and not node.is_cycle:
                parent = node.attribute.parent
                self.by_path[node.name] = node.value
                self.parents[node.name] = parent.name if parent else None
                self._paths.setdefault(id(node.value), []).append(node.name)

    def paths_of(self, module: object) -> list[str]:
        """Every path of `module`; none if it is not part of the model."""
        return self._paths.get(id(module), [])

    def aliases(self, path: str) -> list[str]:
        """`path`, and the other paths of the same module."""
        return self.paths_of(self.by_path[path]) if path in self.by_path else [path]

    def path_under(self, module: object, caller: str) -> str | None:
        """The path of `module`. Of a shared module's paths, the one inside `caller` is chosen."""
        paths = self.paths_of(module)
        inside = (path for path in paths if path == caller or path.startswith(f"{caller}."))
        return next(inside, paths[0] if paths else None)

    def owner_of(self, parameter: str) -> str:
        """The path of the layer that holds a parameter."""
        return next(path for path in reversed(lineage(parameter)) if path in self.by_path)

    def same_as(self, other: "Layers") -> bool:
        mine, theirs = self.by_path, other.by_path
        return mine.keys() == theirs.keys() and all(mine[path] is theirs[path] for path in mine)

    def names(self) -> list[str]:
        """What a rule can name: layers, the lists that hold them, the loss and the optimizer."""
        prefixes = (prefix for path in self.by_path for prefix in lineage(path))
        return [*dict.fromkeys(prefixes), LOSS, OPTIMIZER]

    def parameter_counts(self) -> dict[str, tuple[int, int]]:
        """Each layer's parameters and how many are trainable, counting shared ones once."""
        own = {id(module): _own_parameters(module) for module in self.by_path.values()}
        inside: dict[str, set[int]] = {path: set() for path in self.by_path}
        for path, module in self.by_path.items():
            for ancestor in lineage(path):
                inside.get(ancestor, set()).add(id(module))
        return {
            path: (sum(own[key][0] for key in keys), sum(own[key][1] for key in keys))
            for path, keys in inside.items()
        }


def lineage(path: str) -> list[str]:
    """`path` and everything above it, from the top down. The list's index is the depth."""
    if path in (LOSS, OPTIMIZER, ""):
        return [path]
    parts = path.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def _own_parameters(module: nn.Module) -> tuple[int, int]:
    nodes = walk(Node([module], 0), lambda node: [] if _is_apart(node) else members(node))
    arrays = [(n.name, n.value.size) for n in nodes if isinstance(n.value, mx.array)]
    sizes = [(name, size) for name, size in arrays if not name.startswith("_")]
    frozen = frozen_keys(module)  # An item of a list is frozen by its own path, or by the list's.
    return sum(n for _, n in sizes), sum(n for name, n in sizes if frozen.isdisjoint(lineage(name)))


def _is_apart(node: Node) -> bool:
    """Whether `node` is a child layer, or a deque, in which MLX does not look for parameters."""
    return node.parent is not None and isinstance(node.value, nn.Module | deque)
