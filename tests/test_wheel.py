"""The wheel, installed in an environment of its own and used from outside the checkout."""

import http.client
import json
import os
import subprocess
import sys
import sysconfig
import time
import venv
import zipfile
from pathlib import Path

import pytest

from tests.recipes.samples import bar_images, write_idx

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def command(wheel, tmp_path_factory):
    """The installed `workbench`. Its dependencies are borrowed, so that no network is needed."""
    home = tmp_path_factory.mktemp("environment")
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel
    )
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (home / "share").symlink_to(Path(sys.prefix, "share"))  # JupyterLab's pages and the kernel.
    found = run(python, "-c", "import workbench; print(workbench.__file__)", cwd=home)
    assert Path(found.strip()).is_relative_to(packages)
    return home / "bin" / "workbench"


def test_the_wheel_holds_the_static_files_and_the_notebooks_and_nothing_else(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    static = [path for path in ROOT.glob("workbench/**/*") if path.suffix in (".js", ".css")]
    assert static and {str(path.relative_to(ROOT)) for path in static} <= names
    notebooks = {f"workbench/notebooks/{path.name}" for path in ROOT.glob("notebooks/*.ipynb")}
    assert {name for name in names if "/notebooks/" in name} == notebooks
    assert all(name.startswith("workbench/") for name in names)


def test_train_and_report(command, tmp_path):
    data = write_idx(tmp_path / "digits", bar_images())
    arguments = ["train", "mnist", "--data", data, "--epochs", "6", "--json"]
    output = run(command, *arguments, cwd=tmp_path)
    summary = json.loads(output.splitlines()[-1])
    assert summary["test_accuracy"] > 0.9 and summary["steps"] == 12

    report = run(command, "report", summary["run"], cwd=tmp_path).strip()
    assert "<html" in (tmp_path / report).read_text()


def test_lab_keeps_edited_notebooks_and_asks_for_its_token(command, tmp_path):
    folder = tmp_path / "my notebooks"
    folder.mkdir()
    (folder / "heat.ipynb").write_text("edited")
    private = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR")
    environment = os.environ | {name: str(tmp_path / "jupyter") for name in private}
    arguments = [command, "lab", folder, "--no-browser", "--port", "0"]
    environment.pop("JUPYTER_TOKEN", None)
    with subprocess.Popen(
        arguments, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            info = wait_for_server(server, tmp_path / "jupyter")
            assert info["hostname"] == "localhost"
            assert status(info, "/api/contents/quickstart.ipynb") == 403
            printed = next(line for line in server.stderr if "?token=" in line).split("?")[-1]
            assert status(info, f"/api/contents/quickstart.ipynb?{printed.strip()}") == 200
        finally:
            server.terminate()
    assert (folder / "heat.ipynb").read_text() == "edited"


def wait_for_server(server, runtime):
    for _ in range(600):
        assert server.poll() is None, "JupyterLab stopped"
        time.sleep(0.1)
        for file in runtime.glob("jpserver-*.json"):
            if (text := file.read_text()).endswith("}"):
                return json.loads(text)
    raise TimeoutError("JupyterLab did not start")


def status(info, path):
    connection = http.client.HTTPConnection(info["hostname"], info["port"], timeout=30)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.status
