"""Training on a real `mx.gpu`, whose primitives can be counted and made to fail."""

import functools
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

import workbench as wb
from tests.engine.parity import zoo
from tests.engine.plain import (
    LABELS,
    assert_same,
    fit,
    network,
    plainly_trained,
    rows,
    stateful,
    trained,
    trainer_for,
)

FAILED = "[METAL] Command buffer execution failed: {}"
DISPLAY = (
    "Impacting Interactivity (0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)"
)
TIMEOUT = "Caused GPU Timeout Error (00000002:kIOGPUCommandBufferCallbackErrorTimeout)"
RESET = "Discarded (victim of GPU error/recovery)"
ADDRESS = "Caused GPU Address Fault Error (0000000b:kIOGPUCommandBufferCallbackErrorPageFault)"
IGNORED = "Ignored (for causing prior/excessive GPU errors)"


def evaluated(model):
    mx.eval(model.parameters(), mx.random.state[0])
    return model


def test_a_step_runs_on_the_gpu_unless_it_is_placed_on_the_cpu(host_gpu):
    for device, products in (("auto", 6), ("cpu", 0)):
        trainer = trainer_for(evaluated(stateful()), device=device, stats_every=0)
        host_gpu.launches()
        fit(trainer)
        launches = host_gpu.launches()
        assert launches["AddMM"] == products
        assert launches.keys() <= {"Synchronize"} or device == "auto"


def zoo_trained(name, **options):
    trainer = zoo.trainer(name, optimizer=optim.SGD(0.1, momentum=0.5), **options)
    evaluated(trainer.model)
    return trainer, lambda: trainer.fit(*zoo.batch(name), steps=2, batch_size=16, verbose=False)


@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_with_each_primitive_refused_in_turn_the_weights_are_the_cpus(name, host_gpu):
    expected, train = zoo_trained(name, device="cpu")
    train()

    def primitives(**options):
        _, train = zoo_trained(name, **options)
        host_gpu.launches()
        train()
        # Metal has no kernel for the primitive that only ends an evaluation.
        return host_gpu.launches().keys() - {"Synchronize"}

    of_the_step = primitives(stats_every=0)
    assert {"RandomBits", "Matmul", "Multiply"} < of_the_step
    for primitive in sorted(primitives()):
        trainer, train = zoo_trained(name)
        with host_gpu.fault(primitive):
            train()
        assert trainer.fallbacks or primitive not in of_the_step, primitive
        # `mx.grad` itself passes every weight through an AsType, so that leaves nothing there.
        stays = any(op.device == "gpu" for op in trainer.plan().ops)
        assert stays == (primitive != "AsType"), primitive
        assert_same(trainer.model, expected.model)


@pytest.mark.parametrize(
    ("primitive", "op"), [("RandomBits", "random.bernoulli"), ("Tanh", "tanh")]
)
def test_a_compiled_step_moves_only_the_op_of_a_refused_primitive(primitive, op, host_gpu):
    trainer = trainer_for(evaluated(stateful(nn.Tanh())))
    with host_gpu.fault(primitive):
        fit(trainer)
    assert [row[1:] for row in rows(trainer)] == [(op, "unsupported")]
    assert_same(trainer.model, plainly_trained(stateful(nn.Tanh())))


def test_a_primitive_that_only_the_backward_pass_has_moves_its_forward_op(host_gpu):
    trainer = trainer_for(evaluated(network(mx.sin)), compile=False)
    with host_gpu.fault("Cos", "a message never seen"):
        fit(trainer)
    assert rows(trainer) == [("layers.1", "sin", "unsupported")]
    assert_same(trainer.model, plainly_trained(network(mx.sin)))


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("at", ["eval", "synchronize"])
@pytest.mark.parametrize("cause", [DISPLAY, TIMEOUT, RESET])
@pytest.mark.parametrize(("every", "step"), [(0, 5), (None, 3)])  # A sample multiplies once more.
def test_a_failed_command_buffer_costs_one_row_and_nothing_else(
    cause, at, compile, every, step, host_gpu
):
    trainer = trainer_for(evaluated(stateful()), compile=compile, stats_every=every)
    with host_gpu.fault("AddMM", FAILED.format(cause), at=at, after=9, times=1):
        run = fit(trainer, epochs=2)
    assert [(row.kind, row.first_step, row.count) for row in run.fallbacks] == [("retry", step, 1)]
    assert_same(trainer.model, plainly_trained(stateful(), epochs=2))


