"""What Metal's arithmetic and its real bugs look like to `wb.check`."""

import dataclasses

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import workbench as wb
from tests.engine.parity import zoo
from workbench.engine.backend.observer import on_this_stream
from workbench.engine.backend.trees import evaluate_if_allowed


def confident(gpu, margin, dtype, classes=4):
    """A classifier whose right logit is about `margin` above the others, and its batch."""
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=64)
    x = np.eye(classes)[labels] + 0.02 * random.standard_normal((64, classes))
    model = nn.Linear(classes, classes)
    model.update({"weight": margin * mx.eye(classes), "bias": mx.full(classes, 3.0)})
    model.set_dtype(dtype)
    return zoo.trainer(gpu=gpu, build=lambda: model), mx.array(x, dtype), labels


@pytest.mark.parametrize("device", ["gpu", "cpu"])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize(("margin", "classes"), [(6, 4), (10, 4), (20, 4), (16, 100), (17, 500)])
def test_a_confident_classifier_passes(margin, classes, dtype, device, gpu):
    trainer, x, labels = confident(gpu, margin, dtype, classes)
    trainer.place("*", device)
    result = wb.check(trainer, x, labels)
    assert result.ok, result
    assert {row.status for row in result.rows} == {"agrees"}


def test_the_cpus_form_of_the_fused_loss_gets_a_note_where_it_is_used():
    trainer, x, labels = confident(wb.SimulatedGPU(), 6, mx.bfloat16)
    trainer.place("*", "cpu", op="fast.cross_entropy")
    result = wb.check(trainer, x, labels)
    assert result.ok
    assert "loses small losses" in result.verdict


def test_a_wrong_fused_loss_is_still_blamed_when_the_classifier_is_confident():
    trainer, x, labels = confident(wb.SimulatedGPU(skew={"fast.cross_entropy": 1.1}), 6, mx.float32)
    faults = wb.check(trainer, x, labels).faults
    assert zoo.named(faults) == [("<loss>", "fast.cross_entropy", "forward", "gpu")]


@pytest.mark.parametrize(
    ("error", "stride", "tf32", "status"),
    [
        (1.013, 1, "1", "imprecise"),
        (1.013, 1, "0", "differs"),
        (1.013, 2, "1", "differs"),
        (1.1, 1, "1", "differs"),
    ],
)
def test_winograds_error_is_a_note_and_never_a_move(error, stride, tf32, status, monkeypatch):
    monkeypatch.setenv("MLX_ENABLE_TF32", tf32)
    trainer = zoo.trainer(
        gpu=wb.SimulatedGPU(skew={"conv2d": error}),
        build=lambda: nn.Conv2d(32, 224, 3, stride),
        objective=lambda model, x: model(x).square().mean(),
    )
    result = wb.check(trainer, np.random.default_rng(0).normal(size=(256, 4, 4, 32)))
    assert [(row.op, row.status) for row in result.rows if row.status != "agrees"] == [
        ("conv2d", status)
    ]
    result.apply()
    is_note = status == "imprecise"
    assert (result.ok, "MLX_ENABLE_TF32=0" in result.verdict) == (is_note, is_note)
    assert bool(trainer.placement["rules"]) != is_note


@pytest.mark.parametrize("device", ["gpu", "cpu"])
@pytest.mark.parametrize("factor", [1.2, 3.0, np.nan])
def test_an_op_of_the_gpus_branch_is_checked_whichever_branch_is_in_use(factor, device):
    class TwoWays(nn.Module):
        def __call__(self, x):
            return mx.tanh(x) if zoo.on_the_gpu() else 2 * mx.sigmoid(2 * x) - 1

    gpu = wb.SimulatedGPU(skew={"tanh": factor}, skew_gradient={"fast.cross_entropy": 3.0})
    trainer = zoo.trainer(gpu=gpu, build=lambda: zoo.mlp(TwoWays()), device=device)
    result = wb.check(trainer, *zoo.batch())
    assert zoo.named(result.faults) == [
        ("layers.1", "tanh", "forward", "gpu"),
        ("<loss>", "fast.cross_entropy", "backward", "gpu"),
    ]
    result.apply()
    assert wb.check(trainer, *zoo.batch()).ok


