"""The rules that say where layers and ops run, and which layers are recomputed."""

import fnmatch
import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import mlx.nn as nn

from workbench.engine.backend.op_names import canonical_name, covered_by
from workbench.engine.devices.device import device_name
from workbench.engine.placement.layers import Layers, lineage
from workbench.errors import PlacementError, suggest
from workbench.records.plan import LOSS, OPTIMIZER

# A placement with no rule on recomputing is still written as version 1, for earlier releases.
VERSIONS = (1, 2)
EVERYTHING = "*"
_STACK = 3  # A list of so many layers that each have layers of their own is a stack of blocks.
RECOMPUTE = "<recompute>"
_CLASS = "class:"
_SHAPE = "{'version': 1, 'rules': [{'layers': 'encoder', 'op': None, 'device': 'cpu'}]}"
_RECOMPUTE_SHAPE = "{'layers': 'blocks.*', 'enabled': True}"


@dataclass(frozen=True)
class Rule:
    """`layers` is a path, a glob, "*", or "class:" and a class's name.

    A rule on recomputing has the `op` `RECOMPUTE`, and "on" or "off" for its `device`.
    """

    layers: str
    op: str | None
    device: str

    def __str__(self) -> str:
        layers = self.layers.removeprefix(_CLASS) or "the model"
        if self.op == RECOMPUTE:
            return f"{'never ' * (self.device == 'off')}recompute {layers}"
        return (
            f"{self.op} in {layers} on {self.device}" if self.op else f"{layers} on {self.device}"
        )


