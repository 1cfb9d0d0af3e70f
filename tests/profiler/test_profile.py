import asyncio
import dataclasses
import itertools
import json
import time

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

import workbench as wb
from tests.profiler.models import NOISE, SlowGPU, X, Y, by_layer, everything_in, mlp, trainer_of
from workbench.engine.devices.device import Device
from workbench.engine.memory.limit import limit_for
from workbench.engine.training.front import log_of
from workbench.profiler import capture_step
from workbench.records.profile import Span
from workbench.records.rows import Rows


@pytest.fixture(scope="module")
def profile():
    gpu = SlowGPU("tanh", refuse={"sigmoid": "eval"})
    trainer = trainer_of(mlp(), optimizer=optim.Adam(1e-3), gpu=gpu)
    trainer.place("layers.4", "cpu")
    return wb.profile(trainer, X, Y)


def overhead(profile, name):
    return next((row for row in profile.overheads if row.name == name), None)


def test_rows_describe_the_layers_and_the_ops(profile):
    rows = by_layer(profile.layers)
    assert list(rows) == ["", *(f"layers.{i}" for i in range(5)), "<loss>", "<optimizer>"]
    assert [rows[f"layers.{i}"].device for i in range(5)] == ["gpu", "gpu", "gpu", "cpu", "cpu"]
    first = rows["layers.0"]
    assert (first.calls, first.shape, first.output_bytes) == (1, (16, 8), 16 * 8 * 4)
    assert first.parameter_bytes == (4 * 8 + 8) * 4
    assert rows[""].total_ms == pytest.approx(sum(rows[f"layers.{i}"].self_ms for i in range(5)))
    assert sum(op.total_ms for op in profile.ops) == pytest.approx(profile.rows_ms)
    assert {("layers.0", "addmm"), ("<loss>", "square")} <= {(o.layer, o.op) for o in profile.ops}
    assert len(profile.ops.to_pandas()) == len(profile.ops)


def test_memory_counts_the_weights_and_adams_two_moments(profile):
    memory, weights = profile.memory, (40 + 72 + 9) * 4
    assert memory.weights == weights
    assert 2 * weights <= memory.optimizer <= 2 * weights + 16
    assert memory.activations >= NOISE.nbytes  # what the slow op sorts
    assert memory.peak < memory.limit


def test_the_sentences_name_the_dominant_layer_the_fallback_and_the_stand_in(profile):
    text = str(profile)
    assert text.startswith("Layer layers.1 (Tanh) takes the most")
    assert "on the simulated GPU" in text
    assert "fell back (sigmoid)" in text
    assert "say nothing about a Mac" in text
    # Into the CPU at the sigmoid and out after the last layer, forward and backward.
    assert overhead(profile, "crossings").detail.startswith("4 at")


def test_rows_that_are_mostly_noise_name_no_dominant_layer(profile):
    for noisy in ({"noise_ms": 0.6 * profile.rows_ms}, {"unfused_ms": 0.4 * profile.rows_ms}):
        text = " ".join(dataclasses.replace(profile, **noisy).summary)
        assert text.startswith("The rows are mostly the noise of waiting")
        assert "takes the most" not in text


def test_the_trace_has_a_lane_for_each_device_and_no_overlap(profile, tmp_path):
    trace = json.loads(profile.save_trace(tmp_path / "new" / "step.json").read_text())
    names = [e["args"]["name"] for e in trace["traceEvents"] if e["name"] == "thread_name"]
    assert names == ["CPU", "simulated GPU"]
    spans = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    assert sum(span["dur"] for span in spans) == pytest.approx(1000 * profile.rows_ms, rel=1e-3)
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(spans))
    for path in (tmp_path, None):
        with pytest.raises(wb.WorkbenchError, match=r"path|Cannot write"):
            profile.save_trace(path)


def test_a_long_timeline_is_coarsened_for_the_panel_and_keeps_its_length(profile):
    spans = [Span("a", "add", "cpu", "forward", float(start), 1.0) for start in range(30_000)]
    drawn = dataclasses.replace(profile, timeline=Rows(Span, spans)).to_dict()["timeline"]
    assert len(drawn) <= 2000
    assert sum(span["ms"] for span in drawn) == 30_000


