"""Placement, rollback and checkpoints agree on what a model holds."""

import collections

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx.utils import tree_flatten

from workbench.engine.backend.walk import walk_model
from workbench.engine.checkpoints.contents import slots_of
from workbench.engine.execution.transaction import State
from workbench.engine.placement.layers import Layers

Pair = collections.namedtuple("Pair", "hidden cell")


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = {2: nn.Linear(1, 1, bias=False)}
        self.fixed = (nn.Linear(1, 1, bias=False),)
        self.queue = collections.deque([mx.zeros(1)])
        self._state = [Pair(mx.zeros(1), mx.ones(1))]


def test_all_three_find_the_same_arrays():
    model = Awkward()
    slots = slots_of(model)
    assert list(slots) == [
        "heads.2.weight",
        "fixed.0.weight",
        "_state.0.0",
        "_state.0.1",
        "queue.0",
    ]
    rolled_back = State({"model": model, "optimizer": optim.SGD(1)}).read()[: len(slots)]
    assert list(map(id, rolled_back)) == [id(slot.value) for slot in slots.values()]
    assert list(Layers(model).by_path) == ["", "heads.2", "fixed.0"]
    public = [path for path, slot in slots.items() if not slot.private]
    assert public == [path for path, _ in tree_flatten(model.parameters())]


def test_an_array_in_a_named_tuple_can_be_replaced():
    model = Awkward()
    slot = slots_of(model)["_state.0.1"]
    slot.holder[slot.key] = mx.array([5.0])
    assert model._state[0].cell.item() == 5


def test_a_layer_that_refers_to_its_parent_ends_the_walk():
    model = nn.Sequential(nn.Identity())
    model.layers[0].parent = model
    names = [node.name for node in walk_model(model) if isinstance(node.value, nn.Module)]
    assert names == ["", "layers.0", "layers.0.parent"]
    assert list(Layers(model).by_path) == ["", "layers.0"]
