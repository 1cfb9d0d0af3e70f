"""The Python half of a panel that takes clicks."""

import threading
import traceback
import weakref
from abc import ABC, abstractmethod
from typing import Any

from workbench.commands import carry_out
from workbench.engine.training.front import Front
from workbench.errors import WorkbenchError
from workbench.records.run import Run
from workbench.widgets.pacing import running_loop
from workbench.widgets.panel import Panel


class Controller(ABC):
    """Passes on a widget's commands, and shows in the panel whatever goes wrong.

    Jupyter keeps every widget for good, so the widget holds its controller only weakly. Otherwise
    every model that was ever shown would stay in memory.
    """

    run: Run | None = None

    def __init__(self, widget: Panel) -> None:
        self.widget = widget
        self._thread, self._loop = threading.current_thread(), running_loop()
        link = weakref.ref(self)

        def receive(widget: Panel, command: dict[str, Any], buffers: object) -> None:
            if command.get("action") == "attach":  # A new view may have missed an update.
                widget.send_state()
            elif command.get("action") == "samples":  # It only reads, so any thread may.
                moment = command["moment"]
                widget.send({"samples": widget.samples_at(moment) or {"moment": moment}})
            elif controller := link():
                controller._receive(command)
            else:
                widget.controls = None
                widget.notify("This panel's trainer no longer exists. Run its cell again.", "warn")
                widget.send("done")

        widget.on_msg(receive)

    @property
    def front(self) -> Front | None:
        """The trainer or session that commands act on, as they do on `run`."""
        return None

    @abstractmethod
    def _refresh(self) -> None:
        """Send the present state."""

    def _carry_out(self, command: dict[str, Any]) -> None:
        carry_out(command, self.run, self.front)

    def _receive(self, command: dict[str, Any]) -> None:
        if self._loop and threading.current_thread() is not self._thread:
            # JupyterLab can be set to deliver clicks on another thread, which MLX cannot survive.
            self._loop.call_soon_threadsafe(self._receive, command)
            return
        self.widget.notice = None
        try:
            self._carry_out(command)
        except WorkbenchError as error:
            self.widget.notify(str(error), "bad")
        except Exception as error:  # Jupyter would show an error of the user's model nowhere.
            self.widget.notify("".join(traceback.format_exception_only(error)).strip(), "bad")
        finally:
            self._refresh()
            self.widget.send("done")