def test_a_retried_step_counts_once_in_the_models_python(host_gpu):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def __call__(self, x):
            self.calls += 1
            return x / self.calls

    trainer = trainer_for(evaluated(network(Counting())))
    with host_gpu.fault("AddMM", FAILED.format(TIMEOUT), at="synchronize", after=2, times=1):
        fit(trainer)
    assert_same(trainer.model, plainly_trained(network(Counting())))


def test_weights_that_a_failed_command_buffer_spoilt_are_never_trained_on(host_gpu):
    def squash(event):
        trainer.model.layers[0].weight = mx.tanh(trainer.model.layers[0].weight)

    trainer = trainer_for(evaluated(network()))
    fault = host_gpu.fault("Tanh", FAILED.format(TIMEOUT), at="synchronize", times=1)
    with fault, pytest.raises(wb.DeviceError, match=r"(?s)may be spoilt.*watchdog"):
        fit(trainer, callbacks=[squash])


@pytest.mark.parametrize(("compile", "after"), [(False, 0), (True, 0), (True, 1)])
def test_a_cached_array_that_may_be_spoilt_is_never_trained_on(compile, after, host_gpu):
    table = functools.cache(lambda: mx.cumsum(mx.ones(4)))
    trainer = trainer_for(evaluated(network(lambda x: x * table())), compile=compile)
    fault = host_gpu.fault("CumSum", FAILED.format(RESET), at="synchronize", after=after, times=1)
    with fault, pytest.raises(wb.DeviceError, match=r"multiply in layer 'layers.1'.*cached array"):
        fit(trainer)
    table.cache_clear()
    assert fit(trainer).status == "finished"


def test_a_failed_command_buffer_during_the_search_for_a_refusal_is_retried(host_gpu):
    trainer = trainer_for(evaluated(network(mx.tanh)), compile=False)
    with host_gpu.fault("Tanh"), host_gpu.fault("AddMM", FAILED.format(DISPLAY), after=1, times=1):
        fit(trainer)
    assert [row.kind for row in trainer.fallbacks] == ["retry", "unsupported"]
    assert_same(trainer.model, plainly_trained(network(mx.tanh)))


def test_a_schedule_whose_op_is_refused_falls_back(host_gpu):
    def optimizer():
        return optim.SGD(optim.cosine_decay(0.1, 5))

    with host_gpu.fault("Cos"):
        trainer = trained(network(), optimizer=optimizer(), compile=False)
    assert rows(trainer) == [("<optimizer>", "cos", "unsupported")]
    assert_same(trainer.model, plainly_trained(network(), optimizer=optimizer()))


def test_first_weights_that_the_gpu_cannot_draw_get_a_remedy(host_gpu):
    with host_gpu.fault("RandomBits"), pytest.raises(wb.DeviceError, match=r"mx\.stream\(mx\.cpu"):
        trained(network())


@pytest.mark.parametrize(
    ("cause", "times", "remedy"),
    [
        (DISPLAY, -1, "AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1"),
        (TIMEOUT, -1, "watchdog"),
        (ADDRESS, 1, "index out of range"),
        (IGNORED, 1, "Restart Python"),
    ],
)
def test_a_failure_that_stays_names_its_own_remedy(cause, times, remedy, host_gpu):
    trainer, expected = trainer_for(evaluated(stateful()), stats_every=0), trainer_for(stateful())
    fault = host_gpu.fault("AddMM", FAILED.format(cause), at="synchronize", after=4, times=times)
    with fault, pytest.raises(wb.DeviceError, match=rf"(?s)at step 3.*{remedy}"):
        fit(trainer)
    fit(expected, steps=2)
    assert_same(trainer.model, expected.model)


