"""Real crashes of real processes, against runs that never had one."""

import ast
import shutil
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from benchmarks import crashes
from tests.engine.plain import fit
from tests.supervisor import jobs
from tests.supervisor.jobs import run_script

HEAD = "import workbench as wb\nfrom tests.supervisor.jobs import *\n"


def the_run():
    (folder,) = Path("runs").iterdir()
    return wb.load_run(folder)


def test_an_op_that_crashes_is_moved_and_the_script_is_as_it_first_was():
    script = HEAD + (
        "import settings\n"
        "for name in 'train.py', 'settings.py':\n"
        "    open(name, 'w').write('raise SystemExit(9)')\n"
        "trainer = squashed(wb.SimulatedGPU(refuse={'tanh': 'crash'}), runs_dir='runs')\n"
        "fit(trainer, epochs=settings.EPOCHS)\n"
        "print(weights(trainer.model))\n"
    )
    Path("settings.py").write_text("EPOCHS = 3")
    done = run_script(script)
    assert done.returncode == 0, done.stderr
    placed = jobs.squashed(wb.SimulatedGPU())
    placed.place("layers.1", "cpu", op="tanh")
    fit(placed, epochs=3)
    assert ast.literal_eval(done.stdout) == jobs.weights(placed.model)
    run = the_run()
    (row,) = run.fallbacks
    assert (row.kind, row.layer, row.op, row.to_device) == ("crash", "layers.1", "tanh", "cpu")
    assert "SIGSEGV" in row.message and "plain.py:" in row.source
    assert (run.status, run.step, row.count) == ("finished", 9, 9)


@pytest.mark.parametrize(
    ("primitive", "at", "row"),
    [
        ("Greater", "crash", "crash: maximum in the model"),  # Only the backward pass has it.
        ("Convolution", "hang", "crash: conv2d in conv"),
        ("Compiled", "crash", "crash: compile in *"),
    ],
)
def test_a_primitive_that_crashes_or_hangs_on_a_real_device(host_gpu, primitive, at, row):
    result = crashes.supervised("gpu", primitive, at)
    assert (result["rows"], result["workers"]) == ([row], 3)
    assert np.abs(np.subtract(result["weights"], crashes.train("cpu")["weights"])).max() < 1e-6


def test_fits_that_had_ended_are_not_trained_again_and_leave_all_as_they_did(folder, monkeypatch):
    done = run_script(HEAD + "print(several_fits({'between', 'f-14'}))")
    assert done.returncode == 0, done.stderr
    steps, runs = Counter(Path("steps.txt").read_text().split()), list(Path("runs").iterdir())
    assert Counter(wb.load_run(run).status for run in runs) == {"finished": 4, "stopped": 1}
    assert [row.kind for run in runs for row in wb.load_run(run).fallbacks] == ["retry"]
    (folder / "plain").mkdir(), monkeypatch.chdir("plain")
    assert done.stdout == f"{jobs.several_fits(())}\n"
    assert set(steps - Counter(Path("steps.txt").read_text().split())) == {"f"}


def test_skipped_and_nested_fits_and_a_loader_that_counts(folder, monkeypatch):
    done = run_script(HEAD + "print(skipping_what_is_saved(True))")
    assert done.stderr.count("SIGSEGV") == 2, done.stderr
    (folder / "plain").mkdir(), monkeypatch.chdir("plain")
    assert done.stdout == f"{jobs.skipping_what_is_saved(False)}\n"


def test_a_crash_outside_any_op_ends_with_the_stack_and_the_last_op():
    done = run_script(HEAD + "dying_at(2, segfault)")
    assert done.returncode == -signal.SIGSEGV
    run = the_run()
    assert run.status == "crashed"
    for text in done.stderr, run._record.error:
        assert "SIGSEGV" in text and "in segfault" in text and "The last op was" in text


def test_a_kill_resumes_under_a_lower_memory_limit():
    done = run_script(HEAD + "killed_once()")
    assert done.returncode == 0, done.stderr
    unbroken = jobs.dying_at(0, None, runs_dir=None)
    assert ast.literal_eval(done.stdout) == jobs.weights(unbroken.model)
    run = the_run()
    assert run.settings["memory_limit"] == run._record.memory_limit < 2**30
    assert [(row.kind, row.op) for row in run.fallbacks] == [("memory", "limit")]


def test_a_watched_loop_starts_again_with_the_op_moved():
    done = run_script(HEAD + "print(watched(wb.SimulatedGPU(refuse={'tanh': 'crash'})))")
    assert done.returncode == 0, done.stderr
    run = the_run()
    assert [(row.kind, row.op) for row in run.fallbacks] == [("crash", "tanh")]
    assert run.steps["loss"] == pytest.approx(jobs.watched(None, "cpu"), rel=1e-5)


def test_a_stored_supervised_run_opens_and_resumes_by_hand(folder):
    stored = shutil.copytree(jobs.ROOT / "tests" / "fixtures" / "supervised", folder / "run")
    run = wb.load_run(stored)
    assert (run.status, run.step, run._record.is_supervised) == ("finished", 9, True)
    assert [(row.kind, row.op, row.count) for row in run.fallbacks] == [("crash", "tanh", 9)]
    trainer = jobs.squashed(None, runs_dir="runs")
    plateau = jobs.Plateau(trainer.optimizer)
    assert fit(trainer, epochs=4, resume=stored, callbacks=[plateau]).step == 12
    assert plateau.epochs == 1  # Whoever resumes by hand has set the callbacks up.
