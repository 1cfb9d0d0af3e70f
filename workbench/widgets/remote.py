"""The controls of a run that another process trains: which can work, and what became of a click."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from workbench.records.plain import plain
from workbench.records.record import RunRecord
from workbench.records.store.commands import Command, Sent
from workbench.widgets.state import State

# Most commands are answered sooner, and a hint that came and went would only move the page.
SLOW_SECONDS = 2.0

DEAF_HINT = "The process that trains this run takes no commands. It may be of an earlier release."
SLOW_HINT = "The run has yet to answer. It takes commands between two steps."


@dataclass(frozen=True)
class Offers:
    """`RunRecord.offers`, checked, since they come from a file."""

    measures: bool = False
    recomputes: bool = False
    freezes: bool = False
    obstacles: dict[str, str] = field(default_factory=dict)
    can_apply: bool = False
    can_undo: bool = False
    followed: list[str] = field(default_factory=list)
    learning_rate: float | None = None
    step: int = 0


@dataclass(frozen=True)
class _Waiting:
    action: str
    sent: Sent
    since: float


class RemoteControls:
    """Sends commands to the run that `record` follows, and never waits for it."""

    def __init__(self, record: RunRecord) -> None:
        self._record = record
        self._waiting: list[_Waiting] = []

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def offers(self) -> Offers | None:
        """`None` while no process takes commands. One that died has left its offers behind."""
        record = self._record
        if record.live and record.offers and not record.notice:
            with suppress(msgspec.ValidationError):
                return msgspec.convert(record.offers, Offers)
        return None

    def send(self, command: Command) -> None:
        if sent := self._record.remote.send(command):
            self._waiting.append(_Waiting(str(command.get("action")), sent, time.monotonic()))

    def collect(self) -> list[str]:
        """The answers that have come since the last call. Each is an error, or else empty."""
        answers = []
        for waiting in list(self._waiting):
            # Asked first, as a run may answer and then end.
            is_over = not self._record.live or waiting.sent.is_orphaned
            answer = waiting.sent.answer()
            if answer is None and is_over:
                lost = f"The run ended before it had answered the command {waiting.action!r}."
                answer = "" if waiting.action == "stop" else lost
            if answer is not None:
                answers.append(answer)
                self._waiting.remove(waiting)
        return answers

    def state(self) -> State:
        """The "controls" section."""
        record, offers = self._record, self.offers
        if offers is None:
            # A supervisor can always be told to stop.
            hint = record.notice or (DEAF_HINT if record.live else "")
            return {"has_buttons": record.live, "stop": bool(record.notice), "hint": hint}
        is_slow = any(time.monotonic() > each.since + SLOW_SECONDS for each in self._waiting)
        return plain(
            {
                "has_buttons": True,
                "run": True,
                "place": True,
                "hint": SLOW_HINT if is_slow else "",
                "pending": [each.action for each in self._waiting],
                "measures": offers.measures,
                "recomputes": offers.recomputes,
                "freezes": offers.freezes,
                "obstacles": offers.obstacles,
                "can_apply": offers.can_apply,
                "can_undo": offers.can_undo,
                "learning_rate": self._learning_rate(offers) if offers.measures else None,
            }
        )

    def _learning_rate(self, offers: Offers) -> float | None:
        """The offered rate holds until the next step, after which a schedule may have moved it."""
        if self._record.step <= offers.step:
            return offers.learning_rate
        return self._record.values.latest.get("learning_rate", offers.learning_rate)
