import math

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from scipy import stats
from sklearn.linear_model import LinearRegression

import workbench as wb
from tests.recipes.samples import bar_images, write_curved_table, write_idx, write_spoken_digits
from workbench.recipes import bayesian, heat, keywords, mnist
from workbench.recipes.data.tables import Table


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return {
        mnist: mnist.load(write_idx(folder / "digits", bar_images())),
        keywords: keywords.load(write_spoken_digits(folder / "speech")),
        bayesian: bayesian.load(write_curved_table(folder / "table.csv", rows=1000)),
    }


@pytest.mark.parametrize(
    ("recipe", "layer", "op", "moment"),
    [
        (mnist, "conv2", "random.bernoulli", "build"),
        (mnist, "hidden", "random.bernoulli", "eval"),
        (keywords, "mfcc", "random.bernoulli", "build"),
        (heat, "hidden.1", "tanh", "eval"),
        (bayesian, "norm", "tril", "eval"),
    ],
    ids=lambda value: getattr(value, "__name__", value).rpartition(".")[2],
)
def test_the_original_fault_costs_nothing(data, recipe, layer, op, moment):
    def train(**options):
        given = [data[recipe]] if recipe in data else []
        # The C++ compiler would take half a minute over the keyword spotter's fused kernels.
        options |= {"compile": recipe is not keywords, "cpu_kernels": "stock"}
        trainer = recipe.make_trainer(*given, runs_dir=None, **options)
        trainer.place(layer, "cpu")
        trainer.fit(*(given[0].train if given else ()), steps=3, batch_size=6, verbose=False)
        return trainer, dict(tree_flatten(trainer.model.parameters()))

    _, expected = train(device="cpu")
    trainer, weights = train(gpu=wb.SimulatedGPU(refuse={op: moment}))

    assert {(row.op, row.to_device) for row in trainer.fallbacks} == {(op, "cpu")}
    assert {row.reason for row in trainer.plan().ops} == {"default", "rule", "fallback"}
    assert not trainer.run.findings
    for name, value in expected.items():
        np.testing.assert_allclose(weights[name], value, atol=2e-5, err_msg=name)


def test_a_wrong_gradient_in_the_digit_cnn_is_named(data):
    gpu = wb.SimulatedGPU(skew_gradient={"conv2d": 6.0})
    trainer = mnist.make_trainer(data[mnist], gpu=gpu, runs_dir=None)
    first = wb.check(trainer, *(part[:4] for part in data[mnist].train)).first
    assert (first.op, first.phase, first.device) == ("conv2d", "backward", "gpu")


def test_the_keyword_spotter_learns(data):
    speech = data[keywords]
    trainer = keywords.make_trainer(speech, steps=40, runs_dir=None, compile=False)
    trainer.fit(*speech.train, steps=40, batch_size=6, verbose=False)
    assert trainer.evaluate(*speech.test)["accuracy"] == 1
    assert not trainer.run.findings


def test_the_published_networks_have_their_published_sizes(data):
    def size(model):
        return sum(value.size for _, value in tree_flatten(model.parameters()))

    assert size(mnist.DigitCNN()) == 1_199_882
    assert size(heat.make_trainer(large=True).model) == 4 * 200 + 8 * 201 * 200 + 201
    spotter = keywords.make_trainer(data[keywords], large=True).model
    assert size(spotter) == 161 * 64 + (40 * 64 + 1) * 64 + (49 * 20 * 64 + 1) * 3


def test_the_published_keyword_network_learns(data):
    x, y = (part[::6] for part in data[keywords].train)
    trainer = keywords.make_trainer(data[keywords], large=True, runs_dir=None, compile=False)
    before = trainer.evaluate(x, y)["loss"]
    trainer.fit(x, y, steps=8, verbose=False)
    assert trainer.evaluate(x, y)["loss"] < before / 2
    assert not trainer.run.findings


def test_augmentation_shifts_and_adds_noise_only_in_training():
    clicks = mx.zeros((200, 100)).at[:, 50].add(1)
    augment = keywords.Augment(100, noise=np.ones(300, np.float32))
    mx.random.seed(0)
    heard = np.array(augment(clicks))
    assert set(heard.argmax(axis=1)) == set(range(40, 61))
    assert 0.7 < np.mean(heard[:, 0] > 0) < 0.9 and heard[:, 0].max() <= 0.1
    assert mx.array_equal(augment.eval()(clicks), clicks)


