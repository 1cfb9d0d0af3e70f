import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.engine.plain import (
    X,
    Y,
    arrays,
    assert_same,
    fit,
    line_of,
    network,
    plainly_trained,
    rows,
    stateful,
    trained,
    trainer_for,
)
from workbench.engine.backend.observer import observed_by

both_ways = pytest.mark.parametrize("compile", [True, False])
_NO_KERNEL = "[metal::Device] Unable to load kernel custom"


def whiten(x):
    values, vectors = mx.linalg.eigh(mx.stop_gradient(x.T @ x) + mx.eye(4))
    return x @ (vectors * mx.rsqrt(values)) @ vectors.T


@both_ways
def test_a_refused_op_moves_alone_and_is_announced_once(gpu, compile, caplog):
    trainer = trainer_for(stateful(whiten), gpu=gpu, compile=compile)
    run = fit(trainer, epochs=2, validation_data=(X, Y))
    (row,) = trainer.fallbacks
    assert (row.layer, row.op, row.kind) == ("layers.1", "linalg.eigh", "unsupported")
    assert (row.from_device, row.to_device, row.first_step, row.count) == ("gpu", "cpu", 1, 6)
    assert row.source == line_of(whiten, 1)
    assert "not yet supported on the GPU" in row.message
    trainer.predict(X)
    assert (trainer.fallbacks, run.fallbacks) == ([row], [row])
    assert (run.fallbacks, len(caplog.records)) == ([row], 1)
    assert [op.op for op in trainer.plan().ops if op.device == "cpu"] == ["linalg.eigh"]
    assert_same(trainer.model, plainly_trained(stateful(whiten), epochs=2), 1e-4)


@both_ways
@pytest.mark.parametrize("moment", ["build", "eval"])
@pytest.mark.parametrize(
    ("op", "layer"), [("tanh", "layers.1"), ("random.bernoulli", "layers.3"), ("square", "<loss>")]
)
def test_any_refusal_gives_the_all_cpu_run(op, layer, moment, compile):
    gpu = wb.SimulatedGPU(refuse={op: moment})
    trainer = trained(stateful(nn.Tanh()), gpu=gpu, compile=compile)
    expected = trained(stateful(nn.Tanh()), device="cpu", compile=False)
    assert rows(trainer) == [(layer, op, "unsupported")]
    assert trainer.fallbacks[0].source.startswith(fit.__code__.co_filename)
    assert_same(trainer.model, expected.model)
    assert_same(trainer.optimizer.state, expected.optimizer.state)


def test_fallback_works_in_the_optimizer_and_outside_training():
    trainer = trained(network(), gpu=wb.SimulatedGPU(refuse={"multiply": "eval"}))
    assert rows(trainer) == [("<optimizer>", "multiply", "unsupported")]
    assert_same(trainer.model, plainly_trained(network()))
    gpu, expected = wb.SimulatedGPU(refuse={"tanh": "eval"}), trainer_for(network(nn.Tanh()))
    for ask in (lambda t: t.predict(X), lambda t: t.evaluate(X, Y)["loss"]):
        trainer = trainer_for(network(nn.Tanh()), gpu=gpu)
        np.testing.assert_allclose(ask(trainer), ask(expected), atol=1e-5)
        assert rows(trainer) == [("layers.1", "tanh", "unsupported")]


@both_ways
def test_a_refusal_on_a_rare_branch_is_met_when_it_comes(compile):
    def rare(x):
        return mx.tanh(x) if len(x) == 4 else x

    trainer = trainer_for(
        stateful(rare), gpu=wb.SimulatedGPU(refuse={"tanh": "eval"}), compile=compile
    )
    fit(trainer, epochs=2)
    assert [(row.first_step, row.count) for row in trainer.fallbacks] == [(3, 2)]
    assert_same(trainer.model, plainly_trained(stateful(rare), epochs=2))


class RefusesGradient(wb.SimulatedGPU):
    """Runs `tanh` forward, and refuses its gradient."""

    def __init__(self, moment):
        super().__init__()
        self.moment = moment

    def build(self, call):
        result = super().build(call)
        if call.op != "tanh":
            return result
        identity = mx.custom_function(lambda x: x)

        @identity.vjp
        def _(x, cotangent, output):
            if self.moment == "build":
                raise ValueError("[scatter] GPU scatter does not yet support int64")
            with observed_by(None):
                return self.fail_when_evaluated(cotangent, RuntimeError("a message never seen"))

        return identity(result)


@both_ways
@pytest.mark.parametrize("moment", ["build", "eval"])
def test_a_refusal_in_the_backward_pass_moves_its_forward_op(moment, compile):
    trainer = trained(stateful(nn.Tanh(), nn.Tanh()), gpu=RefusesGradient(moment), compile=compile)
    assert [row[:2] for row in rows(trainer)] == [("layers.1", "tanh"), ("layers.2", "tanh")]
    assert {op.op for op in trainer.plan().ops if op.device == "cpu"} == {"tanh"}
    assert_same(trainer.model, plainly_trained(stateful(nn.Tanh(), nn.Tanh())))


