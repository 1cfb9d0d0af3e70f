"""One system training one model, in its own process, a few steps whenever `speed.py` asks.

Every system pulls its batches from the same generator, which holds the clock. So a step's time
covers everything between two batches: conversion, the update, logging and storage.
"""

import itertools
import json
import resource
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Batch = tuple[np.ndarray, ...]
CHECK_STEPS, CHECK_SAMPLES = 3, 4


@dataclass(frozen=True)
class Job:
    """What to train. `folder` holds the weights and the batch that every system starts from."""

    model: str
    system: str
    device: str
    learning_rate: float
    folder: Path

    def load(self, name: str) -> dict[str, np.ndarray]:
        return dict(np.load(self.folder / f"{name}.npz"))


class TurnClock:
    """A clock that stands still during the other systems' turns.

    The trainer spends a share of the clock's time on tracing the step again. By the real clock it
    would spend the share of every system's turn in its own.
    """

    def __init__(self) -> None:
        self._idle, self._stopped = 0.0, time.perf_counter()

    def start(self) -> None:
        self._idle += time.perf_counter() - self._stopped

    def stop(self) -> None:
        self._stopped = time.perf_counter()

    def __call__(self) -> float:
        return time.perf_counter() - self._idle


turn_clock = TurnClock()


def train_torch(job: Job, batches: Iterable[Batch], dropout: bool) -> list[float]:
    import torch

    from benchmarks import torch_models

    device = "cpu" if job.device == "cpu" else "mps" if sys.platform == "darwin" else "cuda"
    model = torch_models.build(job.model, job.load("weights"), dropout).to(device)
    objective = torch_models.MODELS[job.model][1]
    optimizer = torch.optim.Adam(model.parameters(), job.learning_rate)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = objective(model, *(torch.from_numpy(array).to(device) for array in batch))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train_mlx(job: Job, batches: Iterable[Batch], dropout: bool) -> list[float]:
    import mlx.core as mx
    import mlx.nn as nn
    import mlx.optimizers as optim

    import workbench as wb  # Importing it sets the BLAS, as WORKBENCH_BLAS says.
    from benchmarks.models import WORKLOADS
    from workbench.engine.execution import compiler

    compiler.perf_counter = turn_clock
    mx.set_default_device(getattr(mx, job.device))
    workload = WORKLOADS[job.model]
    model = workload.build(dropout)
    model.load_weights(str(job.folder / "weights.npz"))
    optimizer = optim.Adam(job.learning_rate, bias_correction=True)
    if job.system.startswith("workbench"):
        trainer = wb.Trainer(
            model,
            optimizer,
            objective=workload.objective,
            device=job.device,
            cpu_kernels=job.system.partition("-")[2] or "auto",
            runs_dir=job.folder / job.system,
        )
        return trainer.fit(batches, verbose=False).steps["loss"].tolist()

    optimizer.init(model.trainable_parameters())
    state = [model.state, optimizer.state, mx.random.state]

    def step(*batch: mx.array) -> mx.array:
        loss, gradients = nn.value_and_grad(model, workload.objective)(model, *batch)
        optimizer.update(model, gradients)
        return loss

    compiled, losses = mx.compile(step, inputs=state, outputs=state), []
    for batch in batches:
        loss = compiled(*map(mx.array, batch))
        mx.eval(loss, state)
        losses.append(loss.item())
    return losses


def on_request(batch: Batch, finish: Callable[[], None]) -> Iterator[Batch]:
    """For each count on standard input, yield that many batches and report the time taken."""
    for line in sys.stdin:
        start, work = time.perf_counter(), time.process_time()
        turn_clock.start()
        yield from itertools.repeat(batch, int(line))
        finish()
        turn_clock.stop()
        report([time.perf_counter() - start, time.process_time() - work])


def wait_for_mlx() -> None:
    import mlx.core as mx

    mx.synchronize()


def peak_megabytes() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, getrusage would count the parent's peak too.
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def report(value: object) -> None:
    print(json.dumps(value), flush=True)


def main(model: str, system: str, device: str, learning_rate: str, folder: str) -> None:
    job = Job(model, system, device, float(learning_rate), Path(folder))
    train, finish = (train_torch, lambda: None) if system == "torch" else (train_mlx, wait_for_mlx)
    batch = tuple(job.load("batch").values())
    # The heat network's batch has a fixed layout. The others are cut, to spare the slowest system.
    few = batch if model == "heat" else tuple(array[:CHECK_SAMPLES] for array in batch)
    report(train(job, itertools.repeat(few, CHECK_STEPS), dropout=False))
    train(job, on_request(batch, finish), dropout=True)
    report(peak_megabytes())


if __name__ == "__main__":
    main(*sys.argv[1:])
