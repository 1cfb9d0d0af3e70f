"""What a run changes about its model, beside the weights, comes back with it."""

import collections
import enum
import fractions
import functools
import gc
import itertools
import random
import re
import types

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_map

import workbench as wb
from tests.engine.plain import X, Y, arrays, assert_same, fit, mse, network, trainer_for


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


def _weighted(folder, settings, weight_of, change):
    """A trainer whose loss has a weight from `settings`, which `change(step)` alters."""

    def objective(model, x, y):
        return weight_of(settings) * mse(model, x, y)

    def callback(event):
        if isinstance(event, wb.StepFinished):
            change(event.step)

    return trainer_for(network(), objective=objective, runs_dir=folder), [callback]


def _stages_in_turn(folder):
    stages = [types.SimpleNamespace(weight=1.0), types.SimpleNamespace(weight=0.2)]
    now = {"stage": stages[0]}
    return _weighted(
        folder, now, lambda s: s["stage"].weight, lambda n: now.update(stage=stages[n // 3 % 2])
    )


def _deleted_attribute(folder):
    now = types.SimpleNamespace(warm=True)
    return _weighted(
        folder, now, lambda s: 0.5 + hasattr(s, "warm"), lambda n: n == 2 and delattr(now, "warm")
    )


def _drawn_by_a_callback(folder):
    random.seed(0)
    now = {"weight": 1.0}
    return _weighted(
        folder, now, lambda s: s["weight"], lambda _: now.update(weight=random.random())
    )


def _cached_table(folder):
    class Shifted(nn.Module):
        @functools.cached_property
        def table(self):
            return mx.arange(4) / 4

        def __call__(self, x):
            return x + self.table

    return trainer_for(network(Shifted()), runs_dir=folder), []


@pytest.mark.parametrize("first", [3, 4])
@pytest.mark.parametrize(
    "make",
    [
        *(_odd_places, _moving_teacher, _numpy_noise, _halving_each_epoch),
        *(_stages_in_turn, _deleted_attribute, _drawn_by_a_callback, _cached_table),
    ],
)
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


Phase = enum.Enum("Phase", "LATE")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (mx.abs, mx.square),
        (None, Phase.LATE),
        (slice(1), slice(2)),
        (mx.float32, mx.bfloat16),
        (fractions.Fraction(1), fractions.Fraction(1, 4)),
        (nn.ReLU(), nn.Tanh()),
        (np.ones(2**17), np.zeros(2**17)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_that_cannot_be_stored_is_named_unless_it_was_set_by_hand(
    first, second, tmp_path, caplog
):
    def train(value, **options):
        now = {"choice": value}
        trainer, callbacks = _weighted(tmp_path, now, len, lambda _: now.update(choice=second))
        return fit(trainer, callbacks=callbacks, **options)

    run = train(first, steps=2)
    train(second, steps=3, resume=run.path)
    assert not caplog.text
    train(first, steps=4, resume=run.path)
    assert "cannot restore 'choice'," in caplog.text


class Shuffled:
    def __init__(self, permutation):
        self.permutation = permutation

    def __iter__(self):
        for rows in np.array(self.permutation(20)).reshape(5, 4):
            yield X[rows] + np.random.normal(), Y[rows]


@pytest.mark.parametrize("first", [5, 7])
@pytest.mark.parametrize(
    "make",
    [
        lambda: np.random.permutation,
        lambda: mx.random.permutation,
        lambda: np.random.default_rng(0).permutation,
    ],
)
def test_an_iterable_that_shuffles_goes_on_in_its_order(make, first, tmp_path, caplog):
    def train(seed, **options):
        np.random.seed(seed)
        trainer = trainer_for(network(nn.Dropout(0.2)), runs_dir=tmp_path)
        return trainer.model, fit(trainer, Shuffled(make()), None, **options)

    _, broken = train(0, steps=first)
    assert_same(train(1, steps=13, resume=broken.path)[0], train(0, steps=13)[0], 0)
    assert not caplog.text


def test_an_iterable_whose_order_cannot_be_repeated_is_reported(tmp_path, caplog):
    run = fit(trainer_for(network(), runs_dir=tmp_path), Shuffled(np.arange), None, steps=2)
    reverse = Shuffled(lambda count: np.arange(count)[::-1])
    fit(trainer_for(network()), reverse, None, steps=4, resume=run.path)
    assert "Batch 2 of the data is not the one" in caplog.text


def test_another_batch_size_keeps_the_place_in_data_without_targets(tmp_path):
    def train(**options):
        trainer = trainer_for(network(), objective=lambda m, x: m(x).var(), runs_dir=tmp_path)
        return fit(trainer, X, None, **options)

    run = train(batch_size=2, steps=4)
    assert train(batch_size=4, epochs=1, resume=run.path).step == 4 + (20 - 8) // 4


def test_load_leaves_alone_what_the_user_keeps_beside_the_model(tmp_path, caplog):
    class Experiment:
        def __init__(self):
            self.history, self.epochs = [], 0
            self.model, self.average = network(), network()
            self.model.losses = {}
            self.anchor = {"bias": mx.zeros(3)}

        def objective(self, model, x, y):
            penalty = mx.sum((model.layers[1].bias - self.anchor["bias"]) ** 2)
            return mse(model, x, y) + self.epochs * penalty

        def callback(self, event):
            if isinstance(event, wb.EpochFinished):
                self.history.append(self.model.parameters())
                self.model.losses[f"epoch {len(self.history)}"] = event.values["loss"]
                self.average.update(self.model.parameters(), strict=False)
                self.epochs, self.anchor = event.epoch, {"bias": self.model.layers[1].bias * 1}
                kept.append((self.anchor, self.anchor["bias"].tolist()))

    kept, mine = [], Experiment()
    trainer = trainer_for(mine.model, objective=mine.objective, runs_dir=None)
    fit(trainer, callbacks=[mine.callback])
    trainer.save(tmp_path / "early")
    fit(trainer, epochs=3, callbacks=[mine.callback])
    latest = arrays(mine.model)
    trainer.load(tmp_path / "early")
    assert (len(mine.history), len(mine.model.losses), mine.epochs) == (4, 4, 3)
    assert_same(mine.average, latest, 0)
    assert re.search(r"load\(\) leaves .*'epochs' as it is", caplog.text)
    assert mine.anchor["bias"].tolist() == kept[0][1]
    assert all(anchor["bias"].tolist() == values for anchor, values in kept)


def test_a_run_does_not_hold_its_first_weights(tmp_path):
    def note(event):
        if isinstance(event, wb.EpochFinished) and len(trainer.run.steps["loss"]) == 25:
            gc.collect()
            used.append(mx.get_active_memory() - before)

    gc.collect()
    before, used, size = mx.get_active_memory(), [], 4 * 2**20
    model = nn.Sequential(nn.Linear(4, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 3))
    trainer = trainer_for(model, optim.SGD(1e-6), device="cpu")
    fit(trainer, steps=25, callbacks=[note])
    # After an epoch there are the weights, and SGD's velocity.
    assert used[-1] < 2.5 * size


def test_load_restores_a_teacher_that_the_step_reads(tmp_path):
    (first, callbacks), (second, _) = _moving_teacher(None), _moving_teacher(None)
    fit(first, callbacks=callbacks)
    first.save(tmp_path / "saved")
    second.load(tmp_path / "saved")
    assert second.evaluate(X, Y) == first.evaluate(X, Y)
