"""What `wb.check` costs, in training steps of the same trainer.

Run `python -m benchmarks.check [WORKLOAD ...]`. Without a GPU the check uses the stand-in.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np

import workbench as wb
from benchmarks.models import WORKLOADS, Workload

ROUNDS = 3


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def step_seconds(trainer: wb.Trainer, batch: tuple[np.ndarray, ...], steps: int) -> float:
    """The median time from one step's end to the next, which leaves out the run's start."""
    ends: list[float] = []

    def note(event: object) -> None:
        if isinstance(event, wb.StepFinished):
            ends.append(time.perf_counter())

    trainer.fit([batch] * (steps + 1), callbacks=[note], verbose=False)
    return float(np.median(np.diff(ends)))


def check_cost(workload: Workload) -> str:
    mx.random.seed(0)
    batch = workload.batch(np.random.default_rng(0))
    trainer = wb.Trainer(
        workload.build(),
        optim.Adam(workload.learning_rate),
        objective=workload.objective,
        gpu=None if wb.has_gpu() else wb.SimulatedGPU(),
        runs_dir=None,
    )
    step_seconds(trainer, batch, 1)
    result = wb.check(trainer)  # also compiles the kernels
    pairs = [
        (step_seconds(trainer, batch, 3), seconds(lambda: wb.check(trainer))) for _ in range(ROUNDS)
    ]
    step, check = (statistics.median(column) for column in zip(*pairs, strict=True))
    ratio = statistics.median(check / step for step, check in pairs)
    return f"{workload.title:<14}{step * 1e3:>10.1f}{check:>10.2f}{ratio:>8.1f}  {result.ok}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["mlp", "digits", "transformer"])
    names = parser.parse_args().workloads
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"no workload is named {unknown.pop()!r}; choose from {', '.join(WORKLOADS)}")
    print("gpu:", wb.devices()[1].description if wb.has_gpu() else "the stand-in, a CPU stream")
    print(f"{'':<14}{'step, ms':>10}{'check, s':>10}{'steps':>8}  ok")
    for name in names:
        print(check_cost(WORKLOADS[name]), flush=True)


if __name__ == "__main__":
    main()
