"""Detached runs, and what is left when one of their processes is killed."""

import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest

import workbench as wb
from tests.supervisor import jobs
from tests.supervisor.jobs import ended, processes_in, until
from workbench.records.store.reader import is_run


def test_a_local_function_with_mlxs_own_objects_and_an_error_after_its_fits(folder):
    layers, dtype, device = [nn.relu, mx.tanh], mx.ones(1).dtype, mx.Device(mx.cpu)

    def train(rates, *, word):
        print(word, dtype, device)
        for rate in rates:
            model = jobs.stateful(*layers)
            jobs.fit(wb.Trainer(model, jobs.optim.SGD(rate), "mse", runs_dir="elsewhere"))
        raise KeyError("afterwards")

    run = wb.launch(train, [0.25, 0.5], word="hello")
    assert (run.status, run.step, first := run.path) == ("running", 0, first)
    assert (ended(run).status, run.step, run.settings["learning_rate"]) == ("failed", 3, 0.5)
    assert "KeyError: 'afterwards'" in run._record.error and __file__ in run._record.error
    output = (run.path / "output.log").read_text()
    assert output.startswith("hello mlx.core.float32 Device(cpu, 0)")
    assert output.count("Traceback") == 1 and "supervisor" not in output.replace("tests/sup", "")
    assert not is_run(first)
    assert (wb.load_run(first).status, wb.load_run(first).settings["learning_rate"]) == (
        "finished",
        0.25,
    )


def test_a_toggle_that_leads_to_a_crash_stands_and_its_op_is_moved():
    def train():
        trainer = jobs.squashed(wb.SimulatedGPU(refuse={"tanh": "crash"}), device="cpu")
        jobs.fit(trainer, steps=10**9)

    run = wb.launch(train)
    until(lambda: run.step > 20)
    run.place("layers.1", "gpu")
    (row,) = until(lambda: [row for row in run.fallbacks if row.kind == "crash"])
    run.stop()
    change = ended(run)._record.placements[-1]
    assert (run.status, row.op, row.first_step) == ("stopped", "tanh", change.step)
    assert change.placement["rules"] == [{"layers": "layers.1", "op": None, "device": "gpu"}]


def test_a_run_can_be_stopped_before_it_has_begun():
    run = wb.launch(time.sleep, 1000)
    run.stop()
    assert ended(run).status == "stopped"


def test_what_cannot_be_launched():
    lock = threading.Lock()
    with pytest.raises(wb.WorkbenchError, match=r"cannot be sent.*lock.*inside the function"):
        wb.launch(lambda: lock)
    with pytest.raises(wb.WorkbenchError, match="unexpected keyword argument 'rate'"):
        wb.launch(jobs.endless, rate=1)
    with pytest.raises(wb.WorkbenchError, match=r"was given None.*Pass it uncalled"):
        wb.launch(None)
    assert not Path("runs").exists()


@pytest.mark.parametrize("seed", range(2))
def test_killing_any_process_leaves_no_orphan_and_a_run_that_opens(folder, seed):
    """The launcher goes first, then a worker, and then the supervisor, each at a random moment."""
    moments = random.Random(seed)
    script = (
        "from tests.supervisor.jobs import *; print(wb.launch(endless).path, flush=True); input()"
    )
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": jobs.environment()}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **options) as kernel:
        run = wb.load_run(kernel.stdout.readline().strip())
        time.sleep(moments.uniform(0, 0.3))
        kernel.kill()
    (worker,) = until(lambda: processes_in(folder, "worker"))
    if seed:
        until(lambda: run.step)
    time.sleep(moments.uniform(0, 0.5))
    worker.kill()
    until(lambda: set(processes_in(folder, "worker")) - {worker})
    assert run.status == "running"
    if seed:
        until(lambda: run.fallbacks)
    time.sleep(moments.uniform(0, 0.5))
    (supervisor,) = processes_in(folder, "daemon")
    supervisor.kill()
    until(lambda: not processes_in(folder))
    (stored,) = Path("runs").glob("[!.]*")
    assert wb.load_run(stored).status in ("interrupted", "crashed")
    if seed:
        resumed = jobs.fit(jobs.squashed(None, runs_dir="runs"), steps=run.step + 2, resume=stored)
        assert resumed.status == "finished" and not (stored / "supervisor.json").exists()
