"""Python runs this as it starts, so the tests' child processes have the GPU too."""

import importlib.util
import sys
from pathlib import Path

if importlib.util.find_spec("mlx"):
    sys.path.insert(0, str(Path(__file__).parents[3]))
    from tests import hostgpu

    del sys.path[0]
    hostgpu.install()
