"""A recomputed layer trains exactly as a plain loop does, whatever its code is like."""

import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import workbench as wb
from tests.engine.memory.sized import chain, data, peak_of, trainer_with
from tests.engine.plain import (
    X,
    Y,
    after_step,
    assert_same,
    fit,
    network,
    plainly_trained,
    trainer_for,
)
from workbench.records.run import record_of


class Block(nn.Module):
    """Two dense layers around `body(self, hidden)`."""

    def __init__(self, body):
        super().__init__()
        mx.random.seed(2)
        self.first, self.second, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm(4)
        self.dropout, self.body, self.calls = nn.Dropout(0.4), body, 0

    def __call__(self, x):
        return self.second(self.body(self, mx.tanh(self.first(x))))


def counting(block, h):
    block.calls += 1
    return h * (1 + block.calls / 10)


def in_place(block, h):
    alias = h
    h *= 2
    h[:, 0] = h[:, 1] ** 2
    return alias + mx.sin(h)


def dense(block, h):
    features = [h]
    for _ in range(2):
        features.append(mx.tanh(mx.concatenate(features, axis=1))[:, -4:])
    return sum(features)


def changes_a_constant(block, h):
    scale = np.ones(4, np.float32)
    for _ in range(2):
        h = mx.tanh(h * scale)
        scale += 1
    return h


@mx.custom_function
def steep(x):
    return mx.tanh(x)


steep.vjp(lambda x, cotangent, output: 3 * cotangent)

