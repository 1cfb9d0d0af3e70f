"""Estimates, limits, and what happens where nothing fits or the device runs out."""

import contextlib
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

import workbench as wb
from tests.engine.memory.sized import (
    LENGTH,
    ROWS,
    WIDTH,
    chain,
    cures,
    data,
    peak_of,
    trainer_with,
)
from tests.engine.plain import assert_same, fit, mse, network, trainer_for
from workbench.engine.memory import limit, planner

OUT_OF_MEMORY = "[METAL] Command buffer execution failed: Insufficient Memory (00000008)."


@pytest.fixture
def machine(monkeypatch):
    """Sets the default limit, and the memory of the machine, beyond what is in use now."""

    def set_to(working_set, memory):
        used = mx.get_active_memory()
        made = limit.Limit(used + int(working_set), "the test's", False, used + int(memory))
        monkeypatch.setattr(planner, "limit_for", lambda devices, given=None: made)

    return set_to


@pytest.mark.parametrize(
    ("given", "expected"),
    [("6GB", 6e9), (" 1.5 gib", 1.5 * 2**30), ("512M", 512e6), (2e9, 2e9), (np.int64(10**7), 1e7)],
)
def test_a_limit_is_bytes_or_a_text(given, expected):
    assert wb.estimate_memory(trainer_with(chain(), memory_limit=given), *data(2)).limit == expected


@pytest.mark.parametrize("given", [6, 0.8, "6", "lots", "-1GB", "6,5GB", True, float("nan"), [1]])
def test_any_other_limit_is_refused(given):
    with pytest.raises(wb.WorkbenchError, match=r"memory_limit=.*'6GB'"):
        trainer_for(network(), memory_limit=given)


def test_what_a_layer_keeps_is_what_its_gradient_reads():
    estimate = wb.estimate_memory(trainer_with(chain(), cpu_kernels="stock"), *data())
    kept, narrow = {row.layer: row.kept for row in estimate.layers}, ROWS * LENGTH * WIDTH * 4
    # The gradient of tanh is computed from its input, and that of a product from its factors.
    assert [kept[f"layers.3.layers.{n}"] for n in range(3)] == [4 * narrow, 4 * narrow, narrow]
    assert kept["layers.3"] == 9 * narrow
    assert estimate.weights == estimate.gradients == pytest.approx(estimate.optimizer, abs=16)


def test_an_estimate_lies_between_what_is_kept_and_what_waiting_saves():
    trainer = trainer_with(chain(blocks=24))
    estimate = wb.estimate_memory(trainer, *data())
    measured = peak_of(lambda: fit(trainer, *data(), batch_size=ROWS, epochs=3))
    assert estimate.peak == pytest.approx(measured, rel=0.2)
    assert wb.estimate_memory(trainer).peak == pytest.approx(estimate.peak, abs=1000)


@pytest.mark.parametrize("reads", [False, True])
def test_an_estimate_computes_nothing_of_that_size_and_changes_nothing(reads):
    def objective(model, x, y):
        loss = mse(model, x, y)
        return loss if not reads or loss.item() else 2 * loss

    trainer, estimates = trainer_with(chain(nn.BatchNorm), objective=objective), []
    x, y = data(8192)
    peak = peak_of(lambda: estimates.append(wb.estimate_memory(trainer, x, y)))
    assert peak < 2 * (x.nbytes + y.nbytes) < estimates[0].peak / 10
    assert_same(trainer.model, chain(nn.BatchNorm), 0)
    assert trainer.optimizer.state.keys() == {"step", "learning_rate"}


@pytest.mark.parametrize("rows", [8, 1024])
def test_the_largest_batch_is_the_last_that_needs_no_cure(rows):
    def every_pair(model, x, y):
        z = model(x).reshape(-1, WIDTH)
        return mx.tanh(z @ z.T).mean()

    trainer = trainer_with(chain(blocks=2), objective=every_pair, memory_limit="20MB")
    largest = wb.estimate_memory(trainer, *data(rows)).largest_batch
    fits, too_many = (wb.estimate_memory(trainer, *data(n)) for n in (largest, largest + 3))
    assert fits.peak <= 20e6 < too_many.peak
    assert fits.verdict == "It fits." != too_many.verdict
    fit(trainer, *data(largest), batch_size=largest)
    assert not cures(trainer)


@pytest.mark.parametrize(
    ("memory_limit", "rows", "length", "message"),
    [
        ("30kB", 2, 1, "The weights are too large.*LoRA"),
        ("200kB", 2, 1, "The optimizer is too large.*SGD"),
        ("1MB", 2, 2048, "One sample is too large.*shorter"),
    ],
)
def test_where_nothing_fits_the_error_says_what_is_too_large(memory_limit, rows, length, message):
    trainer = trainer_for(chain(), optim.Adam(1e-3), memory_limit=memory_limit)
    with pytest.raises(wb.DeviceError, match=message):
        fit(trainer, *data(rows, length))
    assert_same(trainer.model, chain(), 0)
    assert wb.estimate_memory(trainer, *data(rows, length)).largest_batch == 0


