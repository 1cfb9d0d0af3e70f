import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

import workbench as wb
from tests.engine.plain import (
    LABELS,
    X,
    Y,
    arrays,
    assert_same,
    fit,
    line_of,
    network,
    stateful,
    trainer_for,
)
from workbench.engine.findings.monitors import Divergence


def found(run):
    return [(finding.code, finding.layer) for finding in run.findings]


def own_cross_entropy(output, target):
    return nn.losses.cross_entropy(output, target)


@pytest.mark.parametrize(
    ("last", "loss", "y"),
    [
        (nn.Softmax(), "cross_entropy", LABELS),
        (nn.Softmax(), own_cross_entropy, LABELS),
        (nn.Sigmoid(), "binary_cross_entropy", Y > 1),
    ],
)
def test_probabilities_fed_to_a_loss_on_logits(gpu, last, loss, y, caplog):
    trainer = trainer_for(nn.Sequential(network(), last), loss=loss, gpu=gpu)
    assert found(fit(trainer, y=y)) == [("double-softmax", "layers.1")]
    assert caplog.text.count("double-softmax") == 1


def test_a_softmax_beside_the_logits_is_fine():
    def objective(model, x, y):
        logits = model(x)
        entropy = nn.softmax(logits)
        return nn.losses.cross_entropy(logits, y).mean() + entropy.max()

    assert found(fit(trainer_for(network(), objective=objective), y=LABELS)) == []


def test_a_softmax_inside_the_model_or_under_another_loss_is_fine():
    inside = trainer_for(network(nn.Softmax()), loss="cross_entropy")
    regression = trainer_for(nn.Sequential(network(), nn.Sigmoid()))
    assert found(fit(inside, y=LABELS)) == found(fit(regression)) == []


def _masked(x):
    return mx.softmax(mx.where(mx.arange(4) < 3, x, -float("inf")))


def _log_of_negatives(x):
    return mx.log(x - 5) if len(x) == 4 else x


def _root_of_zero(x):
    return x + mx.sqrt(x * 0) if len(x) == 4 else x


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize(
    ("layer", "words"),
    [(_log_of_negatives, "log in.*forward"), (_root_of_zero, "sqrt in.*backward")],
)
def test_a_non_finite_step_is_undone_and_its_origin_named(gpu, layer, words, compile):
    trainer = trainer_for(stateful(_masked, layer), gpu=gpu, compile=compile)
    good = {}
    with pytest.raises(wb.NonFiniteError, match=words) as caught:
        fit(trainer, callbacks=[lambda event: good.update(arrays(trainer.model))])
    assert line_of(layer, 1) in str(caught.value)
    assert (trainer.run.status, trainer.run.step) == ("failed", 2)
    assert found(trainer.run) == [("non-finite", "layers.2")]
    assert_same(trainer.model, good, 0)


def test_non_finite_input_is_named_by_its_rows():
    x = X.copy()
    x[13, 2] = np.nan
    with pytest.raises(wb.NonFiniteError, match="rows 13 of the data"):
        fit(trainer_for(network()), x, shuffle=True)


def test_an_update_that_overflows_is_undone():
    trainer = trainer_for(network(), optim.SGD(3e38))
    with pytest.raises(wb.NonFiniteError, match="update of"):
        fit(trainer, y=Y * 100)
    assert_same(trainer.model, network(), 0)


def test_a_weight_that_is_infinite_by_design_is_let_be():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.mask = mx.array([0, 0, 0, -float("inf")])

        def __call__(self, x):
            return mx.softmax(x + self.mask)

    assert fit(trainer_for(network(Masked()))).status == "finished"


def test_a_wrong_gradient_is_reported_as_divergence():
    gpu = wb.SimulatedGPU(skew_gradient={"square": -1.0})
    run = fit(trainer_for(network(), optim.Adam(0.1), gpu=gpu), epochs=15)
    assert [finding.code for finding in run.findings] == ["diverging"]
    assert "wb.check" in run.findings[0].message


@pytest.mark.parametrize("seed", range(20))
def test_healthy_curves_never_diverge(seed):
    rng, steps = np.random.default_rng(seed), np.arange(2000)
    curves = [
        (1, rng.normal(size=2000) ** 2),
        (32, np.exp(-steps / 50) + 1e-6 * np.exp(3 * np.sin(steps / 30))),
        (32, 0.01 - steps / 100 + rng.normal(size=2000)),
        (32, 2 * np.exp(-steps / 200) + 50 * (rng.random(2000) < 0.05)),
    ]
    for samples, losses in curves:
        watch = Divergence()
        assert not any(watch.see(step, loss, samples) for step, loss in enumerate(losses, 1))


def test_a_layer_cut_off_from_the_loss_gets_no_gradient():
    assert found(fit(trainer_for(network(mx.stop_gradient)), epochs=2)) == [
        ("no-gradient", "layers.0")
    ]


def test_weights_that_never_move():
    run = fit(trainer_for(network(), optim.SGD(1e-20)), epochs=10)
    assert found(run) == [("no-gradient", "layers.0"), ("no-gradient", "layers.1")]
    assert "have not moved" in run.findings[0].message


def test_shared_frozen_and_zero_started_layers_are_not_idle():
    shared = nn.Linear(4, 4)
    model = network(shared, shared, nn.Linear(4, 4).freeze(), nn.BatchNorm(4))
    model.layers[-1].weight *= 0
    assert found(fit(trainer_for(model), epochs=10)) == []


def test_memory_that_keeps_rising():
    hoard = []

    def keep(event):
        hoard.append(mx.ones(2**16))
        mx.eval(hoard[-1])

    assert found(fit(trainer_for(network()), epochs=20, callbacks=[keep])) == [
        ("memory-growth", "")
    ]
    assert found(fit(trainer_for(network()), epochs=100)) == []


@pytest.mark.parametrize("samples", [None, 4, 32])
def test_a_loss_that_explodes_at_once_diverges(samples):
    watch, losses = Divergence(), [0.08, *np.geomspace(2e4, 5e4, 12)]
    assert any(watch.see(step, loss, samples) for step, loss in enumerate(losses, 1))


def test_a_schedule_may_hold_the_rate_at_zero():
    warm_up = optim.SGD(lambda step: mx.where(step < 25, 0.0, 0.05))
    assert found(fit(trainer_for(network(), warm_up), steps=50)) == []


def test_a_layer_that_dies_later_is_noticed():
    trainer = trainer_for(network(nn.ReLU()), stats_every=10)

    def kill(event):
        if getattr(event, "step", 0) == 30:
            trainer.model.layers[0].bias -= 100

    run = fit(trainer, steps=90, callbacks=[kill])
    assert found(run) == [("dead-relu", "layers.0"), ("no-gradient", "layers.0")]
    assert run.findings[1].step == 80
