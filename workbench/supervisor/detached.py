"""Starts a supervisor that belongs to no terminal and no kernel."""

import fcntl
import os
import subprocess
from pathlib import Path

import mlx.core as mx

from workbench.engine.devices.device import Device
from workbench.errors import WorkbenchError
from workbench.records.plan import Hardware
from workbench.records.record import RunRecord
from workbench.records.store import commands, supervision
from workbench.records.store.writer import RunWriter
from workbench.supervisor import hangs
from workbench.supervisor.job import command

_STARTING = "Its process is starting, and has not begun to train."


def detach(folder: Path, name: str) -> Path:
    """Run the job in `folder`. Gives the run that stands for it until it has begun its own."""
    hangs.patience()  # Nobody would see that error later.
    runs_dir = Path("runs").resolve()
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    if "matplotlib_inline" in environment.get("MPLBACKEND", ""):
        environment["MPLBACKEND"] = "agg"

    def prepare(run: Path) -> None:
        supervision.write_link(run, supervision.Link(str(folder), _STARTING))
        (run / commands.FILE).touch(0o600)

    # The supervisor inherits the lock, so that the run is live from its first moment.
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        gpu = Device("gpu").label if mx.is_available(mx.gpu) else None
        record = RunRecord(name, Hardware(Device("cpu").label, gpu), {})
        RunWriter(record, runs_dir, prepare).close()
        if record.path is None:
            raise WorkbenchError(
                f"Nothing can be stored in {runs_dir}, where a detached run keeps its output. "
                "Start it from a folder that you can write to."
            )
        with (record.path / supervision.OUTPUT).open("ab") as output:
            # The shell ends at once, so the supervisor is no child of ours.
            arguments = command("daemon", folder, record.path, lock.fileno())
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "workbench", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                pass_fds=[lock.fileno()],
                start_new_session=True,
                check=True,
            )
    return record.path
