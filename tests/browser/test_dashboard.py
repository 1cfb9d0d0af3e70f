"""The panels in real JupyterLab, over a real kernel that is training."""

import os
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.browser.lab import KERNEL_IS_IDLE
from tests.browser.plots import drawn, wait_for_plot
from tests.widgets.elsewhere import training
from tests.widgets.records import MARKUP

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
    output.locator(".wb-fallback").first.wait_for()  # The first step leaves this row.
    return output


def wait_for_steps(output):
    wait_for_plot(output, "loss", f"{LAST_STEP} > {drawn(output, 'loss', LAST_STEP)}")


def button(output, name):
    return output.get_by_role("button", name=name, exact=True)


def expect_status(output, status):
    expect(output.locator(".wb-status")).to_have_text(status)


def test_curves_grow_a_click_moves_a_layer_and_stop_stops(notebook):
    output = start(notebook)
    wait_for_steps(output)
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
    expect_status(output, "running")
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


def test_a_layer_is_recomputed_mid_run_and_a_second_click_takes_that_back(notebook):
    output, keys = start(notebook), notebook.page.keyboard
    body, rules = button(output, "body recompute"), "trainer.placement.get('recompute', [])"
    button(output, "whiten on gpu").press("ArrowLeft")
    for key in ("ArrowDown", "Space"):
        keys.press(key)
    expect(body).to_have_attribute("aria-pressed", "true")
    assert notebook.value(rules) == [{"layers": "body", "enabled": True}]
    keys.press("Enter")
    expect(body).to_have_attribute("aria-pressed", "false")
    assert notebook.value(f"[run.status, {rules}]") == ["running", []]

    # Under a wider rule, only a rule that forbids it can turn one layer off.
    notebook.execute("trainer.recompute('*'); trainer.recompute('body')")
    expect(body).to_have_attribute("aria-pressed", "true")
    body.click()
    expect(body).to_have_attribute("aria-pressed", "false")
    assert notebook.value(rules)[-1] == {"layers": "body", "enabled": False}


def test_a_layer_is_frozen_mid_run_by_a_click_and_while_paused_by_a_cell(notebook):
    output = start(notebook)
    button(output, "body freeze").click()
    expect(button(output, "body freeze")).to_have_attribute("aria-pressed", "true")
    expect(button(output, "<model> freeze")).to_have_attribute("aria-pressed", "mixed")
    wait_for_plot(output, "loss", "plot.layout.annotations.at(-1)?.text == 'freeze body.layers.0'")
    button(output, "head freeze").click()
    expect(output.get_by_role("alert")).to_contain_text("nothing to train")
    notebook.run("run.pause(); trainer.model.body.unfreeze();")
    expect(button(output, "body freeze")).to_have_attribute("aria-pressed", "false")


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


def test_a_run_in_another_process_is_controlled_and_compared(notebook, lab):
    with training(lab.folder / "runs", name="script") as child:
        output = notebook.run(f"wb.load_run({str(child.folder)!r})")
        second = notebook.run(f"wb.load_run({str(child.folder)!r})")
        wait_for_steps(output)
        button(output, "head on cpu").click()
        expect(button(second, "head on cpu")).to_have_attribute("aria-pressed", "true")
        button(second, "Pause").click()
        expect_status(output, "paused")
    expect_status(output, "crashed")
    expect(button(output, "head on gpu")).to_be_disabled()

    notebook.execute("make_trainer(name='here', runs_dir='runs').fit(X, Y, verbose=False)")
    output = notebook.run("wb.compare('runs')")
    for name, status in {"here": "finished", "script": "crashed"}.items():
        expect(output.locator(".wb-runs tbody tr", has_text=name)).to_contain_text(status)
    here = "plot.data.find(line => line.name?.startsWith('here'))"
    assert drawn(output, "loss", f"{here}.x") == list(range(1, 9))
    button(output, "By time").click()
    seconds = notebook.value("wb.compare('runs').columns['seconds'][0]")
    wait_for_plot(output, "loss", f"Math.abs({here}.x.at(-1) - {seconds}) < 1e-4")
    output.get_by_role("checkbox", name="here").click()
    wait_for_plot(output, "loss", f"!{here}")

    # The curves of a run beyond the leading ones come from the kernel when it is picked.
    notebook.execute("from tests.widgets.records import make_record")
    output = notebook.run("wb.compare(wb.Run(make_record(f'of {n}', n)) for n in range(1, 10))")
    output.get_by_role("checkbox", name="of 1").click()
    wait_for_plot(output, "loss", "plot.data.find(line => line.name == 'of 1')?.x.length == 100")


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

    output = notebook.run("from tests.widgets.records import *\nmake_estimate([MARKUP, 'head'])")
    expect(output.locator(".wb-warn .wb-verdict")).to_contain_text("split in two")
    expect(output.locator('[data-stat="Peak"]')).to_contain_text("120 MB 120% of the limit")
    expect(output.locator('[data-stat="Largest batch"]')).to_contain_text("24")
    expect(output.locator(".wb-opener code")).to_have_text(["<model>", MARKUP, "head"])
    assert output.locator("img, a").count() == 0