def test_the_working_set_bounds_a_step_and_a_profile(host_gpu):
    x = np.ones((4096, 4), np.float32)
    trainer = trainer_for(evaluated(network(lambda x: mx.tile(x, 256).exp()[:, :4])))
    with host_gpu.working_set(mx.get_active_memory() + (8 << 20)):
        (row,) = fit(trainer, x, x[:, :3], batch_size=len(x)).fallbacks
        assert row.op == "split" and "its rows are all alike" in row.remedy
        trainer.place("*", "cpu")
        with pytest.raises(wb.DeviceError, match="4,096 samples needs at least"):
            wb.profile(trainer, x, x[:, :3])
        with pytest.raises(wb.WorkbenchError, match="Timing this step op by op"):
            wb.profile(trainer, x[:1024], x[:1024, :3])


def _halves(x):
    return mx.gather_mm(x[:, None].astype(mx.float16), mx.eye(4).astype(mx.float16))[:, 0]


def _changes_the_default(x):
    with mx.StreamContext(mx.default_device()):
        before = zoo.on_the_gpu() and mx.is_available(mx.default_device())
    mx.set_default_device(mx.cpu)
    return x * (1 + before + 2 * zoo.on_the_gpu())


LAYERS = {
    "default": _changes_the_default,
    "healthy": nn.Tanh(),
    "inverse": lambda x: x @ mx.linalg.inv(x.T @ x + mx.eye(4)),
    "float64": lambda x: (x.astype(mx.float64) * 0.5).astype(mx.float32),
    "scatter": lambda x: x * mx.ones(4, mx.int64).at[mx.array([0, 1])].add(1),
    "put": lambda x: x * mx.put_along_axis(mx.ones(4, mx.int64), mx.array([1]), mx.array([2]), 0),
    "complex": lambda x: x + mx.argmax(mx.stop_gradient(x).astype(mx.complex64), 1, True),
    "half gather_mm": _halves,
    "branch": lambda x: mx.sin(x) if mx.default_device() == mx.gpu else mx.cos(x),
    "no gradient": lambda x: x.view(mx.int32).view(mx.float32) if zoo.on_the_gpu() else x,
}


@pytest.mark.parametrize("device", ["gpu", "cpu"])
@pytest.mark.parametrize("name", LAYERS)
def test_the_stand_in_has_the_plan_and_the_fallbacks_of_a_real_gpu(name, device):
    if not wb.has_gpu():
        pytest.skip("needs a real mx.gpu")

    def outcome(gpu):
        options = {"loss": "cross_entropy", "device": device, "compile": False}
        trainer = trainer_for(stateful(LAYERS[name]), gpu=gpu, **options)
        fit(trainer, y=LABELS)
        moves = [(r.layer, r.op, r.kind, r.to_device, r.count, r.source) for r in trainer.fallbacks]
        return trainer.model, list(trainer.plan().ops), moves

    (real_model, *real), (simulated_model, *simulated) = map(outcome, (None, wb.SimulatedGPU()))
    assert simulated == real
    assert ("fast.cross_entropy" in {op.op for op in real[0]}) == (device == "gpu")
    assert_same(simulated_model, real_model, 1e-3)


def test_a_missing_compiler_is_named_when_a_gpu_step_fuses_ops_on_the_cpu(host_gpu, tmp_path):
    script = (
        "from tests.engine.plain import *\n"
        "for device in ('gpu', 'cpu'):\n"
        "    trainer = trainer_for(network(), device=device)\n"
        "    fit(trainer)\n"
        "    assert_same(trainer.model, plainly_trained(network()))\n"
        "    print(*(row.remedy for row in trainer.fallbacks))\n"
    )
    bare = {"PATH": "", "MLX_CPU_CACHE_DIR": str(tmp_path)}
    bare["PYTHONPATH"] = str(Path(host_gpu.__file__).with_name("startup"))
    root = Path(__file__).parents[3]
    said = subprocess.check_output([sys.executable, "-c", script], env=bare, cwd=root, text=True)
    assert ["no C++ compiler" in line for line in said.splitlines()] == [True, True]


def test_a_planted_crash_ends_the_process(host_gpu):
    script = (
        "import mlx.core as mx\nfrom tests import hostgpu\n"
        "with hostgpu.fault('Exp', at='crash'): mx.eval(mx.exp(mx.ones(1)))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == -11


def test_a_healthy_run_on_the_gpu_has_no_rows(gpu):
    assert not trained(stateful(), gpu=gpu).fallbacks
