"""What the panels are sent of logged numbers and samples."""

import base64
import io
import json

import numpy as np
import plotly.graph_objects as go
import pytest
from PIL import Image

from tests.widgets.records import add_steps, make_record
from workbench.engine.training.logged_values import converted
from workbench.widgets import samples
from workbench.widgets.curves import Curves
from workbench.widgets.safe_figure import safe_figure
from workbench.widgets.saved import run_summary
from workbench.widgets.state import progress_state


def unpacked(text, dtype="<f4"):
    return np.frombuffer(base64.b64decode(text), dtype).tolist()


def lines_of(curves):
    return {line["name"]: line for line in curves.state()["lines"]}


def log(record, **values):
    record.log(*converted(values))


def test_a_curve_follows_a_replaced_point_and_an_epoch_that_was_open():
    record = make_record(epochs=1)
    record.status, curves = "running", Curves(record)
    log(record, score=1)
    add_steps(record, loss=[1, 1])
    with record.closing_epoch({"val_loss": 7}):
        for value in (2, 3):
            log(record, score=value)
            line = lines_of(curves)["score"]
    assert (unpacked(line["mean"]), unpacked(line["steps"], "<f8")) == ([1, 3], [100, 102])
    assert unpacked(lines_of(curves)["val_loss"]["mean"]) == [0.5, 7]
    assert curves.state() == Curves(record).state()
    assert ["score", "3", "3"] in map(str.split, run_summary(record)[0].splitlines())


@pytest.mark.parametrize(
    ("given", "axis"),
    [
        ([10, 20, 50, 60], [10, 20, 50, 60]),
        ([np.nan, 20, np.nan, 40], [10, 20, 30, 40]),
        ([1, 2, 1, 2], None),
    ],
)
def test_a_loops_own_step_is_the_axis_while_it_rises(given, axis):
    record = make_record(epochs=0, loop="watch")
    add_steps(record, loss=[4, 3, 2, 1], step=given)
    record.add_epoch({"val_loss": 1})
    state, lines = Curves(record).state(), lines_of(Curves(record))
    assert (state["labels"] and unpacked(state["labels"], "<f8")) == axis
    assert ("step" in lines) == (axis is None)
    assert axis is None or unpacked(lines["val_loss"]["labels"], "<f8") == axis[-1:]


def test_monitors_are_captioned_and_validations_are_counted():
    record = make_record(epochs=2, validate_every=100)
    add_steps(record, **{"learning_rate_2": [1], "critic/grad_norm": [1], "critic/loss": [1]})
    lines = lines_of(Curves(record))
    assert lines["learning_rate_2"]["monitor"] == {
        "caption": "learning rate, group 2",
        "is_rate": True,
    }
    assert lines["critic/grad_norm"]["monitor"] == {
        "caption": "critic: gradient norm",
        "is_rate": False,
    }
    assert "monitor" not in lines["critic/loss"] and progress_state(record)["validations"] == 2


def test_state_and_reports_stay_bounded(monkeypatch):
    monkeypatch.setattr(samples, "MAX_STOPS", 11)
    record = make_record(epochs=0)
    log(record, once=np.zeros((8, 4096), np.uint8))
    for step in range(1, 101):
        add_steps(record, loss=[1])
        log(record, text=f"{step:<30000}")
    views = samples.SampleViews(record.media)
    assert [step for _, step in views.state()["stops"]] == list(range(0, 101, 10))
    image, text = views.state()["latest"]["items"]
    assert Image.open(io.BytesIO(base64.b64decode(image["value"].split(",")[1]))).size == (1024, 2)
    assert text["value"] == f"{100:<20000}" and "first 20,000" in text["note"]
    assert int(views.at(37)["items"][1]["value"]) == 37

    monkeypatch.setattr(samples, "REPORT_BYTES", 130_000)
    report = views.for_report()
    assert [step for _, step in report["stops"]] == [0, 20, 40, 60, 80, 100]
    assert len(report["items"]) == 6 and report["total"] == 101


def test_a_figure_keeps_its_data_and_loses_what_could_fetch():
    address = "linked.png"
    figure = go.Figure([go.Heatmap(z=np.eye(2), name="<b>a</b> < b"), go.Scattergeo(lat=[1])])
    figure.add_layout_image(source=address)
    figure.layout.template.layout.images = [{"source": address, "name": "mark"}]
    figure.layout.updatemenus = [{"buttons": [{"args": ["images[0].source", address]}]}]
    figure.layout.title = '<a href="#x">link</a>'
    text, note = safe_figure(figure.to_json().encode())
    [trace] = json.loads(text)["data"]
    assert trace["z"] == json.loads(figure.to_json())["data"][0]["z"]
    assert trace["name"] == "<b>a</b> &lt; b" and address not in text and "<a" not in text
    assert "controls and animation, linked images, maps" in note
