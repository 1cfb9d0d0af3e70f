"""A real training process that is killed, with or without warning."""

import random
import signal
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

import workbench as wb
from tests.engine.resumable import LONG_EPOCHS, fit, make_trainer, outcome

ROOT = Path(__file__).parents[3]


@contextmanager
def training_until_killed(*arguments):
    command = [sys.executable, "-m", "tests.engine.resumable", *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        try:
            assert process.stdout.readline(), "the first step never came"
            yield process
        finally:
            process.kill()


def let_go(process):
    print(file=process.stdin, flush=True)


def next_step(process):
    let_go(process)
    return int(process.stdout.readline())


def test_a_run_killed_again_and_again_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    unbroken = make_trainer(None)
    expected = outcome(unbroken, fit(unbroken, epochs=LONG_EPOCHS))
    moments = random.Random(0)
    for _ in range(12):
        with training_until_killed(tmp_path, *tmp_path.iterdir()) as process:
            for _ in range(moments.randint(1, 3)):
                began = time.monotonic()
                step = next_step(process)
                took = time.monotonic() - began
            # Most of a step is spent writing its checkpoint, so the kill lands somewhere in that.
            let_go(process)
            time.sleep(moments.random() * took)
        (path,) = tmp_path.iterdir()
        with warnings.catch_warnings(action="error"):
            run = wb.load_run(path)
            make_trainer(None).load(path)
        assert run.status == "crashed" and run.step >= step - 1
        assert run.steps["loss"].tolist() == expected["steps"]["loss"][: run.step]
    trainer = make_trainer(tmp_path, weights_seed=1)
    assert outcome(trainer, fit(trainer, epochs=LONG_EPOCHS, resume=path)) == expected
    assert outcome(trainer, wb.load_run(path)) == expected
    assert len(list((path / "checkpoints").iterdir())) <= 3


def test_another_process_is_followed_until_it_dies(tmp_path):
    with training_until_killed(tmp_path) as process:
        (path,) = tmp_path.iterdir()
        run = wb.load_run(path)
        assert run.status == "running" and run.step <= 1
        with pytest.raises(wb.CheckpointError, match="still running"):
            fit(make_trainer(tmp_path), resume=path)
        assert [next_step(process) for _ in range(3)] == [2, 3, 4]
        assert run.step >= 3
    assert run.status == "crashed"


def assert_goes_on_from_where_it_was_interrupted(folder, least_step):
    (path,) = folder.iterdir()
    run = wb.load_run(path)
    assert run.status == "interrupted" and run.step >= least_step
    trainer, unbroken = make_trainer(folder, weights_seed=1), make_trainer(None)
    steps, trained = run.step + 3, []
    resumed = fit(trainer, steps=steps, resume=path, callbacks=[trained.append])
    assert next(event.step for event in trained if hasattr(event, "step")) == steps - 2
    assert outcome(trainer, resumed) == outcome(unbroken, fit(unbroken, steps=steps))


_FOREVER = """
import sys
from tests.engine.resumable import *
def tell(event):
    if getattr(event, "step", 0) == 7:
        print(flush=True)
fit(make_trainer(sys.argv[1]), epochs=10**6, callbacks=[tell])
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_writes_a_checkpoint_and_then_ends_the_process(tmp_path, number):
    command = [sys.executable, "-c", _FOREVER, str(tmp_path)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == -number
    assert_goes_on_from_where_it_was_interrupted(tmp_path, 7)


@pytest.mark.parametrize("method", ["start", "fit"])
def test_a_kernel_that_is_shut_down_writes_a_checkpoint(tmp_path, monkeypatch, method):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager, client = start_new_kernel(cwd=ROOT)
    try:
        client.execute(
            f"""
from tests.engine.resumable import *
def tell(event):
    if getattr(event, "step", 0) == 7:
        open({str(tmp_path / "begun")!r}, "w").close()
trainer = make_trainer({str(tmp_path / "runs")!r})
trainer.{method}(X, Y, batch_size=9, validation_split=0.2, epochs=10**6, callbacks=[tell])
"""
        )
        deadline = time.monotonic() + 60
        while not (tmp_path / "begun").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    assert_goes_on_from_where_it_was_interrupted(tmp_path / "runs", 7)
