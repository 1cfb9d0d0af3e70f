import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

import workbench as wb
from tests.engine.gan import OBJECTIVES, Gan, alternating_loop, critic, gan_trainer, optimizers
from tests.engine.plain import (
    X,
    Y,
    after_step,
    arrays,
    assert_same,
    fit,
    masked,
    mse,
    network,
    rows,
    trainer_for,
)


def stop(step):
    if step == 4:
        raise wb.StopTraining


def test_phases_give_the_weights_and_losses_of_the_alternating_loop(gpu):
    trainer = gan_trainer(gpu=gpu)
    run = fit(trainer, X, None, epochs=3)
    expected, losses = alternating_loop(epochs=3)
    assert_same(trainer.model, expected)
    for name in OBJECTIVES:
        np.testing.assert_allclose(run.steps[f"{name}/loss"], losses[name], rtol=1e-4)
    np.testing.assert_allclose(run.steps["loss"], np.sum(list(losses.values()), 0), rtol=1e-4)
    np.testing.assert_allclose(run.steps["critic/learning_rate"], 0.02)
    np.testing.assert_allclose(run.steps["generator/learning_rate"][:2], [0.1, 0.091], rtol=1e-5)
    assert {"critic/real", "critic/fake", "critic/score"} < run.history.keys()
    assert (rows(trainer), list(run.findings)) == ([], [])


@pytest.mark.parametrize(
    "options", [{"order": ("generator", "critic")}, {"accumulate": 2}, {"clip_norm": 0.1}], ids=str
)
def test_the_order_accumulation_and_clipping_apply_to_each_phase(options):
    expected, losses = alternating_loop(epochs=2, **options)
    order = options.pop("order", OBJECTIVES)
    given = {"optimizer": optimizers(), "objective": OBJECTIVES}
    given = {argument: {name: each[name] for name in order} for argument, each in given.items()}
    trainer = gan_trainer(compile="accumulate" in options, **given, **options)
    run = fit(trainer, X, None, epochs=2)
    assert_same(trainer.model, expected)
    np.testing.assert_allclose(run.steps["generator/loss"], losses["generator"], rtol=1e-4)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_failure_in_the_second_phase_undoes_the_first(accumulate):
    def generator(model, real):
        return OBJECTIVES["generator"](model, real) * mx.sqrt(real[0, 0] - real[0, 0] - 1)

    objective = {"critic": critic, "generator": generator}
    trainer = gan_trainer(objective=objective, accumulate=accumulate, compile=False)
    with pytest.raises(wb.NonFiniteError, match="sqrt"):
        fit(trainer, X, None)
    assert_same(trainer.model, Gan(), 0)
    assert trainer.optimizer["critic"].step.item() == 0


def test_placement_fallback_and_recomputing_keep_the_weights():
    trainer = gan_trainer(gpu=wb.SimulatedGPU(refuse={"tanh": "eval"}), compile=False)
    trainer.place("critic.layers.0", "cpu")
    trainer.recompute("critic")
    fit(trainer, X, None)
    assert_same(trainer.model, alternating_loop()[0])
    assert rows(trainer) == [("generator.layers.1", "tanh", "unsupported")]
    devices = {op.layer: op.device for op in trainer.plan().ops}
    assert (devices["critic.layers.0"], devices["generator.layers.0"]) == ("cpu", "gpu")


def test_check_profile_and_estimate_cover_both_phases_and_change_nothing(gpu):
    trainer = gan_trainer(gpu=gpu)
    check, profile = wb.check(trainer, X[:8]), wb.profile(trainer, X[:8])
    assert check.ok
    layers = {row.layer: row for row in profile.layers}
    assert (layers["critic"].calls, layers["generator"].calls) == (3, 2)
    kept = {row.layer: row.kept for row in wb.estimate_memory(trainer, X[:8]).layers}
    assert kept["critic"] > 0 < kept["generator"]
    assert_same(trainer.model, Gan(), 0)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    whole = gan_trainer(compile=False)
    expected = fit(whole, X, None, epochs=3, shuffle=True)
    first = gan_trainer(runs_dir=tmp_path, compile=False)
    path = fit(first, X, None, epochs=3, shuffle=True, callbacks=[after_step(stop)]).path
    second = gan_trainer(runs_dir=tmp_path, compile=False)
    run = fit(second, X, None, shuffle=True, resume=path)
    assert_same(second.model, whole.model, 0)
    assert run.history == expected.history
    assert "changes" not in run.settings

    swapped = dict(reversed({name: optim.Adam(0.1) for name in OBJECTIVES}.items()))
    other = gan_trainer(optimizer=swapped, objective=dict(reversed(OBJECTIVES.items())))
    with pytest.raises(wb.CheckpointError, match="critic: Adam, generator: SGD"):
        other.load(path)


