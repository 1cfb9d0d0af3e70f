"""What is trained, and where its arrays are."""

import copy
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.optimizers import Optimizer

from workbench.engine.backend.internals import frozen_keys
from workbench.engine.backend.observer import observed_by
from workbench.engine.backend.trees import host_view, map_arrays
from workbench.engine.backend.walk import Node, walk_model
from workbench.engine.checkpoints.carried import Carried
from workbench.engine.checkpoints.surroundings import Surroundings
from workbench.engine.execution.transaction import refill
from workbench.engine.step.phases import Phases


@dataclass
class Contents:
    """A model with its optimizer.

    Attributes:
        masters: The float32 master weights by parameter path, where there are any.
        averages: The averaged weights by parameter path, where the trainer keeps any.
        overwritten: The paths of frozen arrays that training is known to have changed.
        carried: The Python values and the arrays outside the model that a step carries.
        surroundings: Those of a supervised run, for as long as it lasts.
    """

    model: nn.Module
    optimizer: Optimizer
    masters: dict[str, mx.array] = field(default_factory=dict)
    overwritten: set[str] = field(default_factory=set)
    carried: Carried | None = None
    averages: dict[str, mx.array] = field(default_factory=dict)
    surroundings: Surroundings | None = None


class Slot(NamedTuple):
    """Where a model keeps one array. A `private` one is not among its `parameters()`."""

    holder: Any
    key: Any
    private: bool
    frozen: bool

    @property
    def value(self) -> mx.array:
        return self.holder[self.key]


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """Every array of `model` by path. A shared layer's arrays come under each of its paths."""
    slots = {}
    for node in walk_model(model):
        if isinstance(node.value, mx.array):
            way = [node, *node.ancestors()][:-1]
            private = any(map(_hides_from_parameters, way))
            frozen = any(
                isinstance(n.holder, nn.Module) and n.key in frozen_keys(n.holder) for n in way
            )
            slots[node.name] = Slot(node.holder, node.key, private, private or frozen)
    return slots


def _hides_from_parameters(node: Node) -> bool:
    """MLX looks for parameters only in dicts, lists and attributes with no underscore."""
    if isinstance(node.holder, nn.Module):
        return str(node.key).startswith("_")
    return node.attribute is node or not isinstance(node.holder, dict | list)


@dataclass(frozen=True)
class Weights:
    """All that a model computes with at one moment, by path. Later steps do not alter it.

    Attributes:
        carried: For the settings of layers that training changes, such as a temperature.
    """

    arrays: dict[str, mx.array]
    masters: dict[str, mx.array]
    averages: dict[str, mx.array]
    carried: dict[str, Any] | None = None

    @classmethod
    def of(cls, contents: Contents) -> "Weights":
        arrays = {path: copy.copy(slot.value) for path, slot in slots_of(contents.model).items()}
        carried = map_arrays(copy.copy, contents.carried.take()) if contents.carried else None
        return cls(arrays, dict(contents.masters), dict(contents.averages), carried)

    def put(self, contents: Contents, *, everything: bool = False, quietly: bool = False) -> None:
        """`everything` and `quietly` are as for `Carried.restore`."""
        if contents.carried and self.carried:  # First, as it may change which arrays the model has.
            contents.carried.restore(self.carried, everything=everything, quietly=quietly)
        slots, layers = slots_of(contents.model), dict(contents.model.named_modules())
        for path, array in self.arrays.items():
            owner, _, name = path.rpartition(".")
            if path in slots:
                slots[path].holder[slots[path].key] = array
            elif owner in layers:  # A private buffer that the layer makes on first use.
                setattr(layers[owner], name, array)
        refill(contents.masters, self.masters)
        refill(contents.averages, self.averages)


def optimizer_name(optimizer: Optimizer) -> str:
    inner = ", ".join(map(optimizer_name, getattr(optimizer, "optimizers", ())))
    if isinstance(optimizer, Phases):
        inner = ", ".join(f"{path}: {optimizer_name(own)}" for path, own in optimizer.items())
    return type(optimizer).__name__ + (f"({inner})" if inner else "")


@contextmanager
def on_cpu() -> Iterator[None]:
    """Files are read and written by the CPU, and no placement rule applies to that."""
    with observed_by(None), mx.stream(mx.cpu):
        yield


def fingerprint(array: mx.array) -> str:
    return hashlib.sha256(np.ascontiguousarray(host_view(array)).data).hexdigest()[:32]


class FrozenArrays:
    """Notices which frozen arrays training overwrites, without reading them again and again."""

    def __init__(self, contents: Contents) -> None:
        self._overwritten = contents.overwritten
        # A handle of our own pins the memory, so an array that is still there is unchanged.
        self._pinned: dict[str, mx.array] = {}
        self._fingerprints: dict[str, str] = {}
        with on_cpu():
            for path, slot in slots_of(contents.model).items():
                if isinstance(slot.holder, nn.BatchNorm) and slot.key.startswith("running_"):
                    self._overwritten.add(path)
                if slot.frozen and path not in self._overwritten:
                    self._pinned[path] = copy.copy(slot.value)
                    self._fingerprints[path] = fingerprint(slot.value)

    def fingerprint_if_unchanged(self, path: str, slot: Slot) -> str | None:
        if slot.frozen and path in self._pinned:
            pinned, now = self._pinned[path], slot.value
            if (pinned.dtype, pinned.shape) == (now.dtype, now.shape) and (
                host_view(pinned).__array_interface__ == host_view(now).__array_interface__
                or fingerprint(now) == self._fingerprints[path]
            ):
                self._pinned[path] = copy.copy(now)
                return self._fingerprints[path]
        self._pinned.pop(path, None)
        if slot.frozen:
            self._overwritten.add(path)
        return None
