import asyncio

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

import workbench as wb
from tests.engine.plain import (
    X,
    Y,
    assert_same,
    line_of,
    mse,
    network,
    plain_loop,
    plainly_trained,
    rows,
    stateful,
)
from workbench.engine.training.front import log_of

both_ways = pytest.mark.parametrize("compile", [True, False])


def own_steps(model, compile=False, epochs=1):
    """A loop as MLX's examples write it. Yields each step's loss."""
    optimizer = optim.SGD(0.05, momentum=0.5)
    optimizer.init(model.trainable_parameters())
    state = [model.state, optimizer.state, mx.random.state]

    def step(x, y):
        loss, gradients = nn.value_and_grad(model, mse)(model, x, y)
        optimizer.update(model, gradients)
        return loss

    step = mx.compile(step, inputs=state, outputs=state) if compile else step
    mx.random.seed(7)
    for start in [0, 8, 16] * epochs:
        loss = step(mx.array(X[start : start + 8]), mx.array(Y[start : start + 8]))
        mx.eval(state)
        yield loss


def whiten(x):
    return x @ mx.linalg.inv(mx.stop_gradient(x.T @ x) + mx.eye(4))


@both_ways
def test_a_loop_gets_fallback_and_a_stored_run(gpu, compile, tmp_path):
    model, expected = stateful(whiten), stateful(whiten)
    losses = plain_loop(expected)
    with wb.watch(model, gpu=gpu, runs_dir=tmp_path) as session:
        for loss in own_steps(model, compile):
            session.log(loss=loss)
        session.log(val_loss=np.float32(2))
    assert_same(model, expected, 1e-4)
    stored = wb.load_run(session.run.path)
    np.testing.assert_allclose(stored.steps["loss"], losses, rtol=1e-4)
    assert stored.history == {
        "loss": [pytest.approx(np.average(losses, weights=[8, 8, 4]), 1e-4)],
        "val_loss": [2],
    }
    assert [(row.op, row.source, row.count) for row in stored.fallbacks] == [
        ("linalg.inv", line_of(whiten, 1), 3)
    ]
    assert stored.status == "finished"


@both_ways
def test_refusals_at_evaluation_are_foreseen(compile):
    gpu = wb.SimulatedGPU(refuse={"maximum": "eval", "random.bernoulli": "eval"})
    model = stateful(nn.ReLU())
    with wb.watch(model, gpu=gpu, runs_dir=None) as session:
        list(own_steps(model, compile))
    assert [op for _, op, _ in rows(session)] == ["maximum", "random.bernoulli"]
    assert_same(model, plainly_trained(stateful(nn.ReLU())))


def test_placement_reaches_a_step_that_was_compiled_before_and_ends_with_the_session():
    model, x = network(nn.Tanh()), mx.array(X)
    forward = mx.compile(model)
    right = forward(x)
    with wb.watch(model, gpu=wb.SimulatedGPU(skew={"tanh": 2.0}), runs_dir=None) as session:
        seen = []
        for device in ("gpu", "cpu", "gpu"):
            session.place("layers.1", device)
            seen.append(forward(x))
    assert [np.allclose(each, right, atol=1e-5) for each in (*seen, forward(x))] == [0, 1, 0, 1]


def test_a_compiled_step_stays_compiled_and_the_optimizer_can_be_placed(gpu):
    calls = []
    model = network(lambda x: calls.append(1) or x)
    with wb.watch(model, gpu=gpu, runs_dir=None) as session:
        session.place("<optimizer>", "cpu")
        for loss in own_steps(model, compile=True, epochs=3):
            session.log(loss=loss)
    assert len(calls) == 2
    on_cpu = {op.layer for op in log_of(session).placed.plan().ops if op.device == "cpu"}
    assert (on_cpu, list(session.run.findings)) == ({"<optimizer>"}, [])


def test_tick_obeys_pause_and_stop():
    async def loop(session):
        with session:
            for loss in own_steps(session.model, epochs=10**6):
                session.log(loss=loss)
                await session.tick()

    async def control():
        session = wb.watch(network(), runs_dir=None)
        task = asyncio.create_task(loop(session))
        await asyncio.sleep(0.01)
        session.run.pause()
        held = session.run.step
        await asyncio.sleep(0.1)
        assert (session.run.status, session.run.step) == ("paused", held)
        session.run.stop()
        await task
        assert session.run.status == "stopped"

    asyncio.run(control())


def test_errors_end_the_run_and_say_what_to_do(gpu):
    model = network(whiten)
    session = wb.watch(model, gpu=gpu, fallback="error", runs_dir=None)
    with pytest.raises(wb.FallbackError, match=r"linalg\.inv"), session:
        model(mx.array(X))
    assert session.run.status == "failed"
    with pytest.raises(wb.WorkbenchError, match="outside the session"):
        session.log(loss=1)
    with session:
        with pytest.raises(wb.WorkbenchError, match=r"shape \(3,\)"):
            session.log(loss=mx.ones(3))
        session.log(val_loss=2)
        session.log(loss=float("nan"))
    assert "val_loss 2" in repr(session.run)
    assert [finding.code for finding in session.run.findings] == ["non-finite"]


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_the_sessions_device_is_mlxs_default_and_afterwards_all_is_as_it_was(device, gpu):
    def defaults():
        return (
            mx.default_device(),
            mx.default_stream(mx.cpu),
            mx.default_stream(mx.default_device()),
        )

    before, other = defaults(), "gpu" if device == "cpu" else "cpu"
    with wb.watch(network(), device=device, gpu=gpu, runs_dir=None) as session:
        assert mx.default_device() == getattr(mx, device)
        mx.synchronize(mx.default_device())
        session.place("*", other)
        assert mx.default_device() == getattr(mx, other)
    assert defaults() == before


@both_ways
def test_a_loop_watched_on_the_cpu_launches_nothing_on_the_gpu(compile, host_gpu):
    model = stateful()
    mx.eval(model.parameters(), mx.random.state[0])
    with wb.watch(model, device="cpu", runs_dir=None) as session:
        host_gpu.launches()
        for loss in own_steps(model, compile):
            session.log(loss=loss)
        assert not host_gpu.launches()
