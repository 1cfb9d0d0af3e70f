"""Parts of a model that are trained one after another in a step, as a GAN's two networks are."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import mlx.nn as nn
from mlx.optimizers import MultiOptimizer, Optimizer
from mlx.utils import tree_flatten

from workbench.engine.backend.internals import schedules_of
from workbench.engine.devices.device import logger
from workbench.engine.placement.layers import Layers
from workbench.errors import WorkbenchError, suggest
from workbench.records.plan import LOSS, OPTIMIZER


class Phase:
    """What one optimizer updates from one gradient. An ordinary step has one, with the path ""."""

    def __init__(self, path: str, optimizer: Optimizer, root: str = "") -> None:
        """`root` is the layer that the optimizer is given, from which its paths start."""
        self.path, self.optimizer, self.root = path, optimizer, root

    def covers(self, parameter: str) -> bool:
        return not self.path or f"{parameter}.".startswith(f"{self.path}.")

    def select(self, tree: Any) -> Any:
        """This phase's share of a tree that is shaped like the model."""
        if not self.path:
            return tree
        return pruned(tree, lambda path, leaf: leaf if self.covers(path) else None)

    def under_root(self, tree: Any) -> Any:
        for name in self.root.split(".") if self.root else ():
            keys = tree if isinstance(tree, dict) else range(len(tree))
            tree = next((tree[key] for key in keys if str(key) == name), {})
        return tree


class Phases(MultiOptimizer, Mapping[str, Optimizer]):
    """What `trainer.optimizer` is when there are several: each one under its layer's path."""

    def __init__(self, phases: list[Phase]) -> None:
        distinct = list({id(phase.optimizer): phase.optimizer for phase in phases}.values())
        super().__init__(distinct, [lambda *_: False] * (len(distinct) - 1))
        self._positions = {p.path: list(map(id, distinct)).index(id(p.optimizer)) for p in phases}
        self._roots = {phase.path: phase.root for phase in phases}

    def __getitem__(self, path: str) -> Optimizer:
        return self.optimizers[self._positions[path]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)

    def firsts(self) -> list[Phase]:
        """For each of the `optimizers`, the first phase that it serves."""
        firsts: dict[int, Phase] = {}
        for path, position in self._positions.items():
            firsts.setdefault(position, Phase(path, self[path], self._roots[path]))
        return list(firsts.values())

    def apply_gradients(self, gradients: Any, parameters: Any) -> Any:
        raise WorkbenchError(
            f"This stands for the optimizers of {list(self)}, and each updates its own layer. "
            f"Take one of them, as in trainer.optimizer[{next(iter(self))!r}]."
        )


def flat(*trees: Any) -> dict[str, Any]:
    """The leaves of all `trees` by path."""
    return {path: leaf for tree in trees for path, leaf in dict(tree_flatten(tree)).items()}


def pruned(tree: Any, leaf_at: Callable[[str, Any], Any], prefix: str = "") -> Any:
    """`tree` with what `leaf_at` gives for each leaf, and without those for which it gives None."""
    if not isinstance(tree, dict | list):
        return leaf_at(prefix[:-1], tree)
    pairs = tree.items() if isinstance(tree, dict) else enumerate(tree)
    branches = {key: pruned(branch, leaf_at, f"{prefix}{key}.") for key, branch in pairs}
    kept = {key: b for key, b in branches.items() if b is not None and tree_flatten(b)}
    # MLX goes by the position in a list, and skips an empty dict there.
    return [kept.get(n, {}) for n in branches] if isinstance(tree, list) and kept else kept


def phases_of(model: nn.Module, optimizer: Any, objective: Any) -> list[Phase]:
    """The phases that the arguments of `Trainer` ask for, in the order of the optimizers."""
    dicts = [given for given in (optimizer, objective) if isinstance(given, Mapping)]
    paths = list(dicts[0]) if dicts else [""]
    optimizers = optimizer if isinstance(optimizer, Mapping) else dict.fromkeys(paths, optimizer)
    for each in optimizers.values():
        if not isinstance(each, Optimizer):
            raise WorkbenchError(
                f"optimizer={each!r} is not an MLX optimizer. Pass an instance, such as "
                "mlx.optimizers.Adam(1e-3)."
            )
    if not dicts:
        return [Phase("", optimizer)]
    if not paths or list(dicts[-1]) != paths:
        raise WorkbenchError(
            f"The phases are given as {' and as '.join(str(list(given)) for given in dicts)}. "
            "There must be at least one, and optimizer and objective must name the same layers in "
            "the same order, which is the order in which they are trained."
        )
    layers = Layers(model)
    _require_parts(paths, layers)
    uses = list(map(id, optimizers.values()))
    for each in {id(each): each for each in optimizers.values() if schedules_of(each)}.values():
        if (count := uses.count(id(each))) > 1:
            logger.warning(
                "One %s serves %d phases, so its schedule advances %d times in each step. Give "
                "each phase an optimizer of its own.",
                *(type(each).__name__, count, count),
            )
    # As in a hand-written loop, an optimizer is given its own layer where it has just one.
    return [
        Phase(path, each, path if path in layers.by_path and uses.count(id(each)) == 1 else "")
        for path, each in optimizers.items()
    ]


def _require_parts(paths: list[Any], layers: Layers) -> None:
    names = [name for name in layers.names() if name not in (LOSS, OPTIMIZER)]
    for path in dict(tree_flatten(layers.model.parameters())):
        inside = path.removeprefix(owner := layers.owner_of(path)).lstrip(".")
        names.append(".".join(filter(None, [owner, inside.partition(".")[0]])))
    for path in paths:
        if path not in names:
            raise WorkbenchError(
                f"The phase {path!r} is not the path of a layer or a parameter of the model. "
                + suggest(path, filter(None, names))
            )
    for outer, inner in itertools.permutations(paths, 2):
        if not outer or inner.startswith(f"{outer}."):
            raise WorkbenchError(
                f"The phase {inner!r} lies inside the phase {outer!r}, and a weight belongs to one "
                "phase. Name layers that do not overlap."
            )