def test_the_heat_loss_is_zero_for_the_exact_solution_alone():
    def solution(decay):
        def temperature(points):
            x, y, t = points.T
            return mx.exp(-decay * t) * mx.sin(mx.pi * x) * mx.sin(mx.pi * y)

        return temperature

    right, wrong = heat.objective(solution(2 * math.pi**2)), heat.objective(solution(math.pi**2))
    assert max(term.item() for term in right.values()) < 1e-8
    assert wrong["equation"].item() > 5
    points = heat.grid().reshape(-1, 3)
    expected = solution(2 * math.pi**2)(mx.array(points))
    np.testing.assert_allclose(heat.exact(points), expected, atol=1e-6)


def test_the_divergence_matches_its_closed_form():
    layer = bayesian.VariationalLinear(2, 2)
    layer.lower, layer.log_diagonal = mx.random.normal((6, 6)), mx.random.normal((6,)) / 4
    factor, mean = np.array(layer.factor(), float), np.array(layer.mean, float)
    covariance = factor @ factor.T
    expected = (np.trace(covariance) + mean @ mean - 6 - np.linalg.slogdet(covariance)[1]) / 2
    assert layer.divergence().item() == pytest.approx(expected, rel=1e-4)


def test_the_bayesian_network_learns_a_curve_and_its_noise(data):
    table = data[bayesian]
    trainer = bayesian.make_trainer(table, steps=2500, runs_dir=None)
    trainer.fit(*table.train, steps=2500, verbose=False)
    figures = bayesian.score(trainer, table)

    linear = LinearRegression().fit(*table.train).predict(table.test.x)
    linear_rmse = table.target_scale * np.sqrt(np.mean((linear - table.test.y) ** 2))
    assert figures["linear_rmse"] == pytest.approx(linear_rmse, rel=1e-4)
    assert figures["test_rmse"] < 0.4 * linear_rmse
    assert figures["coverage"] > 0.9
    assert not trainer.run.findings

    _, low, high = bayesian.predict(trainer, table, table.test.x[:1])[:, 0]
    noise = table.target_scale * math.exp(trainer.model.log_noise.item())
    assert 0.2 < noise < 0.6  # It starts at 1.4, the deviation of the target.
    mixture = stats.norm(table.unscale(trainer.predict(table.test.x[:1])), noise)
    assert [mixture.cdf(end).mean() for end in (low, high)] == pytest.approx([0.025, 0.975], 1e-3)


def test_a_split_leaves_out_text_and_learns_its_scale_from_training_rows(capsys):
    values = np.column_stack([np.full(20, np.nan), np.ones(20), np.arange(20.0) ** 2])
    table = Table("cellar.csv", ["name", "vintage", "price"], values)
    split = bayesian.split(table)
    assert "Leaving out 'name'" in capsys.readouterr().out
    assert split.train.x.tolist() == [[0]] * 14
    assert (split.train.y.mean(), split.train.y.std()) == pytest.approx((0, 1), abs=1e-6)
    prices = split.unscale(np.concatenate([split.train.y, split.test.y]))
    np.testing.assert_allclose(np.sort(prices[:, 0]), values[:, 2], atol=1e-4)

    for target, message in [("name", "holds no numbers"), ("vintage", "1 in every training row")]:
        with pytest.raises(wb.DataError, match=message):
            bayesian.split(table, target)
    with pytest.raises(wb.DataError, match="at least 10 rows"):
        bayesian.split(Table("cellar.csv", table.columns, values[:9]))


def test_the_heat_solution_is_logged_and_leaves_training_as_it_was():
    plain = heat.make_trainer(steps=3, runs_dir=None, compile=False)
    plain.fit(steps=3, verbose=False)
    trainer = heat.make_trainer(steps=3, runs_dir=None, compile=False)
    run = trainer.fit(steps=3, callbacks=[heat.log_solution(trainer, every=2)], verbose=False)
    np.testing.assert_array_equal(trainer.model.output.weight, plain.model.output.weight)
    assert [row.step for row in run.media] == [2, 3]
    curves = run.media[-1].value.data
    assert max(curves[0].y) == pytest.approx(1)
    assert curves[1].y[20] == pytest.approx(plain.model(mx.array([[0.5, 0.5, 0]])).item(), abs=1e-5)
