"""What the live dashboard costs the digit CNN, in real JupyterLab and Chromium on the same cores.

    python -m benchmarks.dashboard [--rounds 5] [--steps 50]

Runs with and without the dashboard take turns in one kernel. A run's time is from the end of its
fifth step to the end of its last, so it counts every update but not the first drawing.
"""

import argparse
import os
import tempfile

import numpy as np

from tests.browser.lab import Lab, chromium

SKIPPED_STEPS = 5
TARGET = 1.05
SET_UP = """
import mlx.optimizers as optim, numpy as np, workbench as wb
from benchmarks.models import WORKLOADS
digits = WORKLOADS["digits"]
batches = [digits.batch(np.random.default_rng(seed)) for seed in range({steps})]
x, y = map(np.concatenate, zip(*batches))
trainer = wb.Trainer(digits.build(), optim.Adam(1e-3), "cross_entropy", metrics=["accuracy"])
trainer.fit(x, y, steps=2, batch_size=128, verbose=False)
"""
TRAIN = """
run = trainer.start(x, y, batch_size=128)
if {shown}:
    display(run)
await run
print("Timed", *run._record.clock.column("seconds")[[{skipped} - 1, -1]])
"""


def step_ms(notebook, steps: int, shown: bool) -> float:
    notebook.clear()
    output = notebook.run(TRAIN.format(shown=shown, skipped=SKIPPED_STEPS))
    # Waiting in the kernel keeps Playwright from searching the page on the cores being timed.
    notebook.execute("")
    first, last = map(float, output.get_by_text("Timed").inner_text().split()[1:])
    if bool(output.locator(".js-plotly-plot").count()) != shown:
        raise SystemExit("The dashboard was not shown as asked, so there is nothing to compare.")
    return 1000 * (last - first) / (steps - SKIPPED_STEPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    if options.steps <= SKIPPED_STEPS or options.rounds < 1:
        parser.error(f"give at least one round of more than {SKIPPED_STEPS} steps")
    threads = {"OPENBLAS_NUM_THREADS": os.environ.get("OPENBLAS_NUM_THREADS", str(os.cpu_count()))}
    with (
        tempfile.TemporaryDirectory() as folder,
        Lab(folder, threads) as lab,
        chromium() as browser,
    ):
        notebook = lab.open(browser, "timing.ipynb")
        notebook.execute(SET_UP.format(steps=options.steps))
        times = np.array(
            [
                [step_ms(notebook, options.steps, shown) for shown in (False, True)]
                for _ in range(options.rounds)
            ]
        )
    without, shown = np.median(times, axis=0)
    low, ratio, high = np.percentile(times[:, 1] / times[:, 0], [25, 50, 75])
    print(f"Digit CNN step: {without:.0f} ms alone, {shown:.0f} ms with the dashboard")
    print(f"Ratio {ratio:.2f} (quartiles {low:.2f} to {high:.2f}); the target is {TARGET}")


if __name__ == "__main__":
    main()
