"""Each layer's figures equal NumPy's, however the step is run, and measuring changes nothing."""

import io
import re

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.engine import gan
from tests.engine.measured import assert_figures, figures_by_hand, figures_of, outputs_of
from tests.engine.memory import sized
from tests.engine.plain import Apply, X, Y, arrays, assert_same, fit, network, stateful, trainer_for
from workbench.engine.backend.moments import moments_of, squared_norm
from workbench.engine.memory import need
from workbench.engine.step import sample

OUTPUTS = slice(3, None)


def measured(model, **options):
    return fit(trainer_for(model, stats_every=1, **options))


@pytest.mark.parametrize("compile", [True, False])
def test_the_figures_are_numpys(gpu, compile):
    run = measured(stateful(nn.ReLU()), gpu=gpu, compile=compile)
    assert_figures(run, figures_by_hand(stateful(nn.ReLU())))
    frame = run.layer_stats.to_pandas()
    assert list(frame.columns[:4]) == ["step", "layer", "grad_norm", "weight_norm"]
    assert list(frame.layer[frame.step == 1]) == ["", *(f"layers.{n}" for n in range(5))]


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Tanh()

    def __call__(self, x):
        return mx.checkpoint(self.inner)(x)


class Twice(nn.Module):
    """It calls its layers in another order than it defines them, and one of them twice."""

    def __init__(self):
        super().__init__()
        mx.random.seed(2)
        self.late, self.unused, self.early = nn.Linear(4, 4), nn.Linear(4, 4), nn.ReLU()

    def __call__(self, x):
        return self.late(self.late(self.early(x)))


def in_place(x):
    x = x * 2
    x[:, 0] = 0
    x += 1
    return x


UNHOOKED = {
    "constructor": lambda: lambda x: mx.array([x, x * x]).sum(0),
    "vmap": lambda: mx.vmap(lambda row: row * row.sum()).__call__,
    "inner gradient": lambda: lambda x: mx.grad(lambda y: mx.sin(y).sum())(x),
    "custom function": lambda: lambda x: mx.custom_function(lambda y: y * 3)(x),
    "other draws": lambda: lambda x: x + mx.random.gumbel(x.shape) * mx.random.normal(x.shape),
    "rows": lambda: lambda x: mx.stack([row * 2 for row in x]),
    "in place": lambda: in_place,
    "checkpoint": Checkpointed,
    "twice": Twice,
    "float64": lambda: (
        lambda x: x.astype(mx.float64, stream=mx.cpu).astype(mx.float32, stream=mx.cpu)
    ),
}


@pytest.mark.parametrize("name", UNHOOKED)
def test_code_that_the_tape_cannot_follow_still_gives_the_figures(name):
    def model():
        return network(UNHOOKED[name](), nn.Dropout(0.3))

    assert_figures(measured(model()), figures_by_hand(model()))


def test_layers_are_in_the_order_in_which_they_run():
    layers = [row.layer for row in measured(Twice(), loss=lambda a, _: a.sum()).layer_stats]
    assert layers[:4] == ["", "early", "late", "unused"]


def test_a_layer_inside_vmap_has_weights_but_no_output():
    class Mapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.head = nn.Linear(4, 4), nn.Linear(4, 3)

        def __call__(self, x):
            return self.head(mx.vmap(self.inner)(x))

    model = Mapped()
    output = np.array(model(mx.array(X[:8])))
    rows = figures_of(measured(model))
    assert np.isfinite(rows[1, "inner"][:3]).all()
    assert np.isnan(rows[1, "inner"][3:]).all()
    assert rows[1, "head"][4] == pytest.approx(output.std(), 1e-5)


def test_a_frozen_layer_has_no_gradient_and_no_update():
    def model():
        (model := network(nn.Tanh())).layers[0].freeze()
        return model

    run = measured(model())
    assert_figures(run, figures_by_hand(model()))
    assert figures_of(run)[2, "layers.0"][2] == 0


def test_quantised_and_zero_weights_give_no_made_up_figure():
    model = nn.Sequential(nn.Linear(4, 32), nn.QuantizedLinear(32, 32, group_size=32))
    model.layers.append(nn.Linear(32, 3).apply(mx.zeros_like))
    rows = figures_of(measured(model, compile=False))
    assert np.isnan(rows[1, "layers.1"][:3]).all()
    assert rows[1, "layers.1"][4] > 0
    assert np.isnan(rows[1, "layers.2"][2])
    assert rows[2, "layers.2"][2] > 0


def test_a_shared_layer_counts_once():
    model = network()
    model.layers.insert(1, model.layers[0])
    weights = [w for path, w in arrays(model).items() if not path.startswith("layers.1")]
    rows = figures_of(run := measured(model))
    assert rows[1, ""][1] == pytest.approx(np.sqrt(sum((w**2).sum() for w in weights)))
    assert rows[1, ""][0] == pytest.approx(run.steps["grad_norm"][0])
    assert rows[1, "layers.0"] == rows[1, "layers.1"]


