"""The panels in real JupyterLab, over a real kernel that is training."""

import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.browser.lab import KERNEL_IS_IDLE, ROOT
from tests.browser.plots import drawn, wait_for_plot

LAST_STEP = "plot.data.find(line => line.name == 'loss').x.at(-1)"
START = "run = trainer.start(X, Y, steps=FOREVER, validation_split=0.25, callbacks=[slowly])"


@pytest.fixture(scope="module")
def opened(lab, browser):
    notebook = lab.open(browser, "dashboard.ipynb")
    yield notebook
    notebook.close()


@pytest.fixture
def notebook(opened):
    opened.clear()
    opened.execute("from tests.widgets.models import *\nrun = None")
    yield opened
    if not opened.page.evaluate(KERNEL_IS_IDLE):
        opened.command("notebook:interrupt-kernel")
    opened.execute("globals().get('run') and run.stop()")
    errors, opened.errors[:] = list(opened.errors), []
    assert not errors, "\n".join(errors)


def start(notebook, options=""):
    output = notebook.run(f"trainer = make_trainer({options})\n{START}\ntrainer")
    wait_for_steps(output)
    return output


def wait_for_steps(output):
    wait_for_plot(output, "loss", f"{LAST_STEP} > {drawn(output, 'loss', LAST_STEP)}")


def button(output, name):
    return output.get_by_role("button", name=name, exact=True)


def expect_status(output, status):
    expect(output.locator(".wb-status")).to_have_text(status)


def test_curves_grow_a_click_moves_a_layer_and_stop_stops(notebook):
    output = start(notebook)
    expect(output.locator("[data-wb-saved]")).to_be_hidden()
    for part in (button(output, "Stop"), button(output, "head on cpu"), output.locator(".wb-main")):
        expect(part).to_be_in_viewport()

    button(output, "head on cpu").click()
    expect(button(output, "head on cpu")).to_have_attribute("aria-pressed", "true")
    expect(button(output, "head on gpu")).to_have_attribute("aria-pressed", "false")
    wait_for_plot(output, "loss", "plot.layout.shapes?.length == 1")
    traced = "{op.device for op in run._record.plan.ops if op.layer == 'head'}"
    assert notebook.value(f"[run.status, *{traced}]") == ["running", "cpu"]

    button(output, "Pause").click()
    expect_status(output, "paused")
    paused_at = notebook.value("run.step")
    wait_for_plot(output, "loss", f"{LAST_STEP} == {paused_at}")
    assert notebook.value("run.step") == paused_at
    button(output, "Resume").click()
    wait_for_steps(output)

    button(output, "Stop").click()
    expect_status(output, "stopped")
    expect(button(output, "Stop")).to_be_disabled()
    wait_for_plot(output, "loss", f"{LAST_STEP} == {notebook.value('run.step')}")


def test_the_keyboard_moves_an_op_while_the_cell_awaits_the_run(notebook):
    output = notebook.run(f"trainer = make_trainer()\ndisplay(trainer)\n{START}\nawait run")
    wait_for_steps(output)
    output.locator('[data-layer="head"] .wb-opener').click()
    toggle = button(output, "head addmm on cpu")
    for key, name in [("Enter", "head addmm on cpu"), ("Space", "head addmm on gpu")]:
        button(output, name).press(key)
        expect(button(output, name)).to_have_attribute("aria-pressed", "true")
        expect(button(output, name)).to_be_focused()
    toggle.click()
    expect(toggle).to_have_attribute("aria-pressed", "true")
    button(output, "Remove the rule for head addmm").click()
    expect(toggle).to_have_attribute("aria-pressed", "false")
    button(output, "Stop").click()
    notebook.wait_until_idle()
    assert notebook.value("trainer.placement['rules']") == []
    expect(output.locator(".wb")).to_have_count(1)