@both_ways
def test_a_refusal_inside_vmap_is_found(compile):
    def mapped(x):
        return mx.vmap(lambda row: mx.tanh(row) * 2)(x)

    trainer = trained(
        network(mapped), gpu=wb.SimulatedGPU(refuse={"tanh": "eval"}), compile=compile
    )
    assert rows(trainer) == [("layers.1", "tanh", "unsupported")]
    assert_same(trainer.model, plainly_trained(network(mapped)))


def _island(x):
    return mx.cumsum(x.astype(mx.float64) * 0.5, axis=1).astype(mx.float32)


def _wide_scatter(x):
    return x * mx.zeros(4, mx.int64).at[mx.array([0, 1, 1])].add(1)


def _wide_put(x):
    return x * mx.put_along_axis(mx.ones(4, mx.int64), mx.array([1]), mx.array([2]), 0)


@both_ways
@pytest.mark.parametrize(
    ("layer", "op"), [(_island, "astype"), (_wide_scatter, "at.add"), (_wide_put, "put_along_axis")]
)
def test_64_bit_types_run_on_the_cpu(layer, op, compile):
    trainer = trained(network(layer), gpu=wb.SimulatedGPU(), compile=compile)
    assert rows(trainer) == [("layers.1", op, "dtype")]
    assert_same(trainer.model, plainly_trained(network(layer)))


def test_a_float64_model_trains(gpu):
    def build():
        model = network()
        with mx.stream(mx.cpu):
            model.set_dtype(mx.float64)
        return model

    trainer = trained(build(), gpu=gpu, compile=False)
    assert {kind for _, _, kind in rows(trainer)} == {"dtype"}
    assert_same(trainer.model, plainly_trained(build()))


def test_half_precision_linear_algebra_is_widened_and_cast_back(gpu):
    def inverse(x):
        return mx.linalg.inv((x.T @ x + mx.eye(4)).astype(mx.float16))

    trainer = trainer_for(nn.Sequential(inverse), gpu=gpu)
    output = trainer.predict(X)
    assert output.dtype == np.float16
    np.testing.assert_allclose(output, np.linalg.inv(X.T @ X + np.eye(4)), atol=1e-4)
    assert [kind for _, _, kind in rows(trainer)] == ["unsupported", "dtype"]


def _experts(x):
    weights = mx.stack([mx.eye(4), mx.eye(4) * 2]).astype(mx.float16)
    chosen = mx.gather_mm(
        x[:, None].astype(mx.float16), weights, rhs_indices=mx.ones(len(x), mx.uint32)
    )
    return chosen[:, 0].astype(mx.float32)


@both_ways
def test_an_op_that_only_the_gpu_has_moves_there(gpu, compile):
    trainer = trained(network(_experts), gpu=gpu, device="cpu", compile=compile)
    assert [(row.op, row.from_device, row.to_device) for row in trainer.fallbacks] == [
        ("gather_mm", "cpu", "gpu")
    ]
    assert_same(trainer.model, plainly_trained(network(lambda x: x * 2)), 5e-3)


def test_unhooked_code_moves_with_its_layer():
    gpu = wb.SimulatedGPU()

    def kernel(x):
        if mx.default_stream(mx.default_device()) != gpu.stream:
            raise ValueError("[metal_kernel] Only supports the GPU.")
        return x

    trainer = trained(stateful(kernel), gpu=gpu, device="cpu")
    assert [(row.layer, row.to_device, row.source) for row in trainer.fallbacks] == [
        ("layers.1", "gpu", line_of(kernel, 2))
    ]
    assert_same(trainer.model, plainly_trained(stateful(lambda x: x)))


@both_ways
def test_a_gpu_branch_with_no_gradient_moves_its_layer(gpu, compile):
    def branching(x):
        on_gpu = mx.default_device() == mx.gpu
        return mx.tanh(x.view(mx.int32).view(mx.float32) if on_gpu else x)

    trainer = trained(stateful(branching), gpu=gpu, compile=compile)
    assert rows(trainer) == [("layers.1", "*", "gradient")]
    assert [row.layer for row in trainer.plan().layers if row.device == "cpu"] == ["layers.1"]
    assert_same(trainer.model, plainly_trained(stateful(mx.tanh)))
    with pytest.raises(ValueError, match="Not implemented for View"):
        trained(network(lambda x: x.view(mx.int32).view(mx.float32)), gpu=gpu, compile=compile)


@pytest.mark.skipif(mx.metal.is_available(), reason="needs a machine with no Metal")
@pytest.mark.parametrize("gpu", [None, wb.SimulatedGPU()])
def test_an_op_that_no_device_runs_gives_one_error_with_its_layer_and_line(gpu):
    kernel = mx.fast.metal_kernel("copy", ["x"], ["out"], "out[0] = x[0];")
    sizes = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1)}

    def custom(x):
        return kernel(inputs=[x], output_shapes=[x.shape], output_dtypes=[x.dtype], **sizes)[0]

    with pytest.raises(wb.DeviceError, match="No Metal back-end") as caught:
        trained(network(custom), gpu=gpu)
    assert f"'layers.1', at {line_of(custom, 1)}" in str(caught.value)


