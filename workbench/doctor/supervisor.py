"""Runs the doctor's jobs in a child process, so that a crash or a hang is one job's result."""

import json
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

MARK = "workbench-doctor: "
STAND_IN = "stand-in"
TRAINING = "training"
# In place of a device's name, for the tests of what the engine assumes about MLX.
MLX = "mlx"

# The outcomes that mean a broken machine. A refusal is only a limit.
FAULTS = ("wrong", "failed", "crashed", "timed out")

_MOST_RESTARTS = 10


@dataclass(frozen=True)
class Result:
    """One job.

    `outcome` is "works", "imprecise", "refused at build", "refused at eval", or one of `FAULTS`.
    """

    device: str
    probe: str
    outcome: str
    message: str


def supervise(command: Sequence[str], seconds: float) -> list[Result]:
    """The results of the worker that `command` starts. After a crash it goes on at the next job."""
    results: list[Result] = []
    for _ in range(_MOST_RESTARTS):
        output, outcome, message = _run([*command, str(len(results))], seconds)
        lines = [line for line in output.splitlines() if line.startswith(MARK)]
        said = [json.loads(line.removeprefix(MARK)) for line in lines if line.endswith("]")]
        results += [Result(*words) for words in said if len(words) == 4]
        if not outcome:
            return results
        if not said or len(said[-1]) == 4:
            return [*results, Result("", "the worker itself", outcome, message)]
        device, probe = said[-1]
        results.append(Result(device, probe, outcome, message))
    return [*results, Result("", "the remaining probes", "failed", "Too many have crashed.")]


def _run(command: list[str], seconds: float) -> tuple[str, str, str]:
    """What the worker printed, and if it did not end well, the outcome and a message."""
    try:
        child = subprocess.run(command, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired as expired:
        output = (expired.stdout or b"").decode(errors="replace")
        return output, "timed out", f"The worker was stopped after {seconds:g} s."
    output = child.stdout.decode(errors="replace")
    if child.returncode == 0:
        return output, "", ""
    code = child.returncode
    ending = signal.strsignal(-code) if code < 0 else f"Exit status {code}"
    last_words = child.stderr.decode(errors="replace").strip().splitlines()[-1:]
    return output, "crashed", ". ".join([str(ending), *last_words])
