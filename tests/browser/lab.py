"""Start a private JupyterLab and Chromium, and drive notebooks in them."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import Error, sync_playwright

ROOT = Path(__file__).parents[2]
MAC_CHROME = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"
TIMEOUT_MS = 90_000

KERNEL_IS_IDLE = """() =>
    window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === "idle"
"""
# Each of these slows every page load.
UNUSED = [f"@jupyterlab/{name}-extension" for name in ("debugger", "lsp", "terminal")]
SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    # JupyterLab otherwise draws only the cells that are on screen.
    "@jupyterlab/notebook-extension:tracker": {"windowingMode": "none"},
}


@contextlib.contextmanager
def chromium():
    """A headless browser. Where there is none the test is skipped, except in CI."""
    names = ("chromium", "chromium-browser", "google-chrome", MAC_CHROME)
    executable = next(filter(None, map(shutil.which, names)), None)
    with sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(executable_path=executable)
        except Error as error:
            reason = (
                f"No browser: {error.message.splitlines()[0]}. "
                "Install Chromium, or run `playwright install chromium`."
            )
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
        with contextlib.closing(browser):
            yield browser


class Lab:
    """A JupyterLab on a free local port that serves `folder` and keeps all its files there."""

    def __init__(self, folder, environment=None):
        self.folder = Path(folder)
        self.token = secrets.token_hex(16)
        private = self.folder / ".jupyter"
        for plugin, settings in SETTINGS.items():
            package, name = plugin.split(":")
            path = private / "settings" / package / f"{name}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(settings))
        page_config = private / "config" / "labconfig" / "page_config.json"
        page_config.parent.mkdir(parents=True, exist_ok=True)
        page_config.write_text(json.dumps({"disabledExtensions": dict.fromkeys(UNUSED, True)}))
        folders = {
            "JUPYTER_CONFIG_DIR": "config",
            "JUPYTER_DATA_DIR": "data",
            "JUPYTER_RUNTIME_DIR": "runtime",
            "JUPYTERLAB_SETTINGS_DIR": "settings",
            "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
            "IPYTHONDIR": "ipython",
        }
        self._runtime = private / "runtime"
        self._log = private / "server.log"
        with self._log.open("w") as log:
            self._server = subprocess.Popen(
                [
                    *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
                    *("--ip=127.0.0.1", "--port=0", f"--ServerApp.root_dir={self.folder}"),
                    "--LabApp.expose_app_in_browser=True",
                    "--LabApp.extension_manager=readonly",
                    "--ServerApp.jpserver_extensions=jupyter_lsp=False",
                ],
                env=os.environ
                | {name: str(private / leaf) for name, leaf in folders.items()}
                | {"JUPYTER_TOKEN": self.token, "PYTHONPATH": str(ROOT)}
                | {"OPENBLAS_NUM_THREADS": "1"}
                | (environment or {}),
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        deadline = time.monotonic() + TIMEOUT_MS / 1000
        while self._server.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(StopIteration, json.JSONDecodeError):
                info = json.loads(next(self._runtime.glob("jpserver-*.json")).read_text())
                self.url = f"http://127.0.0.1:{info['port']}"
                return self
            time.sleep(0.2)
        self.__exit__()
        raise RuntimeError(f"JupyterLab did not start:\n{self._log.read_text()}")

    def __exit__(self, *error):
        self._server.terminate()
        try:
            self._server.wait(20)
        except subprocess.TimeoutExpired:
            self._server.kill()
            self._server.wait()

    def open(self, browser, name, width=1280, height=1400, scale=1):
        """Open the notebook `name` of the folder in a new page, making it if it does not exist."""
        if not (self.folder / name).exists():
            kernel = {"name": "python3", "display_name": "Python 3"}
            notebook = nbformat.v4.new_notebook(metadata={"kernelspec": kernel})
            nbformat.write(notebook, self.folder / name)
        context = browser.new_context(
            viewport={"width": width, "height": height},
            device_scale_factor=scale,
            permissions=["clipboard-read", "clipboard-write"],
        )
        context.set_default_timeout(TIMEOUT_MS)
        address = f"{self.url}/doc/tree/{name}?token={self.token}"
        return Notebook(context.new_page(), address, self.folder)


class Notebook:
    """One open notebook. `errors` collects the page's uncaught JavaScript errors."""

    def __init__(self, page, url, folder):
        self.page, self.folder = page, folder
        self.errors = []
        page.on("pageerror", lambda error: self.errors.append(error.stack or error.message))
        page.goto(url)
        self.wait_until_idle()

    def wait_until_idle(self):
        self.page.wait_for_function(KERNEL_IS_IDLE, polling=100)

    def command(self, name, **arguments):
        """Start a JupyterLab command, such as "notebook:run-all-cells", without awaiting it."""
        script = "([name, args]) => { window.jupyterapp.commands.execute(name, args) }"
        self.page.evaluate(script, [name, arguments])

    def run(self, source):
        """Add a cell and start it. Returns the locator of its outputs."""
        index = self.page.evaluate(
            """(source) => {
                const notebook = window.jupyterapp.shell.currentWidget.content;
                const cell = { cell_type: "code", source, metadata: { trusted: true } };
                notebook.model.sharedModel.addCell(cell);
                notebook.deselectAll();
                return (notebook.activeCellIndex = notebook.widgets.length - 1);
            }""",
            source,
        )
        self.command("notebook:run-cell")
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".jp-OutputArea")

    def execute(self, code, expression="None"):
        """Run `code` in the kernel, outside any cell. Returns `expression`, which must be JSON."""
        reply = self.page.evaluate(
            """async ([code, value]) => {
                const { kernel } = window.jupyterapp.shell.currentWidget.sessionContext.session;
                const request = { code, user_expressions: { value }, store_history: false };
                return (await kernel.requestExecute(request).done).content;
            }""",
            [code, f"__import__('json').dumps({expression}).encode().hex()"],
        )
        result = reply["user_expressions"]["value"] if reply["status"] == "ok" else reply
        assert result["status"] == "ok", "\n".join(result.get("traceback", ["Aborted"]))
        return json.loads(bytes.fromhex(result["data"]["text/plain"].strip("'")))

    def value(self, expression):
        return self.execute("", expression)

    def clear(self):
        """Remove every cell but the first."""
        self.page.evaluate(
            """() => {
                const model = window.jupyterapp.shell.currentWidget.content.model.sharedModel;
                model.deleteCellRange(1, model.cells.length);
            }"""
        )

    def save(self):
        self.page.evaluate("async () => { await jupyterapp.shell.currentWidget.context.save() }")

    def reload(self):
        self.save()
        self.page.reload()
        self.wait_until_idle()

    def restart_kernel(self):
        context = "window.jupyterapp.shell.currentWidget.sessionContext"
        self.page.evaluate(f"async () => {{ await {context}.restartKernel() }}")

    def set_theme(self, name):
        """`name` is "Light" or "Dark"."""
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        theme = f"body[data-jp-theme-name='JupyterLab {name}']"
        self.page.wait_for_selector(theme, state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def close(self):
        self.page.context.close()