def test_what_is_refused_once_is_refused_again():
    trainer = trainer_with(chain(blocks=2), memory_limit="1MB")
    for _ in range(2):
        with pytest.raises(wb.DeviceError, match="One sample is too large"):
            trainer.evaluate(*data(1, 2048))


@pytest.mark.parametrize("fallback", ["cpu", "error"])
def test_under_the_default_limit_a_step_that_may_not_fit_is_tried(machine, fallback):
    free, tight = (trainer_with(chain(nn.BatchNorm), fallback=fallback) for _ in range(2))
    fit(free, *data(), batch_size=ROWS)
    machine(1e6, 1e9)
    run = fit(tight, *data(), batch_size=ROWS)
    assert ["tried all the same" in row.message for row in run.findings] == [True]
    assert_same(tight.model, free.model)


def test_under_the_default_limit_a_step_that_clearly_cannot_fit_is_refused(machine):
    machine(1e5, 1e5)
    with pytest.raises(wb.DeviceError, match="too large"):
        fit(trainer_with(chain(nn.BatchNorm)), *data(8 * ROWS), batch_size=8 * ROWS)


def test_a_failure_in_the_users_own_cell_does_not_hang_a_step_that_waits():
    for length in range(10):  # After one of these, MLX counts a task that never ends.
        array = mx.linalg.inv(mx.zeros((4, 4)), stream=mx.cpu)
        for _ in range(length):
            array = mx.sort(array, stream=mx.cpu)
        with pytest.raises(RuntimeError):
            mx.eval(array)
        with contextlib.suppress(RuntimeError):
            mx.synchronize(mx.default_stream(mx.cpu))
    trainer = trainer_with(chain(nn.BatchNorm, blocks=4), memory_limit="8MB")
    assert fit(trainer, *data(), batch_size=ROWS).step == 1 and cures(trainer)


IMPOSSIBLE = """
import mlx.core as mx, mlx.nn as nn, mlx.optimizers as optim, numpy as np, pytest, workbench as wb

def every_pair(model, x):
    return mx.tanh(model(x) @ model(x).T).mean()

def reading(model, x):
    return (loss := every_pair(model, x)) * bool(loss.item())

x = np.random.default_rng(0).normal(size=(2_000_000, 4)).astype("f")
for objective, compile in ((every_pair, True), (every_pair, False), (reading, True)):
    trainer = wb.Trainer(
        nn.Linear(4, 4), optim.SGD(0.1), objective=objective, compile=compile, runs_dir=None
    )
    for call in (trainer.fit, trainer.evaluate)[: 1 + (objective is every_pair)]:
        with pytest.raises(wb.DeviceError, match="The batch is too large"):
            call(x, batch_size=len(x))
    with pytest.raises(wb.DeviceError, match="pass fewer samples"):
        trainer.plan(x)
with pytest.raises(wb.DeviceError, match="The weights are too large"):
    huge = nn.Sequential(*(nn.Linear(40_000, 40_000) for _ in range(1000)))
    wb.Trainer(huge, optim.SGD(0.1), "mse", runs_dir=None).fit(x[:2], x[:2])
"""


def test_an_impossible_allocation_is_refused_and_is_no_crash():
    result = subprocess.run([sys.executable, "-c", IMPOSSIBLE], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("at", ["eval", "synchronize"])
@pytest.mark.parametrize(("layers", "cure"), [((), "split"), ((nn.BatchNorm,), "recompute")])
def test_a_device_that_runs_out_of_memory_gets_a_leaner_step(host_gpu, at, layers, cure):
    free, failing = trainer_with(chain(*layers)), trainer_with(chain(*layers), stats_every=0)
    fit(free, *data(), batch_size=ROWS, epochs=4)
    with host_gpu.fault("AddMM", OUT_OF_MEMORY, at=at, after=30, times=1):
        fit(failing, *data(), batch_size=ROWS, epochs=4)
    assert "has run out of memory" in cures(failing)[cure].message
    assert (cures(failing)[cure].first_step, cures(failing)[cure].count) == (2, 3)
    assert_same(failing.model, free.model)


def test_the_default_limit_is_the_gpus_working_set(host_gpu):
    free, tight = trainer_with(chain()), trainer_with(chain())
    fit(free, *data(), batch_size=ROWS, epochs=2)
    with host_gpu.working_set(mx.get_active_memory() + 5_000_000):
        fit(tight, *data(), batch_size=ROWS, epochs=2)
    assert "recommended working set" in cures(tight)["split"].message
    assert_same(tight.model, free.model)
