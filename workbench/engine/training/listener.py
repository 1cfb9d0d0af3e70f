"""Carries out, between two steps, the commands that other processes send to a stored run."""

import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from workbench.engine.backend.lookout import lookout
from workbench.engine.step.rates import learning_rate_of
from workbench.engine.training.front import Front, log_of
from workbench.engine.training.last_words import last_words
from workbench.errors import WorkbenchError
from workbench.records.run import Run, record_of
from workbench.records.store import supervision
from workbench.records.store.commands import Command, Inbox

POLL_SECONDS = 0.02
# Commands that call for no checkpoint. A pause does, since it may last long.
_PASSING = ("resume", "stop", "profile", "check")


class Listener:
    """For one run of `front`. It also sees to it that a crash leaves its stack in the folder.

    Args:
        store: Writes the record now, so that a sender who has the answer finds its effect. It is
            told whether the command changes the training.

    Attributes:
        is_serving: Whether a command from outside is being carried out.
    """

    # The commands need the tools, which lie above the engine. `workbench.commands` sets these.
    carry_out: Callable[[Command, Run, Any], object]
    offers: Callable[[Any], dict[str, Any]]

    def __init__(self, front: Front, store: Callable[[bool], object]) -> None:
        assert front.run
        self._front, self._run, self._record = front, front.run, record_of(front.run)
        self._store, self.is_serving = store, False
        self._inbox: Inbox | None = None
        self._folder = self._record.path if self._record.writes else None
        if self._folder:
            if not supervision.own:  # A supervisor collects the stack itself.
                last_words.add(self._folder)
            with suppress(OSError):
                self._inbox = Inbox(self._folder, takes_over=bool(supervision.own))
                self._inbox.serve = self.serve
                log_of(front).changed.connect(self._publish)
                self._publish_with_rate()
                store(False)

    def has_news(self) -> bool:
        return self._inbox is not None and self._inbox.has_news

    def serve(self) -> None:
        while (inbox := self._inbox) and not self.is_serving and inbox.has_news:
            (id, command), error, self.is_serving = inbox.take(), "", True
            try:
                Listener.carry_out(command, self._run, self._front)
            except WorkbenchError as problem:
                error = str(problem)
            except Exception as problem:  # No command is worth a run.
                error = "".join(traceback.format_exception_only(problem)).strip()
            finally:
                self.is_serving = False
            if self._inbox:
                self._publish_with_rate()
                self._store(not error and command.get("action") not in _PASSING)
            inbox.answer(id, error)

    def serve_while_paused(self, is_stopping: Callable[[], bool]) -> None:
        """For a loop that blocks its thread."""
        self.serve()
        while self._record.status == "paused" and not is_stopping():
            began = time.perf_counter()
            time.sleep(POLL_SECONDS)
            lookout.beat()
            self.serve()
            log_of(self._front).leave_out(time.perf_counter() - began)

    def close(self) -> None:
        if self._folder:
            last_words.remove(self._folder)
        if inbox := self._inbox:
            self._inbox = None
            log_of(self._front).changed.disconnect(self._publish)
            inbox.close()

    def _publish(self) -> None:
        self._record.offers = self._record.offers | Listener.offers(self._front)

    def _publish_with_rate(self) -> None:
        """The rate may be read only between steps. After the next one, the curves have it."""
        if (optimizer := getattr(self._front, "optimizer", None)) is not None:
            rate = {"learning_rate": learning_rate_of(optimizer), "step": self._record.step}
            self._record.offers = self._record.offers | rate
        self._publish()
