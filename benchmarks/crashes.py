"""Plants a crash at each primitive of a small CNN in turn, and sees each run through.

    python -m tests.hostgpu -m benchmarks.crashes [--at hang] [--everywhere] [PRIMITIVE ...]

It needs the host-computed GPU, which is not Metal. Its kernels are the CPU's, so the weights must
be those of a run on the CPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
from mlx.utils import tree_flatten

import workbench as wb
from tests import hostgpu


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm(4)
        self.pool, self.drop = nn.MaxPool2d(2), nn.Dropout(0.2)
        self.head = nn.Linear(64, 3)

    def __call__(self, x: mx.array) -> mx.array:
        x = self.pool(nn.relu(self.norm(self.conv(x))))
        return self.head(self.drop(x.reshape(len(x), -1)))


def train(
    device: str,
    primitive: str = "",
    at: str = "crash",
    everywhere: bool = False,
    compile: bool = True,
) -> dict:
    """With `everywhere`, the fault is there from the first weights on."""
    random = np.random.default_rng(0)
    x, y = random.normal(size=(64, 8, 8, 1)).astype(np.float32), random.integers(0, 3, 64)
    with hostgpu.fault(primitive, at=at) if everywhere else nullcontext():
        mx.random.seed(0)
        mx.eval((model := Net()).parameters())
        options = {"device": device, "cpu_kernels": "stock", "metrics": ["accuracy"]}
        trainer = wb.Trainer(model, optim.Adam(1e-2), "cross_entropy", compile=compile, **options)
        hostgpu.launches()
        with hostgpu.fault(primitive, at=at):
            run = trainer.fit(x, y, epochs=2, batch_size=16, validation_split=0.25, verbose=False)
    weights = [w for _, array in tree_flatten(model.parameters()) for w in np.ravel(array).tolist()]
    rows = [f"{row.kind}: {row.op} in {row.layer or 'the model'}" for row in run.fallbacks]
    return {"weights": weights, "rows": rows, "primitives": list(hostgpu.launches())}


def supervised(*arguments: object, **options: object) -> dict:
    """What `train` gives under `workbench run`, and how many `workers` that took."""
    call = f"print(json.dumps(train(*{arguments}, **{options})))"
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "WORKBENCH_HANG_SECONDS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(f"from benchmarks.crashes import json, train; {call}")
        command = [sys.executable, "-m", "workbench", "run", "train.py"]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout) | {"workers": 1 + done.stderr.count("workbench: The process")}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("primitives", nargs="*")
    parser.add_argument("--at", choices=("crash", "hang"), default="crash")
    parser.add_argument("--everywhere", action="store_true")
    arguments = parser.parse_args()
    expected, failures = np.array(supervised("cpu")["weights"]), 0
    # Some primitives reach the GPU by themselves only where nothing is fused.
    compiled, plain = (supervised("gpu", compile=each)["primitives"] for each in (True, False))
    for primitive in arguments.primitives or sorted({*compiled, *plain}):
        began, fault = time.perf_counter(), (primitive, arguments.at, arguments.everywhere)
        result = supervised("gpu", *fault, compile=primitive in compiled)
        error = np.abs(result["weights"] - expected).max()
        failures += error > 1e-5 or {row.split(":")[0] for row in result["rows"]} != {"crash"}
        figures = f"{result['workers']:2} workers {time.perf_counter() - began:5.1f} s"
        print(
            f"{primitive:<20} {figures}  error {error:.0e}  {'; '.join(result['rows'])}", flush=True
        )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