def test_a_page_that_is_busy_while_the_panel_opens_still_follows_the_run(notebook):
    # anywidget makes an address for the panel's code just after it starts its 2 s timer.
    notebook.page.evaluate(
        """() => {
            const create = URL.createObjectURL;
            URL.createObjectURL = (blob) => {
                URL.createObjectURL = create;
                for (const until = Date.now() + 2200; Date.now() < until; );
                return create(blob);
            };
        }"""
    )
    output = start(notebook)
    button(output, "Stop").click()
    expect_status(output, "stopped")
    notebook.errors[:] = [e for e in notebook.errors if "Failed to initialize model" not in e]


def test_a_cell_that_is_run_again_shows_the_old_run_and_stops_it(notebook):
    output = start(notebook)
    notebook.execute("old = run")
    notebook.command("notebook:run-cell")
    expect(output.locator(".wb-others")).to_contain_text(
        "another run under way, which slows this one"
    )
    output.locator(".wb-others button").click()
    expect(output.locator(".wb-others")).to_have_count(0)
    assert notebook.value("[old.status, run.status]") == ["stopped", "running"]


def test_a_second_run_starts_with_its_own_rows_and_no_zoom(notebook):
    output = start(notebook)
    wait_for_steps(output)
    box = output.locator(".wb-main .nsewdrag").bounding_box()
    notebook.execute("run.stop()")
    mouse = notebook.page.mouse
    mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 60)
    mouse.down()
    mouse.move(box["x"] + 0.9 * box["width"], box["y"] + 62, steps=4)
    mouse.up()
    wait_for_plot(output, "loss", "!plot.layout.xaxis.autorange")
    notebook.execute("run = trainer.start(X, Y, steps=2)")
    wait_for_plot(output, "loss", f"plot.layout.xaxis.autorange && {LAST_STEP} == 2")
    expect(output.locator(".wb-fallback")).to_contain_text("2 steps, from step 1")


def test_an_error_names_its_callback_and_line_and_a_nan_is_said_once(notebook):
    output = notebook.run(
        "def report(event):\n    return 1 / 0\n"
        "trainer = make_trainer()\nrun = trainer.start(X, Y, callbacks=[report])\ntrainer"
    )
    expect(output.get_by_role("alert")).to_contain_text(
        re.compile(r"by the callback report, after step 1.\s+Cell In\[\d+\]:2: return 1 / 0")
    )
    output = notebook.run(
        "trainer = make_trainer()\ntrainer.model.head.weight *= np.inf\n"
        "run = trainer.start(X, Y)\ntrainer"
    )
    expect_status(output, "failed")
    assert output.inner_text().count(notebook.value("run.findings[0].message")) == 1


def test_an_error_is_printed_when_the_trainers_dashboard_has_been_deleted(notebook):
    expect_status(notebook.run("trainer = make_trainer()\ntrainer"), "ready")
    notebook.clear()
    output = notebook.run("run = trainer.start(X, Y, callbacks=[lambda event: 1 / 0])")
    expect(output).to_contain_text("failed: ZeroDivisionError")


def test_buttons_that_cannot_work_yet_say_why(notebook):
    output = notebook.run("trainer = make_trainer()\ntrainer")
    for name in ("Profile", "Check"):
        output.get_by_role("tab", name=name).click()
        expect(button(output, name)).to_be_disabled()
        expect(output.locator(".wb-obstacle")).to_contain_text("until a run has begun")
    notebook.execute("trainer.fit(X[:67], Y[:67], batch_size=64, verbose=False)")
    button(output, "Check").click()
    expect(output.locator(".wb-taken")).to_contain_text("step 2 of 'Net', on a batch of 64 x 8")
    notebook.execute("trainer.place('head', 'cpu')")
    expect(output.locator(".wb-neutral .wb-verdict")).to_contain_text("another placement")


