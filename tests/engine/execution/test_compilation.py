"""Compiling the step must never change what it computes."""

import collections
import dataclasses
import random
import types

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import workbench as wb
from tests.engine.plain import (
    X,
    Y,
    assert_same,
    fit,
    line_of,
    network,
    plain_loop,
    plainly_trained,
    rows,
    stateful,
    trained,
    trainer_for,
)
from workbench.engine.execution.compiler import MAX_PROGRAMS
from workbench.engine.tracing.compile_mode import compile_is_enabled

SCALE = 1.0


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: x / x.max().item(),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x + mx.array(np.array(x).mean()),
        lambda x: x + float(np.asarray(x).mean()),
    ],
)
def test_reading_a_value_runs_uncompiled_with_one_row_at_the_line(gpu, layer):
    trainer = trainer_for(stateful(layer), gpu=gpu)
    fit(trainer, validation_data=(X, Y))
    assert [(row.layer, row.kind, row.source, row.count) for row in trainer.fallbacks] == [
        ("layers.1", "compile", line_of(layer), 3)
    ]
    assert_same(trainer.model, plainly_trained(stateful(layer)), 1e-4)


def test_a_refusal_met_by_reading_a_value_still_moves_only_its_op():
    def layer(x):
        return x * mx.tanh(x).max().item()

    trainer = trained(stateful(layer), gpu=wb.SimulatedGPU(refuse={"tanh": "eval"}))
    assert {op for _, op, _ in rows(trainer)} == {"tanh", "compile"}
    assert_same(trainer.model, plainly_trained(stateful(layer)), 1e-4)


@dataclasses.dataclass(slots=True)
class Slotted:
    number: float = 1.0


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.number = 1.0
        self.settings = types.SimpleNamespace(number=1.0)
        self.slotted = Slotted()
        self.table = {"number": 1.0}
        self.host = np.ones(4, np.float32)
        self._array = mx.array(1.0)

    def __call__(self, x):
        x = x * self.number * self.settings.number * self.table["number"] * SCALE
        return x * mx.array(self.host) * self._array * self.slotted.number


_CHANGES = {
    "attribute": lambda layer, value: setattr(layer, "number", value),
    "object": lambda layer, value: setattr(layer.settings, "number", value),
    "slots": lambda layer, value: setattr(layer.slotted, "number", value),
    "dict": lambda layer, value: layer.table.update(number=value),
    "numpy": lambda layer, value: layer.host.fill(value),
    "array": lambda layer, value: setattr(layer, "_array", mx.array(value)),
    "global": lambda layer, value: globals().update(SCALE=value),
}


