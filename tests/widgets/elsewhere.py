"""Runs that another process trains, and a stand-in for their supervisor."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

from tests.widgets.records import make_record
from workbench.records.store import supervision
from workbench.records.store.lock import RunLock
from workbench.records.store.writer import RunWriter

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 60

_SCRIPT = """
import resource, sys
from tests.widgets.models import *
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

def announce(event):
    if getattr(event, "step", 0) == 1:
        print(trainer.run.path, flush=True)

def in_step(event):
    '''Reports each step, and waits for a line before the next.'''
    if isinstance(event, wb.StepFinished):
        print(event.step, flush=True)
        sys.stdin.readline()

trainer = make_trainer(runs_dir=sys.argv[1], name=sys.argv[2], compile=False, {options})
trainer.fit(X, Y, steps=FOREVER, verbose=False, callbacks=[announce, {pace}])
"""


@contextlib.contextmanager
def training(runs_dir, name="far", pace="slowly", options=""):
    """A process that has taken its first step, with its run's `folder`. It is killed at the end."""
    script = _SCRIPT.format(pace=pace, options=options)
    with subprocess.Popen(
        [sys.executable, "-c", script, str(runs_dir), name],
        cwd=ROOT,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as child:
        try:
            child.folder = Path(child.stdout.readline().rstrip("\n"))
            assert child.folder.is_absolute(), "The process did not begin to train."
            yield child
        finally:
            child.kill()


def stored(runs_dir, name, status="finished", **settings):
    """The folder of a run that no process holds."""
    record = make_record(name, epochs=1)
    record.status = status
    record.settings |= settings
    RunWriter(record, runs_dir).close()
    return record.path


@contextlib.contextmanager
def supervisor(own, run, state=""):
    """Ties `run` to a supervisor whose folder is `own`, and which lives as long as the block."""
    own.mkdir(exist_ok=True)
    lock = RunLock(own)
    supervision.write_link(run, supervision.Link(str(own), state))
    try:
        yield
    finally:
        lock.release()


def until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.01)