def test_one_optimizer_or_one_loss_may_serve_every_phase():
    def by_hand(own):
        model = network(nn.Tanh())
        for start in range(0, len(X), 8):
            batch = [mx.array(array[start : start + 8]) for array in (X, Y)]
            for index, optimizer in own.items():
                layer = model.layers[index]
                gradients = nn.value_and_grad(layer, mse)(model, *batch)[1]
                optimizer.update(layer, gradients)
        return model

    def momentum():
        return optim.SGD(0.05, momentum=0.5)

    expected, paths = by_hand({2: momentum(), 0: momentum()}), ("layers.2", "layers.0")
    one_loss = trainer_for(network(nn.Tanh()), {p: momentum() for p in paths}, metrics=["mae"])
    one_optimizer = trainer_for(network(nn.Tanh()), objective=dict.fromkeys(paths, mse))
    for trainer in (one_loss, one_optimizer):
        fit(trainer)
        assert_same(trainer.model, expected)
    assert one_loss.run.steps["loss"].tolist() == one_loss.run.steps["layers.2/loss"].tolist()
    assert one_loss.evaluate(X, Y).keys() == {"loss", "mae"}


def test_a_schedule_that_two_phases_share_gives_a_warning(caplog):
    gan_trainer(optimizer=optim.SGD(optim.cosine_decay(0.1, 9)))
    assert "advances 2 times in each step" in caplog.text


@pytest.mark.parametrize("accumulate", [1, 3])
def test_each_phase_has_its_own_count(accumulate):
    objective = {"layers.0": masked, "layers.1": mse}
    options = {"objective": objective, "accumulate": accumulate, "compile": False}
    model = network()
    history = fit(trainer_for(model, optim.SGD(0.0), **options), validation_data=(X, Y)).history
    for path, loss in (("layers.0", masked(model, *map(mx.array, (X, Y)))[0]), ("layers.1", None)):
        loss = (mse(model, mx.array(X), mx.array(Y)) if loss is None else loss).item()
        assert history[f"{path}/loss"] + history[f"val_{path}/loss"] == pytest.approx([loss] * 2)


def test_a_phase_may_be_one_parameter_or_frozen_and_what_none_trains_is_reported():
    model = network(nn.Linear(4, 4))
    model.temperature = mx.array(2.0)
    before = arrays(model)
    model.layers[0].freeze()
    objective = dict.fromkeys(("layers.0", "layers.2"), mse)
    objective["temperature"] = lambda model, x, y: model.temperature**2
    own = {path: optim.SGD(0.1) for path in objective}
    run = fit(trainer_for(model, own, objective=objective, compile=False))
    moved = {path for path, now in arrays(model).items() if (now != before[path]).any()}
    assert moved == {"temperature", "layers.2.weight", "layers.2.bias"}
    assert model.temperature.item() == pytest.approx(2 * 0.8**3)
    assert [(row.code, row.layer) for row in run.findings] == [("no-phase", "layers.1")]


@pytest.mark.parametrize(
    ("paths", "objective", "message"),
    [
        (["critc"], critic, "Did you mean 'critic'"),
        (["critic", "critic.layers.0"], critic, "lies inside"),
        (["generator", "critic"], OBJECTIVES, "same order"),
        (["critic"], OBJECTIVES, "same layers"),
        ([], critic, "at least one"),
        (["critic"], {"critic": "mse"}, "not a function"),
    ],
)
def test_bad_phases_are_refused(paths, objective, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.Trainer(Gan(), {path: optim.SGD(0.1) for path in paths}, objective=objective)
