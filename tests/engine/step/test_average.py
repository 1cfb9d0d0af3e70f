import functools

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten

import workbench as wb
from tests.engine.plain import (
    X,
    Y,
    after_step,
    arrays,
    assert_same,
    fit,
    mse,
    network,
    plain_loop,
    rows,
    stateful,
    trainer_for,
)
from workbench.engine.memory import need


def averaged_by_hand(model, decay, objective=mse, teacher=None, **options):
    """The average after a plain loop. BatchNorm's statistics are the model's own."""
    mean = arrays(model.trainable_parameters())

    def advance(step):
        now = arrays(model.trainable_parameters())
        mean.update({p: decay * mean[p] + (1 - decay) * now[p] for p in mean if step > 1})
        if teacher is not None:
            teacher.load_weights([(path, mx.array(value)) for path, value in mean.items()])

    plain_loop(model, objective=objective, before=advance, **options)
    advance(2)
    return arrays(model) | mean


def test_the_average_follows_the_plain_loop_and_is_what_is_validated(gpu):
    trainer, plain = trainer_for(stateful(), ema=0.8, gpu=gpu), stateful()
    held = trainer.averaged
    run = fit(trainer, epochs=3, validation_data=(X, Y))
    assert_same(held, averaged_by_hand(plain, 0.8, epochs=3))
    assert_same(trainer.model, plain)
    assert held is trainer.averaged and not held.training and trainer.model.training
    loss = mse(held, mx.array(X), mx.array(Y)).item()
    assert [run.history["val_loss"][-1], trainer.evaluate(X, Y)["loss"]] == pytest.approx(
        [loss] * 2
    )
    np.testing.assert_allclose(trainer.predict(X), held(mx.array(X)), atol=1e-5)
    assert rows(trainer) == [] and trainer_for(network()).averaged is None


@pytest.mark.parametrize("way", ["kept", "through the trainer"])
def test_an_objective_can_use_the_average_as_a_teacher(way):
    def distil(teacher):
        return lambda model, x, y: mse(model, x, y) + mse(model, x, mx.stop_gradient(teacher()(x)))

    teachers = {"kept": lambda: kept, "through the trainer": lambda: trainer.averaged}
    trainer = trainer_for(network(), objective=distil(teachers[way]), ema=0.5)
    kept = trainer.averaged if way == "kept" else None
    fit(trainer, epochs=4)
    plain, teacher = network(), network()
    expected = averaged_by_hand(plain, 0.5, distil(lambda: teacher), teacher, epochs=4)
    assert_same(trainer.averaged, expected)
    assert_same(trainer.model, plain)


def test_an_update_in_place_keeps_the_same_average(monkeypatch):
    monkeypatch.setattr(need, "_LARGE_STATE", 1)
    monkeypatch.setattr(need, "_LARGE_SHARE", 0)
    monkeypatch.setattr(need, "_SMALLEST_PIECE", 1)
    trainer = trainer_for(stateful(), ema=0.8, compile=False)
    held = trainer.averaged
    fit(trainer, epochs=2)
    assert_same(held, averaged_by_hand(stateful(), 0.8, epochs=2))


def test_a_slow_average_of_half_precision_weights_does_not_stall():
    model = nn.Linear(1, 1, bias=False)
    model.weight = mx.ones((1, 1), mx.bfloat16)
    trainer = trainer_for(
        model, optim.SGD(1.0), objective=lambda m: (m.weight - 2) ** 2 / 2, ema=0.999, compile=False
    )
    trainer.fit(steps=60, verbose=False)
    assert trainer.averaged.weight.dtype == mx.bfloat16
    assert trainer.averaged.weight.item() == pytest.approx(2 - 0.999**60, abs=0.005)


def test_checkpoints_hold_it_and_weights_that_the_user_sets_start_it_anew(tmp_path):
    def stop(step):
        if step == 4:
            raise wb.StopTraining

    def make():
        return trainer_for(stateful(), ema=0.8, runs_dir=tmp_path, compile=False)

    path = fit(make(), epochs=3, callbacks=[after_step(stop)]).path
    resumed, loaded = make(), make()
    held = loaded.averaged
    fit(resumed, resume=path)
    loaded.load(path)
    for averaged in (resumed.averaged, held):
        assert_same(averaged, averaged_by_hand(stateful(), 0.8, epochs=3))
    assert_same(loaded.averaged, resumed.averaged, 0)
    loaded.model.load_weights(tree_flatten(stateful().parameters()))
    np.testing.assert_allclose(loaded.predict(X), stateful().eval()(mx.array(X)), atol=1e-6)
    assert_same(held, stateful(), 0)


class Helper:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x)


def enclosing(layers):
    return lambda x: layers[0](x)


class Indirect(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.dense, self.activation, self.shift = nn.Linear(4, 3), nn.relu, None
        self.forward = form(self)

    def method(self, x):
        return self.dense(x)

    def __call__(self, x):
        return self.activation(self.forward(x)) + (0 if self.shift is None else self.shift.item())


FORMS = {
    "a closure": lambda self: lambda x: self.dense(x),
    "a default": lambda self: lambda x, layer=self.dense: layer(x),
    "a keyword": lambda self: lambda x, *, layer=self.dense: layer(x),
    "a partial": lambda self: functools.partial(lambda scale, x: scale * self.dense(x), 2),
    "a method": lambda self: enclosing([self.method]),
    "an object": lambda self: Helper(self.dense),
    "a checkpoint": lambda self: nn.utils.checkpoint(self.dense),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_module_has_layers_of_its_own_however_they_are_reached(form, caplog):
    trainer = trainer_for(Indirect(FORMS[form]), ema=0.9, compile=False)
    held, model = trainer.averaged, trainer.model
    layer = held.dense
    for _ in range(2):
        fit(trainer)
        np.testing.assert_allclose(held(mx.array(X)), trainer.predict(X), atol=1e-6)
        assert not np.allclose(held(mx.array(X)), model(mx.array(X)))
        model.activation, model.shift, model.more = mx.tanh, np.array(2.0), nn.Dropout()
    assert held.dense is layer and not held.more.training and "averaged" not in caplog.text
    held.freeze()
    assert tree_flatten(model.trainable_parameters())


def test_what_loses_the_average_is_said(tmp_path, caplog):
    for form in (lambda self: mx.compile(self.method), lambda self: mx.vmap(enclosing([self]))):
        averaged = trainer_for(Indirect(form), ema=0.9).averaged
        with pytest.raises(wb.WorkbenchError, match="could not copy"):
            averaged(mx.array(X))
    trainer, other = (trainer_for(network(), ema=0.9, compile=False) for _ in range(2))
    fit(trainer)
    trainer.model.layers[0].bias += 1
    trainer.save(tmp_path / "saved")
    assert "'layers.0.bias' has changed" in caplog.text
    other.load(tmp_path / "saved")
    assert other.evaluate(X, Y) == trainer.evaluate(X, Y)
    trainer_for(network()).load(tmp_path / "saved")
    assert "make it with ema=" in caplog.text


@pytest.mark.parametrize("ema", [1, -0.1, True, "0.9"])
def test_a_bad_decay_is_refused(ema):
    with pytest.raises(wb.WorkbenchError, match="at least 0 and below 1"):
        trainer_for(network(), ema=ema)
