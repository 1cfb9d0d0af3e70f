import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest

import workbench as wb
from tests.recipes.samples import write_curved_table, write_data_folder
from tests.widgets.models import X, Y, make_trainer
from workbench.cli import main

COMMON = {
    "recipe",
    "data",
    "device",
    "simulated",
    "steps",
    "step_ms",
    "seconds",
    "fallbacks",
    "run",
}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORKBENCH_DATA", str(write_data_folder(tmp_path / "data")))
    mx.disable_compile()  # These runs are a few steps long, and would be nearly all compilation.
    yield
    mx.enable_compile()


@pytest.fixture
def train(capsys):
    def train(*arguments):
        assert main(["train", *arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    return train


@pytest.mark.parametrize(
    ("recipe", "figures"),
    [
        ("keywords", {"test_accuracy"}),
        ("heat", {"relative_l2"}),
        ("bayesian", {"test_rmse", "linear_rmse", "coverage"}),
    ],
)
def test_the_last_line_holds_the_figures(train, recipe, figures):
    summary = train(recipe, "--steps", "2", "--device", "cpu")
    assert summary.keys() == COMMON | figures
    assert (summary["recipe"], summary["device"], summary["simulated"]) == (recipe, "cpu", False)
    assert summary["steps"] == wb.load_run(summary["run"]).step == 2


def test_the_device_reported_is_the_one_used(train, monkeypatch):
    summary = train("bayesian", "--epochs", "2", "--simulate-gpu")
    assert (summary["device"], summary["simulated"], summary["steps"]) == ("gpu", True, 10)
    if not wb.has_gpu():
        summary = train("bayesian", "--steps", "1", "--device", "gpu")
        assert (summary["device"], summary["fallbacks"][0]["kind"]) == ("cpu", "no-gpu")
    monkeypatch.setenv("WORKBENCH_DEVICE", "cpu")
    summary = train("bayesian", "--steps", "1", "--simulate-gpu")
    assert (summary["device"], summary["simulated"]) == ("cpu", False)


def test_your_own_table_and_target(train):
    write_curved_table(Path("mine.csv"), rows=47)  # 33 training rows: one more than a batch.
    by_name, by_number, last = (
        train("bayesian", "--data", "mine.csv", "--epochs", "1", *target)
        for target in (["--target", "b"], ["--target", "2"], [])
    )
    assert by_name["data"] == "mine.csv"
    assert by_name["test_rmse"] == by_number["test_rmse"] != last["test_rmse"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train minst", "Did you mean 'mnist'?"),
        ("train heat --data data", "no use for --data"),
        ("train mnist --data nowhere", "nowhere does not exist"),
        ("train keywords --data data/wine", "has no recordings"),
        ("train bayesian --target qualty", "Did you mean 'quality'?"),
        ("train bayesian --device mps", "Did you mean 'gpu'?"),
        ("report nowhere", "nowhere"),
        ("lab data/wine/winequality-white.csv", "is a file"),
    ],
)
def test_a_mistake_gets_one_plain_message(capsys, arguments, message):
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("length", ["--steps 0", "--epochs 1.5", "--steps 1 --epochs 1"])
def test_a_bad_length_is_a_usage_error(length):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "heat", *length.split()])


def test_a_missing_extra_is_named():
    hide = (
        "import runpy, sys; sys.modules['pooch'] = None; "
        "runpy.run_module('workbench', run_name='__main__')"
    )
    result = subprocess.run(
        [sys.executable, "-c", hide, "train", "mnist"], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "'pooch'" in result.stderr and "[examples]" in result.stderr


@pytest.mark.parametrize(
    ("disguise", "message"),
    [
        ("sys.version_info = (3, 9, 6)", "needs 3.11 or later"),
        ("sys.platform = 'darwin'; platform.machine = lambda: 'x86_64'", "is an Intel build"),
    ],
)
def test_set_up_explains_an_unsuitable_python(tmp_path, disguise, message):
    (tmp_path / "sitecustomize.py").write_text(f"import platform, sys; {disguise}")
    script = Path(__file__).parents[1] / "scripts" / "install.sh"
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    result = subprocess.run(["sh", script, "dev"], env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and message in result.stderr
    assert not (tmp_path / ".venv").exists()


def test_an_interrupt_names_the_command_that_resumes_to_the_same_end(tmp_path, capsys, monkeypatch):
    words = ["train", "heat", "--steps", "4", "--seed", "3", "--json", "--runs-dir"]
    assert main([*words, str(tmp_path / "whole")]) == 0
    expected = json.loads(capsys.readouterr().out.splitlines()[-1])

    def interrupt(event):
        if event.step == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("workbench.recipes.heat.log_solution", lambda trainer: interrupt)
        assert main([*words, str(tmp_path / "my runs")]) == 130
    (folder,) = (tmp_path / "my runs").iterdir()
    assert shlex.split(capsys.readouterr().err.splitlines()[-1])[-2:] == ["--resume", str(folder)]
    assert main(["train", "heat", "--json", "--resume", str(folder)]) == 0
    resumed = json.loads(capsys.readouterr().out.splitlines()[-1])
    for varying in ("step_ms", "seconds", "run"):
        del resumed[varying], expected[varying]
    assert resumed == expected


def test_a_report_never_replaces_a_file_of_a_run(tmp_path, capsys):
    path = make_trainer(runs_dir=tmp_path, compile=False).fit(X, Y, steps=1, verbose=False).path
    (tmp_path / "link.html").symlink_to(path / "run.json")
    for target in (path / "run.json", path / "steps.jsonl", tmp_path / "link.html"):
        assert main(["report", str(path), "-o", str(target)]) == 1
        assert "the run's own files" in capsys.readouterr().err
    assert wb.load_run(path).step == 1
