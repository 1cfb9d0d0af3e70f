"""What a long run and a known fallback cost: memory over 10,000 steps, and time against a rule.

Run `python -m benchmarks.loop`. It exits with 1 if a target is missed.
"""

import logging
import resource
import statistics
import sys
import tempfile

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

import workbench as wb

STEPS, SETTLED = 10_000, 1_000
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4096, 256)).astype(np.float32)
Y = RANDOM.integers(10, size=len(X))


def small_trainer(**options) -> wb.Trainer:
    mx.random.seed(0)
    model = nn.Sequential(nn.Linear(256, 128), nn.Tanh(), nn.Dropout(0.1), nn.Linear(128, 10))
    return wb.Trainer(model, optim.Adam(1e-3), "cross_entropy", seed=0, **options)


def memory_growth() -> tuple[float, float]:
    """MLX's memory and the process's peak at the last step, over the same once the run settled."""
    seen = {}

    def look(event):
        if getattr(event, "step", 0) in (SETTLED, STEPS):
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            seen[event.step] = np.array([mx.get_active_memory(), peak])

    with tempfile.TemporaryDirectory() as folder:
        small_trainer(runs_dir=folder).fit(X, Y, steps=STEPS, callbacks=[look], verbose=False)
    return tuple(seen[STEPS] / seen[SETTLED])


def fallback_over_rule(moment: str) -> float:
    """The step time after `tanh` was refused, over that with a rule for it, taking turns."""
    refused = small_trainer(gpu=wb.SimulatedGPU(refuse={"tanh": moment}), runs_dir=None)
    ruled = small_trainer(gpu=wb.SimulatedGPU(), runs_dir=None)
    ruled.place("*", "cpu", op="tanh")

    def step_ms(trainer):
        return trainer.fit(X, Y, steps=100, batch_size=128, verbose=False).step_ms

    ratio = statistics.median(step_ms(refused) / step_ms(ruled) for _ in range(21))
    if [row.op for row in refused.fallbacks] != ["tanh"]:
        raise SystemExit("The op did not fall back, so there is nothing to compare.")
    return ratio


def main() -> int:
    logging.getLogger("workbench").setLevel(logging.ERROR)
    mlx, process = memory_growth()
    ratios = {
        f"MLX's memory at step {STEPS:,} over step {SETTLED:,}": mlx,
        "The process's peak memory, likewise": process,
        "Step after a refusal at build time, over a manual rule": fallback_over_rule("build"),
        "Step after a refusal at evaluation, over a manual rule": fallback_over_rule("eval"),
    }
    print("| Ratio | Measured | Target |\n|---|---|---|")
    for name, ratio in ratios.items():
        print(f"| {name} | {ratio:.2f} | 1.05 |")
    return int(max(ratios.values()) > 1.05)


if __name__ == "__main__":
    sys.exit(main())
