"""Controls a run through its folder, from any process of the same user."""

import time
import warnings
from pathlib import Path

from workbench.errors import PlacementError, WorkbenchError
from workbench.records.record import RunRecord
from workbench.records.store import supervision
from workbench.records.store.commands import Command, Sent
from workbench.records.store.lock import is_held

PATIENCE_SECONDS = 10
_POLL_SECONDS = 0.01


class Remote:
    """The controls of a run that was opened from its folder."""

    def __init__(self, record: RunRecord) -> None:
        self._record = record

    def send(self, command: Command) -> Sent | None:
        """Send one of the panels' commands, and do not wait. `None` means that no answer comes."""
        record, folder = self._record, self._record.path
        assert folder
        link = supervision.read_link(folder)
        try:
            if command.get("action") == "stop" and link and link.is_alive and not is_held(folder):
                # No process trains it just now, and none may ever come to read the command.
                (Path(link.folder) / supervision.END).touch()
                return None
            return Sent(folder, command)
        except FileNotFoundError:
            record.refresh()
            if not record.live:
                return None
            problem = record.notice or (
                "Its process takes no commands. It may be of an earlier release, or this folder "
                "may be a copy, or on a disk that has no private files."
            )
        except OSError as fault:
            problem = f"Only the user who started it can control it ({fault.strerror})."
        raise WorkbenchError(f"The run {record.name!r} cannot be controlled from here. {problem}")

    def carry_out(self, command: Command) -> None:
        """Send a command, and wait a while for its effect to show in the record."""
        record, action = self._record, command["action"]
        sent, deadline = self.send(command), time.monotonic() + PATIENCE_SECONDS
        while record.live:
            error = sent.answer() if sent else ""
            record.refresh()
            if error:
                raise (PlacementError if action == "place" else WorkbenchError)(error)
            is_done = error is not None and action != "stop"
            if is_done or not record.live or record.successor or (sent and sent.is_for_this_thread):
                return
            if time.monotonic() > deadline:
                if error is None:
                    warnings.warn(
                        f"The run {record.name!r} has not come to the end of a step in "
                        f"{PATIENCE_SECONDS} s. The command {action!r} waits for that.",
                        RuntimeWarning,
                        stacklevel=4,
                    )
                return
            time.sleep(_POLL_SECONDS)
