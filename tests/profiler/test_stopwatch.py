"""The timed pass does the real step's work, and charges each piece to the right row."""

import gc

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

import workbench as wb
from tests.profiler.models import NOISE, X, Y, after_long_work, by_layer, mlp, trainer_of
from workbench.engine.memory.limit import Limit
from workbench.engine.step.update import read_report
from workbench.engine.tracing.tracer import Observer
from workbench.engine.trainer import dry_run
from workbench.profiler import stopwatch
from workbench.profiler.stopwatch import Stopwatch
from workbench.profiler.timing import timer_for


def plain(model, x):
    return model(x).square().mean()


def third_order(model, x):
    slope = mx.grad(lambda p: model(p).sum())
    curvature = mx.grad(lambda p: slope(p)[:, 0].sum())(x)
    return curvature.square().mean() + plain(model, x)


def forward_mode(model, x):
    _, (tangent,) = mx.jvp(model, [x], [mx.ones_like(x)])
    return tangent.square().mean() + plain(model, x)


def mapped(model, x):
    return mx.vmap(model)(x).square().mean()


def gradient_of_each_sample(model, x):
    return mx.vmap(mx.grad(lambda p: model(p).sum()))(x).square().mean() + plain(model, x)


def gradient_of_a_map(model, x):
    return mx.grad(lambda p: mx.vmap(model)(p).sum())(x).square().mean() + plain(model, x)


def recomputed(model, x):
    return nn.utils.checkpoint(model)(x).square().mean()


def in_place(model, x):
    left, right = mx.split(model.layers[0](x), 2, axis=1)
    left += right
    left[:, 0] = 1.0
    return left.square().mean() + plain(model, x)


def branching(model, x):
    loss = plain(model, x)
    return loss * 2 if loss.item() > 0 else loss


@pytest.mark.parametrize(
    "objective",
    [
        plain,
        third_order,
        forward_mode,
        mapped,
        gradient_of_each_sample,
        gradient_of_a_map,
        recomputed,
        in_place,
        branching,
    ],
)
@pytest.mark.parametrize("reads_values", [False, True])
def test_the_timed_pass_computes_the_gradients_of_plain_mlx(objective, reads_values, gpu):
    reference = mlp()
    _, gradients = nn.value_and_grad(reference, lambda: objective(reference, mx.array(X)))()
    expected = [gradient.square().sum().item() for _, gradient in tree_flatten(gradients)]

    trainer = trainer_of(mlp(), objective, gpu=gpu)
    trainer.place("layers.2", "cpu")

    class Result(Observer):
        def run(self, proceed, *args):
            _, self.report = result = proceed(*args)
            return result

    def observe(tracer):
        tracer.attach(lambda tracer: Stopwatch(tracer, reads_values))
        return tracer.attach(Result)

    with dry_run(trainer, X, None) as step:
        report = step.rehearse(observe).report
    np.testing.assert_allclose(read_report(report)[0], expected, rtol=1e-3, atol=1e-12)


class Custom(nn.Module):
    """An identity whose gradient, or whose gradient's gradient, is slow."""

    def __init__(self, order):
        super().__init__()
        self.order = order

    def __call__(self, x):
        return slow_at_order(self.order)(x)


def slow_at_order(order):
    if order == 0:
        return after_long_work
    identity = mx.custom_function(lambda x: x)
    identity.vjp(lambda x, cotangent, output: slow_at_order(order - 1)(cotangent))
    return identity


def with_layer(layer):
    model = mlp()
    model.layers.insert(1, layer)
    return model


def slowest(profile):
    return max(profile.layers, key=lambda row: row.self_ms)


def test_lazy_work_is_charged_to_the_layer_and_the_phase_that_made_it():
    forward = slowest(wb.profile(trainer_of(with_layer(Custom(0))), X, Y))
    assert forward.layer == "layers.1"
    assert forward.forward_ms > 3 * forward.backward_ms
    backward = slowest(wb.profile(trainer_of(with_layer(Custom(1))), X, Y))
    assert backward.layer == "layers.1"
    assert backward.backward_ms > 3 * backward.forward_ms


