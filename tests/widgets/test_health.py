"""The layers' figures and the Freeze toggle, as a panel sends them."""

import base64
import json

import numpy as np
import pytest

import workbench as wb
from tests.widgets.models import Net, X, Y, make_trainer
from tests.widgets.records import add_reading, make_record
from tests.widgets.test_dashboard import click
from workbench.widgets.dashboard import Dashboard
from workbench.widgets.health import Health
from workbench.widgets.live import RunPanel
from workbench.widgets.state import report_state


def table(state, packed, dtype="<f4"):
    """By layer, a value for each step."""
    rows = np.frombuffer(base64.b64decode(packed), dtype).reshape(len(state["layers"]), -1)
    return dict(zip(state["layers"], rows, strict=True))


def test_a_stored_run_shows_its_figures_and_its_freezing_with_no_toggle(tmp_path):
    trainer = make_trainer(runs_dir=tmp_path, stats_every=2)
    widget = Dashboard(trainer).widget
    assert widget.health is None and widget.controls["freezes"]

    def freeze(event):
        if isinstance(event, wb.StepFinished) and event.step == 2:
            click(widget, "freeze", layer="head", frozen=True)

    run = trainer.fit(X, Y, steps=4, callbacks=[freeze], verbose=False)
    stored = RunPanel(wb.load_run(run.path)).widget
    assert stored.health == widget.health == report_state(run._record)["health"]
    assert stored.health["steps"] == [2, 4]
    expected = [row.output_std for row in run.layer_stats if row.layer == "head"]
    assert table(stored.health, stored.health["figures"]["output_std"])["head"].tolist() == expected
    assert stored.curves["markers"] == [{"step": 3, "text": "freeze head"}]
    assert [row["trainable"] for row in stored.plan["layers"] if row["layer"] == "head"] == [0]
    assert not stored.controls.get("freezes")


def test_a_watched_loop_cannot_be_frozen():
    with wb.watch(model := Net(), runs_dir=None, verbose=False) as session:
        widget = Dashboard(session).widget
        click(widget, "freeze", layer="head", frozen=True)
    assert not widget.controls["freezes"] and model.head.trainable_parameters()


def test_layers_that_come_and_go_keep_their_own_values():
    record = make_record()
    add_reading(record, 1, ("", "old", "head"), output_std=[1, 2, 3])
    add_reading(record, 2, ("", "head", "new"), output_std=[4, np.inf, 6])
    state = json.loads(json.dumps(Health(record).state(), allow_nan=False))
    expected = {"": [1, 4], "head": [3, np.inf], "new": [np.nan, 6], "old": [2, np.nan]}
    assert state["layers"] == list(expected)
    np.testing.assert_equal(table(state, state["figures"]["output_std"]), expected)


def test_a_thousand_layers_are_bounded_and_no_fault_is_lost():
    record, layers = make_record(), [f"blocks.{n}" for n in range(1000)]
    for step in range(1, 100):
        add_reading(record, step, layers, {layers[step]: "saturated"}, grad_norm=step)
    state = Health(record).state()
    assert len(json.dumps(state)) < 650_000
    assert state["steps"][:2] == [1, 2] and state["steps"][-1] == 99
    assert table(state, state["figures"]["grad_norm"])["blocks.7"].tolist() == state["steps"]
    past = table(state, state["past_faults"], np.uint8)
    assert [layer for layer in layers if past[layer].any()] == layers[1:100]
    assert state["faults"] == [["blocks.99", "saturated"]]


def test_the_state_is_made_again_only_when_the_readings_change():
    health = Health(record := make_record())
    add_reading(record, 1)
    add_reading(record, 2)
    first = health.state()
    record.add_step({"loss": 1.0}, 9.0, 32)
    assert health.state() is first
    record.layer_stats.forget_after(1)
    add_reading(record, 3)
    assert health.state()["steps"] == [1, 3]


@pytest.mark.parametrize(
    ("settings", "status", "reason"),
    [
        ({"stats_every": 0}, "running", "stats_every=0"),
        ({}, "running", "yet"),
        ({}, "stopped", "release"),
    ],
)
def test_a_run_without_readings_says_why(settings, status, reason):
    record = make_record(**settings)
    record.status = status
    assert reason in Health(record).state()["absent"]
