"""Runs Python with the host-computed GPU: `python -m tests.hostgpu -m pytest tests/engine`."""

import os
import sys
from pathlib import Path

from tests import hostgpu

try:
    hostgpu.build()
except hostgpu.Unavailable as reason:
    print(f"SKIPPED: there is no host-computed GPU here, because {reason}")
    sys.exit(1 if os.environ.get("CI") and sys.platform == "linux" else 0)

paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