@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize("kind", _CHANGES)
def test_a_value_that_a_callback_changes_takes_effect(kind, every):
    def set_for(model, step):
        _CHANGES[kind](model.layers[1], 1 / (1 + step // every))

    expected, model = network(Scaled()), network(Scaled())
    plain_loop(expected, epochs=3, before=lambda step: set_for(expected, step))
    set_for(model, 1)
    trainer = trainer_for(model)
    fit(trainer, epochs=3, callbacks=[lambda e: hasattr(e, "step") and set_for(model, e.step + 1)])
    globals().update(SCALE=1.0)
    assert_same(model, expected)
    uncompiled = every == 1 and kind != "array"
    assert [row.kind for row in trainer.fallbacks] == ["compile"] * uncompiled


def test_a_variable_that_the_objective_closes_over_takes_effect():
    weight = mx.array(1.0)

    def objective(model, x, y):
        return weight * (model(x) - y) ** 2

    def halve(event):
        nonlocal weight
        weight *= 0.5

    models = []
    for compile in (True, False):
        weight = mx.array(1.0)
        models.append(network())
        fit(trainer_for(models[-1], objective=objective, compile=compile), callbacks=[halve])
    assert_same(*models)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def __call__(self, x):
        self.calls += 1
        return x / self.calls


def test_a_counter_that_the_model_reads_advances_once_a_step():
    trainer = trainer_for(
        network(Counting(), nn.Tanh()), gpu=wb.SimulatedGPU(refuse={"tanh": "eval"})
    )
    fit(trainer, epochs=3)
    assert_same(trainer.model, plainly_trained(network(Counting(), nn.Tanh()), epochs=3))
    assert trainer.model.layers[1].calls == 9
    (row,) = (row for row in trainer.fallbacks if row.kind == "compile")
    assert (row.layer, row.source) == ("layers.1", line_of(Counting.__call__, 2))


class Cooling(nn.Module):
    heat = 1.0

    def __call__(self, x):
        x, self.heat = x * self.heat, self.heat * 0.9
        return x


class Bank(nn.Module):
    def __init__(self):
        super().__init__()
        self.bank = collections.deque(maxlen=2)

    def __call__(self, x):
        self.bank.append(mx.stop_gradient(x.mean(0)))
        return x - self.bank[0]


@pytest.mark.parametrize("layer", [Cooling, Bank])
def test_state_that_a_layer_advances_for_itself(layer):
    trainer = trainer_for(network(layer()))
    fit(trainer, epochs=3)
    assert_same(trainer.model, plainly_trained(network(layer()), epochs=3))
    assert np.isfinite(trainer.predict(X)).all()


def test_an_activation_stored_as_a_parameter_is_named():
    class Stashing(nn.Module):
        def __call__(self, x):
            self.features = x
            return x

    trainer = trainer_for(network(Stashing()))
    with pytest.raises(wb.WorkbenchError, match=r"'layers\.1\.features'.*underscore"):
        fit(trainer)
    assert_same(trainer.model, network(mx.abs), 0)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self._total = mx.array(0.0)
        self._pair = (mx.array(0.0), 2)

    def __call__(self, x):
        self._total += mx.stop_gradient(x.mean())
        self._pair = (self._pair[0] + 1, 2)
        self._latest = x
        return x + self._total * 0.1 + self._pair[0] * 0.1


def test_arrays_that_a_layer_stores_advance_in_a_compiled_step():
    trainer, expected = trainer_for(network(Remembering())), network(Remembering())
    fit(trainer, batch_size=10, epochs=4)
    plain_loop(expected, batch_size=10, epochs=4)
    assert_same(trainer.model, expected)
    np.testing.assert_allclose(
        trainer.model.layers[1]._latest, expected.layers[1]._latest, atol=1e-5
    )
    assert not rows(trainer)


def test_an_array_stored_outside_the_model_keeps_its_value():
    def build():
        memory = {"mean": mx.array(0.0)}

        def layer(x):
            shifted = x - memory["mean"]
            memory["mean"] = mx.stop_gradient(x.mean())
            return shifted

        return network(layer)

    trainer = trained(build())
    assert_same(trainer.model, plainly_trained(build()))
    assert [row.kind for row in trainer.fallbacks] == ["compile"]


@pytest.mark.parametrize("source", ["numpy", "python", "generator"])
def test_host_random_draws_are_made_once_a_step(source):
    def build():
        np.random.seed(0)
        random.seed(0)
        generator = np.random.default_rng(0)
        layers = {
            "numpy": lambda x: x + np.random.rand(),
            "python": lambda x: x + random.random(),
            "generator": lambda x: x + generator.random(),
        }
        return network(layers[source])

    trainer = trained(build())
    assert_same(trainer.model, plainly_trained(build()))
    assert [(row.kind, row.source.split(":")[0]) for row in trainer.fallbacks] == [
        ("compile", __file__)
    ]


def test_a_generator_made_in_the_step_counts_as_a_draw_unless_it_is_seeded():
    for seed, kinds in ((None, ["compile"]), (0, [])):
        trainer = trained(network(lambda x, seed=seed: x + np.random.default_rng(seed).random()))
        assert [row.kind for row in trainer.fallbacks] == kinds


def test_compilation_that_the_user_turned_off_stays_off():
    calls = []
    mx.disable_compile()
    try:
        trainer = trainer_for(stateful(lambda x: calls.append(1) or x))
        fit(trainer, epochs=2)
        assert (len(calls), compile_is_enabled()) == (6, False)
    finally:
        mx.enable_compile()
    assert compile_is_enabled()
    assert_same(trainer.model, plainly_trained(stateful(lambda x: x), epochs=2))


def test_ever_changing_shapes_are_reported_once_and_few_graphs_are_kept(caplog):
    trainer = trainer_for(network())
    batches = [(np.ones((n, 4)), np.ones((n, 3))) for n in range(2, 2 * MAX_PROGRAMS)]
    run = fit(trainer, batches, None)
    assert [finding.code for finding in run.findings] == ["recompiling"]
    assert caplog.text.count("Pad the batches") == 1
    assert len(trainer._tasks.executor.compiler._programs) == MAX_PROGRAMS