def test_a_fused_kernel_that_fails_runs_unfused():
    class FailsFused(wb.SimulatedGPU):
        def build(self, call):
            result = super().build(call)
            fused = call.compiled and call.op == "tanh"
            return self.fail_when_evaluated(result, RuntimeError(_NO_KERNEL)) if fused else result

    trainer = trained(stateful(nn.Tanh()), gpu=FailsFused())
    assert [(row.kind, row.message) for row in trainer.fallbacks] == [("compile", _NO_KERNEL)]
    assert_same(trainer.model, plainly_trained(stateful(nn.Tanh())))


@both_ways
def test_a_missing_gradient_is_supplied_and_logged(gpu, compile):
    def volume(x):
        return x * mx.log(mx.linalg.cholesky(x.T @ x + mx.eye(4)).diagonal()).sum()

    def by_hand(x):
        rest, total = x.T @ x + mx.eye(4), 0
        for _ in range(4):
            total += mx.log(rest[0, 0]) / 2
            rest = rest[1:, 1:] - rest[1:, :1] * rest[:1, 1:] / rest[0, 0]
        return x * total

    trainer = trained(network(volume), gpu=gpu, device="cpu", compile=compile)
    assert rows(trainer) == [("layers.1", "linalg.cholesky", "gradient")]
    assert_same(trainer.model, plainly_trained(network(by_hand)), 1e-4)


def test_a_gradient_that_mlx_has_is_not_logged():
    trainer = trained(network(lambda x: mx.linalg.solve(mx.eye(4) * 2, x.T).T), device="cpu")
    assert rows(trainer) == []


def test_a_gradient_that_nobody_has_names_its_line():
    def spectrum(x):
        return x * mx.linalg.eigvals(x[:4]).real

    with pytest.raises(wb.DeviceError, match=line_of(spectrum, 1)):
        trained(network(spectrum), device="cpu")


@pytest.mark.parametrize(
    ("message", "remedy"),
    [
        ("[metal::malloc] Resource limit (499000) exceeded.", "lower batch_size"),
        ("[METAL] Command buffer execution failed: Caused GPU Timeout Error", "watchdog"),
    ],
)
def test_what_moving_cannot_cure_keeps_the_last_whole_step(message, remedy):
    class Exhausted(wb.SimulatedGPU):
        def build(self, call):
            result = super().build(call)
            last_batch = call.op == "addmm" and len(result) == 4
            return self.fail_when_evaluated(result, RuntimeError(message)) if last_batch else result

    trainer, expected = trainer_for(stateful(), gpu=Exhausted()), trainer_for(stateful())
    with pytest.raises(wb.DeviceError, match=rf"(?s)at step 3.*MB in use.*{remedy}"):
        fit(trainer)
    fit(expected, steps=2)
    assert_same(trainer.model, expected.model)


@pytest.mark.parametrize(
    "layer",
    [whiten, _island, _wide_put, mx.tanh, lambda x: x * x.sum().item()],
)
def test_fallback_error_raises_for_each_move(layer):
    gpu = wb.SimulatedGPU(refuse={"tanh": "eval"})
    trainer = trainer_for(stateful(layer), gpu=gpu, fallback="error")
    before = arrays(trainer.model)
    with pytest.raises(wb.FallbackError, match=r"layers\.1"):
        fit(trainer)
    assert_same(trainer.model, before, 0)


_LAYERS = [
    nn.Tanh,
    nn.GELU,
    nn.Softmax,
    lambda: nn.BatchNorm(4),
    lambda: nn.LayerNorm(4),
    nn.Dropout,
]
_OPS = "addmm tanh erf softmax mean multiply add rsqrt fast.layer_norm random.bernoulli subtract"


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.sampled_from(_LAYERS), min_size=1, max_size=4),
    st.dictionaries(st.sampled_from(_OPS.split()), st.sampled_from(["build", "eval"]), max_size=4),
    st.lists(
        st.tuples(
            st.sampled_from(["*", "layers.0", "layers.1", "layers.2", "<loss>", "<optimizer>"]),
            st.sampled_from(["cpu", "gpu"]),
            st.sampled_from([None, *_OPS.split()]),
        ),
        max_size=4,
    ),
    st.integers(0, 7),
)
def test_random_models_placements_and_refusals_give_the_all_cpu_weights(layers, refuse, rules, die):
    def build():
        return network(*(make() for make in layers))

    # Each new fused kernel costs a run of the C++ compiler, so most examples run uncompiled.
    trainer = trainer_for(build(), gpu=wb.SimulatedGPU(refuse=refuse), compile=die == 1)
    for path, device, op in rules:
        trainer.place(path, device, op=op)
    fit(trainer)
    assert_same(trainer.model, plainly_trained(build()), 1e-4)
