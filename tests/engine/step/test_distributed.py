import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.engine import rank

ROOT = Path(__file__).parents[3]


def free_ports():
    """Two free ports in a row, as `mlx.launch` wants them."""
    while True:
        with socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", 0))
            port = first.getsockname()[1]
            try:
                second.bind(("127.0.0.1", port + 1))
            except (OSError, OverflowError):
                continue
            return port, port + 1


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The folder of a two-process job under `mlx.launch`, and what each rank saw."""
    folder = tmp_path_factory.mktemp("job")
    launch = [Path(sys.executable).with_name("mlx.launch"), "--backend", "ring", "-n", "2"]
    launch += ["--hosts", "127.0.0.1", "--starting-port", str(free_ports()[0])]
    launch += ["--env", f"PYTHONPATH={ROOT}", "--python", sys.executable]
    subprocess.run(
        [*launch, rank.__file__, "train,count,phases,stop,raise,nan,freeze", folder],
        check=True,
        timeout=120,
    )
    return folder, [json.loads((folder / f"{number}.json").read_text()) for number in (0, 1)]


def test_two_processes_give_the_weights_and_figures_of_one(job, tmp_path):
    folder, ranks = job
    alone = rank.train("train", tmp_path)
    assert (alone["status"], alone["step"]) == ("finished", 9)
    for result in (each["train"] for each in ranks):
        assert (result["error"], result["step"]) == ("", 9)
        for part in ("weights", "history"):
            for name, expected in alone[part].items():
                np.testing.assert_allclose(result[part][name], expected, atol=1e-5, rtol=1e-5)
    (stored,) = (folder / "train" / "runs").iterdir()
    assert wb.load_run(stored).history == ranks[0]["train"]["history"]


@pytest.mark.parametrize(("scenario", "steps"), [("count", 4), ("phases", 6)])
def test_counts_phases_and_epoch_metrics_are_as_in_one_process(job, tmp_path, scenario, steps):
    alone = rank.train(scenario, tmp_path)
    for result in (each[scenario] for each in job[1]):
        assert (result["error"], result["step"]) == ("", steps)
        for part in ("weights", "history"):
            for name, expected in alone[part].items():
                np.testing.assert_allclose(result[part][name], expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("scenario", "status", "step", "errors"),
    [
        ("stop", "stopped", 2, ("", "")),
        ("raise", "failed", 2, ("Rank 1 failed", "KeyError")),
        ("freeze", "failed", 2, ("the same parameters", "the same parameters")),
        ("nan", "failed", 1, ("rows 9 of", "rows 9 of")),
    ],
)
def test_whatever_ends_one_rank_ends_both_at_the_same_step(job, scenario, status, step, errors):
    results = [each[scenario] for each in job[1]]
    assert [(result["status"], result["step"]) for result in results] == [(status, step)] * 2
    assert all(error in result["error"] for error, result in zip(errors, results, strict=True))
    assert results[0]["weights"] == results[1]["weights"]


def test_a_dead_rank_ends_the_job_with_an_error(tmp_path):
    hosts = tmp_path / "hosts.json"
    hosts.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports()]))
    ranks = [
        subprocess.Popen(
            [sys.executable, rank.__file__, "die", tmp_path],
            env=os.environ
            | {"MLX_RANK": number, "MLX_HOSTFILE": str(hosts), "PYTHONPATH": str(ROOT)},
        )
        for number in "01"
    ]
    try:
        assert [process.wait(60) for process in ranks] == [0, 9]
    finally:
        for process in ranks:
            process.kill()
    result = json.loads((tmp_path / "0.json").read_text())["die"]
    assert (result["status"], result["step"]) == ("failed", 2)
    assert result["error"].startswith("DeviceError: Rank 0 lost contact")
