"""The child process of `workbench doctor`: everything that touches a device, and so may crash."""

import functools
import json
import logging
import sys
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

from workbench.doctor import probes
from workbench.doctor.supervisor import MARK, MLX, STAND_IN, TRAINING
from workbench.engine.backend import assumptions
from workbench.engine.devices.device import Device, gpu_problem, logger
from workbench.engine.devices.simulated import SimulatedGPU
from workbench.engine.parity import check
from workbench.engine.trainer import Trainer

# A device's name, what is tried on it, and a function that gives the outcome and a message.
Job = tuple[str, str, Callable[[], tuple[str, str]]]

_STEPS = 40


class _Model(nn.Module):
    """Has a norm of a kind that only the CPU computes, so that a GPU's fallback is tried too."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.output = nn.Linear(4, 16), nn.Linear(16, 1)

    def __call__(self, x: mx.array) -> mx.array:
        return self.output(mx.tanh(self.hidden(x / mx.linalg.norm(x, 2) * 8)))


def train(device: Device) -> tuple[str, str]:
    x = np.random.default_rng(0).standard_normal((64, 4), np.float32)
    y = x[:, :1] - x[:, 1:2]
    mx.random.seed(0)
    gpu = device if device.name == "gpu" else None
    trainer = Trainer(_Model(), optim.SGD(0.1), "mse", device=device.name, gpu=gpu, runs_dir=None)
    first, *_, last = trainer.fit(x, y, steps=_STEPS, batch_size=64, verbose=False).steps["loss"]
    message = f"In {_STEPS} steps the loss went from {first:.3g} to {last:.3g}."
    if gpu:
        result = check(trainer)
        message += f" Ops that fell back: {', '.join(r.op for r in trainer.fallbacks) or 'none'}."
        message += f" {result.verdict}"
        if result.ok is False:
            return "wrong", message
    return "works" if last < first / 10 else "wrong", message


def self_test(assumption: assumptions.Assumption) -> tuple[str, str]:
    problem = assumption.problem()
    return "failed" if problem else "works", problem


def jobs(gpu: Device | None) -> list[Job]:
    real = {"cpu": Device("cpu")} | ({"gpu": gpu} if gpu else {})
    training: list[Job] = [(n, TRAINING, functools.partial(train, d)) for n, d in real.items()]
    tests: list[Job] = [(MLX, a.claim, functools.partial(self_test, a)) for a in assumptions.ALL]
    return (
        training
        + tests
        + [
            (name, probe, functools.partial(probes.outcome, make_call, device))
            for probe, make_call in probes.table().items()
            for name, device in (real | {STAND_IN: SimulatedGPU()}).items()
        ]
    )


def serve(todo: list[Job]) -> None:
    """Run the jobs, starting at the index in `sys.argv`. Print each before and after it runs."""

    def say(*words: str) -> None:
        print(f"\n{MARK}{json.dumps(words)}", flush=True)

    logger.setLevel(logging.ERROR)
    for device, probe, job in todo[int(sys.argv[1]) :]:
        say(device, probe)
        try:
            say(device, probe, *job())
        except Exception as error:
            say(device, probe, "failed", f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    serve(jobs(None if gpu_problem() else Device("gpu")))
