"""The layers' health in a report, which the dashboard's own code draws."""

from dataclasses import replace

import numpy as np
from playwright.sync_api import expect

from tests.browser.plots import wait_for_plot
from tests.widgets.records import MARKUP, add_reading, make_plan, make_record
from workbench.records.logs import Finding
from workbench.records.plan import PlannedLayer
from workbench.records.rows import Rows

LAYERS = ["", "block", *(f"block.{n}" for n in range(30)), MARKUP]
BRIGHTNESS = """(canvas, row) => {
    const [r, g, b] = canvas.getContext("2d").getImageData(2, row, 1, 1).data;
    return r + g + b;
}"""


def sick_record():
    """`block` is folded. One fault in it has been cured, and two stand."""
    record, plan = make_record(), make_plan(LAYERS[1:])
    rows = [replace(r, parent="block") if r.layer.startswith("block.") else r for r in plan.layers]
    record.plan = replace(plan, layers=Rows(PlannedLayer, rows))
    standing = {"block.2": "dead-relu", "block.5": "exploding", MARKUP: "unheard-of"}
    for step, faults in {1: {"block.0": "saturated"}, 2: {}, 8: standing}.items():
        spread = np.ones(len(LAYERS))
        spread[[2, 7]] = 1e-3, 10.0**step
        add_reading(record, step, LAYERS, faults, output_std=spread, zero_share=0.5)
    record.findings += [
        Finding("saturated", "block.0", 1, "Flat."),
        Finding("exploding", "block.5", 8, "Huge."),
    ]
    return record


def test_a_mark_on_a_folded_block_leads_to_the_worst_layer(open_report):
    report = open_report(sick_record(), viewport={"width": 520, "height": 900})
    inspected, heat = report.locator(".wb-inspected"), report.locator(".wb-heat")
    expect(report.locator(".wb-mark")).to_have_count(3)
    expect(report.locator(".wb-findings .wb-banner", has_text="cleared")).to_contain_text("Flat.")
    assert report.locator(".wb-tree").evaluate("tree => tree.scrollWidth == tree.clientWidth")

    report.locator(".wb-mark").last.click()
    expect(inspected).to_have_attribute("data-inspected", MARKUP)
    expect(inspected.locator(".wb-banner")).to_contain_text("unheard-of")
    report.get_by_label("block fault: exploding in block.5, and 1 more fault").click()
    expect(inspected.locator(".wb-banner")).to_contain_text("Huge.")
    expect(report.locator('[data-layer="block.5"] .wb-mark')).to_be_visible()
    expect(report.locator('[data-layer="block.0"] .wb-mark')).to_have_count(0)
    expect(inspected.locator(".wb-histogram-axis span")).to_have_text(["-2", "2", "6"])
    expect(inspected.locator(".wb-freeze")).to_be_disabled()
    wait_for_plot(inspected, "output_std", "plot.data[0].y.join() == '10,100,100000000'")

    # On a linear scale, the first two would look the same.
    faint, usual, huge = (heat.locator("canvas").evaluate(BRIGHTNESS, row) for row in (2, 3, 7))
    assert faint + 30 < usual < huge
    report.page.keyboard.press("ArrowDown")
    expect(inspected).to_have_attribute("data-inspected", "block.6")
    heat.locator(".wb-heat-cells").click(position={"x": 5, "y": 15})
    expect(inspected).to_have_attribute("data-inspected", "block")

    report.get_by_label("Figure", exact=True).last.select_option("grad_norm")
    expect(report.locator(".wb-health")).to_contain_text("was not measured")
    expect(report.locator("button.wb-spark")).to_have_count(0)
    assert report.page.evaluate("window.ran") is None
