"""What the live dashboard costs a run: in the kernel's process, and with the browser drawing it.

    python -m benchmarks.dashboard [--models mlp digits] [--rounds 7] [--seconds 6]

Three kinds of run take turns in one kernel of a real JupyterLab, in an order that rotates:

    none    No dashboard.
    kernel  The kernel builds and sends every update, and the page has no view to draw them in.
    drawn   Chromium also draws them, on the same cores.

A run is timed from its fifth step, so it counts every update but not the first drawing. A ratio is
against the same round's run with no dashboard. "In updates" is the share of the run that the
training thread spent building and sending updates, which a busy machine hardly disturbs.
"""

import argparse
import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from unittest import mock

import mlx.optimizers as optim
import numpy as np
from IPython.display import display
from IPython.utils.capture import capture_output

import workbench as wb
from benchmarks.models import WORKLOADS
from tests.browser.lab import Lab, Notebook, chromium
from workbench.records.run import record_of
from workbench.widgets.live import RunPanel

KINDS = ("none", "kernel", "drawn")
MODELS = ("mlp", "digits", "keywords", "transformer")
SKIPPED_STEPS = 5
BATCHES = 50
TARGET = 1.02


class Timer:
    """The half that runs in the kernel: one model, and the figures of its latest run."""

    def __init__(self, model: str, seconds: float) -> None:
        workload = WORKLOADS[model]
        batches = [workload.batch(np.random.default_rng(seed)) for seed in range(BATCHES)]
        self.data = tuple(map(np.concatenate, zip(*batches, strict=True)))
        self.batch_size = len(batches[0][0])
        # At a usual rate, random labels kill units, and the step's time drifts from run to run.
        optimizer = optim.Adam(1e-7)
        self.trainer = wb.Trainer(
            workload.build(), optimizer, "cross_entropy", metrics=["accuracy"]
        )
        self.steps = 10
        for _ in range(3):  # A trainer's first steps are its slowest.
            trial = self.trainer.fit(
                *self.data, steps=self.steps, batch_size=self.batch_size, verbose=False
            )
            self.steps = SKIPPED_STEPS + max(round(1000 * seconds / trial.step_ms), 1)
        self.figures: list[float] = []

    async def train(self, kind: str) -> None:
        """Leaves the seconds of a step in `figures`: by the clock, of CPU, and in updates."""
        run = self.trainer.start(*self.data, steps=self.steps, batch_size=self.batch_size)
        record, marks = record_of(run), {}

        def mark() -> None:
            if record.step in (SKIPPED_STEPS, self.steps):
                now = time.perf_counter(), time.process_time(), sum(updates)
                marks.setdefault(record.step, np.array(now))

        with timed_updates() as updates:
            record.changed.connect(mark)
            if kind != "none":
                with capture_output() if kind == "kernel" else contextlib.nullcontext():
                    display(run)
            await run
        if bool(updates) != (kind != "none"):
            raise RuntimeError(f"A run of the kind {kind!r} sent {len(updates)} updates.")
        spent = marks[self.steps] - marks[SKIPPED_STEPS]
        self.figures = (spent / (self.steps - SKIPPED_STEPS)).tolist()


@contextlib.contextmanager
def timed_updates() -> Iterator[list[float]]:
    """Collects the CPU time of each update of the panels that are made inside it."""
    seconds, update = [], RunPanel._update

    def timed(panel: RunPanel) -> None:
        start = time.thread_time()
        update(panel)
        seconds.append(time.thread_time() - start)

    with mock.patch.object(RunPanel, "_update", timed):
        yield seconds


def time_run(notebook: Notebook, kind: str) -> list[float]:
    notebook.clear()
    notebook.execute("timer.figures = []")
    output = notebook.run(f"await timer.train({kind!r})")
    # Waiting in the kernel keeps Playwright from searching the page on the cores being timed.
    if not (figures := notebook.value("timer.figures")):
        raise SystemExit(f"The run did not finish:\n{output.inner_text()}")
    if bool(output.locator(".js-plotly-plot").count()) != (kind == "drawn"):
        raise SystemExit("The dashboard was not shown as asked, so there is nothing to compare.")
    return figures


def time_rounds(notebook: Notebook, rounds: int) -> dict[str, np.ndarray]:
    """For each kind, a row of figures for each round."""
    rows: dict[str, list[list[float]]] = {kind: [] for kind in KINDS}
    for index in range(rounds):
        for kind in np.roll(KINDS, index).tolist():
            rows[kind].append(time_run(notebook, kind))
    return {kind: np.array(figures) for kind, figures in rows.items()}


def ratio_text(ratios: np.ndarray) -> str:
    low, median, high = np.percentile(ratios, [25, 50, 75])
    return f"{median:.3f} ({low:.3f} to {high:.3f})"


def report(model: str, figures: dict[str, np.ndarray]) -> None:
    plain_clock, plain_cpu, _ = figures["none"].T
    print(f"\n{WORKLOADS[model].title}: {1000 * np.median(plain_clock):.2f} ms with no dashboard")
    print(f"{'':8}{'Step time':26}{'CPU time of the kernel':26}In updates")
    for kind in KINDS[1:]:
        clock, cpu, updates = figures[kind].T
        ratios = f"{ratio_text(clock / plain_clock):26}{ratio_text(cpu / plain_cpu):26}"
        print(f"{kind:8}{ratios}{np.median(updates / clock):.2%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS[:2])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=6, help="about how long each run lasts")
    options = parser.parse_args()
    if options.rounds < 1 or not 0 < options.seconds <= 3600:
        parser.error("give at least one round, and runs of more than 0 and at most 3600 seconds")
    threads = {"OPENBLAS_NUM_THREADS": os.environ.get("OPENBLAS_NUM_THREADS", str(os.cpu_count()))}
    print(f"Medians of ratios, with their quartiles. The target for 'kernel' is {TARGET}.")
    with (
        tempfile.TemporaryDirectory() as folder,
        Lab(folder, threads) as lab,
        chromium() as browser,
    ):
        notebook = lab.open(browser, "timing.ipynb")
        notebook.execute("from benchmarks.dashboard import Timer")
        for model in options.models:
            notebook.execute(f"timer = Timer({model!r}, {options.seconds})")
            time_run(notebook, "drawn")  # The first one loads plotly.
            report(model, time_rounds(notebook, options.rounds))


if __name__ == "__main__":
    main()
