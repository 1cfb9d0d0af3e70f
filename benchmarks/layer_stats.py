"""What the layers' figures cost: a run's time with the default sampling, and a deep model's record.

Run `python -m benchmarks.layer_stats`. It exits with 1 if a target is missed.
"""

import argparse
import logging
import statistics
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

import workbench as wb
from benchmarks.models import WORKLOADS

TARGET = 0.02


def step_seconds(name: str, every: int | None, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The time of each step of a stored run, and whether it was sampled."""
    workload = WORKLOADS[name]
    mx.random.seed(0)
    batch = workload.batch(np.random.default_rng(0))
    with tempfile.TemporaryDirectory() as folder:
        optimizer, options = optim.Adam(workload.learning_rate), {"runs_dir": folder}
        trainer = wb.Trainer(
            workload.build(), optimizer, objective=workload.objective, stats_every=every, **options
        )
        run = trainer.fit([batch] * steps, verbose=False)
    sampled = np.isin(np.arange(1, steps + 1), [row.step for row in run.layer_stats])
    return run._record.timed_steps()[0], sampled


def row_for(name: str, seconds: float) -> tuple[str, float]:
    """Whole runs differ by over 2% by chance, so each sample is held against its neighbours."""
    usual = float(np.median(step_seconds(name, 0, 12)[0]))
    times, sampled = step_seconds(name, None, max(int(seconds / usual), 64))
    extras = {}
    for index in np.flatnonzero(sampled)[4:]:  # The first four are traced as well.
        near = slice(max(index - 10, 5), index + 10)
        # The step before a sample also hands its turn over later, so both are counted.
        pair = times[index - 1 : index + 1] if not sampled[index - 1] else times[index : index + 1]
        extras[index] = pair.sum() - len(pair) * np.median(times[near][~sampled[near]])
    cost = statistics.median(extras.values())
    share = (sum(extras.values()) + 4 * cost) / times.sum()
    cells = [f"{len(times):,}", sampled.sum(), f"{cost / np.median(times):.1f}", f"{share:.1%}"]
    return f"| {WORKLOADS[name].title} | {' | '.join(map(str, cells))} |", share


def deep_record(steps: int) -> str:
    model = nn.Sequential(*(nn.Linear(4, 4) if n % 2 else nn.LayerNorm(4) for n in range(999)))
    x = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        trainer = wb.Trainer(model, optim.SGD(1e-6), "mse", stats_every=1, runs_dir=folder)
        run = trainer.fit([(x, x)] * steps, verbose=False)
        size, began = Path(run.path, "layers.jsonl").stat().st_size, perf_counter()
        rows = len(wb.load_run(run.path).layer_stats)
        took = perf_counter() - began
    return (
        f"1,000 layers sampled at each of {steps} steps keep {rows:,} rows in {size / 1e6:.1f} MB, "
        f"which open in {took:.1f} s."
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=["mlp", "digits", "heat", "transformer"])
    parser.add_argument("--seconds", type=float, default=200, help="the length of each run")
    arguments = parser.parse_args()
    logging.getLogger("workbench").setLevel(logging.ERROR)
    print(
        "| Model | Steps | Samples | A sample, in steps | Share of the run |\n|---|--:|--:|--:|--:|"
    )
    shares = []
    for name in arguments.models:
        row, share = row_for(name, arguments.seconds)
        shares.append(share)
        print(row, flush=True)
    print(f"\n{deep_record(110)}")
    return int(max(shares, default=0) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
