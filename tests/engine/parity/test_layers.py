"""Faults in a user's own code, which no single op shows."""

from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

import workbench as wb
from tests.engine.parity import zoo


class WrongOnTheGPU(nn.Module):
    def __init__(self, factor=1.01):
        super().__init__()
        self.inner, self.factor = nn.Linear(8, 8), factor

    def __call__(self, x):
        return self.inner(x) * (self.factor if zoo.on_the_gpu() else 1.0)


def with_custom_gradient(gradient):
    function = mx.custom_function(lambda x: mx.sin(x))
    function.vjp(lambda x, incoming, output: gradient(x, incoming))

    class Sine(nn.Module):
        def __call__(self, x):
            return function(x)

    return zoo.mlp(Sine())


@pytest.mark.parametrize("wrong", ["gpu", "cpu"])
def test_a_layer_with_a_branch_for_each_device_is_named_and_neither_is_blamed(wrong):
    class Branching(WrongOnTheGPU):
        def __call__(self, x):
            return self.inner(x) * (1.01 if mx.default_device() == getattr(mx, wrong) else 1.0)

    trainer = zoo.trainer(build=lambda: zoo.mlp(Branching()))
    result = wb.check(trainer, *zoo.batch())
    assert zoo.named([result.first]) == [("layers.1", "*", "forward", None)]
    assert {(row.layer, row.device) for row in result.faults} == {("layers.1", None)}
    assert "only you know which branch" in result.verdict
    result.apply()
    assert trainer.placement["rules"] == []


def test_a_layer_whose_own_gradient_is_wrong_is_moved_without_its_child():
    identity = mx.custom_function(lambda x: x)
    identity.vjp(lambda x, incoming, output: incoming * (1.01 if zoo.on_the_gpu() else 1.0))

    class Wrapping(WrongOnTheGPU):
        def __call__(self, x):
            return identity(self.inner(x))

    trainer = zoo.trainer(build=lambda: zoo.mlp(Wrapping()))
    wb.check(trainer, *zoo.batch()).apply()
    devices = {row.layer: row.device for row in trainer.plan(*zoo.batch()).layers}
    assert [layer for layer, device in devices.items() if device == "cpu"] == ["layers.1"]
    assert wb.check(trainer, *zoo.batch()).ok


def test_such_a_layer_alone_is_named_when_its_output_is_a_dataclass():
    @dataclass(frozen=True)
    class Output:
        hidden: mx.array

    class Wraps(WrongOnTheGPU):
        def __call__(self, x):
            return Output(self.inner(x) * (1.5 if zoo.on_the_gpu() else 1.0))

    class Unwraps(nn.Module):
        def __call__(self, output):
            return mx.tanh(output.hidden)

    trainer = zoo.trainer(build=lambda: zoo.mlp(nn.Sequential(Wraps(), Unwraps())))
    assert {row.layer for row in wb.check(trainer, *zoo.batch()).faults} == {"layers.1.layers.0"}


def test_two_such_layers_and_a_faulty_op_are_all_reported():
    def build():
        return zoo.mlp(nn.Sequential(WrongOnTheGPU(3.0), nn.Tanh(), WrongOnTheGPU()))

    trainer = zoo.trainer(gpu=wb.SimulatedGPU(skew={"tanh": 1.1}), build=build, device="cpu")
    faults = wb.check(trainer, *zoo.batch()).faults
    assert zoo.named(row for row in faults if row.phase == "forward") == [
        ("layers.1.layers.0", "*", "forward", None),
        ("layers.1.layers.1", "tanh", "forward", "gpu"),
        ("layers.1.layers.2", "*", "forward", None),
    ]


def test_a_branch_for_each_device_that_only_rounds_differently_raises_no_alarm():
    class TwoWays(nn.Module):
        def __call__(self, x):
            return mx.tanh(x) if zoo.on_the_gpu() else 2 * mx.sigmoid(2 * x) - 1

    result = wb.check(zoo.trainer(build=lambda: zoo.mlp(TwoWays())), *zoo.batch())
    assert result.ok
    assert any(row.error for row in result.rows if (row.layer, row.op) == ("layers.1", "*"))


@pytest.mark.parametrize("wrong", ["gpu", "cpu"])
def test_a_custom_gradient_is_refereed_on_either_device(wrong):
    def gradient(x, incoming):
        is_wrong = zoo.on_the_gpu() == (wrong == "gpu")
        return incoming * mx.cos(x) * (1.01 if is_wrong else 1.0)

    trainer = zoo.trainer(build=lambda: with_custom_gradient(gradient), device=wrong)
    result = wb.check(trainer, *zoo.batch())
    assert zoo.named(result.faults) == [("layers.1", "*", "backward", wrong)]
    result.apply()
    healthy = zoo.trainer(build=lambda: zoo.mlp(mx.sin))
    cured, expected = (t.fit(*zoo.batch(), steps=3, verbose=False) for t in (trainer, healthy))
    assert cured.steps["grad_norm"] == pytest.approx(expected.steps["grad_norm"], rel=1e-5)


def test_a_faulty_op_inside_a_custom_gradient_belongs_to_the_backward_pass():
    model = with_custom_gradient(lambda x, incoming: incoming * mx.cos(x))
    trainer = zoo.trainer(gpu=wb.SimulatedGPU(skew={"cos": 1.01}), build=lambda: model)
    result = wb.check(trainer, *zoo.batch())
    assert zoo.named(result.faults) == [("layers.1", "cos", "backward", "gpu")]


def test_a_gradient_that_is_not_the_derivative_on_purpose_raises_no_alarm():
    trainer = zoo.trainer(build=lambda: with_custom_gradient(lambda x, incoming: -incoming))
    assert wb.check(trainer, *zoo.batch()).ok


def test_a_loss_that_depends_on_its_device_is_named():
    def loss(output, target):
        return nn.losses.cross_entropy(output, target) * (1.01 if zoo.on_the_gpu() else 1.0)

    result = wb.check(zoo.trainer(loss=loss), *zoo.batch())
    assert zoo.named([result.first]) == [("<loss>", "*", "forward", None)]
    assert {row.layer for row in result.faults} == {"<loss>"}


def test_an_optimizer_that_depends_on_its_device_is_named():
    class Eager(optim.SGD):
        def apply_single(self, gradient, parameter, state):
            return parameter - gradient * (0.101 if zoo.on_the_gpu() else 0.1)

    result = wb.check(zoo.trainer(optimizer=Eager(0.1)), *zoo.batch())
    assert zoo.named(result.faults) == [("<optimizer>", "*", "forward", None)]


def test_layers_may_be_given_modules_and_lists_to_fill():
    class Collecting(nn.Module):
        def __call__(self, x, layer, outputs):
            outputs.append(layer(x))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.collect, self.layer = Collecting(), nn.Linear(6, zoo.CLASSES)

        def __call__(self, x):
            outputs = []
            self.collect(x, self.layer, outputs)
            self.collect(x * 2, self.layer, outputs)
            return outputs[0] + outputs[1]

    assert wb.check(zoo.trainer(build=Model), *zoo.batch()).ok
