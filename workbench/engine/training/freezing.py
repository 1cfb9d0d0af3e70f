"""Which weights are frozen: the Freeze toggle, and the marks that any change leaves on a run."""

from collections.abc import Callable, Iterable, Mapping

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from workbench.engine.backend.calls import layer_name
from workbench.engine.backend.internals import frozen_keys
from workbench.engine.execution.transaction import refill
from workbench.engine.placement.layers import Layers, lineage
from workbench.engine.placement.routing import Routing
from workbench.errors import WorkbenchError
from workbench.records.events import FreezingChanged
from workbench.records.record import RunRecord

# A layer's path, and the name of one of its own weights. A shared layer's come under each path.
Weight = tuple[str, str]


class Freezing:
    """Follows what is frozen in a model, whoever freezes it.

    Attributes:
        frozen_by: For each weight that was trainable and is now frozen, the layer whose toggle
            froze it, or `None` if the user's code did.
        was_toggled: Whether a toggle has been used since the latest run ended.
    """

    def __init__(self, routing: Routing) -> None:
        self._routing = routing
        self.frozen_by: dict[Weight, str | None] = {}
        self.was_toggled = False
        self._known = self.now()
        self.go_on_from(0, self._known)

    @property
    def _layers(self) -> Layers:
        return self._routing.placement.layers

    def now(self) -> set[Weight]:
        layers = self._layers.by_path.items()
        return {(path, key) for path, module in layers for key in frozen_keys(module)}

    def put(self, frozen: Iterable[Weight]) -> None:
        """Freeze just these."""
        keys = by_layer(frozen)
        for path, module in self._layers.by_path.items():
            refill(frozen_keys(module), keys.get(path, []))

    def causes(self) -> dict[Weight, str | None]:
        """`frozen_by`, with what the user's code has frozen since the last `notice`."""
        return dict.fromkeys(sorted(self.now() - self._known)) | self.frozen_by

    def notice(self, by: Mapping[Weight, str | None] | None = None) -> bool:
        """Take in what has changed since the last call, and say whether anything has."""
        causes = self.causes() if by is None else by
        before, self._known = self._known, self.now()
        self.frozen_by = {
            weight: layer for weight, layer in causes.items() if weight in self._known
        }
        return before != self._known

    def toggle(self, layer: str, frozen: bool, check: Callable[[], object]) -> None:
        """Freeze or unfreeze `layer`. If `check` then raises, nothing has changed."""
        if layer not in self._layers.by_path:
            raise WorkbenchError(f"The model no longer has a layer {layer!r}.")
        before = self.now()
        weights = self._trainable_in(layer) if frozen else self._to_unfreeze(layer)
        if not weights:  # The click was for a state that has passed.
            return
        self.put(before | weights if frozen else before - weights)
        try:
            check()
        except BaseException:
            self.put(before)
            raise
        self.notice(self.frozen_by | dict.fromkeys(weights, layer))
        self.was_toggled = True

    def _inside(self, layer: str) -> dict[str, nn.Module]:
        """`layer` and its children, with the paths that they have elsewhere in the model."""
        layers = self._layers
        paths = (path for path in layers.by_path if layer in lineage(path))
        return {alias: layers.by_path[alias] for path in paths for alias in layers.aliases(path)}

    def _trainable_in(self, layer: str) -> set[Weight]:
        return {
            (path, _whole(module, key))
            for path, module in self._inside(layer).items()
            for key in _own_weights(module, module.trainable_parameter_filter)
        }

    def _to_unfreeze(self, layer: str) -> set[Weight]:
        """What was trainable before, so that the base of an adapter stays frozen."""
        inside = self._inside(layer)
        causes = {weight: by for weight, by in self.frozen_by.items() if weight[0] in inside}
        if own := {weight for weight, by in causes.items() if by in self._layers.aliases(layer)}:
            return own
        if self._trainable_in(layer):
            return set()
        earlier = {weight for weight, by in causes.items() if by is not None} or set(causes)
        weights = earlier or {
            (p, key) for p, module in inside.items() for key in _can_train(module)
        }
        if not weights:
            raise WorkbenchError(
                f"There is no weight that can be trained in {layer_name(layer)}. Quantised "
                "weights, integers and running statistics stay frozen."
            )
        return weights

    def go_on_from(self, step: int, trained: set[Weight]) -> None:
        """A run stands at `step`, which it took with `trained` frozen."""
        self._step, self._at_step, self._after_step = step, trained, trained

    def at(self, step: int) -> set[Weight]:
        """What was frozen during a run's latest `step`."""
        return self._at_step if step == self._step else self._after_step

    def mark(self, record: RunRecord) -> None:
        """Note how the next step differs from the latest. A change taken back leaves no mark."""
        step = record.step
        self._step, self._at_step, self._after_step = step, self.at(step), self._known
        changes = {"freeze": self._known - self._at_step, "unfreeze": self._at_step - self._known}
        words = [f"{verb} {what}" for verb, each in changes.items() if (what := self._name(each))]
        while record.freezes and record.freezes[-1].step > step:
            record.freezes.pop()
        if step and words:
            record.freezes.append(FreezingChanged(step + 1, ", ".join(words)))

    def _name(self, weights: set[Weight]) -> str:
        layers = self._layers
        # `freeze(keys="bias")` also leaves that name in the layers that have no bias.
        paths = {p for p, key in weights if key.split(".")[0] in layers.by_path.get(p, ())}
        owners = [p for p in layers.by_path if p in paths and p == layers.aliases(p)[0]]
        if len(owners) <= 2:
            return " and ".join(path or "<model>" for path in owners)
        block = max(set.intersection(*(set(lineage(path)) for path in owners)), key=len)
        return f"{len(owners)} layers" + (f" in {block}" if block else "")


def by_layer(weights: Iterable[Weight]) -> dict[str, list[str]]:
    """As a checkpoint stores them."""
    keys: dict[str, list[str]] = {}
    for path, key in sorted(weights):
        keys.setdefault(path, []).append(key)
    return keys


def weights_of(keys: Mapping[str, list[str]]) -> set[Weight]:
    return {(path, key) for path in keys for key in keys[path]}


def _own_weights(module: nn.Module, keep: Callable[..., bool]) -> dict[str, mx.array]:
    def is_own(holder: nn.Module, key: str, value: object) -> bool:
        return not isinstance(value, nn.Module) and keep(holder, key, value)

    return dict(tree_flatten(module.filter_and_map(is_own)))


def _whole(module: nn.Module, key: str) -> str:
    """MLX cannot train a model in which a list's items are frozen, but can if the list is."""
    name = key.split(".")[0]
    items = dict(tree_flatten(module[name], is_leaf=nn.Module.is_module)).values()
    return key if any(isinstance(item, nn.Module) for item in items) else name


def _can_train(module: nn.Module) -> list[str]:
    """Those of a layer's own weights that its `unfreeze` frees, and that take a gradient."""
    if "scales" in module and hasattr(module, "bits"):
        return []
    before = set(frozen_keys(module))
    try:
        # A parent's `unfreeze` would skip the override by which BatchNorm keeps its statistics.
        module.unfreeze(recurse=False)
        freed = before - frozen_keys(module)
    finally:
        refill(frozen_keys(module), before)
    weights = _own_weights(module, module.valid_parameter_filter)
    exact = {key for key, weight in weights.items() if not mx.issubdtype(weight.dtype, mx.inexact)}
    return [key for key in freed - exact if key.split(".")[0] in module]
