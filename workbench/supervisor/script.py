"""`workbench run`."""

import os
import resource
import shlex
import signal
import sys
from contextlib import suppress
from pathlib import Path

from workbench.records.store.lock import RunLock
from workbench.supervisor import hangs
from workbench.supervisor.detached import detach
from workbench.supervisor.job import Job, new_folder, say
from workbench.supervisor.supervise import supervise


def run(words: list[str], is_module: bool, is_detached: bool) -> int:
    """Gives the script's exit status, or ends this process by the signal that ended the script."""
    if words[:1] == ["--"]:
        words = words[1:]
    if not words or not (is_module or os.path.exists(words[0])):
        problem = f"{words[0]!r} does not exist" if words else "No script is named"
        say(f"{problem}. Give a Python file, as in `workbench run train.py`, or -m and a module.")
        return 2
    hangs.patience()
    job = Job(words[0] if is_module else Path(words[0]).stem, words, is_module)
    job.write(folder := new_folder())
    if is_detached:
        run = detach(folder, job.name)
        print(run)
        say(
            "It runs on. `workbench board` shows it, and this ends it:\n"
            f"  workbench stop {shlex.quote(str(run))}"
        )
        return 0
    lock = RunLock(folder)
    status = supervise(folder)
    lock.release()
    if status < 0:
        sys.stdout.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The worker's is the one to keep.
        with suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status
