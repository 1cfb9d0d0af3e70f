"""The dashboard of a run that was opened from its folder."""

import os
import signal

import pytest

import workbench as wb
from tests.widgets.elsewhere import stored, supervisor, training, until
from workbench.records.store import supervision
from workbench.widgets import output
from workbench.widgets.live import RunPanel
from workbench.widgets.output import OutputTail


def click(panel, action, **arguments):
    panel.widget._handle_custom_msg({"action": action, **arguments}, [])


def wait(panel, condition):
    """Polls, as a kernel's event loop would."""
    until(lambda: panel._poll() or panel._refresh() or condition())


def answered(panel, action, **arguments):
    """Clicks, and gives the error that the panel then shows."""
    click(panel, action, **arguments)
    wait(panel, lambda: not panel.widget.controls.get("pending"))
    return panel.widget.notice and panel.widget.notice["text"]


def test_every_control_reaches_another_process_until_it_dies(tmp_path):
    decaying, faulty = "optim.SGD(optim.exponential_decay(0.1, 0.9))", "skew={'tanh': 2.0}"
    with training(
        tmp_path, options=f"optimizer={decaying}, gpu=wb.SimulatedGPU({faulty})"
    ) as child:
        panel = RunPanel(wb.load_run(child.folder))
        widget = panel.widget
        wait(panel, lambda: widget.progress["step"] > 3)
        assert widget.controls["learning_rate"] == widget.progress["learning_rate"] < 0.09

        assert answered(panel, "pause") is None
        assert "'fast' is not a learning rate" in answered(panel, "learning_rate", value="fast")
        assert answered(panel, "learning_rate", value="0.25") is None
        assert (widget.progress["status"], widget.controls["learning_rate"]) == ("paused", 0.25)

        assert answered(panel, "place", layer="head", op=None, device="cpu") is None
        assert answered(panel, "recompute", layer="body", enabled=True) is None
        assert answered(panel, "freeze", layer="body", frozen=True) is None
        layers = {row["layer"]: row for row in widget.plan["layers"]}
        assert (layers["head"]["device"], layers["body"]["trainable"]) == ("cpu", 0)
        assert widget.rules == [{"layer": "head", "op": None, "device": "cpu"}]
        assert widget.recompute_rules == [{"layer": "body", "enabled": True}]
        assert "nothing to train" in answered(panel, "freeze", layer="head", frozen=True)

        assert answered(panel, "profile") is answered(panel, "check") is None
        assert (len(widget.profiles), widget.check["outdated"]) == (1, "")
        assert (widget.check["applied"], widget.controls["can_apply"]) == (False, True)
        assert answered(panel, "apply") is None
        assert (widget.check["applied"], widget.controls["can_apply"]) == (True, False)

        child.send_signal(signal.SIGSTOP)
        os.waitpid(child.pid, os.WUNTRACED)
        click(panel, "autoplace")
        assert widget.controls["pending"] == ["autoplace"]
    wait(panel, lambda: widget.notice)
    assert "ended before it had answered the command 'autoplace'" in widget.notice["text"]
    assert widget.progress["status"] == "crashed"
    assert not any(widget.controls.values())


def test_a_supervised_run_shows_its_notice_and_moves_on_to_its_successor(tmp_path):
    first, own = stored(tmp_path, "starting", "running"), tmp_path / ".own"
    with supervisor(own, first, "It is starting."):
        run = wb.load_run(first)
        panel = RunPanel(run)
        assert panel.widget.controls == {
            "has_buttons": True,
            "stop": True,
            "hint": "It is starting.",
        }

        real = stored(tmp_path, "real", "running", loop="script")
        (real / supervision.OUTPUT).write_text("Hello\n")
        supervision.write_link(real, supervision.Link(str(own), "It is being resumed."))
        supervision.change_link(first, next=str(real))
        (first / "run.json").unlink()
        assert run.name == "real"  # A cell may be the first to notice.
        panel._poll()
        assert panel.widget.progress["name"] == "real"
        assert panel.widget.controls["hint"] == "It is being resumed."
        assert panel.widget.output["text"] == "Hello"
    panel._poll()
    progress = panel.widget.progress
    assert (progress["status"], progress["is_supervised"]) == ("crashed", True)
    assert (progress["resume"], progress["epoch"]) == ("", None)
    assert "wb.Trainer" in progress["limits"]


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        (b"a\r\nb\r\n", "a\nb"),
        (b" 10%\r 55%\r100%\ndone", "100%\ndone"),
        (b"longer\rab\nlonger\r\x1b[Kab\nlonger\x1b[2K\rab\nax\bb", "abnger\nab\nab\nab"),
        (b"\x1b[1;31mred\x1b[0m \x1b]0;title\x07\x1b(Bplain\x00\x07\x1b[3", "red plain"),
        (b"\xff<b>", "\ufffd<b>"),
    ],
)
def test_output_is_what_a_terminal_would_show(tmp_path, printed, shown):
    (tmp_path / supervision.OUTPUT).write_bytes(printed)
    assert OutputTail(tmp_path).state()["text"] == shown


def test_output_is_bounded_and_follows_its_file(tmp_path):
    tail, path = OutputTail(tmp_path), tmp_path / supervision.OUTPUT
    assert tail.state() is None
    path.write_text("".join(f"line {number}\n" for number in range(100_000)) + "x" * 5_000)
    *lines, last = tail.state()["text"].split("\n")
    assert lines == [f"line {n}" for n in range(100_001 - output.MAX_LINES, 100_000)]
    assert (last, tail.state()["is_cut"]) == ("x" * output.MAX_WIDTH + "…", True)
    path.write_text("anew")
    assert (tail.state()["text"], tail.state()["is_cut"]) == ("anew", False)


def test_output_is_never_read_through_a_link_or_from_a_pipe(tmp_path):
    (tmp_path / "secret").write_text("secret")
    (path := tmp_path / supervision.OUTPUT).symlink_to("secret")
    assert OutputTail(tmp_path).state() is None
    path.unlink()
    os.mkfifo(path)
    assert OutputTail(tmp_path).state() is None
