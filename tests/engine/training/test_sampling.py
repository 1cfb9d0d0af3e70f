"""Which steps are sampled, how the readings are kept, and what a watched loop gives."""

import json
import math

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

import workbench as wb
from tests.engine.measured import assert_figures, figures_by_hand, figures_of
from tests.engine.plain import (
    X,
    Y,
    after_step,
    assert_same,
    fit,
    mse,
    network,
    stateful,
    trainer_for,
)
from workbench.engine.training import sampling
from workbench.records.layer_stats import BINS, MOST_ROWS, LayerStats, Reading


def steps_of(run):
    return sorted({row.step for row in run.layer_stats})


@pytest.fixture
def no_samples_by_the_clock(monkeypatch):
    monkeypatch.setattr(sampling, "SHARE", 1e-12)


def test_an_interval_is_kept_and_zero_turns_sampling_off(tmp_path):
    assert steps_of(fit(trainer_for(network(), stats_every=7), steps=30)) == [7, 14, 21, 28]
    run = fit(trainer_for(network(), stats_every=0, runs_dir=tmp_path), steps=30)
    assert run.layer_stats.to_pandas().shape == (0, 8)
    assert not (run.path / "layers.jsonl").exists()


@pytest.mark.parametrize("every", [-1, 1.5, "often", True])
def test_a_bad_interval_is_refused(every):
    with pytest.raises(wb.WorkbenchError, match=f"stats_every={every!r}"):
        trainer_for(network(), stats_every=every)


def test_samples_are_dense_at_first_and_after_a_change(no_samples_by_the_clock):
    trainer = trainer_for(network())

    def change(step):
        if step == 40:
            trainer.optimizer.learning_rate = 0.001
        if step == 70:
            trainer.model.layers[0].freeze()

    steps = steps_of(fit(trainer, steps=80, callbacks=[after_step(change)]))
    assert steps == [1, 2, 3, 4, 8, 16, 32, 42, 43, 44, 45, 49, 57, 71, 72, 73, 74, 78, 80]


@pytest.mark.parametrize("changes", [False, True])
@pytest.mark.parametrize("cost", [0.3, 10])
def test_samples_take_under_two_percent_of_a_long_run(monkeypatch, cost, changes):
    now = spent = samples = 0
    monkeypatch.setattr(sampling, "perf_counter", lambda: now)
    schedule = sampling.Schedule(None, 0)
    for step in range(1, 100_000):
        is_due, now = schedule.is_due(step), now + 1
        if is_due:
            now, spent, samples = now + cost, spent + cost, samples + 1
            schedule.charge(step, cost)
        if changes:
            schedule.begin_again(step)
    assert 0.005 < spent / now < 0.02


def test_a_million_steps_of_a_thousand_layers_stay_bounded():
    stats, layers = LayerStats(), tuple(map(str, range(1000)))
    arrays = np.zeros((1000, 6)), np.zeros((1000, 2)), np.zeros((1000, BINS))
    for step in range(1, 1_000_001, 9):
        stats.add(Reading(step, layers, *arrays))
        assert len(stats.readings) * len(layers) <= MOST_ROWS
    steps = [reading.step for reading in stats.readings]
    assert (steps[:3], steps[-2:]) == ([1, 10, 19], [999_991, 1_000_000])
    assert 0 < min(np.diff(steps)) <= max(np.diff(steps)) < 100_000


def test_they_are_stored_and_resumed(tmp_path):
    def trainer():
        return trainer_for(stateful(), stats_every=2, runs_dir=tmp_path)

    whole, first = fit(trainer(), steps=12), fit(trainer(), steps=5)
    stored = wb.load_run(first.path)
    np.testing.assert_equal(figures_of(stored), figures_of(first))
    resumed = fit(trainer(), steps=12, resume=first.path)
    for run in (resumed, stored):
        np.testing.assert_equal(figures_of(run), figures_of(whole))


def test_a_resume_forgets_the_readings_after_its_checkpoint(tmp_path):
    first = fit(trainer_for(network(), stats_every=1, runs_dir=tmp_path), steps=3)
    path = first.path / "layers.jsonl"
    last = json.loads(path.read_text().splitlines()[-1])
    path.write_text(f"{path.read_text()}{json.dumps(last | {'step': 5})}\n")  # as after a crash
    fit(trainer_for(network(), stats_every=2, runs_dir=tmp_path), steps=6, resume=first.path)
    assert steps_of(wb.load_run(first.path)) == [1, 2, 3, 4, 6]


def test_a_thinned_run_is_stored_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.records.layer_stats.MOST_READINGS", 32)
    monkeypatch.setattr("workbench.records.store.writer.FLUSH_SECONDS", 0)
    run = fit(trainer_for(network(), stats_every=1, runs_dir=tmp_path), steps=60)
    assert len(steps_of(run)) <= 32
    np.testing.assert_equal(figures_of(wb.load_run(run.path)), figures_of(run))


