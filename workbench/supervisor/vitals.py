"""A thread of the worker that tells the supervisor whether it waits for MLX, and its memory."""

import _thread
import itertools
import linecache
import re
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from workbench.engine.backend.source_lines import running_lines
from workbench.records.job.pulse import Pulse, Vitals

_SECONDS = 0.1
# Python cannot see into MLX, so the line has to tell. Waiting for data or for a user is no hang.
_COMPUTES = re.compile(
    r"^(?!.*\b(stdin\b|(input|sleep|wait|get|recv|read\w*)\())"
    r".*(\.(async_)?eval\b|\b(synchronize|compute|item|tolist|asarray|np\.array)\()"
)


@contextmanager
def reporting(pulse: Pulse) -> Iterator[None]:
    """The thread is a bare one, so that the user's code finds itself alone as before."""
    running, ended = _thread.allocate_lock(), _thread.allocate_lock()

    def report() -> None:
        try:
            for ticks in itertools.count(1):
                memory = mx.get_active_memory(), mx.get_peak_memory()
                pulse.vitals = Vitals(ticks, *memory, _waits_for_mlx())
                if running.acquire(timeout=_SECONDS):
                    return
        finally:
            ended.release()

    running.acquire(), ended.acquire()
    _thread.start_new_thread(report, ())
    try:
        yield
    finally:
        running.release()
        ended.acquire(timeout=1)  # A forked child has no such thread.


def _waits_for_mlx() -> bool:
    return any(_COMPUTES.search(linecache.getline(*line)) for line in running_lines())
