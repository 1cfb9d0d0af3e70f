"""Records filled by hand, so that a test knows every value that a panel should show."""

from dataclasses import replace

import numpy as np

from workbench.records.events import PlacementChanged
from workbench.records.layer_stats import BINS, FIGURES, Reading
from workbench.records.logs import Fallback, Finding
from workbench.records.memory import LayerMemory, MemoryEstimate
from workbench.records.plan import LOSS, OPTIMIZER, Hardware, Plan, PlannedLayer, PlannedOp
from workbench.records.record import RunRecord
from workbench.records.rows import Rows

SIMULATED = Hardware("Test CPU", "Simulated GPU", simulated=True)
MARKUP = '</script><img src=x onerror="window.ran=1"><a href="#x">$a$</a>'


def make_plan(names=("encoder", "head"), devices=("gpu", "cpu"), hardware=SIMULATED):
    """One layer for each name, with one op each, on `devices` in turn."""
    layers = [PlannedLayer("", None, "Net", 20 * len(names), 20, (8, 4), "gpu", "default")]
    ops = []
    for index, name in enumerate(names):
        device = devices[index % len(devices)]
        reason = "default" if device == "gpu" else "rule"
        layers.append(PlannedLayer(name, "", "Linear", 20, 20, (8, 4), device, reason))
        ops.append(PlannedOp(name, "addmm", device, reason, "float32", (8, 4), "net.py:7"))
    layers += [
        PlannedLayer(name, None, "", 0, 0, None, "gpu", "default") for name in (LOSS, OPTIMIZER)
    ]
    return Plan(Rows(PlannedOp, ops), Rows(PlannedLayer, layers), hardware)


def add_steps(record, seconds_per_step=0.01, batch_size=32, **columns):
    count = len(next(iter(columns.values())))
    seconds = record.seconds + seconds_per_step * np.arange(1, count + 1)
    record.clock.extend({"seconds": seconds, "samples": np.full(count, batch_size, float)}, count)
    record.values.extend(columns, count)


def add_reading(record, step, layers=("", "encoder", "head"), faults=None, **figures):
    """Each of `figures` has a value for every layer, or one for all. The others are NaN."""
    columns = [np.broadcast_to(figures.get(name, np.nan), len(layers)) for name in FIGURES]
    ranges = np.tile(np.float32([-2, 6]), (len(layers), 1))
    histograms = np.tile(np.linspace(0, 255, BINS).astype(np.uint8), (len(layers), 1))
    table = np.array(columns, np.float32).T
    record.layer_stats.add(Reading(step, tuple(layers), table, ranges, histograms, faults or {}))


def make_record(name="digits", epochs=3, seconds_per_step=0.01, hardware=SIMULATED, **settings):
    """A finished run of 100 steps an epoch, whose loss at step n is 1/n."""
    record = RunRecord(name, hardware, {"epochs": epochs, "versions": {"mlx": "0.32.5"}} | settings)
    record.total_steps = 100 * epochs
    record.plan = make_plan(hardware=hardware)
    record.placements.append(PlacementChanged(1, "start", {"rules": []}))
    for epoch in range(1, epochs + 1):
        loss = 1 / np.arange(record.step + 1, record.step + 101)
        monitors = {"grad_norm": 3 * loss, "learning_rate": np.full(100, 1e-3)}
        add_steps(record, seconds_per_step, loss=loss, accuracy=1 - loss, **monitors)
        record.add_epoch({"loss": loss.mean(), "val_loss": 1 / epoch / 2})
    record.status = "finished"
    return record


def make_record_named(text):
    """A failed run with `text` in every place where a user's text can be."""
    record = make_record(text, epochs=1, hardware=Hardware(text, text), **{text: text})
    add_steps(record, **{"loss": [0.5, 0.4], text: [1.0, 2.0]})
    record.plan = make_plan([text, "head"], hardware=record.hardware)
    record.placements.append(PlacementChanged(50, text, {}))
    record.fallbacks.add([Fallback(text, text, "unsupported", "gpu", "cpu", text, text, text)], 1)
    record.findings.append(Finding("diverging", text, 7, text))
    record.status, record.error = "failed", text
    return record


def make_tight_record():
    """A live run under 100 MB: one step of 150 MB, nine of 90, and an epoch's remainder of 20."""
    record = make_record(epochs=0)
    record.status, record.total_steps, record.memory_limit = "running", 100, 100_000_000
    for step, (megabytes, samples) in enumerate([(150, 32), *[(90, 32)] * 9, (20, 3)], 1):
        record.add_step({"loss": 1 / step}, step / 10, samples, peak=1e6 * megabytes)
    memory = {"": (40_000_000, ""), "encoder": (30_000_000, "fallback"), "head": (10_000_000, "")}
    layers = [
        replace(row, kept=memory[row.layer][0], recompute=memory[row.layer][1])
        if row.layer in memory
        else row
        for row in record.plan.layers
    ]
    record.plan = replace(record.plan, layers=Rows(PlannedLayer, layers))
    for op in ("split", "recompute"):
        row = Fallback("*", op, "memory", "gpu", "gpu", "It saved 30 MB.", "Raise the limit.", "")
        record.fallbacks.add([row], step=2, count=10)
    return record


def make_estimate(names=("encoder", "head")):
    """A peak of 120 MB against a limit of 100. The nth layer keeps n MB."""
    layers = [LayerMemory(name, "", "Linear", n * 10**6, n == 1) for n, name in enumerate(names, 1)]
    layers.insert(0, LayerMemory("", None, "Net", sum(row.kept for row in layers), False))
    return MemoryEstimate(
        peak=120_000_000,
        limit=100_000_000,
        layers=Rows(LayerMemory, layers),
        largest_batch=24,
        batch_size=32,
        weights=10_000_000,
        optimizer=20_000_000,
        gradients=10_000_000,
        limit_name="memory_limit",
        verdict="The batch would be split in two.",
        hardware=SIMULATED,
    )


def make_scored(name, *val_losses, status="finished", **settings):
    """A run with one step an epoch, and these validation losses."""
    record = make_record(name, epochs=0, **settings)
    for val_loss in val_losses:
        add_steps(record, loss=[1.0])
        record.add_epoch({"loss": 1.0, "val_loss": val_loss})
    record.status = status
    return record
