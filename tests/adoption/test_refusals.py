"""Scripts that die on the host-computed GPU, and with us end with the weights of the CPU."""

from contextlib import nullcontext

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

from tests.adoption import scripts
from tests.adoption.scripts import Net, loss_of, sgd, step_of, train


class Whitened(Net):
    def __call__(self, x):
        return super().__call__(x @ mx.linalg.inv(x.T @ x + mx.eye(4)))


class Embedded(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 4)

    def __call__(self, x):
        return super().__call__(self.table((x[:, 0] > 0).astype(mx.int32)))


def in_float64(model, x, y):
    return loss_of(model, x, y).astype(mx.float64).sqrt().astype(mx.float32)


def training(kind=Net, loss=loss_of, optimizer=sgd):
    return lambda compiled: train(m := kind(), step_of(m, optimizer(), loss, compiled=compiled))


def preprocessing(compiled):
    table = mx.array(np.arange(6.0).reshape(3, 2), dtype=mx.float64)
    table -= table.mean(axis=0)
    table[0] = 5
    mx.eval(mx.ones(2) + 1, table)
    return training()(compiled)[0], [row.tolist() for row in table]


def double_weights(compiled):
    mx.eval((model := Net()).parameters())
    model.set_dtype(mx.float64)
    return train(model, step_of(model, sgd(), compiled=compiled))


CASES = {
    "built in the model": (training(Whitened), None, ("", "linalg.inv")),
    "evaluated in the model": (training(), "AddMM", ("first", "addmm")),
    "float64 in the loss": (training(loss=in_float64), None, ("<loss>", "astype")),
    "the backward pass": (training(Embedded), "Scatter Sum", ("table", "getitem")),
    "the optimizer": (training(optimizer=lambda: optim.Lion(0.1)), "Sign", ("<optimizer>", "sign")),
    "preprocessing": (preprocessing, None, ("<script>", "mean")),
    "float64 weights": (double_weights, None, ("<script>", "astype")),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_runs_to_its_end(case, compiled, host_gpu, adopted, stored):
    script, primitive, cause = CASES[case]
    with mx.stream(mx.cpu):
        mx.random.seed(0)
        expected = script(False)
    with host_gpu.fault(primitive) if primitive else nullcontext():
        with pytest.raises((ValueError, RuntimeError), match=r"GPU|Unable to load"):
            script(False)
        mx.random.seed(0)
        host_gpu.launches()
        with adopted:
            result = script(compiled)
    assert host_gpu.launches()
    for ours, theirs in zip(result[0] + result[1], expected[0] + expected[1], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-7)
    (run,) = stored()
    assert (run.status, run.step) == ("finished", scripts.STEPS)
    assert cause in [(row.layer, row.op) for row in run.fallbacks]


def test_a_gradient_that_is_never_taken_moves_nothing(host_gpu, adopted, stored):
    data = mx.ones((9, 4))

    def loss(model, x, y):
        return loss_of(model, data[mx.arange(6)], y)

    with host_gpu.fault("Scatter Sum"), adopted:
        training(loss=loss)(False)
    assert not stored()[0].fallbacks


def test_a_trial_divides_no_whole_number_by_zero(host_gpu, adopted):
    with adopted:
        assert [part.item() for part in mx.divmod(mx.array(7), mx.array(2))] == [3, 1]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_toggle_moves_the_next_step(compiled, host_gpu, adopted, stored):
    products = []

    def click(step):
        products.append(host_gpu.launches()["AddMM"])
        stored()[0].place("first", "cpu" if step % 2 else "auto")

    with adopted:
        train(model := Net(), step_of(model, sgd(), compiled=compiled), click)
    assert products[2:] == [2, 1, 2]  # The first steps have trials too.


def test_the_scripts_own_device_is_kept(host_gpu, adopted, stored):
    def click(step):
        if step == 2:
            stored()[0].place("first", "cpu")

    host_gpu.launches()
    with adopted, mx.stream(mx.cpu):
        train(model := Net(), step_of(model, sgd()), click)
    assert not host_gpu.launches()


def test_a_step_that_cannot_be_traced_again_goes_on_as_it_was(adopted, stored, said):
    def script(click):
        mx.random.seed(0)
        state = [(model := Net()).state, mx.random.state]
        step = step_of(model, optim.SGD(0.1, momentum=0.9))
        return train(model, mx.compile(step, state, state), click)

    expected = script(lambda step: None)
    with adopted:
        assert script(lambda step: stored()[0].place("first", "cpu")) == expected
    assert "keeps its old placement" in said.text
