"""A real training process, killed without warning."""

import random
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest

import workbench as wb
from tests.engine.resumable import LONG_EPOCHS, fit, make_trainer, outcome


@contextmanager
def training_until_killed(*arguments):
    command = [sys.executable, "-m", "tests.engine.resumable", *map(str, arguments)]
    root = Path(__file__).parents[3]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=root, text=True, **pipes) as process:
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
