"""Turns measured layers into a cost model, and a device for each layer into a few rules."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from workbench.engine.placement.routing import Routing
from workbench.engine.placement.rules import Placement, Rule
from workbench.engine.tracing.trace import Trace
from workbench.profiler.search import ON_CPU, ON_GPU, CostModel, Node
from workbench.records.plan import OPTIMIZER, PlannedOp

DEVICES = ("gpu", "cpu")


@dataclass(frozen=True)
class OnDevice:
    """The step with every movable layer on one device: its trace, and each layer's own time."""

    trace: Trace
    layer_ms: dict[str, float]


class Choices:
    """The layers that the user's rules leave free to move. A shared layer uses its first path.

    Args:
        routing: A routing that has only the user's rules.
    """

    def __init__(self, routing: Routing) -> None:
        self._routing, self._layers = routing, routing.placement.layers
        paths = self._layers.parents
        ruled = {self._name(path) for path in paths if routing.placement.rule_for(path)}
        self.movable = dict.fromkeys(name for name in map(self._name, paths) if name not in ruled)

    def may_move(self, path: str) -> bool:
        return self._name(path) in self.movable

    def _name(self, path: str) -> str:
        return self._layers.aliases(path)[0]

    def placement(self, devices: Mapping[str, str]) -> Placement:
        """The user's rules, after those that put each layer of `devices` on its device."""
        return Placement(self._layers, [*self._rules(devices), *self._routing.placement.rules])

    def _rules(self, devices: Mapping[str, str]) -> list[Rule]:
        parents = self._layers.parents
        inside: defaultdict[str, set[str]] = defaultdict(set)
        for path in reversed(parents):  # Children come after their parents.
            if device := devices.get(self._name(path)):
                inside[path].add(device)
            if (parent := parents[path]) is not None:
                inside[parent] |= inside[path]
        default = self._routing.devices.named(self._routing.default).name
        rules: dict[str, Rule] = {}
        now: dict[str | None, str] = {None: default}
        for path, parent in parents.items():
            name = self._name(path)
            shared = len(self._layers.aliases(path)) > 1
            # A layer with no ops of its own takes its children's device, if they have just one.
            alike = next(iter(inside[path])) if len(inside[path]) == 1 else now[parent]
            now[path] = devices.get(name, alike) if name in self.movable else now[parent]
            if name in self.movable and (now[path] != now[parent] or (shared and name in rules)):
                now[path] = rules.setdefault(name, Rule(name, None, now[path])).device
        return list(rules.values())

    def refused(self, measured: Mapping[str, OnDevice]) -> dict[str, str]:
        """The movable layers that a device refused an op of, and that device."""
        return {
            self._name(row.layer): row.from_device
            for result in measured.values()
            for row in result.trace.fallbacks.values()
            if row.kind in ("unsupported", "dtype")
            and row.from_device != row.to_device
            and self.may_move(row.layer)
        }

    def cost_model(
        self, measured: Mapping[str, OnDevice], crossing_ms: float, fixed: Mapping[str, str]
    ) -> CostModel:
        """The costs of the movable layers that run ops, apart from those that are `fixed`."""
        model = CostModel()
        gpu, cpu = (measured[device] for device in DEVICES)
        busy = {self._name(op.layer) for op in gpu.trace.ops} & set(self.movable) - set(fixed)
        for path in self._layers.parents:
            if (name := self._name(path)) in busy:
                on_gpu, on_cpu = model.layers.get(name, (0.0, 0.0))
                model.layers[name] = (on_gpu + gpu.layer_ms[path], on_cpu + cpu.layer_ms[path])

        # An op that stayed put when its layer moved is held by a rule, by code or by a refusal.
        held = {_place(op): ON_CPU for op in gpu.trace.ops if op.device == "cpu"}
        held |= {_place(op): ON_GPU for op in cpu.trace.ops if op.device == "gpu"}

        def node(op: PlannedOp) -> Node:
            name = self._name(op.layer)
            own = name if name in busy else ON_CPU if fixed.get(name) == "cpu" else ON_GPU
            return held.get(_place(op), own)

        for earlier, later in itertools.pairwise(gpu.trace.ops):
            if (pair := (node(earlier), node(later)))[0] != pair[1]:
                # The backward pass crosses wherever the forward pass did.
                model.crossings[pair] += crossing_ms * (1 if later.layer == OPTIMIZER else 2)
        return model


def _place(op: PlannedOp) -> tuple[str, ...]:
    return op.layer, op.op, op.source, op.dtype