def test_two_profiles_side_by_side(profile):
    pair = profile.compare(wb.profile(trainer_of(mlp(), device="cpu"), X, Y))
    top = pair.layers[0]
    assert (top.layer, top.before_device, top.after_device) == ("layers.1", "gpu", "cpu")
    assert top.change_ms == top.after_ms - top.before_ms
    assert json.loads(json.dumps(pair.to_dict()))["summary"][0] in str(pair)
    with pytest.raises(wb.WorkbenchError, match="another result"):
        profile.compare(3)


def noisy_trainer(**options):
    mx.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm(8), nn.Dropout(0.5), nn.Linear(8, 1))
    return trainer_of(model, optimizer=optim.Adam(optim.cosine_decay(0.1, 20)), seed=1, **options)


@pytest.mark.parametrize("question", [wb.profile, wb.autoplace])
def test_nothing_changes_before_or_after_training(question):
    trainer = noisy_trainer(gpu=wb.SimulatedGPU())
    for _ in range(2):
        before, limit = everything_in(trainer), mx.set_cache_limit(12_345_678)
        question(trainer, X, Y)
        assert mx.set_cache_limit(limit) == 12_345_678
        assert everything_in(trainer) == before
        trainer.fit(X, Y, steps=2, verbose=False)


def test_a_live_run_goes_on_as_if_it_had_not_been_profiled():
    async def train(profiled):
        trainer = noisy_trainer()
        pause = lambda event: time.sleep(0.02)  # noqa: E731
        run = trainer.start(X, Y, steps=10, batch_size=4, callbacks=[pause], verbose=False)
        while not run._record.step:
            await asyncio.sleep(0)
        if profiled:
            assert run.status == "running"
            assert wb.profile(trainer).batch_size == 4
        await run
        return run.steps["loss"].tolist(), everything_in(trainer)

    assert asyncio.run(train(True)) == asyncio.run(train(False))


def test_the_runs_own_wait_for_data_is_reported_and_stored(tmp_path):
    given = []

    def batches():
        for _ in range(4):
            time.sleep(0.1)
            given.append(1)
            yield X, Y

    trainer = trainer_of(mlp(), runs_dir=tmp_path)
    run = trainer.fit(batches, verbose=False)
    profile = wb.profile(trainer)
    assert len(given) == 4
    assert overhead(profile, "data loading").ms >= 100
    assert "The run waits for data" in str(profile)
    assert wb.load_run(run.path)._record.attachments["profile"] == profile.to_dict()


def test_a_compiled_step_reports_compilation_and_others_graph_building():
    class Counting(nn.Linear):
        count = 0

        def __call__(self, x):
            self.count += 1
            return super().__call__(x) + self.count

    compiled = wb.profile(trainer_of(nn.Linear(4, 1), compile=True), X, Y)
    assert compiled.compiled
    assert overhead(compiled, "compilation").paid == "once"
    trainer = trainer_of(nn.Linear(4, 1), lambda m, x: m(x).sum() * x[0, 0].item(), compile=True)
    reading = wb.profile(trainer, X)
    assert not reading.compiled
    assert overhead(reading, "graph building").ms > 0
    assert not trainer.fallbacks
    counting = Counting(4, 1)
    counting.count = 0
    assert not wb.profile(trainer_of(counting, compile=True), X, Y).compiled
    assert counting.count == 0


def test_the_kernel_that_ran_is_named():
    images = np.ones((2, 6, 6, 2), np.float32)
    for mode, is_stock in (("stock", True), ("tuned", False)):
        trainer = trainer_of(nn.Conv2d(2, 2, 3, padding=1), cpu_kernels=mode, device="cpu")
        conv = next(op for op in wb.profile(trainer, images, images).ops if op.op == "conv2d")
        assert (conv.kernel == "stock") == is_stock


