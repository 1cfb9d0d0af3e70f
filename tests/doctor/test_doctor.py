"""The doctor on this machine, on a GPU that is unlike the stand-in, and through crashes."""

import json
import subprocess
import sys

import pytest

import workbench as wb
from workbench import doctor
from workbench.doctor import worker
from workbench.doctor.supervisor import Result, supervise
from workbench.engine.backend import installation
from workbench.engine.backend.installation import Installation, problems

CRASHING_WORKER = """
import os, signal, sys, time
from workbench.doctor.worker import serve

def dies():
    print("half a line", end="", flush=True)
    print("last words", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

serve([("gpu", "a", dies), ("gpu", "b", lambda: 1 / 0), ("gpu", "c", lambda: ("works", ""))])
"""

HANGING_WORKER = """
import sys, time
if sys.argv[1] == "0":
    print('workbench-doctor: ["gpu", "a"]', flush=True)
    time.sleep(60)
"""


def test_the_command_reports_this_machine_from_any_folder(tmp_path, monkeypatch, capsys):
    (tmp_path / "random.py").write_text("raise SystemExit('a file of the user')")
    monkeypatch.chdir(tmp_path)
    assert doctor.main(as_json=True) == 0, capsys.readouterr().out
    report = json.loads(capsys.readouterr().out)
    real = ["cpu", "gpu"] if wb.has_gpu() else ["cpu"]
    assert [(row["device"], row["outcome"]) for row in report["training"]] == [
        (d, "works") for d in real
    ]
    assert {row["device"] for row in report["probes"]} == {*real, "stand-in"}
    assert (report["differences"] is None) == (not wb.has_gpu())
    text = doctor.as_text(report)
    assert {row["outcome"] for row in report["assumptions"]} == {"works"}
    assert "holds: the random state" in text
    assert f"mlx {report['versions']['mlx']}" in text
    assert ("gpu: unavailable" in text) == (not wb.has_gpu())
    assert [path.name for path in tmp_path.iterdir()] == ["random.py"]


def test_a_gpu_that_is_not_what_the_stand_in_assumes_is_reported():
    gpu = wb.SimulatedGPU(refuse={"conv2d": "eval"}, skew={"tanh": 1.5})
    chosen = ("training", "conv2d float32", "tanh float32", "linalg.inv float32", "exp float32")
    results = [
        Result(device, probe, *job())
        for device, probe, job in worker.jobs(gpu)
        if probe in chosen and device != "cpu"
    ]
    report = doctor.describe(results)
    assert {row["probe"]: (row["gpu"], row["stand-in"]) for row in report["differences"]} == {
        "conv2d float32": ("refused at eval", "works"),
        "tanh float32": ("wrong", "works"),
    }
    assert not report["ok"]
    text = doctor.as_text(report)
    assert "conv2d float32: refused at eval on the GPU, works on the stand-in" in text
    assert "fell back: linalg.norm" in text
    assert "wrong value for tanh" in text


@pytest.mark.parametrize(("factor", "outcome"), [(1.013, "imprecise"), (1.1, "wrong")])
def test_a_wide_convolution_is_probed_for_winograds_error(factor, outcome, monkeypatch):
    monkeypatch.delenv("MLX_ENABLE_TF32")
    jobs = worker.jobs(wb.SimulatedGPU(skew={"conv2d": factor}))
    wide = [Result(d, p, *job()) for d, p, job in jobs if p == "conv2d float32 wide 3 x 3"]
    report = doctor.describe(wide)
    assert f"gpu conv2d float32 wide 3 x 3: {outcome}" in doctor.as_text(report)
    assert report["ok"] == ("MLX_ENABLE_TF32=0" in doctor.as_text(report)) == (factor < 1.1)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(installation, "compiler_problem", installation.compiler_problem.__wrapped__)
    assert "no C++ compiler" in doctor.as_text(doctor.describe([]))


def test_a_crash_is_one_result_and_the_rest_still_run():
    results = supervise([sys.executable, "-c", CRASHING_WORKER], 120)
    assert [(r.probe, r.outcome) for r in results] == [
        ("a", "crashed"),
        ("b", "failed"),
        ("c", "works"),
    ]
    assert "Killed" in results[0].message
    assert "last words" in results[0].message


def test_a_hang_is_a_result():
    results = supervise([sys.executable, "-S", "-c", HANGING_WORKER], 1.5)
    assert {result.outcome for result in results} == {"timed out"}


def test_a_worker_that_cannot_start_is_a_result():
    report = doctor.describe(supervise([sys.executable, "-c", "import no_such_module"], 120))
    assert not report["ok"]
    assert "no_such_module" in doctor.as_text(report)


MAC = {"mlx": "0.32.5", "mlx-metal": "0.32.5"}


@pytest.mark.parametrize(
    ("installed", "words"),
    [
        (Installation("Darwin", "arm64", MAC), []),
        (Installation("Darwin", "x86_64", {}, translated=True), ["Intel build of Python"]),
        (Installation("Darwin", "x86_64", {}), ["Intel processor"]),
        (Installation("Darwin", "arm64", MAC, virtual=True), ["virtual machine"]),
        (Installation("Darwin", "arm64", MAC | {"mlx-metal": "0.31.0"}), ["mlx-metal==0.32.5"]),
        (Installation("Linux", "x86_64", {"mlx": "0.32.5"}), ["No backend wheel"]),
        (Installation("Linux", "x86_64", {}), ["pip install 'mlx[cpu]'"]),
    ],
)
def test_each_reason_for_a_missing_gpu_is_named(installed, words):
    found = problems(installed)
    assert len(found) == len(words)
    assert all(word in problem for word, problem in zip(words, found, strict=True))


def test_importing_without_mlx_says_what_to_install(tmp_path):
    root = wb.__path__[0].rpartition("/")[0]
    code = f"import sys; sys.path.insert(0, {root!r}); import workbench"
    child = subprocess.run([sys.executable, "-S", "-c", code], capture_output=True, cwd=tmp_path)
    assert b"MLX is not installed. Run `pip install" in child.stderr
