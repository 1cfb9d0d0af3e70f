import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "bayesian.R"


def has_reticulate():
    probe = ["Rscript", "-e", "quit(status = !nzchar(system.file(package = 'reticulate')))"]
    return shutil.which("Rscript") and subprocess.run(probe, capture_output=True).returncode == 0


def test_r_trains_changes_device_and_survives_an_error_and_a_crash(tmp_path):
    if not has_reticulate():
        pytest.skip("R with reticulate is not installed")
    environment = os.environ | {"RETICULATE_PYTHON": sys.executable}
    result = subprocess.run(
        ["Rscript", EXAMPLE], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert re.findall(r"Trained on: (\w+)", result.stdout) == ["gpu", "cpu"]
    assert re.search(r"Caught:.*FallbackError.*tril", result.stdout, re.DOTALL)
    assert "Survived: crash of tril and finished on the cpu" in result.stdout
    # The alcohol content varies by 0.81 about its mean.
    assert float(re.search(r"test_rmse: (.*)", result.stdout)[1]) < 0.7
