"""What a run changes about its model, beside the weights, comes back with it."""

import collections
import itertools

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_map

import workbench as wb
from tests.engine.plain import assert_same, fit, mse, network, trainer_for


class Carrying(nn.Module):
    def __init__(self):
        super().__init__()
        self._last = None

    def __call__(self, x):
        carried = x if self._last is None else x + self._last
        self._last = mx.stop_gradient(x.mean(0))
        return carried


def test_unfreezing_and_a_buffer_made_on_first_use_are_resumed(tmp_path):
    def train(**options):
        model = network(Carrying())
        model.layers[0].freeze()

        def unfreeze(event):
            if getattr(event, "step", 0) == 2:
                model.unfreeze()

        return model, fit(trainer_for(model, runs_dir=tmp_path), callbacks=[unfreeze], **options)

    _, broken = train(steps=4)
    assert_same(train(steps=8, resume=broken.path)[0], train(steps=8)[0], 0)


def test_a_learning_rate_that_resuming_overrides_is_announced(tmp_path, caplog):
    run = fit(trainer_for(network(), optim.SGD(0.5), runs_dir=tmp_path), steps=1)
    fit(trainer_for(network(), optim.SGD(0.5)), steps=2, resume=run.path)
    assert not caplog.text
    fit(trainer_for(network(), optim.SGD(0.01)), steps=2, resume=run.path)
    assert "0.5, and not at 0.01" in caplog.text


class Odd(nn.Module):
    """It keeps arrays and layers where MLX's own `parameters` and `state` are easy to misread."""

    def __init__(self):
        super().__init__()
        self._pair = (mx.zeros(4), [mx.zeros(())])
        self._by_number = {3: nn.BatchNorm(4)}
        self._recent = collections.deque([mx.zeros(4)], maxlen=2)

    def __call__(self, x):
        mean = mx.stop_gradient(x.mean(0))
        x = self._by_number[3](x) + self._by_number[3].running_mean + self._pair[0]
        x = x + self._recent[0] + 0.01 * self._pair[1][0]
        self._pair = (0.5 * self._pair[0] + mean, [self._pair[1][0] + 1])
        self._recent.append(mean)
        return x


def _odd_places(folder):
    return trainer_for(network(Odd()), runs_dir=folder), []


def _moving_teacher(folder):
    student, teacher = network(), network()

    def follow(event):
        mixed = tree_map(lambda a, b: (a + b) / 2, teacher.parameters(), student.parameters())
        teacher.update(mixed)

    def objective(model, x, y):
        return mse(model, x, y + 0.5 * teacher(x))

    return trainer_for(student, objective=objective, runs_dir=folder), [follow]


def _numpy_noise(folder):
    generator = np.random.default_rng(0)
    return trainer_for(network(lambda x: x + generator.normal()), runs_dir=folder), []


def _halving_each_epoch(folder):
    trainer = trainer_for(network(), runs_dir=folder)

    def halve(event):
        if isinstance(event, wb.EpochFinished):
            trainer.optimizer.learning_rate *= 0.5

    return trainer, [halve]


@pytest.mark.parametrize("first", [3, 4])
@pytest.mark.parametrize("make", [_odd_places, _moving_teacher, _numpy_noise, _halving_each_epoch])
def test_all_that_a_step_carries_is_resumed(make, first, tmp_path, caplog):
    def train(**options):
        trainer, callbacks = make(tmp_path)
        return trainer.model, fit(trainer, callbacks=callbacks, **options)

    _, broken = train(steps=first)
    assert_same(train(steps=9, resume=broken.path)[0], train(steps=9)[0], 1e-6)
    assert "cannot restore" not in caplog.text


def test_what_cannot_be_resumed_is_named(tmp_path, caplog):
    def train(**options):
        ticks = itertools.count(1)
        return fit(trainer_for(network(lambda x: x / next(ticks)), runs_dir=tmp_path), **options)

    train(steps=4, resume=train(steps=2).path)
    assert "cannot restore 'ticks'" in caplog.text


def test_an_epoch_that_is_cut_short_is_announced():
    events = []
    fit(trainer_for(network()), steps=4, callbacks=[events.append])
    assert [event.epoch for event in events if isinstance(event, wb.EpochFinished)] == [1, 2]


def test_load_restores_freezing(tmp_path):
    saved, other = trainer_for(network()), trainer_for(network())
    saved.model.layers[0].freeze()
    fit(saved)
    saved.save(tmp_path / "saved")
    other.load(tmp_path / "saved")
    fit(saved), fit(other)
    assert_same(other.model, saved.model, 0)
    assert_same(other.model.layers[0], network().layers[0], 0)
