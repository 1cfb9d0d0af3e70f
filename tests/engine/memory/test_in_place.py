"""An update that replaces the state piece by piece keeps every promise of the ordinary one."""

import math
import signal

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

import workbench as wb
from tests.engine.memory.sized import peak_of
from tests.engine.plain import (
    after_step,
    arrays,
    assert_same,
    fit,
    network,
    plain_loop,
    stateful,
    trainer_for,
)
from workbench.engine.backend.footprint import VIEWS
from workbench.engine.memory import in_place, need


@pytest.fixture
def pieces(monkeypatch):
    """Makes every update one in place, a parameter at a time. Gives the pieces computed."""
    computed, compute = [], in_place.InPlace._compute
    for name in ("_LARGE_STATE", "_LARGE_SHARE", "_SMALLEST_PIECE"):
        monkeypatch.setattr(need, name, 0)
    monkeypatch.setattr(
        in_place.InPlace, "_compute", lambda *args: (compute(*args), computed.append(args[1]))
    )
    return computed


class Noisy(optim.SGD):
    """It counts in Python, draws random numbers, and couples all of the weights."""

    calls = 0

    def apply_gradients(self, gradients, parameters):
        self.calls += 1
        self._scale = 1 / (1 + parameters["layers"][0]["weight"].square().sum() / self.calls)
        return super().apply_gradients(gradients, parameters)

    def apply_single(self, gradient, parameter, state):
        noise = mx.random.normal(gradient.shape) / 100
        return super().apply_single(gradient * self._scale + noise, parameter, state)


