"""A live run is controlled from another process, by plain data in a private file."""

import json
import signal
import stat

import pytest

import workbench as wb
from tests.widgets.elsewhere import stored, supervisor, training, until
from workbench.records.run import record_of
from workbench.records.store import commands, supervision


def test_a_command_is_private_plain_data_and_applies_within_two_steps(tmp_path):
    with training(tmp_path, pace="in_step") as child:
        step, run = int(child.stdout.readline()), wb.load_run(child.folder)
        record, file = record_of(run), child.folder / commands.FILE
        command = {"action": "place", "layer": "head", "device": "cpu"}
        sent = record.remote.send(command)
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        assert json.loads(file.read_text())["command"] == command
        assert sent.answer() is None  # The process is held inside its step.

        child.stdin.write("\n\n")
        child.stdin.flush()
        assert [int(child.stdout.readline()) for _ in range(2)] == [step + 1, step + 2]
        assert (sent.answer(), run.status) == ("", "running")
        assert record.placements[-1].step <= step + 2
        assert record.placements[-1].placement["rules"] == [
            {"layers": "head", "op": None, "device": "cpu"}
        ]

        file.chmod(0o660)
        with pytest.raises(wb.WorkbenchError, match="not a private file"):
            run.pause()


def test_a_run_is_paused_placed_and_resumed_from_code_and_its_crash_leaves_a_stack(tmp_path):
    with training(tmp_path) as child:
        run = wb.load_run(child.folder)
        run.pause()
        step = run.step
        with pytest.raises(wb.PlacementError, match="Did you mean 'head'"):
            run.place("haed", "cpu")
        run.place("head", "cpu")
        assert (run.status, run.step) == ("paused", step)
        run.resume()
        until(lambda: run.step > step)
        assert {op.device for op in record_of(run).plan.ops if op.layer == "head"} == {"cpu"}

        run.pause()
        child.send_signal(signal.SIGSEGV)
        assert child.wait() == -signal.SIGSEGV
    assert run.status == "crashed"
    error = record_of(wb.load_run(child.folder)).error
    assert error.startswith("The process died: Segmentation fault.\nPython's stack")
    assert 'File "<string>", line 17, in <module>' in error


def test_while_a_run_restarts_only_stop_reaches_its_supervisor(tmp_path):
    folder = stored(tmp_path / "runs", "night", "running")
    with supervisor(tmp_path / "own", folder, "It is being resumed."):
        remote = record_of(wb.load_run(folder)).remote
        with pytest.raises(wb.WorkbenchError, match="It is being resumed"):
            remote.send({"action": "pause"})
        assert not (tmp_path / "own" / supervision.END).exists()
        remote.send({"action": "stop"})
        assert (tmp_path / "own" / supervision.END).exists()
