"""Runs a job in one worker after another, until it ends by itself or nothing is left to try."""

import os
import shutil
import signal
import stat
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from workbench.records.job.orders import Orders, read_entries, write_orders
from workbench.records.record import LIVE_STATUSES
from workbench.records.store import stack, supervision
from workbench.records.store.writer import end_run
from workbench.supervisor import hangs
from workbench.supervisor.child import Ending, Workers
from workbench.supervisor.cures import Cures, Death, Incurable, cause_of
from workbench.supervisor.job import ERROR, REFUSAL, Job, say

_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE", "SIGTRAP", "SIGSYS", "SIGKILL")
_DEADLY = {-signal.Signals[name] for name in _CRASHES}
# Set by the launchers of distributed runs, whose processes cannot be started again one by one.
_RANKS = ("MLX_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
# After a hang, a whole step gets this many times as long, in case it was only slow.
_SECOND_THOUGHTS = 4


def supervise(folder: Path, placeholder: Path | None = None) -> int:
    """Gives the last worker's status. The caller holds the lock on `folder`, which is removed."""
    orders = Orders(str(placeholder) if placeholder else None)
    status, error = _run_workers(folder, orders)
    _close_runs(folder, placeholder, status, error)
    shutil.rmtree(folder, ignore_errors=True)
    return status


def _run_workers(folder: Path, orders: Orders) -> tuple[int, str]:
    """The last status, and what went wrong if that is a crash."""
    job, is_one_of_several = Job.read(folder), any(name in os.environ for name in _RANKS)
    workers = Workers(folder, {"PYTHONHASHSEED": str(job.seed), **os.environ})
    cures, rewind = Cures(orders), _stdin_position()
    patience = for_an_op = float("inf") if is_one_of_several else hangs.patience()
    while True:
        write_orders(folder, orders)
        ending = workers.run(patience, for_an_op)
        if ending.status not in _DEADLY or ending.pulse.is_done or workers.is_stopped:
            return ending.status, ""
        death = _death_of(ending)
        if (told := folder / REFUSAL).exists():
            death = replace(death, cause=told.read_text(), is_kill=False)
            told.unlink()
        is_pinned = orders.window and orders.window.has(*death.position[:2])
        where = f", in {s.where}" if is_pinned and (s := death.suspect) and s.where else ""
        headline = f"{death.cause} {death.when}{where}."
        try:
            if is_one_of_several or ending.was_asked:
                why = "was told to end" if ending.was_asked else "is one of several"
                raise Incurable(f"It {why}, so it is not started again.")
            state = f"{headline} {cures.after(death)}"
        except Incurable as reason:
            last = ending.pulse.last_op
            lines = [f"{headline} {reason}", f"The last op was {last.where}." if last else ""]
            lines.append(str(stack.read_stack(folder / stack.FILE)))
            say(error := "\n".join(filter(None, lines)), on_a_new_line=True)
            return ending.status, error
        say(state, on_a_new_line=True)  # It may have died while it drew a progress bar.
        for run in _live_runs(folder, orders.placeholder):
            supervision.change_link(run, state=state)
        patience = _SECOND_THOUGHTS * for_an_op if ending.hung_for else patience
        if rewind is not None:
            os.lseek(0, rewind, os.SEEK_SET)
        elif _has_piped_input():
            say("Its input is a pipe, so whatever it had read from there is gone. Use a file.")


def _death_of(ending: Ending) -> Death:
    pulse, cause = ending.pulse, cause_of(-ending.status, ending.hung_for)
    is_kill = ending.status == -signal.SIGKILL and not ending.hung_for
    sizes = pulse.vitals.peak, ending.resident
    return Death(cause, pulse.position, pulse.suspect, pulse.has_gpu, is_kill, *sizes)


def _stdin_position() -> int | None:
    with suppress(OSError):
        return None if os.isatty(0) else os.lseek(0, 0, os.SEEK_CUR)
    return None


def _has_piped_input() -> bool:
    with suppress(OSError):
        return stat.S_ISFIFO(os.fstat(0).st_mode)
    return False


def _live_runs(folder: Path, placeholder: str | Path | None) -> list[Path]:
    entries = read_entries(folder)
    if not entries and placeholder:
        return [Path(placeholder)]
    return [Path(entry.path) for entry in entries if entry.status in LIVE_STATUSES]


def _close_runs(folder: Path, placeholder: Path | None, status: int, error: str) -> None:
    """Nobody sees a detached job's exit status, so its last run tells of a failure after it."""
    outcome = "crashed" if error else "failed" if status else "finished"
    if (folder / supervision.END).exists():
        outcome = "stopped"
    elif status < 0 and not error:
        outcome = "finished" if status in _DEADLY else "interrupted"
    elif outcome == "failed":
        told = folder / ERROR
        error = told.read_text() if told.exists() else f"The process exited with status {status}."
    entries, runs = read_entries(folder), _live_runs(folder, placeholder)
    if entries and runs and outcome == "finished":  # as after os._exit(0)
        outcome = "interrupted"
    if placeholder and error and not runs and entries[-1].status != "failed":
        runs, error = [Path(entries[-1].path)], f"After its training had ended: {error}"
    for run in runs:
        end_run(run, outcome, error)
    for entry in entries if placeholder else ():
        if placeholder and not (output := Path(entry.path, supervision.OUTPUT)).exists():
            with suppress(OSError):  # It lies on another disk, where no link reaches.
                shutil.copyfile(placeholder / supervision.OUTPUT, output)
