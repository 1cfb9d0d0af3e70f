"""What comparing many runs costs: reading them, what is sent to the browser, and drawing it.

Run `python -m benchmarks.compare`. It needs Chromium.
"""

import json
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np

import workbench as wb
from tests.browser.lab import chromium
from tests.widgets.records import add_steps, make_record
from workbench.records.store import RunWriter
from workbench.widgets.comparison import comparison_panel

SWEEPS = ((1000, 1000), (100, 100_000))  # Runs, and steps in each.
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def write_sweep(folder: Path, runs: int, steps: int) -> None:
    random = np.random.default_rng(0)
    for number in range(runs):
        config = {
            "rate": 10 ** random.uniform(-5, -1),
            "width": int(2 ** random.integers(4, 10)),
            "dropout": random.uniform(0, 0.5),
            "activation": str(random.choice(["relu", "gelu", "tanh"])),
        }
        record = make_record(f"{'a-long-name-' * 10}{number}", epochs=0, config=config)
        floor = 0.1 + 0.05 * (np.log10(config["rate"]) + 3) ** 2 + 1 / config["width"]
        for epoch in range(1, 11):
            loss = (floor + 1 / epoch + 0.1 * random.random(steps // 10)).astype(np.float32)
            values = {"loss": loss, "accuracy": 1 / (1 + loss), "grad_norm": 3 * loss}
            add_steps(record, **values, learning_rate=np.full(len(loss), np.float32(1e-3)))
            record.add_epoch({"loss": float(loss.mean()), "val_loss": float(loss[-1])})
        RunWriter(record, folder).close()


def timed(what: str, work: Callable[[], object]) -> None:
    began = time.perf_counter()
    work()
    print(f"  {what}: {time.perf_counter() - began:.2f} s")


def draw(path: Path) -> None:
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1200, "height": 1600})
        last_plot = page.locator(".wb-sweep .js-plotly-plot").nth(3)
        timed("opening the page", lambda: (page.goto(path.as_uri()), last_plot.wait_for()))
        for what, action in {
            "sorting": "document.querySelector('th:nth-child(5) button').click()",
            "picking a run": "document.querySelectorAll('.wb-pick')[50].click()",
            "filtering": "Object.assign(document.querySelector('.wb-filter'), { value: 'relu' })"
            ".dispatchEvent(new Event('input'))",
        }.items():
            page.wait_for_timeout(2000)
            timed(what, lambda action=action: page.evaluate(f"{action}, {PAINTED}"))


def measure(folder: Path) -> None:
    timed("wb.compare", lambda: wb.compare(folder))
    timed("wb.compare again", lambda: wb.compare(folder))
    folder = folder.rename(folder.with_name("moved"))  # Nothing is remembered of these.
    tracemalloc.start()
    comparison = wb.compare(folder)
    print(f"  its peak memory: {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")
    tracemalloc.stop()
    sent = json.dumps(comparison_panel(comparison).comparison)
    print(f"  sent to the panel: {len(sent) / 1e6:.2f} MB")
    page = folder.with_name("sweep.html")
    timed("to_html", lambda: comparison.to_html(page))
    print(f"  the page: {page.stat().st_size / 1e6:.1f} MB")
    draw(page)


if __name__ == "__main__":
    for runs, steps in SWEEPS:
        with tempfile.TemporaryDirectory() as root:
            print(f"{runs:,} runs of {steps:,} steps")
            write_sweep(Path(root, "runs"), runs, steps)
            measure(Path(root, "runs"))
