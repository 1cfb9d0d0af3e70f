"""Precompile the header of MLX's fused CPU kernels, on which g++ spends most of its time.

MLX runs g++ on each new kernel, one after another, and each includes the same header. g++ looks
for a precompiled one beside the source first, and the source is in MLX's cache folder.
"""

import functools
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import mlx.core as mx

_HEADER = "mlx/backend/cpu/compiled_preamble.h"
_OPTIONS = ("-std=c++17", "-O3", "-fPIC")  # MLX's own. g++ ignores a header built with others.
_VERSION: str = mx.__version__  # type: ignore[attr-defined]


@functools.cache
def prepare() -> None:
    """Do it once for each cache folder. If it fails, kernels are only built more slowly."""
    include = Path(mx.__file__).parent / "include"
    if sys.platform != "linux" or (include / f"{_HEADER}.gch").exists():
        return
    default = Path(os.environ.get("TMPDIR") or "/tmp", "mlx", _VERSION, "cpu")
    with suppress(OSError, subprocess.SubprocessError):
        precompile(include, Path(os.environ.get("MLX_CPU_CACHE_DIR") or default))


def precompile(include: Path, cache: Path) -> None:
    """Leave in `cache` the header for this MLX and this g++, and no other."""
    folder = cache / f"{_HEADER}.gch"  # g++ tries each file in a folder of that name.
    target = folder / f"mlx-{_VERSION}-g++-{_compile('-dumpfullversion')}"
    folder.mkdir(parents=True, exist_ok=True)
    for stale in set(folder.iterdir()) - {target}:  # g++ would not notice that MLX has changed.
        stale.unlink(missing_ok=True)
    if not target.exists():
        # Another process may be building kernels, and must not read half a file.
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "draft")
            _compile(*_OPTIONS, "-I", include, "-x", "c++-header", include / _HEADER, "-o", draft)
            draft.replace(target)


def _compile(*arguments: str | Path) -> str:
    done = subprocess.run(["g++", *arguments], capture_output=True, check=True, timeout=120)
    return done.stdout.decode().strip()
