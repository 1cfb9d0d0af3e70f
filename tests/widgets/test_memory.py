"""Peaks, limits and the cures for memory: what is stored, and what the panels are sent."""

import base64
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import workbench as wb
from tests.widgets.models import Net, X, make_trainer
from tests.widgets.records import add_steps, make_estimate, make_record, make_tight_record
from workbench.commands import carry_out
from workbench.records.memory import PRINTED_LAYERS
from workbench.records.store import RunWriter
from workbench.widgets.curves import Curves
from workbench.widgets.dashboard import Dashboard
from workbench.widgets.saved import run_summary
from workbench.widgets.state import progress_state, report_state

FIXTURES = Path(__file__).parents[1] / "fixtures"


def peaks_drawn(record):
    return np.frombuffer(base64.b64decode(Curves(record).state()["memory"]["peaks"]), "<f4")


def test_a_live_run_shows_its_latest_full_batch_and_an_ended_one_its_highest_peak():
    record = make_tight_record()
    assert progress_state(record)["peak"] == 90e6
    record.status = "finished"
    assert progress_state(record)["peak"] == 150e6


def test_peaks_the_limit_and_what_layers_keep_are_stored(tmp_path):
    record = make_tight_record()
    record.status = "finished"
    RunWriter(record, tmp_path).close()
    loaded = wb.load_run(record.path)._record
    assert peaks_drawn(loaded).tolist() == [150e6, *[90e6] * 9, 20e6]
    assert list(loaded.plan.layers) == list(record.plan.layers)
    text, _ = run_summary(loaded)
    assert "Peak memory: 150.0 MB, against a limit of 100.0 MB" in text
    assert "Fallback, batch split (memory): It saved 30 MB." in text


def test_one_high_peak_in_a_long_run_is_drawn_at_its_height():
    record = make_record(epochs=0)
    add_steps(record, loss=np.ones(5000))  # From before a resume, with no peaks.
    for step in range(5000):
        record.add_step({"loss": 1.0}, 100 + step, 32, peak=8e6 if step == 1234 else 1e6)
    peaks = peaks_drawn(record)
    assert (np.isnan(peaks[0]), np.nanmax(peaks), peaks[-1]) == (True, 8e6, 1e6)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_run_of_an_earlier_release_opens_with_no_peak(tmp_path, name):
    state = report_state(wb.load_run(shutil.copytree(FIXTURES / name, tmp_path / "run"))._record)
    assert state["progress"]["memory"] > 0
    assert (state["progress"]["peak"], state["curves"]["memory"]) == (None, None)


def test_a_watched_loop_has_no_peak_and_cannot_be_told_to_recompute():
    model = Net()
    with wb.watch(model, gpu=wb.SimulatedGPU(), runs_dir=None) as session:
        session.log(loss=model(mx.array(X)).square().mean())
        carry_out({"action": "recompute", "layer": "body", "enabled": True}, front=session)
    widget = Dashboard(session).widget
    assert widget.progress["memory"] > 0
    assert (widget.progress["peak"], widget.controls["recomputes"]) == (None, False)
    assert widget.recompute_rules == []


def test_the_command_sets_forbids_and_removes_a_rule_on_recomputing():
    trainer = make_trainer()
    for enabled in (True, False, None):
        carry_out({"action": "recompute", "layer": "body", "enabled": enabled}, front=trainer)
        expected = [] if enabled is None else [{"layer": "body", "enabled": enabled}]
        assert Dashboard(trainer).widget.recompute_rules == expected


def test_a_comparison_has_the_peak_and_the_cures_of_the_runs_that_have_them():
    plain = wb.Run(make_record("plain"))
    columns = wb.compare([plain, wb.Run(make_tight_record())]).columns
    assert columns["peak_mb"] == [None, 150]
    assert columns["to_fit_memory"] == [None, "batch split, layers recomputed"]
    assert "peak_mb" not in wb.compare([plain]).columns


def test_a_printed_estimate_has_the_layers_that_keep_most():
    text = repr(make_estimate([f"block{index}." for index in range(PRINTED_LAYERS + 9)]))
    assert "activations and the rest 80.0 MB" in text
    assert ("block9." in text, "block10." in text, "10 more" in text) == (False, True, True)