def test_a_gradient_of_a_gradient_belongs_to_its_layer():
    def penalty(model, x):
        return mx.grad(lambda p: model(p).sum())(x).square().mean()

    model = mlp()
    model.layers.insert(1, Custom(2))
    assert slowest(wb.profile(trainer_of(model, penalty), X)).layer == "layers.1"


def test_work_that_no_hook_sees_stays_in_its_layer():
    class Unseen(nn.Module):
        def __call__(self, x, sort=mx.sort):  # A default argument is out of the hooks' reach.
            return x + 0 * sort(NOISE)[0]

    profile = wb.profile(trainer_of(with_layer(Unseen())), X, Y)
    top = max(profile.ops, key=lambda row: row.total_ms)
    assert (top.layer, top.op) == ("layers.1", "(other)")


def test_ops_inside_a_map_are_timed_and_counted_for_the_whole_batch():
    class Mapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(8, 8)

        def __call__(self, x):
            wide = mx.vmap(
                lambda row: mx.cumsum(mx.outer(self.inner(row), mx.arange(10_000)), 1).mean(1)
            )
            return wide(x)

    profile = wb.profile(trainer_of(with_layer(Mapped())), X, Y)
    (top,) = (row for row in profile.ops if row.op == "cumsum")
    assert (top.layer, top.calls) == ("layers.1", 1)
    assert (top.shape, top.output_bytes) == ((16, 8, 10_000), 16 * 8 * 10_000 * 4)
    assert min(top.forward_ms, top.backward_ms) > by_layer(profile.layers)["layers.0"].self_ms


@pytest.mark.parametrize("order", [0, 1])
def test_work_is_timed_before_the_users_code_reads_its_value(order):
    read = mx.custom_function(lambda x: mx.array(np.array(x)))
    read.vjp(lambda x, cotangent, output: mx.array(np.array(cotangent)))
    model = mlp()
    model.layers[1:1] = [read, Custom(order), read]
    top = max(wb.profile(trainer_of(model), X, Y).ops, key=lambda row: row.total_ms)
    assert (top.layer, top.op) == ("layers.2", "sort")


def test_a_pass_holds_little_more_memory_than_the_step():
    layers = (layer for _ in range(10) for layer in (nn.Linear(64, 64), nn.GELU()))
    trainer, x = trainer_of(nn.Sequential(*layers), plain), np.ones((256, 64), np.float32)

    def allocated(run):
        gc.collect()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        run()
        return mx.get_peak_memory() - before

    with timer_for(trainer, x, None) as step:
        assert allocated(step.time_each_op) < 1.5 * allocated(step.time)


def test_a_shared_layer_counts_its_calls_and_its_weights_once():
    shared = nn.Linear(4, 4)
    rows = by_layer(wb.profile(trainer_of(nn.Sequential(shared, shared, shared)), X, X).layers)
    assert [rows[f"layers.{index}"].calls for index in range(3)] == [3, 0, 0]
    assert rows["layers.0"].output_bytes == 3 * X.nbytes
    assert rows[""].parameter_bytes == (16 + 4) * 4


def test_a_recomputation_is_backward_time_and_no_new_call():
    model = with_layer(Custom(0))
    row = by_layer(wb.profile(trainer_of(model, recomputed), X).layers)["layers.1"]
    assert row.calls == 1
    assert row.backward_ms > row.forward_ms / 4


def test_a_pass_stops_before_memory_runs_out(monkeypatch):
    monkeypatch.setattr(stopwatch, "limit_for", lambda devices: Limit(100, "", False, 100))
    trainer = trainer_of(mlp())
    before = trainer.model.layers[0].weight.tolist()
    with pytest.raises(wb.WorkbenchError, match="smaller batch"):
        wb.profile(trainer, X, Y)
    assert trainer.model.layers[0].weight.tolist() == before