def test_float64_and_linear_algebra_are_timed_where_they_fall_back_to(gpu):
    def objective(model, x):
        wide = model(x).astype(mx.float64)
        return mx.linalg.inv(wide.T @ wide + mx.eye(1)).astype(mx.float32).sum()

    profile = wb.profile(trainer_of(mlp(), objective, gpu=gpu), X)
    inverse = next(op for op in profile.ops if op.op == "linalg.inv")
    assert (inverse.device, inverse.reason) == ("cpu", "fallback")


def test_lora_on_a_quantized_language_model():
    llama = pytest.importorskip("mlx_lm.models.llama")
    tuner = pytest.importorskip("mlx_lm.tuner.utils")
    model = llama.Model(llama.ModelArgs("llama", 64, 2, 64, 2, 1e-5, 64))
    nn.quantize(model)
    model.freeze()
    tuner.linear_to_lora_layers(model, 1, {"rank": 2, "scale": 1.0, "dropout": 0.0})
    tokens = np.arange(16, dtype=np.int32).reshape(2, 8)
    trainer = wb.Trainer(model, optim.SGD(0.1), "cross_entropy", compile=False, runs_dir=None)
    rows = wb.profile(trainer, tokens, tokens).layers
    assert by_layer(rows)["model.layers.1.mlp.up_proj.linear"].calls == 1
    backward = {
        index: sum(row.backward_ms for row in rows if row.layer.startswith(f"model.layers.{index}"))
        for index in (0, 1)
    }
    assert backward[0] == 0 < backward[1]


def test_bad_input_is_refused():
    with pytest.raises(wb.WorkbenchError, match=r"Pass a wb\.Trainer"):
        wb.profile(mlp(), X, Y)
    with pytest.raises(wb.WorkbenchError, match="no batch"):
        wb.profile(trainer_of(mlp()))
    with pytest.raises(wb.DataError, match=r"\(16, 1\) and the target \(3, 1\)"):
        wb.autoplace(trainer_of(mlp()), X, Y[:3])


class DescribedAsMetal(Device):
    """The CPU's stream, with the description that Metal gives of itself."""

    stream = mx.default_stream(mx.cpu)
    info = {"max_recommended_working_set_size": 6 << 30, "memory_size": 8 << 30}  # noqa: RUF012


def test_memory_is_held_against_the_recommended_working_set():
    devices = log_of(trainer_of(mlp(), gpu=DescribedAsMetal("gpu"))).placed.routing.devices
    assert limit_for(devices)[:2] == (6 << 30, "the GPU's recommended working set")


def test_a_capture_says_what_it_lacks(tmp_path, monkeypatch):
    trainer, path = trainer_of(mlp(), gpu=wb.SimulatedGPU()), tmp_path / "step.gputrace"
    with pytest.raises(wb.WorkbenchError, match=r"end in \.gputrace"):
        capture_step(trainer, tmp_path / "step.json", X, Y)
    with pytest.raises(wb.DeviceError, match="needs the Metal GPU"):
        capture_step(trainer, path, X, Y)
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.delenv("MTL_CAPTURE_ENABLED", raising=False)
    with pytest.raises(wb.DeviceError, match="MTL_CAPTURE_ENABLED=1"):
        capture_step(trainer_of(mlp(), gpu=DescribedAsMetal("gpu")), path, X, Y)
    path.mkdir()
    with pytest.raises(wb.WorkbenchError, match="exists"):
        capture_step(trainer, path, X, Y)


def test_a_capture_holds_exactly_one_step(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MTL_CAPTURE_ENABLED", "1")
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx.metal, "start_capture", print)
    monkeypatch.setattr(mx.metal, "stop_capture", lambda: print("stop"))
    objective = lambda model, x: print("step") or model(x).sum()  # noqa: E731
    trainer = trainer_of(mlp(), objective, gpu=DescribedAsMetal("gpu"))
    path = capture_step(trainer, tmp_path / "step.gputrace", X)
    assert capsys.readouterr().out.splitlines()[-4:] == ["step", str(path), "step", "stop"]
