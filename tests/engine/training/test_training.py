import gc
import subprocess
import sys
import weakref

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
    network,
    plain_loop,
    plainly_trained,
    stateful,
    trained,
    trainer_for,
)


@pytest.mark.parametrize("compile", [True, False])
def test_gives_the_weights_and_losses_of_a_plain_loop(gpu, compile):
    expected, optimizer = stateful(), optim.Adam(optim.cosine_decay(0.05, 6))
    losses = plain_loop(expected, optimizer, epochs=2)
    trainer = trainer_for(
        stateful(), optim.Adam(optim.cosine_decay(0.05, 6)), gpu=gpu, compile=compile
    )
    run = fit(trainer, epochs=2)
    np.testing.assert_allclose(run.steps["loss"], losses, rtol=1e-4)
    # The first bias has no gradient through BatchNorm, so Adam moves it by rounding alone.
    assert_same(trainer.model.layers[-1], expected.layers[-1], 1e-4)
    assert run.history["loss"][0] == pytest.approx(np.average(losses[:3], weights=[8, 8, 4]), 1e-4)
    assert run.steps["learning_rate"][-1] == pytest.approx(optimizer.learning_rate.item())
    assert (run.status, run.step, list(run.findings)) == ("finished", 6, [])


@pytest.mark.parametrize(
    "make",
    [
        lambda: optim.RMSprop(0.01),
        lambda: optim.Lion(0.01),
        lambda: optim.Adafactor(),
        lambda: optim.Muon(0.01),
        lambda: optim.MultiOptimizer([optim.Adam(0.01), optim.SGD(0.1)], [lambda _, w: w.ndim > 1]),
    ],
)
def test_takes_any_optimizer(gpu, make):
    trainer = trained(network(), optimizer=make(), gpu=gpu)
    assert_same(trainer.model, plainly_trained(network(), optimizer=make()), 1e-4)


def test_frozen_and_shared_layers_behave_as_in_plain_mlx(gpu):
    def build():
        model = network()
        shared = nn.Linear(4, 4)
        model.layers[1:1] = [shared, nn.Tanh(), shared]
        model.layers[0].freeze()
        return model

    trainer = trained(build(), gpu=gpu)
    assert_same(trainer.model, plainly_trained(build()))
    assert trainer.optimizer.state["layers"][0] == {}


def test_unfreezing_between_runs_trains_the_layer():
    trainer = trainer_for(network())
    trainer.model.layers[0].freeze()
    fit(trainer)
    before = arrays(trainer.model)["layers.0.weight"]
    trainer.model.unfreeze()
    fit(trainer)
    assert not np.allclose(arrays(trainer.model)["layers.0.weight"], before)


def test_most_steps_replay_a_compiled_graph(capsys, no_looks_by_the_clock):
    run = fit(trainer_for(network(lambda x: print(len(x)) or x)), epochs=40)
    traced = capsys.readouterr().out.split()
    assert set(traced) == {"8", "4"} and len(traced) < run.step / 6 and not run.fallbacks


def test_dropout_draws_anew_in_training_and_is_off_in_evaluation(gpu):
    model = network(nn.Dropout(0.5))
    model.eval()
    trainer = trainer_for(model, optim.SGD(0.0), gpu=gpu)
    run = fit(trainer, batch_size=20, epochs=3)
    assert len(set(run.steps["loss"])) == 3
    assert not model.training
    model.train()
    expected = np.array(network()(mx.array(X)))
    np.testing.assert_allclose(trainer.predict(X, batch_size=8), expected, atol=1e-5)
    assert model.training


def test_evaluation_weights_each_sample_equally(gpu):
    def largest_error(output, target):
        return mx.abs(output - target).max(axis=1)

    trainer = trainer_for(network(), metrics=["rmse", "mae", largest_error], gpu=gpu)
    error = np.abs(trainer.predict(X) - Y)
    assert trainer.evaluate(X, Y, batch_size=8) == pytest.approx(
        {
            "loss": (error**2).mean(),
            "rmse": np.sqrt((error**2).mean()),
            "mae": error.mean(),
            "largest_error": error.max(axis=1).mean(),
        },
        rel=1e-5,
    )


def test_classification_losses_match_their_closed_forms():
    trainer = trainer_for(network(), loss="cross_entropy", metrics="accuracy")
    logits = trainer.predict(X)
    picked = logits[np.arange(20), LABELS]
    assert trainer.evaluate(X, LABELS) == pytest.approx(
        {
            "loss": (np.log(np.exp(logits).sum(1)) - picked).mean(),
            "accuracy": (logits.argmax(1) == LABELS).mean(),
        }
    )
    binary = trainer_for(network(), loss="binary_cross_entropy", metrics="accuracy")
    assert binary.evaluate(X, Y > 1) == pytest.approx(
        {
            "loss": (np.logaddexp(0, logits) - logits * (Y > 1)).mean(),
            "accuracy": ((logits > 0) == (Y > 1)).mean(),
        }
    )