class Placement:
    """An immutable list of rules, matched against one model's layers."""

    def __init__(self, layers: Layers, rules: Iterable[Rule] = ()) -> None:
        self.layers = layers
        self.rules = tuple(rules)
        self._names = layers.names()
        self._known_names = set(self._names)
        self._rules_naming: dict[str, list[int]] = {}
        for order, rule in enumerate(self.rules):
            for path in self._matches(rule.layers):
                self._rules_naming.setdefault(path, []).append(order)
        self._covering: dict[tuple[str, str | None], list[Rule]] = {}

    def rule_for(self, path: str, op: str | None = None) -> Rule | None:
        """The rule that decides where `op` runs in the layer at `path`, or the layer itself."""
        rules = self.rules_covering(path, op)
        return rules[-1] if rules else None

    def rules_covering(self, path: str, op: str | None) -> list[Rule]:
        """The rules that apply, weakest first: an op rule wins, then a deeper, then a later one."""
        if (path, op) not in self._covering:
            depths: dict[int, int] = {}
            for depth, ancestor in enumerate(lineage(path)):
                for alias in self.layers.aliases(ancestor):
                    for order in self._rules_naming.get(alias, ()):
                        # A glob's `*` matches children too, yet it names only the topmost.
                        if order not in depths or self.rules[order].layers.startswith(_CLASS):
                            depths[order] = depth
            ranked = sorted(depths, key=lambda i: (self.rules[i].op is not None, depths[i], i))
            rules = [self.rules[order] for order in ranked]
            self._covering[path, op] = [r for r in rules if r.op is None or op in covered_by(r.op)]
        return self._covering[path, op]

    def recomputes(self, path: str) -> bool | None:
        """Whether a rule has the layer recomputed, or forbids that. `None` if there is no rule."""
        rule = self.rule_for(path, RECOMPUTE)
        return rule.device == "on" if rule and rule.op else None

    @functools.cached_property
    def recomputed(self) -> frozenset[str]:
        """The layers that the rules have recomputed, each in one piece.

        The model itself, a stack of blocks, and a layer with a rule further in go child by child.
        """
        if all(rule.op != RECOMPUTE for rule in self.rules):
            return frozenset()
        parents, divided = self.layers.parents, {""}
        # One replay of a whole stack would hold all that it was meant to save.
        blocks = Counter(
            parents[p] for p in {*parents.values()} if p and p.rpartition(".")[2].isdigit()
        )
        for stack in (path for path, count in blocks.items() if path and count >= _STACK):
            divided.update(lineage(stack))
        for path, parent in parents.items():
            rule = self.rule_for(path, RECOMPUTE)
            if parent and rule and rule.op and rule is not self.rule_for(parent, RECOMPUTE):
                divided.update(lineage(parent))
        whole = (path for path in self.layers.by_path if path not in divided)
        return frozenset(p for p in whole if parents[p] in divided and self.recomputes(p))

    def with_recompute(self, layers: object, enabled: object) -> "Placement":
        """A placement with one more rule on recomputing, or with `None` one fewer."""
        if not isinstance(enabled, bool | None):
            raise PlacementError(
                f"enabled={enabled!r} is not allowed. Give True to recompute, False to forbid it, "
                "or None to remove the rule."
            )
        if parts := {LOSS, OPTIMIZER}.intersection(selectors := self._selectors(layers)):
            raise PlacementError(f"{parts.pop()!r} cannot be recomputed. Name layers of the model.")
        word = {True: "on", False: "off", None: "auto"}[enabled]
        return self._with(selectors, RECOMPUTE, word)

    def with_rule(self, layers: object, device: object, op: object = None) -> "Placement":
        """A placement with one more rule, or with "auto" one fewer."""
        name = device_name(device)
        op_name = None if op is None else canonical_name(op)
        return self._with(self._selectors(layers), op_name, name)

    def _with(self, selectors: list[str], op: str | None, device: str) -> "Placement":
        replaced = {alias for selector in selectors for alias in self.layers.aliases(selector)}
        kept = [r for r in self.rules if r.layers not in replaced or r.op != op]
        added = [] if device == "auto" else [Rule(selector, op, device) for selector in selectors]
        return Placement(self.layers, kept + added)

    def with_changes(self, before: tuple[Rule, ...], after: "Placement") -> "Placement":
        """This placement, with the rules added and removed that make `after` of `before`."""
        added = [rule for rule in after.rules if rule not in before]
        gone = {
            (rule.layers, rule.op)
            for rule in (*added, *before)
            if rule in added or rule not in after.rules
        }
        return Placement(
            self.layers, [r for r in self.rules if (r.layers, r.op) not in gone] + added
        )

    def changes_since(self, before: tuple[Rule, ...]) -> str:
        """A few words on the rules that were added, or else on those that were removed."""
        changes = [str(rule) for rule in self.rules if rule not in before] or [
            f"removed: {rule}" for rule in before if rule not in self.rules
        ]
        return ", ".join(changes[:3]) + (f" and {len(changes) - 3} more" if changes[3:] else "")

    def to_json(self) -> dict[str, Any]:
        rules = [asdict(rule) for rule in self.rules if rule.op != RECOMPUTE]
        recompute = [
            {"layers": rule.layers, "enabled": rule.device == "on"}
            for rule in self.rules
            if rule.op == RECOMPUTE
        ]
        if recompute:
            return {"version": 2, "rules": rules, "recompute": recompute}
        return {"version": 1, "rules": rules}

    def from_json(self, value: object) -> "Placement":
        """A placement for the same model, from what `to_json` gave or a bare list of its rules."""
        rules, recompute = value, []
        if isinstance(value, Mapping):
            if value.get("version", 1) not in VERSIONS:
                raise PlacementError(
                    f"This placement has version {value['version']!r}, and this release reads "
                    f"versions up to {VERSIONS[-1]}. Upgrade mlx-workbench."
                )
            rules, recompute = value.get("rules", None if value else []), value.get("recompute", [])
        if not isinstance(rules, list | tuple) or not isinstance(recompute, list | tuple):
            raise PlacementError(f"{value!r} is not a placement, which looks like {_SHAPE}.")
        latest: dict[tuple[str, str | None], Rule] = {}
        for entry in rules:
            if not isinstance(entry, Mapping) or set(entry) - {"op"} != {"layers", "device"}:
                raise PlacementError(f"{entry!r} is not a rule. A placement looks like {_SHAPE}.")
            device = device_name(entry["device"])
            op = None if entry.get("op") is None else canonical_name(entry["op"])
            for selector in self._selectors(entry["layers"]):
                latest.pop((selector, op), None)
                latest[selector, op] = Rule(selector, op, device)
        # A rule that an edit leaves alone stays the same object, by which `autoplace` knows it.
        known = {rule: rule for rule in self.rules}
        placement = Placement(
            self.layers, (known.get(r, r) for r in latest.values() if r.device != "auto")
        )
        for entry in recompute:
            if not isinstance(entry, Mapping) or set(entry) != {"layers", "enabled"}:
                raise PlacementError(f"{entry!r} is not a rule such as {_RECOMPUTE_SHAPE}.")
            placement = placement.with_recompute(entry["layers"], entry["enabled"])
        return placement

    def _selectors(self, layers: object) -> list[str]:
        """The user's `layers` as text that can be stored. Each is checked to match something."""
        if isinstance(layers, nn.Module):
            if paths := self.layers.paths_of(layers):
                return paths
            raise PlacementError(
                f"This {type(layers).__name__} is not part of the model. Pass one of the model's "
                "own layers, or its path from model.named_modules()."
            )
        if isinstance(layers, type) and issubclass(layers, nn.Module):
            return self._class_selectors(layers)
        if isinstance(layers, list | tuple) and layers:
            return [selector for item in layers for selector in self._selectors(item)]
        if not isinstance(layers, str):
            raise PlacementError(
                f"Cannot place {layers!r}. Pass a layer's path, a glob, a module or a module class."
            )
        if not self._matches(layers):
            names = self._class_names() if layers.startswith(_CLASS) else self._names
            raise PlacementError(
                f"No layer matches {layers!r}. {suggest(layers, filter(None, names))}"
            )
        return [layers]

    def _class_selectors(self, kind: type[nn.Module]) -> list[str]:
        paths = [path for path, module in self.layers.by_path.items() if isinstance(module, kind)]
        if not paths:
            present = [name.removeprefix(_CLASS) for name in self._class_names()]
            raise PlacementError(
                f"No layer is of class {kind.__name__}. {suggest(kind.__name__, present)}"
            )
        # Two classes can share a name, and then only the paths say which was meant.
        selector = _CLASS + kind.__name__
        return [selector] if self._matches(selector) == paths else paths

    def _class_names(self) -> list[str]:
        return sorted({_CLASS + type(module).__name__ for module in self.layers.by_path.values()})

    def _matches(self, selector: str) -> list[str]:
        if selector in self._known_names:
            return [selector]
        if selector.startswith(_CLASS):
            return [
                path
                for path, module in self.layers.by_path.items()
                if any(_CLASS + kind.__name__ == selector for kind in type(module).__mro__)
            ]
        return [name for name in self._names if fnmatch.fnmatchcase(name, selector)]
