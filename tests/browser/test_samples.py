"""The Samples tab in real JupyterLab, and the report of the same run with no network."""

from playwright.sync_api import expect

from tests.browser.plots import wait_for_plot
from tests.widgets.records import MARKUP

CELL = f"""
import os, plotly.graph_objects as go
from tests.widgets.models import *

def sample(event):
    if isinstance(event, wb.StepFinished):
        plot = go.Figure(go.Bar(y=[event.step], name={MARKUP!r}), {{"showlegend": True}})
        plot.add_layout_image(source="linked.png", sizex=1, sizey=1)
        text = f"step {{event.step}}\\n" + {MARKUP!r}
        trainer.log(text=text, image=np.eye(8), sound=(np.zeros(4000), 8000), plot=plot, score=1)
        while event.step == 3 and not os.path.exists("go"):
            trainer.log(score=2)
            time.sleep(0.05)

trainer = wb.Trainer(nn.Linear(8, 2), optim.SGD(0.1), "cross_entropy")
run = trainer.fit(X, Y, steps=5, callbacks=[sample])
"""


def expect_step(scope, step):
    text = scope.locator(".wb-sample-text")
    expect(text).to_contain_text(f"step {step}")
    assert text.inner_text() == f"step {step}\n{MARKUP}"
    plot = scope.locator('[data-sample="plot"] .js-plotly-plot').element_handle()
    scope.page.wait_for_function(f"plot => plot.data[0].y[0] == {step}", arg=plot)


def expect_every_kind(scope):
    image = scope.locator('[data-sample="image"] img')
    expect(image).to_have_css("width", "280px")
    expect(image).to_have_css("image-rendering", "pixelated")
    expect(scope.locator("audio")).to_have_js_property("duration", 0.5)
    assert scope.locator(".wb-samples :is(a, image)").count() == 0
    assert scope.page.evaluate("window.ran") is None


def test_samples_follow_a_blocking_fit_and_the_slider_fetches_the_others(lab, browser):
    notebook = lab.open(browser, "samples.ipynb")
    output = notebook.run(CELL)
    output.locator('[data-chart="score"]').wait_for()
    output.get_by_role("tab", name="Samples").click()
    expect_step(output, 3)
    expect_every_kind(output)

    output.get_by_role("slider", name="Step").fill("0")
    expect(output.locator(".wb-samples")).to_contain_text("loads when the kernel is free")
    (lab.folder / "go").touch()
    expect(output.locator(".wb-status")).to_have_text("finished")
    expect_step(output, 1)
    output.get_by_role("button", name="Latest").click()
    expect_step(output, 5)
    output.get_by_role("tab", name="Details").click()
    name = output.locator("dt", has_text="optimizer_settings.momentum")
    assert name.bounding_box()["y"] == name.locator("+ dd").bounding_box()["y"]
    notebook.execute("run.to_html('report.html')")
    search = notebook.run("(search := wb.find_learning_rate(trainer, X, Y))")
    rate, count = notebook.value("[search.suggestion, len(search.rates)]")
    drawn = f"plot.layout.shapes[0].x0 == {rate} && plot.data[1].y.length == {count}"
    wait_for_plot(search, "rate search", drawn)
    assert notebook.errors == []
    notebook.close()

    with browser.new_context(offline=True) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error.message))
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        page.goto((lab.folder / "report.html").as_uri())
        report = page.locator("main")
        expect_step(report, 5)
        report.get_by_role("slider", name="Step").fill("1")
        expect_step(report, 2)
        expect_every_kind(report)
    assert problems == []
