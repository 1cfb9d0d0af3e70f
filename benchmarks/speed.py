"""Step time and peak memory of the same training in the workbench, plain MLX and PyTorch.

    python -m benchmarks.speed [--models digits heat] [--systems workbench torch] [--seconds 4]

Each system has its own process. They take turns on the same cores, so that a busy moment falls
on all of them, and must first agree on the losses of three steps without dropout.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

import workbench as wb
from benchmarks.models import WORKLOADS

SYSTEMS = {
    "workbench": "Workbench",
    "workbench-tuned": 'Workbench, `cpu_kernels="tuned"`',
    "workbench-stock": 'Workbench, `cpu_kernels="stock"`',
    "other": "Workbench, the other checkout",
    "mlx": "MLX loop",
    "mlx-installed": "MLX loop, BLAS as installed",
    "torch": "PyTorch",
}
TURN_SECONDS = 0.4
# BLAS and OpenMP threads spin for a while after their last job, on the next system's cores.
SETTLE_SECONDS = 0.1
WARM_UP_STEPS, FEWEST_TURNS, SLOW_STEP_SECONDS = 5, 3, 10
LOSS_TOLERANCE = 2e-3
# The most that a system's figure should be over a peer's: for the MLP, and for the other models.
TARGETS = {
    ("workbench", "torch", "estimate"): (1.15, 1.5),
    ("workbench", "torch", "megabytes"): (1.5, 1.5),
    ("workbench", "other", "estimate"): (1.03, 1.03),
    ("workbench-stock", "mlx", "estimate"): (1.05, 1.05),
}


class Worker:
    """A process that trains on request, and what was measured on it."""

    def __init__(self, model: str, system: str, device: str, folder: str, checkout: Path):
        self.system, self.step_seconds, self.cpu_seconds = system, [], []
        self.spent = self.megabytes = 0.0
        job = [
            model,
            system.replace("other", "workbench"),
            device,
            str(WORKLOADS[model].learning_rate),
            folder,
        ]
        self.process = subprocess.Popen(
            [sys.executable, "-W", "ignore", "-m", "benchmarks.speed_worker", *job],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=checkout,
            env=os.environ | {"WORKBENCH_BLAS": "stock" if system == "mlx-installed" else "tuned"},
        )

    def answer(self) -> Any:
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"{SYSTEMS[self.system]} stopped with status {self.process.wait()}.")
        return json.loads(line)

    def run(self, steps: int) -> list[float]:
        """The seconds that `steps` took by the clock, and summed over the process's threads."""
        time.sleep(SETTLE_SECONDS)
        print(steps, file=self.process.stdin, flush=True)
        return self.answer()

    def warm_up(self) -> None:
        """Leave out the steps that compile, and those in which the trainer always traces again."""
        for _ in range(WARM_UP_STEPS):
            self.estimate, cpu = self.run(1)
            # Beside such a step, compiling is nothing, and another step is a long wait.
            if self.system == "mlx-installed" and self.estimate > 3 * SLOW_STEP_SECONDS:
                break
        if self.estimate > SLOW_STEP_SECONDS:
            self.step_seconds, self.cpu_seconds, self.spent = [self.estimate], [cpu], float("inf")

    def wants_turn(self, seconds: float) -> bool:
        too_few = len(self.step_seconds) < FEWEST_TURNS and self.estimate <= SLOW_STEP_SECONDS
        return self.spent < seconds or too_few

    def take_turn(self) -> None:
        steps = max(1, round(TURN_SECONDS / self.estimate))
        seconds, cpu = self.run(steps)
        self.spent += seconds
        self.step_seconds.append(seconds / steps)
        self.cpu_seconds.append(cpu / steps)
        self.estimate = float(np.median(self.step_seconds))

    def finish(self) -> None:
        self.process.stdin.close()
        self.megabytes = self.answer()