@pytest.mark.parametrize(
    ("damage", "warning", "left"),
    [
        (lambda lines: lines[:2], "it has 1 of 3 readings", [1]),
        (
            lambda lines: [*lines[:2], lines[2].replace('"layers.0",', ""), lines[3]],
            "1 damaged",
            [1, 3],
        ),
    ],
)
def test_a_damaged_journal_is_named(tmp_path, damage, warning, left):
    run = fit(trainer_for(network(), runs_dir=tmp_path))
    path = run.path / "layers.jsonl"
    path.write_text("".join(damage(path.read_text().splitlines(keepends=True))))
    with pytest.warns(RuntimeWarning) as caught:
        assert steps_of(wb.load_run(run.path)) == left
    assert warning in str(caught[0].message)


def watched(model, compile=False, log_every=1, **options):
    optimizer = optim.SGD(0.05, momentum=0.5)
    optimizer.init(model.trainable_parameters())

    def step(x, y):
        loss, gradients = nn.value_and_grad(model, mse)(model, x, y)
        optimizer.update(model, gradients)
        return loss

    state = [model.state, optimizer.state, mx.random.state]
    step = mx.compile(step, state, state) if compile else step
    mx.random.seed(7)
    with wb.watch(model, runs_dir=None, verbose=False, **options) as session:
        for number, start in enumerate(range(0, len(X), 8), 1):
            model.eval()(mx.array(X * 100))
            model.train()
            loss = step(mx.array(X[start : start + 8]), mx.array(Y[start : start + 8]))
            mx.eval(state)
            if number % log_every == 0:
                session.log(loss=loss)
    return session.run


def test_a_watched_loop_gives_every_figure_and_the_same_weights(gpu):
    models = stateful(nn.ReLU()), stateful(nn.ReLU())
    assert_figures(watched(models[0], gpu=gpu), figures_by_hand(stateful(nn.ReLU())))
    assert not watched(models[1], gpu=gpu, stats_every=0).layer_stats
    assert_same(*models, tolerance=0)


def test_a_compiled_watched_loop_gives_the_weights_figures():
    run, expected = watched(network(), compile=True), figures_by_hand(network())
    assert_figures(run, expected, columns=slice(1, 3))
    assert all(math.isnan(row.grad_norm) and math.isnan(row.output_std) for row in run.layer_stats)


def test_a_loop_that_logs_rarely_gives_the_figures_of_one_update():
    expected = {key: row for key, row in figures_by_hand(network()).items() if key[0] == 1}
    assert_figures(watched(network(), log_every=3), expected)


@pytest.mark.parametrize("compile", [True, False])
def test_a_watched_loop_holds_no_copy_of_large_weights(monkeypatch, compile):
    monkeypatch.setattr("workbench.engine.training.watched_sample.HELD_SHARE", 0)
    rows = watched(network(), compile).layer_stats
    assert all(math.isnan(row.update_ratio) and row.weight_norm > 0 for row in rows)
    assert len(rows) == 9


def test_a_watched_loop_that_never_logs_lets_go_of_its_first_weights():
    model, optimizer, x = nn.Linear(500, 500), optim.SGD(0.1), mx.ones((1, 500))
    mx.eval(model.parameters())
    before = mx.get_active_memory()
    with wb.watch(model, runs_dir=None, verbose=False):
        for _ in range(3):
            optimizer.update(model, nn.value_and_grad(model, mse)(model, x, x)[1])
            mx.eval(model.parameters())
        mx.synchronize()
        assert mx.get_active_memory() - before < model.weight.nbytes / 2


@pytest.mark.parametrize("habit", ["another model", "frozen between", "two logs", "logs first"])
def test_a_watched_loops_habits_give_no_wrong_figure(habit):
    model, other, optimizer = network(), network(nn.Tanh()), optim.SGD(0.05, momentum=0.5)
    with wb.watch(model, runs_dir=None, verbose=False, stats_every=1) as session:
        for start in range(0, len(X), 8):
            batch = mx.array(X[start : start + 8]), mx.array(Y[start : start + 8])
            if habit == "another model":
                optim.SGD(1).update(other, nn.value_and_grad(other, mse)(other, *batch)[1])
            loss, gradients = nn.value_and_grad(model.unfreeze(), mse)(model, *batch)
            if habit == "logs first":
                session.log(loss=loss)
            optimizer.update(model, gradients)
            if habit == "frozen between":
                model.freeze()
            if habit != "logs first":
                session.log(loss=loss)
            if habit == "two logs":
                session.log(rate=0.05)
    expected = figures_by_hand(network())
    if habit == "two logs":
        expected = {(2 * step - 1, layer): row for (step, layer), row in expected.items()}
    if habit == "logs first":
        expected = {key: [np.nan, row[1], np.nan, *row[3:]] for key, row in expected.items()}
    assert_figures(session.run, expected)
