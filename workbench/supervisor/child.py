"""Runs one worker to its end. It never outlives its supervisor, and gets the same signals."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import psutil

from workbench.records.job.orders import AFTERWARDS
from workbench.records.job.pulse import Pulse
from workbench.records.store import stack, supervision
from workbench.supervisor.hangs import HangWatch
from workbench.supervisor.job import command

_POLL_SECONDS = 0.25
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2)
# For this long after a signal, a worker that dies is not started again, unless it trained on.
_ENDING_SECONDS = 60
_GRACE_SECONDS = 10
# The worker writes its id, and the pipe ends when the supervisor does, however that dies. A thread
# of the worker's would not do, as a hang may hold Python's lock.
_GUARD = f"""
read worker || exit
read nothing
kill $worker
n=0
while [ $n -lt {5 * _GRACE_SECONDS} ]; do kill -0 $worker || break; sleep 0.2; n=$((n+1)); done
[ $n -lt {5 * _GRACE_SECONDS} ] || kill -9 $worker
rm -rf "$1"
"""


@dataclass(frozen=True)
class Ending:
    """How a worker ended.

    Attributes:
        status: As `subprocess` gives it: a signal is negative.
        hung_for: The seconds after which it was taken to hang, if it was.
        resident: The most memory that it was seen to take.
        was_asked: Whether it had been told to end.
    """

    status: int
    pulse: Pulse
    hung_for: float | None
    resident: int
    was_asked: bool


class Workers:
    """Starts the workers of the job in `folder`, one at a time."""

    def __init__(self, folder: Path, environment: dict[str, str]) -> None:
        self._folder, self._environment = folder, environment
        self._signals: list[int] = []
        self._asked_at = -float("inf")
        for number in _PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._on_signal)

    @property
    def is_stopped(self) -> bool:
        return (self._folder / supervision.END).exists()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._signals.append(number)
        if number in _ENDING:
            self._asked_at = time.monotonic()

    def run(self, patience: float, patience_for_an_op: float) -> Ending:
        pulse, hung_for, deadline = Pulse(self._folder, anew=True), None, None
        (self._folder / stack.FILE).unlink(missing_ok=True)
        asked_in = pulse.position
        with self._started() as worker, ExitStack() as witnesses:
            watch, witness = HangWatch(worker.pid, pulse), witnesses.enter_context(_witness())
            while not _ends_within(worker, _POLL_SECONDS):
                if self._signals:
                    numbers, self._signals = dict.fromkeys(self._signals), []
                    asked_in = pulse.position
                    if _ends_within(witness, 0.05):
                        numbers.pop(-witness.returncode, None)
                        witness = witnesses.enter_context(_witness())
                    for number in numbers:
                        worker.send_signal(number)
                if self.is_stopped and deadline is None:
                    deadline = time.monotonic() + _GRACE_SECONDS
                    worker.terminate()
                is_at_an_op = (suspect := pulse.suspect) and suspect.place
                if watch.has_hung(patience_for_an_op if is_at_an_op else patience):
                    hung_for = watch.seconds
                    worker.send_signal(signal.SIGURG)  # It writes its stack.
                    _ends_within(worker, _POLL_SECONDS)
                if hung_for or (deadline and time.monotonic() > deadline):
                    worker.kill()
                self._keep_folder()
        for process in watch.family if worker.returncode < 0 else ():  # such as data loaders
            with suppress(psutil.Error):
                process.terminate()
        since = time.monotonic() - self._asked_at - (hung_for or 0)
        run, step, _ = pulse.position
        has_gone_on = run != asked_in.run or asked_in.step + 2 < step < AFTERWARDS
        was_asked = self.is_stopped or (since < _ENDING_SECONDS and not has_gone_on)
        return Ending(worker.returncode, pulse, hung_for, watch.resident, was_asked)

    @contextmanager
    def _started(self) -> Iterator[subprocess.Popen[bytes]]:
        with subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "workbench-guard", self._folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as guard:
            assert guard.stdin
            os.set_inheritable(pipe := guard.stdin.fileno(), True)
            # Those that we were given are the script's too, as in `workbench run a.py <(cmd)`.
            arguments = command("worker", self._folder, pipe)
            yield subprocess.Popen(arguments, env=self._environment, close_fds=False)
            guard.kill()

    def _keep_folder(self) -> None:
        """macOS removes the temporary files that have not been used for three days."""
        with suppress(OSError):
            if time.time() > self._folder.stat().st_mtime + 3600:
                for path in (self._folder, *self._folder.rglob("*")):
                    os.utime(path)


def _witness() -> subprocess.Popen[bytes]:
    """It dies of a signal to our whole group, as Ctrl-C is. The worker must not get that twice."""
    return subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)


def _ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None
