"""`workbench runs` and `workbench stop`."""

import socket
import subprocess
import sys

import pytest

import workbench as wb
from tests.widgets.elsewhere import ROOT, stored, supervisor, training
from workbench.cli import main


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "runs"


def error_of(capsys, *words):
    assert main(words) == 1
    return capsys.readouterr().err


def test_runs_lists_the_live_ones_first_and_lets_no_control_character_through(runs, capsys):
    assert main(["runs"]) == 0
    assert "There are no runs" in capsys.readouterr().out
    live = stored(runs, "a", "running")
    stored(runs, "red\x1b[31m\x07\u202e", "odd\x9b").rename(runs / "z\x1b]0;x\n")
    (stored(runs, "broken").rename(runs / "broken\x1b") / "run.json").write_text("{")
    with supervisor(runs / ".own", live):
        assert main(["runs"]) == 0
    out, err = capsys.readouterr()
    header, first, second = out.splitlines()
    assert first.split()[:4] == [live.name, "a", "running", "100"]
    assert second.split()[:3] == [r"z\x1b]0;x\n", r"red\x1b[31m\x07\u202e", r"odd\x9b"]
    assert header.index("status") == first.index("running") == second.index("odd")
    assert err.startswith(r"Skipped broken\x1b: ")
    assert (out + err).replace("\n", "").isprintable()

    # Nothing in the run's own files tells that its supervisor has died.
    assert main(["runs", "runs"]) == 0
    assert "crashed" in capsys.readouterr().out


def test_stop_ends_the_one_live_run_of_that_name(runs, capsys):
    stored(runs, "far")
    with training(runs, name="far") as child:
        assert main(["stop", "far"]) == 0
        assert child.wait() == 0
    run = wb.load_run(child.folder)
    assert f"{child.folder} has ended after {run.step} step" in capsys.readouterr().out
    assert run.status == "stopped"
    for wanted in (child.folder.name, str(child.folder)):
        assert "has already ended: its status is 'stopped'" in error_of(capsys, "stop", wanted)


def test_stop_refuses_none_and_several(runs, capsys):
    assert "--runs-dir" in error_of(capsys, "stop", "night")
    one, other = (stored(runs, "night", "running") for _ in range(2))
    assert "Did you mean 'night'" in error_of(capsys, "stop", "nihgt")
    assert "does not exist" in error_of(capsys, "stop", "runs/nothing")
    with supervisor(runs / ".one", one), supervisor(runs / ".other", other):
        error = error_of(capsys, "stop", "night", "--runs-dir", str(runs))
    assert "2 live runs" in error and one.name in error and other.name in error
    assert not list(runs.glob(".*/end"))


@pytest.mark.parametrize("command", ["runs", "board"])
def test_a_folder_that_was_given_must_exist(runs, capsys, command):
    assert "does not exist" in error_of(capsys, command, "rusn")


def test_the_board_does_not_leave_a_port_that_was_asked_for(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        words = [sys.executable, "-m", "workbench", "board", "--no-browser", "--port", port]
        ended = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 1
    assert f"Cannot listen on port {port}. Give another with --port" in ended.stderr