def test_keys_stay_in_the_panel_and_the_focus_is_never_lost(notebook):
    output, keys = start(notebook), notebook.page.keyboard
    cells = notebook.page.locator(".jp-Notebook .jp-Cell").count()
    button(output, "head on gpu").press("x")
    keys.press("Enter")  # It is already there.
    output.get_by_label("Smoothing").press("ArrowRight")
    expect(output.get_by_label("Smoothing")).to_have_value("0.62")
    assert notebook.page.locator(".jp-Notebook .jp-Cell").count() == cells
    assert notebook.value("trainer.placement['rules']") == []

    button(output, "Pause").press("Enter")
    expect(button(output, "Resume")).to_be_focused()
    output.locator(".wb-fallback .wb-link").press("Enter")
    expect(output.locator('[data-op="linalg.eigh"] .wb-opener')).to_be_focused()
    expect(output.locator('[data-op="linalg.eigh"]')).to_be_in_viewport()
    button(output, "Pin as rule").press("Enter")
    expect(button(output, "Copy report")).to_be_focused()
    button(output, "Remove the rule for whiten linalg.eigh").press("Enter")
    expect(button(output, "Pin as rule")).to_be_enabled()
    expect(output.locator('[data-op="linalg.eigh"] :focus')).to_have_count(1)

    output.get_by_label("Filter layers").fill("linear addmm")
    expect(output.locator('[data-op="addmm"]')).to_have_count(2)
    expect(
        output.locator(".wb-tree [tabindex='0'], .wb-tree button:not([tabindex])")
    ).to_have_count(1)
    keys.press("Tab")
    for key in ("End", "ArrowUp", *["ArrowRight"] * 5, "Space"):
        keys.press(key)
    expect(button(output, "head on cpu")).to_have_attribute("aria-pressed", "true")


def test_a_widget_that_the_page_gave_up_on_comes_back(notebook):
    output = start(notebook)
    notebook.save()
    # The manager's fault needs its state to come late, and to be thought complete already.
    notebook.page.add_init_script(
        """if (!sessionStorage.done) Object.defineProperty(Object.prototype, "_restoredStatus", {
            get: () => true, set() {}, configurable: true });
        sessionStorage.done = true"""
    )
    notebook.execute("import asyncio, os")
    notebook.execute(
        "def block():\n"
        "    while not os.path.exists('go on'): time.sleep(0.05)\n"
        "asyncio.get_running_loop().call_later(0.2, block)"
    )
    notebook.page.reload()
    output.get_by_text("model not found").wait_for(state="attached")
    expect(output.locator("[data-wb-saved]")).to_contain_text("This view is not live")
    (notebook.folder / "go on").touch()
    wait_for_steps(output)


def test_it_follows_the_theme_and_survives_a_reload(notebook):
    output = start(notebook)
    button(output, "head on cpu").click()
    label = output.locator(".wb-main .ytick text").first
    light = label.evaluate("label => getComputedStyle(label).fill")
    notebook.set_theme("Dark")
    expect(label).not_to_have_css("fill", light)
    expect(output.locator(".wb")).to_have_css("background-color", "rgb(17, 17, 17)")

    before = notebook.value("run.step")
    notebook.reload()
    assert drawn(output, "loss", LAST_STEP) >= before
    expect(button(output, "head on cpu")).to_have_attribute("aria-pressed", "true")
    button(output, "Stop").click()
    expect_status(output, "stopped")
    steps = notebook.value("run.step")
    expect(output.locator("[data-wb-saved]")).to_contain_text(f"stopped, {steps} steps")
    notebook.save()
    stored = (notebook.folder / "dashboard.ipynb").read_text()
    assert (f"stopped, {steps} steps" in stored, "running" in stored) == (True, False)
    assert "<polyline" in stored


def test_after_the_kernel_dies_the_header_says_so_and_how_to_resume(notebook):
    output = start(notebook, "runs_dir='runs'")
    folder = notebook.value("str(run.path)")
    followed = notebook.run("wb.load_run(run.path)")
    expect_status(followed, "running")
    os.kill(notebook.value("__import__('os').getpid()"), signal.SIGKILL)
    expect_status(output, "kernel gone")
    expect(output.locator('[data-stat="Time left"]')).to_have_count(0)
    expect(output.locator(".wb-resume")).to_contain_text(f"resume={folder!r}")
    expect(button(output, "Stop")).to_be_disabled()
    expect(output.locator(".wb-supervise")).to_contain_text("wb.launch(train)")
    # The panel of a folder cannot know which process trained it, or that it has died.
    expect_status(followed, "was running")
    expect(followed.locator(".wb-reopen")).to_contain_text(f'wb.load_run("{folder}")')
    expect(button(followed, "Stop")).to_be_disabled()
    notebook.page.get_by_role("button", name="Ok", exact=True).click()
    notebook.wait_until_idle()


def test_a_saved_notebook_shows_the_result_without_its_kernel(notebook):
    output = notebook.run("trainer = make_trainer()\ndisplay(trainer)\nrun = trainer.start(X, Y)")
    expect(output.locator("[data-wb-saved]")).to_contain_text("finished, 8 steps")
    loss = notebook.value("run.history['loss'][-1]")
    notebook.restart_kernel()
    expect(output.locator(".wb-link-lost")).to_contain_text("kernel has gone")
    expect_status(output, "finished")
    expect(button(output, "head on cpu")).to_be_disabled()

    notebook.reload()
    expect(output.get_by_role("cell", name=f"{loss:.4g}", exact=True).first).to_be_visible()
    expect(output.locator("svg polyline")).to_be_visible()
    expect(output.locator(".jp-OutputArea-child").first).to_be_hidden()