def test_accumulated_batches_are_pooled():
    run = measured(network(nn.ReLU()), accumulate=2)
    assert_figures(run, figures_by_hand(network(nn.ReLU()), batch_size=16))


def test_an_update_in_place_is_measured(monkeypatch):
    for name in ("_LARGE_STATE", "_LARGE_SHARE", "_SMALLEST_PIECE"):
        monkeypatch.setattr(need, name, 0)
    assert_figures(measured(stateful()), figures_by_hand(stateful()))


@pytest.mark.parametrize("cure", ["split", "recompute"])
def test_a_step_that_is_short_of_memory_is_measured_within_its_limit(cure):
    def model():
        return sized.chain(*[nn.BatchNorm] * (cure == "recompute"))

    x, y = sized.data()
    _, tight = sized.limited(model, share=0.5, stats_every=1)
    assert cure in sized.cures(tight)
    expected = figures_by_hand(
        model(), x=np.tile(x, (2, 1, 1)), y=np.tile(y, (2, 1, 1)), batch_size=len(x)
    )
    assert_figures(tight.run, expected, tolerance=2e-3)


def test_measuring_holds_only_a_few_outputs_at_once(monkeypatch):
    peaks, measure = [], sample.Sample.measure_pass

    def weighed(*args):
        peaks.append(sized.peak_of(lambda: measure(*args)))

    monkeypatch.setattr(sample.Sample, "measure_pass", weighed)
    fit(sized.trainer_with(sized.chain()), *sized.data(), batch_size=sized.ROWS)
    widest = sized.ROWS * sized.LENGTH * 4 * sized.WIDTH * 4  # Sixteen layers have such outputs.
    assert widest <= max(peaks) < 5 * widest


def test_half_precision_is_measured_on_the_master_weights():
    run = measured(network(nn.Tanh()), precision="bfloat16")
    assert_figures(run, figures_by_hand(network(nn.Tanh())), tolerance=0.05)
    model = network()
    model.set_dtype(mx.float16)
    rows = figures_of(fit(trainer_for(model, optim.SGD(1e-5), stats_every=1)))
    gradient, weight, ratio = rows[2, "layers.1"][:3]
    assert ratio == pytest.approx(1e-5 * gradient / weight, rel=0.02)


def test_phases_are_measured_together():
    trainer = gan.gan_trainer(stats_every=1)
    before = arrays(trainer.model.generator)
    rows = figures_of(fit(trainer, y=None, steps=1))
    moved = [(arrays(trainer.model.generator)[path] - w) ** 2 for path, w in before.items()]
    _, weight, ratio = rows[1, "generator"][:3]
    assert weight * ratio == pytest.approx(np.sqrt(sum(m.sum() for m in moved)), 1e-5)

    model = gan.Gan()
    mx.random.seed(7)
    with outputs_of(model) as outputs, mx.stream(mx.cpu):
        gan.critic(model, mx.array(X[:8]))
        model.critic.update(trainer.model.critic.parameters())
        gan.generator(model, mx.array(X[:8]))
    assert rows[1, "critic"][4] == pytest.approx(np.std(outputs["critic"]), 1e-4)


@pytest.mark.parametrize("compile", [True, False])
def test_measuring_changes_no_weight_and_no_draw(gpu, compile):
    def trained(every):
        model = stateful(nn.GELU(), UNHOOKED["other draws"]())
        fit(
            trainer_for(model, optim.Adam(0.01), gpu=gpu, compile=compile, stats_every=every),
            epochs=4,
        )
        return arrays(model) | {"next": np.array(mx.random.uniform())}

    unmeasured = trained(0)
    for every in (1, 5, None):
        assert_same(trained(every), unmeasured, tolerance=0)


def test_measuring_runs_none_of_the_users_python(capsys, no_looks_by_the_clock):
    def calls(every):
        fit(trainer_for(network(lambda x: print() or x), stats_every=every), steps=30)
        return capsys.readouterr().out.count("\n")

    assert calls(1) == calls(0) < 30


def test_a_step_that_is_not_sampled_runs_the_same_kernels(monkeypatch, no_looks_by_the_clock):
    def kernels(every):
        found, compute = [], mx.async_eval

        def drawn(*outputs):
            mx.export_to_dot(drawing := io.StringIO(), *outputs)
            found.append(sorted(re.findall(r'label ="([^"]+)"', drawing.getvalue())))
            compute(*outputs)

        with monkeypatch.context() as patch:
            patch.setattr(mx, "async_eval", drawn)
            patch.setattr(sample, "moments_of", None)
            fit(trainer_for(stateful(nn.GELU()), stats_every=every), X[:16], Y[:16], steps=8)
        return found

    assert kernels(100) == kernels(0) != []