BODIES = {
    "dropout and statistics": lambda block, h: block.dropout(block.norm(h)),
    "several draws": lambda block, h: (
        h * mx.random.uniform(shape=h.shape)
        + mx.random.normal(h.shape) * mx.random.laplace(shape=h.shape) * h
    ),
    "a key of its own": lambda block, h: h * mx.random.normal(h.shape, key=mx.random.key(3)),
    "a counter": counting,
    "in place": in_place,
    "a growing list": dense,
    "a changing constant": changes_a_constant,
    "a custom gradient": lambda block, h: steep(h * 2) * h,
    "a checkpoint": lambda block, h: mx.checkpoint(mx.sin)(h * 2) * h,
    "a stopped gradient": lambda block, h: h * mx.stop_gradient(h * 2),
    "an inner gradient": lambda block, h: mx.grad(lambda a: mx.sin(a * h).sum())(h),
    "an inner vmap": lambda block, h: mx.vmap(lambda row: row * row.sum())(h * 2),
    "a value read": lambda block, h: h * (2 if h.sum().item() > 0 else 3),
    "indices": lambda block, h: mx.take_along_axis(h, mx.stop_gradient(mx.argsort(h, axis=1)), 1),
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_a_recomputed_layer_trains_as_in_a_plain_loop(body):
    trainer = trainer_for(network(Block(body)))
    trainer.recompute("layers.1")
    fit(trainer, epochs=2)
    expected = plainly_trained(network(Block(body)), epochs=2)
    assert_same(trainer.model, expected)
    assert trainer.model.layers[1].calls == expected.layers[1].calls


class Entangled(nn.Module):
    """Its block reads an activation and a weight that are not its own, and leaves a side loss."""

    def __init__(self):
        super().__init__()
        mx.random.seed(3)
        self.stem, self.head, self._side = nn.Linear(4, 4), nn.Linear(4, 3), {}
        self.block = Block(self.body)

    def body(self, block, h):
        self._side["loss"] = h.square().mean()
        return h * self._side.pop("skip") @ self.stem.weight

    def __call__(self, x):
        self._side["skip"] = mx.sin(self.stem(x))
        return self.head(self.block(x)) + self._side.pop("loss")


@pytest.mark.parametrize("compile", [True, False])
def test_what_a_layer_reads_and_leaves_outside_itself_gets_its_gradient(gpu, compile):
    trainer = trainer_for(Entangled(), gpu=gpu, compile=compile)
    trainer.recompute("block")
    trainer.place("block.second", "cpu")
    fit(trainer)
    assert_same(trainer.model, plainly_trained(Entangled()))


OBJECTIVES = {
    "grad": lambda model, x, y: mx.grad(lambda p: model(p).sum())(x).square().mean(),
    "jvp": lambda model, x, y: mx.jvp(model, [x], [mx.ones_like(x)])[1][0].square().mean(),
    "vmap": lambda model, x, y: (mx.vmap(lambda row: model(row))(x) - y).square().mean(),
    "vmap of grad": lambda model, x, y: (
        mx.vmap(mx.grad(lambda row: model(row).sum()))(x).square().mean()
    ),
    "twice": lambda model, x, y: (model(x) * model(x * 2)).mean(),
}


@pytest.mark.parametrize("objective", OBJECTIVES.values(), ids=OBJECTIVES)
def test_a_transform_around_a_recomputed_layer_is_right(objective):
    def model():
        return network(Block(lambda block, h: mx.sin(h)))

    trainer = trainer_for(model(), objective=objective)
    trainer.recompute("layers.1")
    fit(trainer)
    assert_same(trainer.model, plainly_trained(model(), objective=objective))


def test_an_output_that_the_loss_ignores_cannot_spoil_the_gradient():
    class Pair(nn.Linear):
        def __call__(self, x):
            return (y := super().__call__(x)), mx.sqrt(y * 0)

    def model():
        mx.random.seed(0)
        return network(Pair(4, 4), lambda pair: pair[0])

    trainer = trainer_for(model())
    trainer.recompute("layers.1")
    fit(trainer)
    assert_same(trainer.model, plainly_trained(model()))


def test_adapters_on_quantized_weights_get_their_gradients():
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            mx.random.seed(4)
            self.base = nn.QuantizedLinear(32, 32, group_size=32)
            self.a, self.b = mx.random.normal((32, 2)), mx.zeros((2, 32))

        def __call__(self, x):
            x = mx.tile(x, (1, 8))
            return mx.tanh(self.base(x) + x @ self.a @ self.b)[:, :4]

    trainer = trainer_for(network(Adapted()))
    trainer.recompute(Adapted)
    fit(trainer)
    assert_same(trainer.model, plainly_trained(network(Adapted())))
    assert trainer.model.layers[1].b.any()


def test_a_rule_lowers_the_measured_peak_from_the_next_step_and_shows_in_the_plan():
    trainer, peaks, plans = trainer_with(chain(blocks=24)), [], []

    def watch(step):
        peaks.append(mx.get_peak_memory())
        plans.append({row.layer: row for row in record_of(trainer.run).plan.layers}["layers.3"])
        mx.reset_peak_memory()
        trainer.recompute("layers.*", enabled=True if step == 2 else None)

    peak_of(lambda: fit(trainer, *data(), batch_size=256, epochs=4, callbacks=[after_step(watch)]))
    assert peaks[2] < 0.75 * min(peaks[1], peaks[3])
    assert [row.recompute for row in plans] == ["", "", "rule", ""]
    assert plans[2].kept < plans[1].kept / 3 and plans[3].kept == plans[1].kept
    assert not trainer.fallbacks


def test_rules_are_saved_with_the_placement(tmp_path):
    trainer, other = trainer_for(network(nn.Tanh())), trainer_for(network(nn.Tanh()))
    trainer.recompute("*")
    trainer.recompute("layers.1", enabled=False)
    trainer.place("layers.0", "cpu")
    stored = Path(__file__).parents[2] / "fixtures" / "format-2" / "placement.json"
    assert trainer.placement == json.loads(stored.read_text())
    trainer.save(tmp_path / "saved")
    other.load(tmp_path / "saved")
    assert other.placement == trainer.placement
    assert [row.layer for row in other.plan(X, Y).layers if not row.recompute][:1] == ["layers.1"]


@pytest.mark.parametrize(
    ("layers", "enabled", "message"),
    [
        ("<loss>", True, "cannot be recomputed"),
        ("layers.9", True, "No layer"),
        ("*", 1, "enabled=1"),
    ],
)
def test_a_bad_rule_is_refused(layers, enabled, message):
    with pytest.raises(wb.PlacementError, match=message):
        trainer_for(network()).recompute(layers, enabled)