@pytest.mark.parametrize("loss", ["mse", lambda output, target: (output - target) ** 2])
def test_a_flat_target_is_matched_to_a_column(loss):
    trainer = trainer_for(nn.Linear(4, 1), loss=loss)
    expected = ((trainer.predict(X)[:, 0] - Y[:, 0]) ** 2).mean()
    assert trainer.evaluate(X, Y[:, 0])["loss"] == pytest.approx(expected, rel=1e-5)


def test_an_objective_gives_a_curve_for_each_term_and_minimises_their_sum(gpu):
    def terms(model, x, y):
        return {"fit": (model(x) - y) ** 2, "decay": (model.layers[0].weight ** 2).sum()}

    def total(model, x, y):
        return sum(term.mean() for term in terms(model, x, y).values())

    trainer = trainer_for(network(), objective=terms, metrics=["mae"], gpu=gpu)
    run = fit(trainer)
    assert_same(trainer.model, plainly_trained(network(), objective=total))
    np.testing.assert_allclose(run.steps["fit"] + run.steps["decay"], run.steps["loss"], rtol=1e-5)
    assert list(run.history) == ["loss", "fit", "decay", "mae"]


def test_an_objective_with_no_data_can_take_second_derivatives(gpu):
    def residual(model):
        x = mx.random.normal((8, 4))
        slope = mx.grad(lambda x: model(x).sum())
        return (mx.grad(lambda x: slope(x)[:, 0].sum())(x) - 1) ** 2

    trainer = trainer_for(network(nn.Tanh()), objective=residual, gpu=gpu)
    run = trainer.fit(steps=3, verbose=False)
    expected = plainly_trained(network(nn.Tanh()), objective=lambda m, x, y: residual(m).mean())
    assert_same(trainer.model, expected)
    assert run.step == 3


def test_several_outputs_each_meet_their_target():
    model = nn.Sequential(network(), lambda y: {"a": y[:, :2], "b": y[:, 2]})
    trainer = trainer_for(model)
    output = trainer.predict(X, batch_size=8)
    expected = ((output["a"] - Y[:, :2]) ** 2).mean() + ((output["b"] - Y[:, 2]) ** 2).mean()
    assert trainer.evaluate(X, {"a": Y[:, :2], "b": Y[:, 2]})["loss"] == pytest.approx(expected)


def test_steps_cycle_the_data_and_callbacks_see_each_steps_weights():
    trainer, seen = trainer_for(network()), []
    run = fit(
        trainer,
        steps=4,
        validation_data=(X, Y),
        callbacks=[lambda event: seen.append((event, trainer.evaluate(X, Y)["loss"]))],
    )
    assert [getattr(event, "step", None) for event, _ in seen] == [1, 2, 3, None, 4, None]
    epochs = [(event, loss) for event, loss in seen if isinstance(event, wb.EpochFinished)]
    assert [event.epoch for event, _ in epochs] == [1, 2]
    assert [loss for _, loss in epochs] == pytest.approx(run.history["val_loss"])


def test_a_seed_repeats_a_run_and_a_second_fit_goes_on_like_a_longer_one():
    def weights(seed, *lengths):
        trainer = trainer_for(stateful(), seed=seed)
        for epochs in lengths:
            mx.random.seed(epochs)
            fit(trainer, shuffle=True, epochs=epochs)
        return arrays(trainer.model)

    assert_same(weights(3, 1, 1), weights(3, 2), 0)
    assert not np.allclose(weights(4, 2)["layers.0.weight"], weights(3, 2)["layers.0.weight"])


def test_early_stopping_waits_for_its_patience():
    stopper = wb.EarlyStopping("val_loss", patience=2)
    for _ in range(2):
        trainer = trainer_for(network(), optim.SGD(0.0))
        run = fit(trainer, epochs=9, validation_data=(X, Y), callbacks=[stopper])
        assert (run.status, len(run.history["loss"])) == ("stopped", 3)


def test_clip_norm_equals_mlxs_own(gpu):
    class Clipped(optim.SGD):
        def update(self, model, gradients):
            super().update(model, optim.clip_grad_norm(gradients, 0.1)[0])

    trainer = trainer_for(network(), optim.SGD(0.5), clip_norm=0.1, gpu=gpu)
    run = fit(trainer)
    assert_same(trainer.model, plainly_trained(network(), optimizer=Clipped(0.5)))
    assert run.steps["grad_norm"].min() > 0.1


def test_accumulating_equals_the_large_batch_with_an_uneven_last_group(gpu):
    expected = network()
    losses = plain_loop(expected, batch_size=12, epochs=2)
    trainer = trainer_for(network(), accumulate=2, gpu=gpu)
    run = fit(trainer, batch_size=6, epochs=2)
    assert_same(trainer.model, expected)
    np.testing.assert_allclose(run.steps["loss"], losses, rtol=1e-5)


