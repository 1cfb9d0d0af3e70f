"""The dashboard and a report in WebKit, the engine of Safari, through WebKitGTK's WebDriver."""

import base64
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress

import nbformat
import pytest

import workbench as wb
from tests.browser.lab import KERNEL_IS_IDLE, TIMEOUT_MS, Lab
from tests.widgets.models import X, Y, make_trainer

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("WebKitWebDriver", "xvfb-run"))),
    reason="needs Debian's webkit2gtk-driver, xvfb and xauth",
)

ENTER, RIGHT = "\ue007", "\ue014"
LAST_STEP = "document.querySelector('.wb-main .js-plotly-plot')?.data.at(-1).x.at(-1)"


def until(function):
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while not (result := function()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.1)
    return result


class WebKit:
    def __init__(self, port):
        self._port, self._session = port, ""
        self._session = "/" + self.call("", capabilities={})["sessionId"]
        self.call("/window/rect", width=1280, height=1400)

    def call(self, path, method="POST", **body):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=120)
        content = json.dumps(body) if method == "POST" else None
        connection.request(method, f"/session{self._session}{path}", content)
        reply = connection.getresponse()
        value = json.load(reply)["value"]
        assert reply.status == 200, value
        return value

    def value(self, expression):
        return self.call("/execute/sync", script=f"return {expression}", args=[])

    def wait(self, expression):
        return until(lambda: self.value(expression))

    def element(self, xpath):
        found = until(lambda: self.call("/elements", using="xpath", value=xpath))
        return f"/element/{next(iter(found[0].values()))}"

    def click(self, name):
        self.call(self.element(button(name)) + "/click")

    def press(self, xpath, keys):
        self.call(self.element(xpath) + "/value", text=keys)

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("/screenshot", "GET")))


def button(name):
    return f"//div[@class='wb']//button[@aria-label='{name}' or .='{name}']"


@pytest.fixture(scope="module")
def webkit():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def connect():
        with suppress(ConnectionError):
            return WebKit(port)

    command = [
        "xvfb-run",
        "-a",
        "-s",
        "-screen 0 1280x1500x24",
        "WebKitWebDriver",
        f"--port={port}",
    ]
    with subprocess.Popen(command, start_new_session=True) as driver:
        try:
            yield until(connect)
        finally:
            os.killpg(driver.pid, signal.SIGTERM)


def test_the_dashboard(webkit, tmp_path):
    source = (
        "from tests.widgets.models import *\ntrainer = make_trainer()\n"
        "run = trainer.start(X, Y, steps=FOREVER, callbacks=[slowly])\ntrainer"
    )
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "safari.ipynb")
    status = "document.querySelector('.wb-status')?.textContent"
    with Lab(tmp_path) as lab:
        webkit.call("/url", url=f"{lab.url}/doc/tree/safari.ipynb?token={lab.token}")
        webkit.wait(f"({KERNEL_IS_IDLE})()")
        webkit.value("void jupyterapp.commands.execute('notebook:run-all-cells')")
        webkit.wait(f"{LAST_STEP} > {webkit.wait(LAST_STEP)}")

        webkit.click("head on cpu")
        webkit.element(button("head on cpu") + "[@aria-pressed='true']")
        webkit.press(button("head on gpu"), f"x{ENTER}")
        webkit.element(button("head on gpu") + "[@aria-pressed='true']")
        webkit.press("//input[@type='range']", RIGHT)
        webkit.wait("document.querySelector('.wb input[type=range]').value == 0.62")
        webkit.press(button("Pause"), ENTER)
        webkit.wait(f"{status} == 'paused' && document.activeElement.textContent == 'Resume'")
        webkit.screenshot(tmp_path / "dashboard.png")

        webkit.call(
            "/execute/async",
            script="jupyterapp.shell.currentWidget.context.save().then(() => arguments[0]())",
            args=[],
        )
        webkit.call("/refresh")
        webkit.click("Stop")
        webkit.wait(f"{status} == 'stopped'")


def test_a_report(webkit, tmp_path):
    trainer = make_trainer()
    run = trainer.fit(X, Y, epochs=3, validation_split=0.25, verbose=False)
    wb.profile(trainer), wb.check(trainer)
    webkit.call("/url", url=run.to_html(tmp_path / "report.html").as_uri())
    webkit.wait("document.querySelectorAll('.js-plotly-plot').length == 6")
    assert webkit.value("document.querySelector('.wb-main .js-plotly-plot').data[1].x.length") == 18
    assert webkit.value("document.documentElement.scrollWidth <= innerWidth")
    webkit.screenshot(tmp_path / "report.png")
