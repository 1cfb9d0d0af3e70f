"""Chooses which layers to recompute."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from workbench.engine.placement.layers import lineage
from workbench.engine.placement.rules import Placement
from workbench.engine.tracing.trace import LayerCost

# A run of layers may keep at most one of this many equal shares of what the model keeps.
_SHARES = (2, 3, 4, 6, 8, 11, 16, 23, 32, 48, 64)


class Run(NamedTuple):
    """Layers that are called one after another, and would be recomputed as one."""

    layers: tuple[str, ...] = ()
    kept: int = 0
    output: int = 0
    arithmetic: float = 0.0
    has_a_rule: bool = False

    @property
    def saving(self) -> int:
        return self.kept - self.output

    def then(self, other: "Run") -> "Run":
        kept, arithmetic = self.kept + other.kept, self.arithmetic + other.arithmetic
        has_a_rule = self.has_a_rule or other.has_a_rule
        return Run(self.layers + other.layers, kept, other.output, arithmetic, has_a_rule)


def partitions(costs: dict[str, LayerCost], placement: Placement) -> list[list[Run]]:
    """Ways to divide the model into runs, the most promising first.

    In each, the runs that a rule asks for come first, and then those that save most for their time.
    """
    tree = _Tree(costs, placement)
    found = {tuple(tree.runs("", tree.whole[""].kept // shares)) for shares in _SHARES}
    useful = [[run for run in runs if run.saving > 0] for runs in sorted(found)]

    def kept_beyond_all(runs: list[Run]) -> int:
        # While a run is replayed, its activations and their gradients are all there.
        return 2 * max(run.kept for run in runs) - sum(run.saving for run in runs)

    return [
        sorted(runs, key=lambda run: (not run.has_a_rule, run.arithmetic / run.saving))
        for runs in sorted(filter(None, useful), key=kept_beyond_all)
    ]


class _Tree:
    """The layers that a pass called, each with the costs of all that is inside it."""

    def __init__(self, costs: dict[str, LayerCost], placement: Placement) -> None:
        called = [path for path in costs if path and path in placement.layers.by_path]
        self.whole = {path: Run((path,), output=costs[path].output) for path in called}
        self.whole[""] = Run()
        self._children: defaultdict[str, list[str]] = defaultdict(list)
        forbidden = (path for path in called if placement.recomputes(path) is False)
        self._forbidden = {outer for path in forbidden for outer in lineage(path)}
        for path in called:
            *outer, _ = inside = [known for known in lineage(path) if known in self.whole]
            self._children[outer[-1]].append(path)
            for layer in inside:
                run, own = self.whole[layer], costs[path]
                self.whole[layer] = run._replace(
                    kept=run.kept + own.kept,
                    arithmetic=run.arithmetic + own.arithmetic,
                    has_a_rule=run.has_a_rule or bool(placement.recomputes(path)),
                )

    def runs(self, parent: str, most: int) -> Iterator[Run]:
        """The layers in `parent`, in runs that keep about `most` bytes at most."""
        run = Run()
        for path in self._children[parent]:
            layer = self.whole[path]
            divides = path in self._forbidden or (layer.kept > most and self._children[path])
            if run.layers and (divides or run.kept + layer.kept > most):
                yield run
                run = Run()
            if not divides:
                run = run.then(layer)
            else:
                yield from self.runs(path, most)
        if run.layers:
            yield run
