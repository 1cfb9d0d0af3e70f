"""Whether a run is still being written. The system drops the lock when its process dies."""

import fcntl
import os
import time
import weakref
from pathlib import Path

from workbench.errors import CheckpointError

_LOCK = "lock"
_QUIET_SECONDS = 60
_held: "weakref.WeakSet[RunLock]" = weakref.WeakSet()


class RunLock:
    """Locks a run's folder until `release` is called or the lock is garbage collected."""

    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        self.release = weakref.finalize(self, os.close, descriptor)
        _held.add(self)
        for _ in range(50):  # A reader holds the lock for an instant when it asks `is_held`.
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                time.sleep(0.01)
            except OSError:  # This file system has no locks, which `is_held` allows for.
                return
        self.release()
        raise still_running(folder)


def still_running(folder: Path) -> CheckpointError:
    return CheckpointError(
        f"The run in {folder} is still running, and a run has one writer. Stop it first, or "
        "watch it with `load_run`."
    )


def is_held(folder: Path) -> bool:
    try:
        # A folder from elsewhere may have a pipe by that name.
        file = os.fdopen(os.open(folder / _LOCK, os.O_RDONLY | os.O_NONBLOCK), "rb")
    except OSError:
        return False
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:  # Without locks, recent writing is the only sign of life.
            return time.time() - folder.stat().st_mtime < _QUIET_SECONDS
    return False


def _release_in_child() -> None:
    """A forked data loader that outlives its parent must not keep a dead run "running"."""
    for lock in list(_held):
        lock.release()


os.register_at_fork(after_in_child=_release_in_child)
