"""A script cannot tell `workbench run` from `python`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.supervisor.jobs import environment, run_script
from workbench import cli

LOOKS_AROUND = """
import atexit, pickle, sys, threading, time
class Own: pass
atexit.register(lambda: print(len(pickle.dumps(Own()))))
print(sys.argv, sys.path[0], __name__, __file__, __spec__ and __spec__.name, sorted(globals()))
print(sys.stdin.read(), threading.active_count())
time.sleep(float(sys.argv[1]))
def fail(): raise ValueError("its own")
fail() if "--raise" in sys.argv else sys.exit(7)
"""


@pytest.mark.parametrize(
    "words",
    [("train.py", "1", "--raise", "--detach", "-m", "--", "é $x"), ("-m", "train", "0", "-h")],
)
def test_arguments_output_and_status(words):
    """The script also sleeps for longer than a hang may last."""
    Path("input").write_text("typed")
    outcomes = []
    for supervised in False, True:
        with open("input") as stdin:
            options = {"supervised": supervised, "stdin": stdin, "WORKBENCH_HANG_SECONDS": "0.3"}
            done = run_script(LOOKS_AROUND, *words, **options)
        own = [line for line in done.stderr.splitlines() if not line.startswith("workbench: No")]
        outcomes.append((done.returncode, done.stdout, own))
    assert outcomes[1] == outcomes[0]
    assert outcomes[0][0] in (1, 7)


def test_a_signal_reaches_the_script_once_whoever_it_is_sent_to():
    Path("train.py").write_text(
        "import signal, sys\n"
        "signal.signal(signal.SIGINT, lambda *_: print('interrupt', flush=True))\n"
        "signal.signal(signal.SIGUSR1, lambda *_: print('user', flush=True))\n"
        "print('ready', flush=True)\n"
        "while True: signal.pause()\n"
    )
    command = [sys.executable, "-m", "workbench", "run", "train.py"]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=environment(), **options) as process:
        assert process.stdout.readline() == "ready\n"
        os.kill(process.pid, signal.SIGUSR1)
        assert process.stdout.readline() == "user\n"
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert process.stdout.readline() == "interrupt\n"
        os.kill(process.pid, signal.SIGTERM)
        assert process.stdout.read() == ""
    assert process.returncode == -signal.SIGTERM


def test_bad_input(capsys, monkeypatch):
    assert cli.main(["run", "missing.py"]) == 2
    assert "'missing.py' does not exist" in capsys.readouterr().err
    monkeypatch.setenv("WORKBENCH_HANG_SECONDS", "soon")
    assert cli.main(["run", "-m", "this"]) == 1
    assert "WORKBENCH_HANG_SECONDS='soon' is not a number" in capsys.readouterr().err