def test_a_fallback_is_copied_and_pinned_and_the_learning_rate_is_set(notebook):
    output = start(notebook)
    row = output.locator(".wb-fallback").filter(has_text="unsupported")
    button(row, "Copy report").click()
    expect(button(row, "Copied")).to_be_visible()
    report = notebook.page.evaluate("navigator.clipboard.readText()")
    assert notebook.value("trainer.fallbacks[0].message") in report
    assert f"mlx {notebook.value('mx.__version__')}" in report
    assert "simulated" in report

    button(row, "Pin as rule").click()
    expect(button(row, "Pinned")).to_be_disabled()
    assert notebook.value("trainer.placement['rules']") == [
        {"layers": "whiten", "op": "linalg.eigh", "device": "cpu"}
    ]

    rate = output.get_by_label("Learning rate")
    rate.fill("fast")
    rate.press("Enter")
    expect(output.get_by_role("alert")).to_contain_text("'fast' is not a learning rate")
    expect(rate).to_have_value("0.01")
    rate.fill("2.5e-1")
    rate.press("Enter")
    wait_for_plot(output, "learning_rate", "plot.data.at(-1).y.at(-1) == 0.25")
    expect(output.get_by_role("alert")).to_have_count(0)


def test_a_blocking_fit_shows_live_curves_and_one_dashboard(notebook, lab):
    output = notebook.run(
        "import os\n"
        "def until_told(event):\n"
        "    if os.path.exists('enough'): raise wb.StopTraining\n"
        "trainer = make_trainer()\n"
        "trainer.fit(X, Y, steps=FOREVER, callbacks=[slowly, until_told])"
    )
    wait_for_steps(output)
    expect(output.locator(".wb-hint")).to_contain_text("trainer.start")
    expect(button(output, "Stop")).to_be_disabled()
    expect(button(output, "head on cpu")).to_be_disabled()
    (lab.folder / "enough").touch()
    expect_status(output, "stopped")
    notebook.wait_until_idle()
    expect(button(output, "head on cpu")).to_be_enabled()
    expect(output.locator("[data-wb-saved]")).to_have_count(1)


def test_a_run_in_another_process_is_followed_and_compared(notebook, lab):
    script = (
        "from tests.widgets.models import *\n"
        f"trainer = make_trainer(name='script', runs_dir={str(lab.folder / 'runs')!r})\n"
        "def announce(event): getattr(event, 'step', 0) == 1 and print(flush=True)\n"
        "trainer.fit(X, Y, steps=FOREVER, verbose=False, callbacks=[slowly, announce])"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE
    ) as child:
        try:
            child.stdout.readline()
            (folder,) = (lab.folder / "runs").glob("script*")
            output = notebook.run(f"wb.load_run({str(folder)!r})")
            wait_for_steps(output)
            expect(output.locator(".wb-hint")).to_contain_text("Another process")
        finally:
            child.kill()
    expect_status(output, "crashed")

    notebook.execute("make_trainer(name='here', runs_dir='runs').fit(X, Y, verbose=False)")
    output = notebook.run("wb.compare('runs')")
    expect(output.get_by_role("row", name="status")).to_contain_text(
        re.compile("finished.*crashed")
    )
    here = "plot.data.find(line => line.name?.startsWith('here'))"
    assert drawn(output, "loss", f"{here}.x") == list(range(1, 9))
    button(output, "By time").click()
    seconds = notebook.value("wb.compare('runs').columns['seconds'][0]")
    wait_for_plot(output, "loss", f"Math.abs({here}.x.at(-1) - {seconds}) < 1e-4")
    output.locator(".wb-legend").first.click()
    wait_for_plot(output, "loss", f"!{here}")


def test_profile_and_autoplace_during_a_run(notebook):
    output = start(notebook)
    output.get_by_role("tab", name="Profile").click()
    button(output, "Profile").click()
    expect(output.locator(".wb-sentences")).to_contain_text("The rows are timed one op at a time")
    measured = notebook.value("run._record.attachments['profile']")
    slowest = max(measured["layers"], key=lambda row: row["self_ms"])["layer"]
    rows = output.locator("[data-row]")
    expect(rows.first).to_have_attribute("data-row", slowest)
    assert drawn(output, "timeline", "plot.data[0].x") == [s["ms"] for s in measured["timeline"]]
    expect(output.locator('[data-chart="icicle"] .slice').first).to_be_visible()
    expect(output.locator('[data-chart="memory"]')).to_contain_text("Weights712 B")
    button(output, "Layer").click()
    expect(rows.last).to_have_attribute("data-row", "whiten")

    button(output, "head on cpu").click()
    expect(button(output, "head on cpu")).to_have_attribute("aria-pressed", "true")
    button(output, "Profile").click()
    button(output, "Before and after").click()
    bars = output.locator('[data-row="head"] .wb-track i:first-child')
    expect(bars).to_have_class([re.compile("wb-gpu"), re.compile("wb-cpu")])

    button(output, "Autoplace").click()
    expect(output.locator(".wb-autoplace")).to_contain_text("before")
    output.get_by_role("tab", name="Training").click()
    wait_for_steps(output)


