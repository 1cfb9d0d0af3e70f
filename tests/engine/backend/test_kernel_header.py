"""The precompiled header in MLX's cache folder."""

import os
import shutil
import subprocess
import sys

import pytest

from workbench.engine.backend import kernel_header

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="it needs GNU's g++"
)
HEADER = "mlx/backend/cpu/compiled_preamble.h"


@pytest.fixture
def header(tmp_path, monkeypatch):
    """That of a stand-in for MLX's package, so that it compiles at once."""
    path = tmp_path / "mlx/include" / HEADER
    path.parent.mkdir(parents=True)
    path.write_text("constexpr int answer = 42;\n")
    monkeypatch.setattr(kernel_header.mx, "__file__", str(tmp_path / "mlx/core.so"))
    monkeypatch.setenv("MLX_CPU_CACHE_DIR", str(tmp_path / "cache"))
    return path


def prepare():
    kernel_header.prepare.__wrapped__()


def test_a_kernel_uses_it_and_another_mlx_replaces_it(header, tmp_path, monkeypatch):
    folder = tmp_path / "cache" / f"{HEADER}.gch"
    prepare()
    (first,) = folder.iterdir()
    built = first.stat().st_mtime_ns
    prepare()
    assert first.stat().st_mtime_ns == built

    header.write_text("constexpr int answer = 43;\n")
    monkeypatch.setattr(kernel_header, "_VERSION", "99")
    prepare()
    assert not first.exists() and os.listdir(folder.parent) == [folder.name]
    source = tmp_path / "cache/kernel.cpp"
    source.write_text(f'#include "{HEADER}"\nstatic_assert(answer == 43);\n')
    as_mlx_does = ["g++", "-std=c++17", "-O3", "-Wall", "-fPIC", "-shared"]
    subprocess.run([*as_mlx_does, source, "-o", tmp_path / "kernel.so"], check=True)


@pytest.mark.parametrize("fault", ["no compiler", "no header", "no folder"])
def test_a_failure_is_silent_and_leaves_nothing(header, tmp_path, monkeypatch, fault):
    if fault == "no compiler":
        monkeypatch.setenv("PATH", "")
    elif fault == "no header":
        header.unlink()
    else:
        (tmp_path / "cache").touch()
    prepare()
    assert not [path for path in tmp_path.glob("cache/**/*") if path.is_file()]