def test_an_op_that_falls_back_is_measured_where_it_runs():
    run = measured(network(nn.Tanh()), gpu=wb.SimulatedGPU(refuse={"tanh": "eval"}))
    assert [row.op for row in run.fallbacks] == ["tanh"]
    assert_figures(run, figures_by_hand(network(nn.Tanh())))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.sampled_from([(1,), (3, 5), (70_001,), (513, 515)]),
    st.sampled_from([mx.float32, mx.float16, mx.bfloat16]),
    st.sampled_from([0.0, 100.0]),
    st.booleans(),
)
def check_moments(shape, dtype, offset, transposed):
    first, second = ((mx.random.normal(shape).round(1) + offset).astype(dtype) for _ in "ab")
    first = mx.contiguous(first.T).T if transposed else first
    values, others = (np.array(a.astype(mx.float32)).astype(float) for a in (first, second))
    moments = moments_of(first)
    found = [moments.mean, moments.std, moments.zeros, moments.low, moments.high]
    expected = [values.mean(), values.std(), (values == 0).sum(), values.min(), values.max()]
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=1e-6)
    assert np.isin(moments.sample, values).all()
    assert squared_norm(first, second) == pytest.approx(((values - others) ** 2).sum(), 2e-5)


def test_sums_are_right_for_any_size_type_and_layout(gpu):
    check_moments()


def test_a_histogram_is_of_the_outputs():
    x = np.tile(np.float32([[-1], [-1], [-1], [3]]), (2000, 4))
    model = nn.Sequential(nn.Identity(), nn.Linear(4, 3))
    run = fit(trainer_for(model), x, x[:, :3], batch_size=len(x))
    (reading,) = run._record.layer_stats.readings
    row = reading.layers.index("layers.0")
    assert reading.ranges[row].tolist() == [-1, 3]
    first, *between, last = reading.histograms[row].tolist()
    assert (first, any(between), last) == (255, False, pytest.approx(85, abs=3))


def test_a_large_output_that_the_loss_ignores_is_not_computed():
    class Wasteful(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.small = nn.Linear(4, 3), nn.Tanh()
            self.large = Apply(lambda x: x[..., None] + mx.zeros(2**20))

        def __call__(self, x):
            self.small(x), self.large(x)
            return self.used(x)

    trainer = trainer_for(Wasteful(), stats_every=1)
    assert sized.peak_of(lambda: fit(trainer)) < 2**20
    assert {row.layer for row in trainer.run.layer_stats} == {"", "used", "small"}


def test_complex_weights_count():
    class Complex(nn.Module):
        def __call__(self, x):
            return (x * self.weight).real

    model = network(Complex())
    model.layers[1].weight = mx.array([3 + 4j] * 4)
    gradient, weight, ratio = figures_of(measured(model, compile=False))[1, "layers.1"][:3]
    assert (weight, ratio) == pytest.approx((10, 0.05 * gradient / 10), 1e-4)


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("inside_a_gradient", [True, False])
def test_what_a_checkpoint_computes_again_is_not_counted(compile, inside_a_gradient):
    def objective(model, x, y):
        def forward(x):
            output = nn.utils.checkpoint(model)(x)
            return output.sum(), output

        (_, output), slope = mx.value_and_grad(forward)(x) if inside_a_gradient else (forward(x), x)
        return output.square().mean() + mx.stop_gradient(slope).mean(), {"std": output.std()}

    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5))
    run = measured(model, objective=objective, compile=compile)
    found = [row.output_std for row in run.layer_stats if row.layer == "layers.1"]
    np.testing.assert_allclose(found, run.steps["std"], 1e-5)


class WithASpareHead(nn.Module):
    """Its second output fails if it is ever computed."""

    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Linear(4, 3), nn.Tanh()

    def __call__(self, x):
        inverses = mx.vmap(lambda a: mx.linalg.inv(a, stream=mx.cpu))(0 * x.reshape(-1, 2, 2))
        return self.used(x), self.spare(inverses)


@pytest.mark.parametrize("loop", ["compiled", "uncompiled", "watched"])
def test_untaped_code_that_the_loss_ignores_is_not_computed(loop):
    def objective(model, x, y):
        return (model(x)[0] - y).square().mean()

    model = WithASpareHead()
    if loop == "watched":
        with wb.watch(model, runs_dir=None, verbose=False) as session:
            loss, gradients = nn.value_and_grad(model, objective)(model, mx.array(X), mx.array(Y))
            optim.SGD(0.1).update(model, gradients)
            session.log(loss=loss)
        run = session.run
    else:
        run = measured(model, objective=objective, compile=loop == "compiled")
    assert {row.layer for row in run.layer_stats if row.output_std > 0} == {"", "used"}