def test_check_names_the_fault_and_one_click_cures_it(notebook):
    output = start(notebook, "gpu=wb.SimulatedGPU(skew_gradient={'tanh': 3.0})")
    output.get_by_role("tab", name="Check").click()
    button(output, "Check").click()
    expect(output.get_by_role("alert")).to_contain_text("wrong gradient for tanh")
    expect(output.locator('tr[data-status="differs"]')).to_contain_text("body.layers.1")
    button(output, "Apply").click()
    expect(button(output, "Apply")).to_have_count(0)
    assert notebook.value("[run.status, wb.check(trainer).ok]") == ["running", True]
    expect(output.locator(".wb-verdict")).to_contain_text("agree")


def test_results_shown_by_themselves(notebook):
    notebook.execute("trainer = make_trainer(gpu=wb.SimulatedGPU(skew={'tanh': 1.5}))")
    output = notebook.run("display(wb.check(trainer, X[:32], Y[:32]))")
    button(output, "Apply").click()
    expect(output.locator(".wb-verdict")).to_contain_text("have been placed")

    output = notebook.run("trainer.plan(X[:32], Y[:32])")
    expect(output.locator(".wb-crossings")).to_have_text("4 crossings")  # Around eigh and tanh.

    output = notebook.run("wb.profile(trainer, X[:32], Y[:32])")
    button(output, "head on cpu").click()
    expect(button(output, "head on cpu")).to_have_attribute("aria-pressed", "true")
    assert notebook.value("trainer.placement['rules'][-1]['layers']") == "head"

    output = notebook.run("trainer.plan(X[:32], Y[:32]).segments")
    expect(output.get_by_role("columnheader", name="first_layer")).to_be_visible()


def test_it_follows_the_theme_and_survives_a_reload(notebook):
    output = start(notebook)
    button(output, "head on cpu").click()
    label = output.locator(".wb-main .ytick text").first
    light = label.evaluate("label => getComputedStyle(label).fill")
    notebook.set_theme("Dark")
    expect(label).not_to_have_css("fill", light)
    expect(output.locator(".wb")).to_have_css("background-color", "rgb(17, 17, 17)")

    before = notebook.value("run.step")
    # The widget manager loses any widget whose state arrives just as its 2 s wait for it ends.
    lost = output.get_by_text("model not found")
    for _ in range(4):
        notebook.reload()
        output.locator(".wb").or_(lost).wait_for(state="attached")
        if not lost.count():
            break
    assert drawn(output, "loss", LAST_STEP) >= before
    expect(button(output, "head on cpu")).to_have_attribute("aria-pressed", "true")
    button(output, "Stop").click()
    expect_status(output, "stopped")


def test_a_saved_notebook_shows_the_result_without_its_kernel(notebook):
    output = notebook.run("trainer = make_trainer()\ndisplay(trainer)\nrun = trainer.start(X, Y)")
    expect(output.locator("[data-wb-saved]")).to_contain_text("finished, 8 steps")
    loss = notebook.value("run.history['loss'][-1]")
    notebook.restart_kernel()
    expect(output.locator(".wb-hint")).to_contain_text("kernel has gone")
    expect(button(output, "head on cpu")).to_be_disabled()

    notebook.reload()
    expect(output.get_by_role("cell", name=f"{loss:.4g}", exact=True).first).to_be_visible()
    expect(output.locator("svg polyline")).to_be_visible()
    expect(output.locator(".jp-OutputArea-child").first).to_be_hidden()
