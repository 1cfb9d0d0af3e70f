import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

import workbench as wb
from tests.engine.gan import gan_trainer
from tests.engine.plain import X, Y, assert_same, fit, network, plain_loop, rows, trainer_for
from workbench.commands import carry_out


def groups(first=0.001, second=0.1):
    return optim.MultiOptimizer([optim.SGD(first), optim.SGD(second)], [lambda _, w: w.ndim == 1])


def rates(optimizer):
    return pytest.approx([group.learning_rate.item() for group in optimizer.optimizers])


def test_halving_keeps_the_ratio_and_each_group_has_a_curve():
    def halve(event):
        if isinstance(event, wb.EpochFinished):
            trainer.optimizer.learning_rate *= 0.5

    def halve_each(step):
        for group in optimizer.optimizers if step == 4 else ():
            group.learning_rate *= 0.5

    trainer, optimizer, expected = trainer_for(network(), groups()), groups(), network()
    run = fit(trainer, epochs=2, callbacks=[halve])
    plain_loop(expected, optimizer, epochs=2, before=halve_each)
    assert_same(trainer.model, expected)
    np.testing.assert_allclose(run.steps["learning_rate"], np.repeat([0.001, 0.0005], 3), 1e-6)
    np.testing.assert_allclose(run.steps["learning_rate_2"], np.repeat([0.1, 0.05], 3), 1e-6)
    assert rows(trainer) == []


def test_every_way_of_scaling_keeps_the_ratio_and_a_number_sets_every_group(caplog):
    optimizer = groups()
    assert trainer_for(network(), optimizer).optimizer is optimizer
    first = optimizer.learning_rate
    optimizer.learning_rate /= 2
    optimizer.learning_rate = 0.5 * optimizer.learning_rate
    optimizer.learning_rate = np.float64(0.5) * optimizer.learning_rate
    optimizer.learning_rate = optimizer.learning_rate * mx.array(0.8)
    assert rates(optimizer) == [0.0001, 0.01]
    optimizer.learning_rate *= 0
    optimizer.learning_rate = first * 2
    assert rates(optimizer) == [0.002, 0.2] and not caplog.text
    optimizer.learning_rate = 0.3
    assert rates(optimizer) == [0.3, 0.3] and "multiply instead" in caplog.text
    optimizer.learning_rate -= 0.1
    optimizer.learning_rate **= 2
    assert rates(optimizer) == [0.04, 0.04]

    untouched = groups()
    untouched.learning_rate *= 0.5
    assert rates(untouched) == [0.0005, 0.0005]


def test_the_dashboard_keeps_the_ratio_through_zero_and_across_phases():
    trainer, gan = trainer_for(network(), groups()), gan_trainer()
    for value in ("0.01", "0", "0.002"):
        carry_out({"action": "learning_rate", "value": value}, front=trainer)
    assert rates(trainer.optimizer) == [0.002, 0.2]
    carry_out({"action": "learning_rate", "value": "0.01"}, front=gan)
    gan.optimizer.learning_rate *= 0.5
    steps = fit(gan, X, None).steps
    np.testing.assert_allclose(steps["critic/learning_rate"], 0.005, 1e-6)
    np.testing.assert_allclose(steps["generator/learning_rate"], 0.025, 1e-6)


def test_the_search_finds_where_gradient_descent_stops_converging():
    """On a quadratic whose curvature is 2 * 50, that is at a rate of 0.02."""
    model = nn.Linear(1, 1, bias=False)
    model.weight = mx.ones((1, 1))
    trainer = trainer_for(model, optim.SGD(1.0), objective=lambda m: 50 * m.weight**2)
    search = wb.find_learning_rate(trainer)
    expected = 50 * np.cumprod((1 - 100 * search.rates) ** 2)
    np.testing.assert_allclose(search.losses[:58], expected[:58], rtol=1e-3)
    assert 0.0005 < search.suggestion < 0.01 and search.rates[-1] > 0.02
    assert f"{search.suggestion:g}" in repr(search)


def test_the_search_changes_nothing(tmp_path):
    def batches():
        for start in generator.permutation([0, 8]):
            yield X[start : start + 8], Y[start : start + 8]

    results = []
    for searches in (False, True):
        generator = np.random.default_rng(0)
        optimizer = groups(optim.linear_schedule(0.0, 0.01, 4), 0.02)
        model = network(nn.BatchNorm(4), nn.Dropout(0.3), mx.tanh)
        gpu = wb.SimulatedGPU(refuse={"tanh": "eval"})
        trainer = trainer_for(model, optimizer, gpu=gpu, ema=0.9, runs_dir=tmp_path, compile=False)
        for data in ((batches, None), (X, Y)):
            if searches:
                before = trainer.run, list(trainer.fallbacks), set(tmp_path.iterdir())
                first, second = (wb.find_learning_rate(trainer, *data, batch_size=8) for _ in "12")
                assert first.losses.tolist() == second.losses.tolist()
                assert before == (trainer.run, list(trainer.fallbacks), set(tmp_path.iterdir()))
            fit(trainer, *data, shuffle=True)
        results.append((trainer.model, trainer.averaged, mx.random.uniform().item()))
    assert_same(results[0][0], results[1][0], 0)
    assert_same(results[0][1], results[1][1], 0)
    assert results[0][2] == results[1][2]


def test_the_search_puts_back_what_the_data_shuffles_or_says_that_it_cannot(caplog):
    starts, order = [0, 8, 16], np.arange(2000)

    def batches():
        starts.append(starts.pop(0))
        seen.append(True)
        np.random.default_rng(0).shuffle(order)
        return [(X[start : start + 4], Y[start : start + 4]) for start in starts * 12]

    seen = []
    wb.find_learning_rate(trainer_for(network(), compile=False), batches)
    assert (starts, seen) == ([0, 8, 16], [])
    assert "changed 'order' in place" in caplog.text


def test_the_search_says_when_it_has_no_answer_or_no_data():
    trainer = trainer_for(network(), objective=lambda m, x, y: 0 * m(x).sum() + 1, compile=False)
    assert wb.find_learning_rate(trainer, X, Y).suggestion is None
    with pytest.raises(wb.DataError, match="no data"):
        wb.find_learning_rate(trainer)
    with pytest.raises(wb.DataError, match="use up"):
        wb.find_learning_rate(trainer, iter([(X, Y)]))
    with pytest.raises(wb.NonFiniteError, match="input has NaN"):
        wb.find_learning_rate(trainer, X * np.nan, Y)
