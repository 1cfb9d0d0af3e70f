"""Reports opened from a file with no network. The dashboard draws with the same code."""

import re

import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
from playwright.sync_api import expect

import workbench as wb
from tests.browser.plots import drawn, plot_of, wait_for_plot
from tests.profiler.models import after_long_work
from tests.widgets.models import X, Y, make_trainer
from tests.widgets.records import (
    MARKUP,
    add_steps,
    make_plan,
    make_record,
    make_record_named,
    make_tight_record,
)
from workbench.records.logs import Fallback


def test_curves_keep_a_spike_under_smoothing_and_take_a_log_scale(open_report):
    record = make_record(epochs=1)
    loss = np.full(200_000, 0.01)
    loss[123_456] = 50
    add_steps(record, loss=loss)
    report = open_report(record)

    assert drawn(report, "loss", "plot.layout.yaxis.range[1]") >= 50
    assert drawn(report, "loss", "plot.data.find(line => line.name == 'val_loss').x") == [100]
    expect(report.locator(".wb-caption .wb-name")).to_have_text(
        ["loss", "accuracy", "gradient norm", "learning rate"]
    )
    peak = "Math.max(...plot.data.find(line => line.name == 'loss').y.slice(50))"
    before = drawn(report, "loss", peak)
    report.get_by_label("Smoothing").fill("0.98")
    wait_for_plot(report, "loss", f"{peak} < {before} / 3")
    assert drawn(report, "loss", "plot.layout.yaxis.range[1]") >= 50
    report.get_by_role("button", name="Log").click()
    wait_for_plot(report, "loss", "plot.layout.yaxis.type == 'log'")


def test_names_and_messages_stay_text(open_report):
    report = open_report(make_record_named(MARKUP))
    plot_of(report, "loss").hover()

    assert report.page.title() == MARKUP
    for part in (".wb-run", ".wb-message", ".wb-opener code", ".wb-name", ".wb-link", "dd"):
        expect(report.locator(part).get_by_text(MARKUP, exact=True).first).to_be_visible()
    expect(report.locator(".annotation-text").last).to_contain_text(MARKUP[:30])
    assert report.page.locator("img, a").count() == 0
    assert report.page.evaluate("window.ran") is None


def test_a_real_profile_and_check_are_in_it_with_their_names_as_text(open_report):
    name = MARKUP.replace(".", " ")

    class Named(nn.Module):
        def __call__(self, x):
            return self[name](x)

    class Slow(nn.Linear):
        """The chart labels only the layers that have a visible share of the time."""

        def __call__(self, x):
            return after_long_work(super().__call__(x))

    model = Named()
    model[name] = Slow(8, 2)
    gpu = wb.SimulatedGPU(skew={"addmm": 2.0})
    trainer = wb.Trainer(
        model, optim.SGD(0.1), "cross_entropy", gpu=gpu, runs_dir=None, compile=False
    )
    run = trainer.fit(X, Y, steps=2, verbose=False)
    wb.profile(trainer)
    wb.check(trainer)
    report = open_report(run._record)

    expect(report.locator(".wb-verdict")).to_contain_text("wrong value for addmm")
    expect(report.locator('tr[data-status="differs"]')).to_contain_text(name)
    expect(report.locator("[data-row]").get_by_text(name, exact=True)).to_be_visible()
    expect(report.locator(".slice text").filter(has_text=name)).to_have_count(1)
    expect(report.get_by_role("button", name="Apply")).to_have_count(0)
    assert report.page.locator("img, a").count() == 0


def test_a_machine_with_only_a_cpu(open_report, monkeypatch):
    monkeypatch.setenv("WORKBENCH_DEVICE", "cpu")
    trainer = make_trainer(gpu=None, compile=False)
    run = trainer.fit(X, Y, steps=1, verbose=False)
    wb.profile(trainer)
    wb.check(trainer)
    report = open_report(run._record)
    expect(report.get_by_text("CPU only")).to_be_visible()
    expect(report.locator(".wb-verdict")).to_contain_text("Nothing was compared")
    assert drawn(report, "timeline", "plot.layout.yaxis.ticktext") == ["CPU"]


def test_500_layers_are_filtered_and_reached_from_the_log(open_report):
    record = make_record(epochs=1)
    record.plan = make_plan([f"block{index}" for index in range(500)])
    row = Fallback("block471", "addmm", "unsupported", "gpu", "cpu", "No kernel.", "", "net.py:7")
    record.fallbacks.add([row], step=3, count=98)
    report = open_report(record)
    rows = report.locator("[data-layer]")

    expect(rows).to_have_count(503)
    expect(report.locator(".wb-crossings")).to_have_text("499 crossings")
    expect(report.get_by_label("block1 on cpu")).to_have_attribute("aria-pressed", "true")
    expect(report.get_by_label("block1 on gpu")).to_be_disabled()
    report.get_by_label("Filter layers").fill("BLOCK12 cpu")
    expect(rows).to_have_count(1 + 5)  # The model, and the odd blocks from 121 to 129.

    expect(report.locator(".wb-fallback")).to_contain_text("98 steps, from step 3")
    report.locator(".wb-fallback").get_by_role("button", name="block471").click()
    expect(report.get_by_label("Filter layers")).to_have_value("")
    expect(report.locator(".wb-selected")).to_be_in_viewport()
    expect(report.locator(".wb-selected.wb-op")).to_contain_text("addmm")


def test_a_run_that_was_short_of_memory_in_a_dark_and_narrow_page(open_report):
    report = open_report(make_tight_record(), color_scheme="dark")
    expect(report.locator('[data-stat="Peak memory"]')).to_contain_text("90 MB / 100 MB")
    assert drawn(report, "peak memory", "plot.data[0].y.slice(0, 2)") == [150e6, 90e6]
    assert drawn(report, "peak memory", "plot.layout.shapes.map(line => line.y0)") == [100e6]
    expect(report.locator("header .wb-badge")).to_contain_text(["batch split", "layers recomputed"])
    assert not re.search("CPU|→|\\*|Pin", report.locator(".wb-log").inner_text())

    encoder = report.locator('[data-layer="encoder"]')
    expect(encoder).to_contain_text(re.compile("to fit.*30 MB"))
    expect(encoder.locator(".wb-kept i")).to_have_attribute("style", "width:75%")
    expect(report.locator(".wb-recompute:disabled")).to_have_count(3)  # Not the loss or optimizer.
    expect(report.get_by_label("encoder recompute")).to_have_attribute("aria-pressed", "true")
    expect(report.get_by_label("<model> recompute")).to_have_attribute("aria-pressed", "mixed")

    wide = drawn(report, "loss", "plot.layout.width")
    report.page.set_viewport_size({"width": 420, "height": 800})
    wait_for_plot(report, "loss", f"plot.layout.width < {min(wide, 420)}")
    assert report.page.evaluate("document.documentElement.scrollWidth") <= 420
    expect(report.locator(".wb")).to_have_css("background-color", "rgb(20, 22, 26)")


def test_without_javascript_the_results_are_still_there(open_report):
    report = open_report(make_record(), java_script_enabled=False)
    expect(report.get_by_role("cell", name="0.1667")).to_be_visible()
    expect(report.locator("svg polyline")).to_be_visible()
