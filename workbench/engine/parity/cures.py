"""The rules that keep faulty parts off the device that gets them wrong."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass

from workbench.engine.placement.routing import Routing
from workbench.engine.placement.rules import Placement, Rule
from workbench.records.check import OWN_CODE, Compared


def other(device: str | None) -> str:
    return "cpu" if device == "gpu" else "gpu"


@dataclass
class _Rerouted(Routing):
    choose: Callable[[str, str | None], str | None] = lambda layer, op: None

    def wanted(self, layer: str, op: str | None = None) -> tuple[str, str]:
        name, reason = super().wanted(layer, op)
        return self.choose(layer, op) or name, reason


def rerouted(routing: Routing, choose: Callable[[str, str | None], str | None]) -> Routing:
    """A copy in which `choose` may name another device for an op, or with no op for its layer.

    Unlike rules, that can part a layer's own code from its ops.
    """
    return _Rerouted(**vars(routing.copy()), choose=choose)


def with_layers_swapped(routing: Routing, layers: Container[str]) -> Routing:
    """A copy with the own code of `layers` on the other device, and each op where it was."""

    def choose(layer: str, op: str | None) -> str | None:
        return other(routing.device_of(layer).name) if layer in layers and not op else None

    return rerouted(routing, choose)


def is_in_use(routing: Routing, row: Compared) -> bool:
    """Whether the rules put `row`'s part on the device that is at fault."""
    return routing.device_of(row.layer, _op_of(row)).name == row.device


def rule_for(routing: Routing, row: Compared) -> Rule | None:
    return routing.placement.rule_for(row.layer, _op_of(row))


def is_cured(routing: Routing, row: Compared) -> bool:
    """Whether a rule for this very part keeps it off the device at fault.

    A default or a broader rule does not count, since the next click may undo it.
    """
    rule = rule_for(routing, row)
    if rule is None or row.device is None or is_in_use(routing, row):
        return False
    return rule.layers == row.layer if row.op == OWN_CODE else rule.op is not None


def cured(routing: Routing, faults: Iterable[Compared]) -> Placement:
    """The placement with each fault moved, and the children of a moved layer left in place."""
    placement, faults = routing.placement, list(faults)
    for row in faults:
        placement = placement.with_rule(row.layer, other(row.device), _op_of(row))
    moved = {row.layer for row in faults if row.op == OWN_CODE}
    for child, parent in placement.layers.parents.items():
        if parent in moved and child not in moved:
            before = routing.device_of(child).name
            if routing.copy(placement=placement).device_of(child).name != before:
                placement = placement.with_rule(child, before)
    return placement


def _op_of(row: Compared) -> str | None:
    return None if row.op == OWN_CODE else row.op
