"""`workbench run` against a plain run."""

import json
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import mlx_lm.lora
import pytest

from tests.adoption import scripts
from workbench.engine.backend import blas
from workbench.recipes import lora

# The products are long enough for the two BLAS libraries to round them differently.
SCRIPT = """
import logging, sys, threading
import mlx.core as mx, mlx.nn as nn, mlx.optimizers as optim

logging.basicConfig(stream=sys.stdout)

def train():
    mx.random.seed(0)
    model, optimizer = nn.Sequential(nn.Linear(300, 40), nn.GELU()), optim.Adam(0.01)
    def step(x):
        loss, gradients = nn.value_and_grad(model, lambda: model(x).square().mean())()
        optimizer.update(model, gradients)
    state = [model.state, optimizer.state]
    step = mx.compile(step, state, state)
    for _ in range(4):
        step(mx.random.normal((50, 300)))
        mx.eval(state)
    print(model.layers[0].weight.tolist())

def both():
    train()
    import workbench
    train()
    mx.clear_streams()

threading.Thread(target=both).start()
"""

FAULTY = """
import os, sys
import mlx.core as mx
from tests import hostgpu
from tests.adoption import scripts

mx.random.seed(0)
fault, model = hostgpu.fault("AddMM", at=sys.argv[1]), scripts.Net()
step = scripts.step_of(model, scripts.sgd(), compiled=True)
try:
    print(scripts.train(model, step, lambda done: done == 3 and fault.__enter__())[1], flush=True)
except Exception:
    sys.exit(1)
os._exit(0)
"""


def python(*words, folder):
    done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def workbench_run(*words, folder):
    return python("-m", "workbench", "run", *words, folder=folder)


def test_prints_what_python_prints_before_and_after_importing_us(tmp_path, stored):
    (tmp_path / "main.py").write_text(SCRIPT)
    ours = workbench_run("main.py", folder=tmp_path)
    assert ours.stdout == python("main.py", folder=tmp_path).stdout
    assert [(run.name, run.status, run.step) for run in stored()] == [("main", "finished", 4)] * 2
    for run, line in zip(stored(), ours.stderr.splitlines(), strict=True):
        assert str(run.path) in line and "no resume" in line


def test_mlx_lm_writes_the_same_adapters(tmp_path, stored, monkeypatch):
    model = lora.write_miniature(tmp_path / "model")
    rows = "\n".join(map(json.dumps, lora.placement_requests()))
    for name in ("train", "valid"):
        (tmp_path / f"{name}.jsonl").write_text(rows)
    words = ["-m", "mlx_lm", "lora", "--model", model, "--train", "--data", "."]
    words += ["--iters=4", "--grad-accumulation-steps=2", "--num-layers=1", "--val-batches=1"]
    # The plain run is in this process, since loading mlx-lm takes longer than training with it.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    monkeypatch.setattr(sys, "argv", [*words[2:], "--adapter-path=plain"])
    with blas.stock("mlx-lm does not import workbench"):
        mlx_lm.lora.main()
    workbench_run(*words, "--adapter-path=ours", folder=tmp_path)
    plain, ours = (mx.load(str(tmp_path / n / "adapters.safetensors")) for n in ("plain", "ours"))
    assert {n: a.tolist() for n, a in ours.items()} == {n: a.tolist() for n, a in plain.items()}
    assert all(array.any() for array in ours.values())
    assert [(run.status, run.step, len(run.findings)) for run in stored()] == [("finished", 2, 0)]


@pytest.mark.parametrize(("moment", "kind"), [("crash", "crash"), ("eval", "unsupported")])
def test_a_late_fault_moves_the_op_in_the_same_folder(
    moment, kind, host_gpu, tmp_path, stored, monkeypatch
):
    startup = Path(host_gpu.__file__).with_name("startup")
    monkeypatch.setenv("PYTHONPATH", f"{startup}:{Path(__file__).parents[2]}")
    (tmp_path / "main.py").write_text(FAULTY)
    losses = json.loads(workbench_run("main.py", moment, folder=tmp_path).stdout)
    assert losses == pytest.approx(scripts.compiled()[1], rel=1e-5)
    (run,) = stored()
    assert (run.status, run.step) == ("finished", scripts.STEPS)
    assert {row.kind for row in run.fallbacks if row.op == "addmm"} == {kind}, run.fallbacks
