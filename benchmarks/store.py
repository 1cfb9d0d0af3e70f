"""What storing a run costs: opening a long one, recording a step, and checkpointing often.

Run `python benchmarks/store.py`. It exits with 1 if a target is missed.
"""

import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from unittest.mock import patch

import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np

import workbench as wb
from workbench.engine.checkpoints.schedule import Checkpointer
from workbench.records.plan import Hardware
from workbench.records.record import RunRecord
from workbench.records.store import RunWriter

NAMES = ("loss", "accuracy", "grad_norm", "learning_rate")
VALUES_PER_STEP = len(NAMES) + 2  # With the clock's seconds and samples.
STEPS_PER_FLUSH = 250  # Half a second of 2 ms steps.
EPOCHS = 5000


def write_run(runs_dir: Path, steps: int) -> Path:
    record = RunRecord("long", Hardware("cpu"), {})
    writer = RunWriter(record, runs_dir)
    random = np.random.default_rng(0)
    for start in range(0, steps, STEPS_PER_FLUSH):
        clock = 0.002 * (start + np.arange(STEPS_PER_FLUSH) + random.random(STEPS_PER_FLUSH))
        record.clock.extend({"seconds": clock, "samples": [128] * len(clock)}, len(clock))
        values = {name: random.random(len(clock), np.float32).tolist() for name in NAMES}
        record.values.extend(values, len(clock))
        writer.flush()
    writer.close()
    return record.path


def opening(path: Path) -> tuple[float, int]:
    """The best of three times in seconds, and the peak memory in bytes."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        wb.load_run(path)
        times.append(time.perf_counter() - began)
    tracemalloc.start()
    wb.load_run(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(times), peak


def recording_microseconds(runs_dir: Path | None, steps: int = 300_000) -> float:
    record = RunRecord("quick", Hardware("cpu"), {})
    writer = runs_dir and RunWriter(record, runs_dir)
    values = dict.fromkeys(NAMES, float(np.float32(0.1)))
    began = time.perf_counter()
    for step in range(steps):
        record.add_step(values, step / 700, 128)
    if writer:
        writer.close()
    return (time.perf_counter() - began) / steps * 1e6


def checkpoint_share(runs_dir: Path) -> tuple[float, float]:
    """The share of a run of one-step epochs that goes to checkpoints, and the run's seconds."""
    x = np.random.default_rng(0).normal(size=(160, 16))
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
    trainer = wb.Trainer(model, optim.Adam(1e-3), "mse", runs_dir=runs_dir, seed=0)
    trainer.fit(x, x.sum(1), batch_size=128, validation_split=0.2, verbose=False)
    spent = []

    def timed(method):
        def call(*arguments, **named):
            began = time.perf_counter()
            method(*arguments, **named)
            spent.append(time.perf_counter() - began)

        return call

    timers = {name: timed(getattr(Checkpointer, name)) for name in ("checkpoint", "_prepare")}
    with patch.multiple(Checkpointer, **timers):
        began = time.perf_counter()
        trainer.fit(x, x.sum(1), epochs=EPOCHS, batch_size=128, validation_split=0.2, verbose=False)
        seconds = time.perf_counter() - began
    return sum(spent) / seconds, seconds


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (short, short_peak), (long, long_peak) = (
            opening(write_run(folder, steps)) for steps in (100_000, 1_000_000)
        )
        storing = recording_microseconds(folder) - recording_microseconds(None)
        share, seconds = checkpoint_share(folder)
    rows = [
        ("Opening a million steps, s", long, 2),
        ("  against 100,000 steps, times", long / short, 13),
        ("Its peak memory, bytes a value", long_peak / 1e6 / VALUES_PER_STEP, 16),
        ("  against 100,000 steps, times", long_peak / short_peak, 13),
        ("Storing a step, microseconds", storing, 10),
        (f"Checkpoints in {EPOCHS} epochs ({seconds:.1f} s), %", 100 * share, 5),
    ]
    for title, value, target in rows:
        print(f"{title:42}{value:7.2f}   at most {target:<3}{'' if value <= target else 'MISSED'}")
    return int(any(value > target for _, value, target in rows))


if __name__ == "__main__":
    sys.exit(main())
