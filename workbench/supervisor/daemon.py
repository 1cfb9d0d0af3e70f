"""The process of a detached supervisor."""

import os
import signal
import sys
from pathlib import Path

from workbench.supervisor.supervise import supervise

if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[3]), False)  # The lock must end with this process.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The shell had it ignored.
    supervise(Path(sys.argv[1]), Path(sys.argv[2]))
