"""Settings for tests that train for a few steps in a process of their own."""

import os
from pathlib import Path


def without_compiler(folder: Path) -> dict[str, str]:
    """A `PATH` on which `g++` fails, as on a machine that has none.

    MLX still compiles each step to a graph. It only leaves out fusing CPU kernels, which costs
    half a second of C++ compilation for each.
    """
    stub = folder / ".bin" / "g++"
    stub.parent.mkdir(exist_ok=True)
    stub.write_text("#!/bin/sh\nexit 1\n")
    stub.chmod(0o755)
    return {"PATH": f"{stub.parent}{os.pathsep}{os.environ['PATH']}"}
