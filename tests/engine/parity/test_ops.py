"""Faults in single ops are named, and devices that merely round differently are not accused."""

import math

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

import workbench as wb
from tests.engine.parity import zoo
from workbench.engine import kernels

EVERY_OP_OF = ("cnn", "transformer", "recurrent", "ranking")


@pytest.mark.parametrize("name", ["cnn", "transformer", "recurrent", "ranking"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_other_rounding_and_other_ties_raise_no_alarm(name, precision):
    result = wb.check(zoo.trainer(name, zoo.OtherRounding(), precision=precision), *zoo.batch(name))
    assert result.ok, result
    assert any(row.error for row in result.rows)


def test_a_hundred_residual_layers_raise_no_alarm():
    assert wb.check(zoo.trainer("deep", zoo.OtherRounding()), *zoo.batch()).ok


@pytest.mark.parametrize("name", EVERY_OP_OF)
def test_the_gpus_present_agree_with_the_cpu(name, gpu):
    model = zoo.MODELS[name][0]()
    options = {"gpu": gpu, "compile": False, "runs_dir": None, "cpu_kernels": "tuned"}
    result = wb.check(
        wb.Trainer(model, optim.Adam(1e-3), "cross_entropy", **options), *zoo.batch(name)
    )
    assert result.ok, result
    assert {row.status for row in result.rows} == {"agrees"}


def gradient_norm(name, gpu):
    """Of one step, which shows whether it uses an op's gradient at all."""
    trainer = zoo.trainer(name, gpu)
    trainer.fit(*zoo.batch(name), steps=1, batch_size=16, verbose=False)
    return trainer.run.steps["grad_norm"][0]


@pytest.mark.parametrize("name", EVERY_OP_OF)
def test_one_percent_in_each_op_in_turn_is_named_forward_and_backward(name):
    data, random = zoo.batch(name), np.random.default_rng(0)
    layers_of = {}
    for op in zoo.trainer(name).plan(*data).ops:
        if op.dtype == "float32" and math.prod(op.shape) and op.op != "zeros":
            layers_of.setdefault(op.op, {})[op.layer] = None
    places = [(str(random.choice(list(layers))), op) for op, layers in layers_of.items()]
    healthy = gradient_norm(name, wb.SimulatedGPU())
    # Each check gets one op's wrong value and the next op's wrong gradient.
    for value, gradient in zip(places, places[1:] + places[:1], strict=True):

        def faulty(places=(value, gradient), **faults):
            return zoo.FaultyWhen(lambda call: (call.layer, call.op) in places, **faults)

        gpu = faulty(skew={value[1]: 1.01}, skew_gradient={gradient[1]: 1.01})
        found = set(zoo.named(wb.check(zoo.trainer(name, gpu), *data).faults))
        expected = {(*value, "forward", "gpu"), (*gradient, "backward", "gpu")}
        if found != expected:
            assert found == {(*value, "forward", "gpu")}
            assert gradient_norm(name, faulty(skew_gradient={gradient[1]: 1e3})) == healthy


def test_ten_percent_in_a_bfloat16_product_is_named():
    gpu = wb.SimulatedGPU(skew={"conv2d": 1.1})
    result = wb.check(zoo.trainer("cnn", gpu, precision="bfloat16"), *zoo.batch("cnn"))
    assert zoo.named(result.faults) == [("layers.0", "conv2d", "forward", "gpu")]


def test_two_faults_are_both_reported_and_nothing_downstream_of_them():
    gpu = wb.SimulatedGPU(skew={"conv2d": 1.5}, skew_gradient={"addmm": 6.0})
    result = wb.check(zoo.trainer("cnn", gpu), *zoo.batch("cnn"))
    assert zoo.named(result.faults) == [
        ("layers.0", "conv2d", "forward", "gpu"),
        ("layers.6", "addmm", "backward", "gpu"),
    ]
    assert [row.error for row in result.faults] == pytest.approx([0.5, 5.0], rel=1e-4)


@pytest.mark.parametrize("factor", [0.0, math.nan, math.inf])
def test_a_value_that_is_wholly_wrong_hides_no_fault_behind_it(factor):
    gpu = wb.SimulatedGPU(skew={"conv2d": factor, "max": 1.01})
    result = wb.check(zoo.trainer("cnn", gpu), *zoo.batch("cnn"))
    assert zoo.named(result.faults)[:2] == [
        ("layers.0", "conv2d", "forward", "gpu"),
        ("layers.3", "max", "forward", "gpu"),
    ]


def test_the_cpu_can_be_the_one_at_fault(monkeypatch):
    wrong = kernels.Kernel("wrong", lambda x, tanh=mx.tanh: tanh(x) * 1.01)
    monkeypatch.setattr(kernels, "choose", lambda op, *_: wrong if op == "tanh" else None)
    trainer = zoo.trainer(device="cpu")
    result = wb.check(trainer, *zoo.batch())
    assert zoo.named([result.first]) == [("layers.1", "tanh", "forward", "cpu")]
    result.apply()
    assert trainer.placement["rules"] == [{"layers": "layers.1", "op": "tanh", "device": "gpu"}]


def test_the_cpus_own_running_sum_in_bfloat16_is_found_wrong():
    def objective(model, x):
        return model(x).mean() + mx.cumsum(mx.ones(4000, mx.bfloat16))[-1]

    trainer = zoo.trainer(gpu=zoo.OtherRounding(), objective=objective)
    if mx.cumsum(mx.ones(4000, mx.bfloat16), stream=mx.cpu)[-1] > 3000:
        pytest.skip("this CPU build sums in a wider type")
    result = wb.check(trainer, zoo.batch()[0])
    assert zoo.named(result.faults) == [("<loss>", "cumsum", "forward", "cpu")]


def test_a_random_draw_has_no_referee_so_the_device_is_undecided():
    op, layer = "random.normal", lambda x: x + mx.random.normal(x.shape)
    trainer = zoo.trainer(gpu=wb.SimulatedGPU(skew={op: 1.5}), build=lambda: zoo.mlp(layer))
    result = wb.check(trainer, *zoo.batch())
    assert zoo.named(result.faults) == [("", op, "forward", None)]
    assert result.ok is False
    assert "undecided" in result.verdict
    result.apply()
    assert trainer.placement["rules"] == []


def test_a_sum_whose_terms_cancel_raises_no_alarm():
    def objective(model, x):
        output = model(x)
        return output.square().mean() + (output - output.mean(axis=0)).sum()

    trainer = zoo.trainer(gpu=zoo.OtherRounding(), objective=objective)
    assert wb.check(trainer, zoo.batch()[0]).ok


def test_a_wrong_order_is_not_taken_for_a_tie():
    class Descending(wb.SimulatedGPU):
        def build(self, call):
            return super().build(call)[:, ::-1] if call.op == "argsort" else super().build(call)

    result = wb.check(zoo.trainer("ranking", Descending()), *zoo.batch())
    assert zoo.named(result.faults) == [("", "argsort", "forward", "gpu")]


@pytest.mark.parametrize("moment", ["build", "eval"])
def test_ops_that_one_device_refuses_are_skipped_and_the_rest_compared(moment):
    def mixing(x):
        return nn.sigmoid(mx.tanh(x @ mx.linalg.inv(x.T @ x + mx.eye(8))))

    gpu = wb.SimulatedGPU(refuse={"tanh": moment}, skew={"sigmoid": 1.01})
    trainer = zoo.trainer(gpu=gpu, build=lambda: zoo.mlp(mixing), fallback="error")
    result = wb.check(trainer, *zoo.batch())
    assert {row.op for row in result.rows if row.status == "skipped"} == {"linalg.inv", "tanh"}
    assert zoo.named(result.faults) == [("", "sigmoid", "forward", "gpu")]
    assert not trainer.fallbacks


def test_a_float64_island_is_skipped():
    def precise(x):
        return mx.exp(x.astype(mx.float64)).astype(mx.float32)

    result = wb.check(zoo.trainer(build=lambda: zoo.mlp(precise)), *zoo.batch())
    assert result.ok
    assert "could not be compared" in result.verdict


def second_derivative(model, x):
    slope = mx.grad(lambda points: model(points).sum())
    return mx.grad(lambda points: slope(points)[:, 0].sum())(x).square().mean()


def forward_mode(model, x):
    return mx.jvp(model, [x], [mx.ones_like(x)])[1][0].square().mean()


def per_sample(model, x):
    return mx.vmap(model)(x).square().mean()


def recomputed(model, x):
    return nn.utils.checkpoint(model)(x).square().mean()


@pytest.mark.parametrize("objective", [second_derivative, forward_mode, per_sample, recomputed])
@pytest.mark.parametrize(("fault", "phase"), [("skew", "forward"), ("skew_gradient", "backward")])
def test_faults_are_found_inside_mlxs_transforms(objective, fault, phase):
    x = zoo.batch()[0]
    assert wb.check(zoo.trainer(gpu=zoo.OtherRounding(), objective=objective), x).ok
    gpu = wb.SimulatedGPU(**{fault: {"tanh": 1.01}})
    result = wb.check(zoo.trainer(gpu=gpu, objective=objective), x)
    assert zoo.named(result.faults) == [("layers.1", "tanh", phase, "gpu")]


def test_an_array_changed_in_place_is_replayed_as_it_was():
    def overwriting(x):
        inner = x * 1
        result = mx.sin(inner)
        inner *= 0
        return result + inner

    gpu = wb.SimulatedGPU(skew={"sin": 1.01})
    result = wb.check(zoo.trainer(gpu=gpu, build=lambda: zoo.mlp(overwriting)), *zoo.batch())
    assert zoo.named(result.faults) == [("", "sin", "forward", "gpu")]


@pytest.mark.parametrize("pinned", ["gpu", "cpu"])
def test_a_stream_in_the_code_decides_whether_a_fault_matters(pinned):
    gpu = wb.SimulatedGPU(skew={"sin": 1.5})
    model = zoo.mlp(lambda x: mx.sin(x, stream=getattr(mx, pinned)))
    result = wb.check(zoo.trainer(gpu=gpu, build=lambda: model), *zoo.batch())
    assert result.ok == (pinned == "cpu")
    assert ("change that line" in result.verdict) == (pinned == "gpu")
