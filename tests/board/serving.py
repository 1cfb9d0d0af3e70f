"""Starts `workbench board` as a user does."""

import contextlib
import os
import signal
import subprocess
import sys

from tests.widgets.elsewhere import ROOT


@contextlib.contextmanager
def board(runs, home):
    """A process with the `address` that it printed. Jupyter's own files are kept in `home`."""
    folders = {f"JUPYTER_{name}_DIR": str(home / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    with subprocess.Popen(
        [sys.executable, "-m", "workbench", "board", str(runs), "--port", "0", "--no-browser"],
        cwd=ROOT,
        env=os.environ | folders,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            server.stdout.readline()
            server.address = server.stdout.readline().strip()
            yield server
        finally:
            server.send_signal(signal.SIGTERM)
