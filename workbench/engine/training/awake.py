"""Keeps a Mac from going to sleep while a run trains."""

import os
import subprocess
import sys
from contextlib import suppress

from workbench.records.record import RunRecord


class StayAwake:
    """Follows a run's status. The display may still sleep, and so may a Mac whose lid is closed."""

    def __init__(self, record: RunRecord) -> None:
        self._record, self._is_training = record, False
        self._process: subprocess.Popen[bytes] | None = None
        if sys.platform == "darwin":
            record.changed.connect(self._follow)
            self._follow()

    def _follow(self) -> None:
        was_training, self._is_training = self._is_training, self._record.status == "running"
        if self._is_training and not was_training:
            # With -w it ends with this process, even after a crash. Ctrl-C must not reach it.
            command = ["caffeinate", "-i", "-w", str(os.getpid())]
            with suppress(OSError):
                self._process = subprocess.Popen(command, start_new_session=True)
        elif self._process and not self._is_training:
            self._process.kill()
            self._process.wait()
            self._process = None
        if not self._record.live:
            self._record.changed.disconnect(self._follow)