def test_bfloat16_computes_narrow_and_keeps_updates_too_small_for_it(gpu):
    trainer = trainer_for(network(), optim.SGD(1e-4), precision="bfloat16", gpu=gpu)
    fit(trainer)
    assert {op.dtype for op in trainer.plan().ops if op.op == "addmm"} == {"bfloat16"}
    assert trainer.model.layers[0].weight.dtype == mx.float32
    assert_same(trainer.model, plainly_trained(network(), optimizer=optim.SGD(1e-4)), 2e-5)
    assert trainer.predict(X).dtype == np.float32


def test_float16_trains_where_plain_adam_gives_nan(gpu):
    def build(dtype):
        model = network(lambda x: x * mx.array([1, 1, 1, 0], x.dtype))
        model.set_dtype(dtype)
        return model

    plain = plainly_trained(build(mx.float16), optimizer=optim.Adam(0.01))
    assert np.isnan(arrays(plain)["layers.0.bias"]).any()
    trainer = trained(build(mx.float16), optimizer=optim.Adam(0.01), gpu=gpu)
    assert trainer.model.layers[0].weight.dtype == mx.float16
    assert_same(trainer.model, plainly_trained(build(mx.float32), optimizer=optim.Adam(0.01)), 3e-3)

    trainer.model.layers[0].bias = mx.full(4, 5, mx.float16)
    fit(trainer)
    np.testing.assert_allclose(arrays(trainer.model)["layers.0.bias"], 5, atol=0.2)


@pytest.mark.parametrize("rate", [0.05, optim.linear_schedule(0.05, 0.04, 9)])
def test_a_learning_rate_set_mid_run_takes_effect(rate):
    trainer, held = trainer_for(network(), optim.SGD(rate)), {}

    def halt(event):
        if getattr(event, "step", 0) == 2:
            trainer.optimizer.learning_rate = 0.0
            held.update(arrays(trainer.model))

    run = fit(trainer, epochs=2, callbacks=[halt], validation_data=(X, Y))
    assert_same(trainer.model, held, 0)
    assert (run.steps["learning_rate"] > 0).tolist() == [True] * 2 + [False] * 4


def test_frozen_weights_are_not_copied_at_each_step():
    model = nn.Sequential(nn.Embedding(2**20, 4), nn.Linear(4, 3))
    model.layers[0].freeze()
    trainer = trainer_for(model)
    fit(trainer, LABELS)
    gc.collect()
    mx.reset_peak_memory()
    resting = mx.get_active_memory()
    fit(trainer, LABELS)
    assert mx.get_peak_memory() - resting < model.layers[0].weight.nbytes / 8


def test_gradient_checkpointing_gives_the_same_weights_on_the_placed_device(gpu):
    def checkpointed(x):
        return mx.checkpoint(lambda x: mx.tanh(x))(x)

    trainer = trainer_for(network(checkpointed), gpu=gpu)
    trainer.place("layers.1", "cpu")
    fit(trainer)
    assert_same(trainer.model, plainly_trained(network(mx.tanh)))
    assert [(op.layer, op.device) for op in trainer.plan().ops if op.op == "tanh"] == [
        ("layers.1", "cpu")
    ] * 2


def test_a_last_batch_of_one_row_is_trained_on_with_batchnorms_running_statistics():
    trainer, seen = trainer_for(stateful()), []
    fit(trainer, X[:9], Y[:9], callbacks=[lambda event: seen.append(arrays(trainer.model))])
    changed = {path for path in seen[0] if not np.array_equal(seen[0][path], seen[1][path])}
    assert changed == {path for path in seen[0] if "running" not in path}
    with pytest.raises(ValueError, match="more than one value"):
        fit(trainer, batch_size=1)


def test_accumulating_keeps_a_models_type():
    model = network()
    model.set_dtype(mx.bfloat16)
    assert trained(model, accumulate=2).model.layers[0].bias.dtype == mx.bfloat16


def test_a_metric_may_use_numpy():
    def error(output, target):
        return np.abs(np.array(output) - np.array(target)).mean()

    history = trained(network(), metrics=["mae", error]).run.history
    assert history["error"] == pytest.approx(history["mae"])


def test_a_kept_run_does_not_keep_the_models_memory():
    trainer = trained(network())
    run, weight = trainer.run, weakref.ref(trainer.model.layers[0].weight)
    del trainer
    gc.collect()
    assert (weight(), run.step) == (None, 3)


def test_a_script_loads_neither_jupyter_nor_plotly_and_shows_a_bar():
    script = (
        "import sys; from tests.engine.plain import *\n"
        "fit(trainer_for(network()), verbose=True)\n"
        "print([name for name in ('IPython', 'ipywidgets', 'plotly') if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "[]"
    assert "3/3" in done.stderr