def _experts(x):
    return mx.gather_mm(x[:, None], mx.stack([mx.eye(8)] * 2), None, mx.arange(len(x)) % 2)[:, 0]


def _image_layer(layer):
    return nn.Sequential(
        lambda x: mx.tile(x, 8).reshape(-1, 4, 4, 4), layer, lambda x: x.flatten(1)[:, :8]
    )


@pytest.mark.parametrize(("fault", "phase"), [("skew", "forward"), ("skew_gradient", "backward")])
@pytest.mark.parametrize(
    ("op", "make"),
    [
        ("conv2d", lambda: _image_layer(nn.Conv2d(4, 4, 2, stride=2, groups=2))),
        ("conv2d", lambda: _image_layer(nn.Conv2d(4, 4, 2, dilation=2))),
        ("conv_transpose2d", lambda: _image_layer(nn.ConvTranspose2d(4, 4, 3, stride=2))),
        ("fft.rfft", lambda: lambda x: x + mx.abs(mx.fft.rfft(x))[:, 1:2]),
        ("gather_mm", lambda: _experts),
    ],
)
def test_ops_with_no_float64_form_in_mlx_are_blamed_and_cured(op, make, fault, phase):
    trainer = zoo.trainer(gpu=wb.SimulatedGPU(**{fault: {op: 1.05}}), build=lambda: zoo.mlp(make()))
    result = wb.check(trainer, *zoo.batch())
    assert [row[1:] for row in zoo.named(result.faults)] == [(op, phase, "gpu")]
    result.apply()
    assert wb.check(trainer, *zoo.batch()).ok


@pytest.mark.parametrize("compile", [True, False])
def test_nan_on_both_devices_is_not_agreement(compile, gpu):
    x, y = zoo.batch()
    x[0, 0] = np.nan
    result = wb.check(zoo.trainer(gpu=gpu, compile=compile), x, y)
    assert result.ok is None
    assert result.verdict.startswith("The step could not be compared")
    assert {row.status for row in result.rows if row.op == "addmm" and row.phase == "forward"} == {
        "skipped"
    }


def test_a_nan_that_is_masked_out_only_skips_its_ops(gpu):
    def masked(x):
        root = mx.sqrt(mx.stop_gradient(x))
        return x + mx.where(mx.isnan(root), 0, root)

    result = wb.check(zoo.trainer(gpu=gpu, build=lambda: zoo.mlp(masked)), *zoo.batch())
    assert result.ok
    assert "1 op could not be compared" in result.verdict


def reads_a_reversed_gradient_forwards(function):
    """`function`, with a gradient that is wrong only if the incoming one has a negative stride."""

    def gradient(x, incoming, output):
        evaluate_if_allowed(incoming)
        is_reversed = min(np.asarray(incoming).strides) < 0
        return mx.vjp(function, [x], [incoming[:, ::-1] if is_reversed else incoming])[1][0]

    faulty = mx.custom_function(on_this_stream(function))
    faulty.vjp(on_this_stream(gradient))
    return faulty


def test_a_fault_that_depends_on_strides_is_found_in_the_whole_step_and_cured():
    class MisreadsStrides(wb.SimulatedGPU):
        def build(self, call):
            if call.op == "tanh":
                with mx.stream(self.stream):
                    function = reads_a_reversed_gradient_forwards(call.function)
                call = dataclasses.replace(call, function=function)
            return super().build(call)

    reverse = mx.custom_function(lambda x: x[:, ::-1])
    reverse.vjp(lambda x, incoming, output: incoming[:, ::-1])

    def trainer(gpu):
        return zoo.trainer(gpu=gpu, build=lambda: zoo.mlp(nn.Sequential(nn.Tanh(), reverse)))

    faulty = trainer(MisreadsStrides())
    result = wb.check(faulty, *zoo.batch())
    assert zoo.named(result.faults) == [("layers.1.layers.0", "tanh", "backward", "gpu")]
    assert "only in the whole step" in result.verdict
    result.apply()
    assert wb.check(faulty, *zoo.batch()).ok
    runs = [t.fit(*zoo.batch(), steps=3, verbose=False) for t in (faulty, trainer(None))]
    assert runs[0].steps["loss"] == pytest.approx(runs[1].steps["loss"], rel=1e-5)