def measure(
    model: str, systems: list[str], device: str, seconds: float, other: Path | None
) -> dict[str, Worker]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        mx.random.seed(0)
        weights = tree_flatten(WORKLOADS[model].build().parameters())
        np.savez(f"{folder}/weights.npz", **{name: np.array(value) for name, value in weights})
        np.savez(f"{folder}/batch.npz", *WORKLOADS[model].batch(np.random.default_rng(0)))
        workers, losses = {}, {}
        for system in systems:
            checkout = other if system == "other" else Path(__file__).parent.parent
            worker = workers[system] = Worker(model, system, device, folder, checkout)
            stack.enter_context(worker.process)
            losses[system] = worker.answer()
            if not np.allclose(losses[system], losses[systems[0]], rtol=LOSS_TOLERANCE):
                sys.exit(f"The systems disagree on the losses of {model}: {losses}")
            worker.warm_up()
        order = random.Random(0)
        while waiting := [worker for worker in workers.values() if worker.wants_turn(seconds)]:
            # A turn is slower after some systems than after others, so none has a fixed place.
            order.shuffle(waiting)
            for worker in waiting:
                worker.take_turn()
        for worker in workers.values():
            worker.finish()
        return workers


def rows(model: str, workers: dict[str, Worker]) -> list[str]:
    def ratio(worker: Worker, peer: str, figure: str) -> str:
        if peer not in workers:
            return ""
        return f"{getattr(worker, figure) / getattr(workers[peer], figure):.2f}"

    lines = []
    for worker in workers.values():
        low, median, high = np.percentile(worker.step_seconds, [25, 50, 75]) * 1e3
        form = ".2f" if median < 20 else ",.0f"
        cells = [
            WORKLOADS[model].title if not lines else "",
            SYSTEMS[worker.system],
            f"{median:{form}}",
            f"{low:{form}} to {high:{form}}" if len(worker.step_seconds) > 1 else "one step",
            ratio(worker, "mlx", "estimate"),
            ratio(worker, "torch", "estimate"),
            ratio(worker, "other", "estimate"),
            f"{np.median(worker.cpu_seconds) * 1e3:{form}}",
            f"{worker.megabytes:,.0f}",
            ratio(worker, "torch", "megabytes"),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def misses(model: str, workers: dict[str, Worker]) -> Iterator[str]:
    for (system, peer, figure), limits in TARGETS.items():
        if system in workers and peer in workers:
            ratio = getattr(workers[system], figure) / getattr(workers[peer], figure)
            if ratio > (limit := limits[model != "mlp"]):
                what = "step" if figure == "estimate" else "memory"
                yield f"{model}: the {what} of {system} is {ratio:.2f} of {peer}'s, over {limit}."


def default_systems(device: str) -> list[str]:
    """Those that differ from one another on this machine and device."""
    systems = ["workbench", "mlx"]
    if device == "cpu" and sys.platform == "linux":
        systems = ["workbench", "workbench-stock", "mlx", "mlx-installed"]
    elif device == "cpu":
        systems = ["workbench-tuned", "workbench-stock", "mlx"]
    return systems + (["torch"] if importlib.util.find_spec("torch") else [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--systems", nargs="+", choices=sorted(SYSTEMS.keys() - {"other"}))
    parser.add_argument("--devices", nargs="+", choices=["cpu", "gpu"])
    parser.add_argument("--seconds", type=float, default=4, help="of timing, a system and model")
    parser.add_argument("--other", type=Path, help="another checkout, to time beside this one")
    options = parser.parse_args()
    if "gpu" in (options.devices or []) and not wb.has_gpu():
        parser.error("this machine has no GPU that MLX can use")
    print(f"{platform.platform()}, {os.cpu_count()} cores, MLX {mx.__version__}, ", end="")
    has_torch = importlib.util.find_spec("torch")
    print(f"PyTorch {importlib.metadata.version('torch')}" if has_torch else "no PyTorch installed")
    if (load := os.getloadavg()[0]) > 1:
        print(f"The load average is {load:.1f}. Other work on these cores will distort the times.")
    for device in options.devices or (["cpu", "gpu"] if wb.has_gpu() else ["cpu"]):
        print(
            f"\n| Model ({device.upper()}) | System | Step, ms | Quartiles | / MLX loop | / PyTorch"
            " | / Other | CPU time, ms | Peak memory, MB | / PyTorch |\n|---|---|" + "--:|" * 8
        )
        systems = list(dict.fromkeys(options.systems or default_systems(device)))
        systems += ["other"] if options.other else []
        missed = []
        for model in options.models:
            workers = measure(model, systems, device, options.seconds, options.other)
            print("\n".join(rows(model, workers)), flush=True)
            missed += misses(model, workers)
        print("", *missed or ["No target is missed."], sep="\n")


if __name__ == "__main__":
    main()
