"""The Python half of a panel that takes clicks."""

import threading
import traceback
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from workbench.errors import WorkbenchError
from workbench.widgets.pacing import running_loop
from workbench.widgets.panel import Panel

Actions = dict[str, Callable[..., object]]


class Controller(ABC):
    """Carries out a widget's commands, and shows in the panel whatever goes wrong.

    Jupyter keeps every widget for good, so the widget holds its controller only weakly. Otherwise
    every model that was ever shown would stay in memory.
    """

    def __init__(self, widget: Panel) -> None:
        self.widget = widget
        self._thread, self._loop = threading.current_thread(), running_loop()
        link = weakref.ref(self)

        def receive(widget: Panel, command: dict[str, Any], buffers: object) -> None:
            if controller := link():
                controller._receive(command)
            else:
                widget.controls = None
                widget.notify("This panel's trainer no longer exists. Run its cell again.", "warn")
                widget.send("done")

        widget.on_msg(receive)

    @abstractmethod
    def _actions(self) -> Actions:
        """What can be done now, by the name that the browser gives."""

    @abstractmethod
    def _refresh(self) -> None:
        """Send the state that a click may have changed."""

    def _receive(self, command: dict[str, Any]) -> None:
        if self._loop and threading.current_thread() is not self._thread:
            # JupyterLab can be set to deliver clicks on another thread, which MLX cannot survive.
            self._loop.call_soon_threadsafe(self._receive, command)
            return
        arguments = dict(command)
        action = self._actions().get(arguments.pop("action", ""))
        self.widget.notice = None
        try:
            if action is not None:  # A click can be overtaken by the end of what it was for.
                action(**arguments)
        except WorkbenchError as error:
            self.widget.notify(str(error), "bad")
        except Exception as error:  # Jupyter would show an error of the user's model nowhere.
            self.widget.notify("".join(traceback.format_exception_only(error)).strip(), "bad")
        finally:
            self._refresh()
            self.widget.send("done")