OPTIMIZERS = {
    "adam": lambda: optim.AdamW(optim.cosine_decay(0.01, 5), eps=1e-3, bias_correction=True),
    "two": lambda: optim.MultiOptimizer(
        [optim.Adagrad(0.05), optim.SGD(0.05)], [lambda path, weight: weight.ndim > 1]
    ),
    "noisy": lambda: Noisy(0.05, momentum=0.5),
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_it_trains_as_a_plain_loop_does_and_callbacks_see_each_step(pieces, gpu, make):
    trainer, seen, expected = trainer_for(stateful(), make(), gpu=gpu), [], []
    fit(trainer, epochs=2, callbacks=[after_step(lambda _: seen.append(arrays(trainer.model)))])
    model = stateful()
    losses = plain_loop(model, make(), epochs=2, before=lambda _: expected.append(arrays(model)))
    np.testing.assert_allclose(trainer.run.steps["loss"], losses, rtol=1e-4)
    for ours, theirs in zip(seen, [*expected[1:], model], strict=True):
        assert_same(ours, theirs, 1e-4)
    assert len(pieces) >= 6 * 4


@pytest.mark.parametrize(
    "options",
    [{"clip_norm": 0.1}, {"accumulate": 2}, {"precision": "bfloat16"}, {"compile": False}],
)
def test_it_gives_what_the_ordinary_step_gives(request, options):
    ordinary, lean = (trainer_for(stateful(), **options) for _ in range(2))
    fit(ordinary, epochs=2)
    computed = request.getfixturevalue("pieces")
    fit(lean, epochs=2)
    assert computed
    assert_same(lean.model, ordinary.model)
    assert_same(lean.optimizer.state, ordinary.optimizer.state)
    np.testing.assert_allclose(lean.run.steps["grad_norm"], ordinary.run.steps["grad_norm"], 1e-4)


class Overflows(optim.SGD):
    def apply_single(self, gradient, parameter, state):
        scale = mx.where(self.step == 2, math.inf, 1) if parameter.shape == (3,) else 1
        return super().apply_single(gradient, parameter, state) * scale


def test_an_update_that_spoils_its_last_piece_changes_none(pieces, gpu):
    trainer, seen = trainer_for(stateful(), Overflows(0.05, momentum=0.5), gpu=gpu), []
    state = lambda: {"model": trainer.model.parameters(), "optimizer": trainer.optimizer.state}  # noqa: E731
    with pytest.raises(wb.NonFiniteError, match=r"step 2, the update of 'layers.3.bias'"):
        fit(trainer, callbacks=[after_step(lambda _: seen.append(arrays(state())))])
    assert_same(state(), seen[0], 0)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_between_two_pieces_leaves_a_whole_step(pieces, monkeypatch, presses):
    compute = in_place.InPlace._compute

    def interrupted(*args):
        compute(*args)
        for _ in range(presses * (len(pieces) == 2)):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(in_place.InPlace, "_compute", interrupted)
    trainer, model = trainer_for(stateful()), stateful()
    with pytest.raises(KeyboardInterrupt):
        fit(trainer, batch_size=20, epochs=3)
    plain_loop(model, batch_size=20)
    assert (trainer.run.step, trainer.run.status) == (1, "interrupted")
    assert_same(trainer.model, model)


@pytest.mark.parametrize("at", ["eval", "synchronize"])
def test_the_cpu_finishes_an_update_that_the_gpu_fails_in(pieces, host_gpu, monkeypatch, at):
    compute, message = in_place.InPlace._compute, "[METAL] Command buffer execution failed: Timeout"

    def failing(*args):
        with host_gpu.fault("Compiled", message, at=at, times=int(len(pieces) == 2)):
            compute(*args)

    monkeypatch.setattr(in_place.InPlace, "_compute", failing)
    trainer, model = trainer_for(stateful()), stateful()
    fit(trainer)
    plain_loop(model)
    assert [(row.kind, row.to_device, row.count) for row in trainer.fallbacks] == [
        ("retry", "cpu", 1)
    ]
    assert_same(trainer.model, model)


@pytest.mark.parametrize(("accumulate", "copies"), [(1, 4.5), (2, 5.7)])
def test_a_large_state_is_never_held_twice(tmp_path, accumulate, copies):
    x = np.random.default_rng(0).normal(size=(16, 384)).astype(np.float32)

    def train():
        model = nn.Sequential(*(nn.Linear(384, 384, bias=False) for _ in range(24)))
        with mx.stream(mx.cpu):
            mx.eval(model.parameters())
        trainer = trainer_for(model, optim.Adam(1e-5), accumulate=accumulate, runs_dir=tmp_path)
        fit(trainer, x, x, batch_size=4, steps=2)

    assert peak_of(train) < copies * 24 * 384 * 384 * 4


@pytest.mark.parametrize(
    "optimizer", [optim.SGD, lambda rate: optim.AdamW(rate, bias_correction=True)]
)
def test_an_ordinary_step_adds_one_kernel_for_each_parameter(host_gpu, optimizer):
    def kernels():
        return sum(n for name, n in host_gpu.launches().items() if name not in VIEWS)

    def make():
        return network(*(nn.Linear(4, 4) for _ in range(6)))

    counts, x = [], mx.ones((8, 4))
    fit(
        trainer_for(make(), optimizer(0.01), stats_every=3),
        callbacks=[after_step(lambda _: counts.append(kernels()))],
    )
    model, by_hand = make(), optimizer(0.01)
    by_hand.init(model.trainable_parameters())
    state = [model.state, by_hand.state]

    def step(x):
        loss, gradients = nn.value_and_grad(model, lambda: nn.losses.mse_loss(model(x), x[:, :3]))()
        by_hand.update(model, gradients)
        return loss

    mx.eval(x, state)
    kernels()
    mx.eval(mx.compile(step, inputs=state, outputs=state)(x), state)
    assert counts[1] <= kernels() + 16 + 6


@pytest.mark.parametrize(
    ("optimizer", "clip_norm"), [(optim.Adafactor, None), (lambda: optim.Adam(1e-5), 1.0)]
)
def test_the_estimate_counts_what_an_update_needs_for_itself(optimizer, clip_norm):
    x, estimates = np.ones((4, 1200), np.float32), []

    def train(**options):
        model = nn.Sequential(*(nn.Linear(1200, 1200, bias=False) for _ in range(6)))
        trainer = trainer_for(model, optimizer(), clip_norm=clip_norm, **options)
        mx.eval(model.parameters())
        mx.reset_peak_memory()
        fit(trainer, x, x, steps=2)
        estimates.append(wb.estimate_memory(trainer).peak)

    assert peak_of(train) == pytest.approx(estimates[0], rel=0.12)
    with pytest.raises(wb.DeviceError, match="whatever the batch is, its update needs"):
        train(memory_limit=0.97 * estimates[0])
