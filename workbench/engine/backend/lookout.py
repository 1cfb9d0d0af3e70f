"""The engine's line to its supervisor. In a process that has none, it does nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workbench.engine.backend.mlx_errors import Refusal
from workbench.records.job.orders import AFTERWARDS, Orders, Position, read_orders
from workbench.records.job.pulse import Pulse, Suspect
from workbench.records.store import supervision


class _Lookout:
    """Tells where the worker is, and knows what earlier workers have died of.

    Attributes:
        run: The number of the run under way, or else of the latest.
    """

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self.orders, self.run, supervision.own = Orders(), 0, None
        self._pulse: Pulse | None = None
        self._suspect: Suspect | None = None
        self._position, self._beats, self._live = Position(), 0, list[int]()

    def connect(self, job: Path, pulse: Pulse) -> None:
        self.orders, self._pulse, supervision.own = read_orders(job), pulse, job

    def refusals(self) -> dict[tuple[tuple[str, ...], str], Refusal]:
        """What has crashed, for `Routing.refused`."""
        return {
            (move.place, move.device): Refusal(move.device, "crash", move.message)
            for move in self.orders.moves
        }

    @property
    def distrusts_the_gpu(self) -> bool:
        """Whether our own arithmetic, which no search can move, should keep off it."""
        orders = self.orders
        is_told = orders.outside_on_cpu or orders.statistics_on_cpu
        return is_told or any(move.device == "gpu" for move in orders.moves)

    @property
    def has_moved_unhooked_code(self) -> bool:
        return any(move.place[1] == "*" and move.device == "gpu" for move in self.orders.moves)

    def note_gpu(self) -> None:
        if self._pulse:
            self._pulse.note_gpu()

    def begin_run(self, number: int, step: int) -> None:
        self.run, self._live = number, [*self._live, number]
        self.beat(step)

    def end_run(self, number: int) -> None:
        self._live = [other for other in self._live if other != number]
        self.run = self._live[-1] if self._live else number
        self.beat()

    def beat(self, step: int | None = None) -> None:
        """Say that the work goes on, at `step` or else where it was."""
        if self._pulse:
            if (at := (self.run, self._step(step))) != self._position[:2]:
                self._position = Position(*at)
            self._beats += 1
            self._pulse.beat(self._beats, self._position)

    def suspects(self, step: int | None) -> bool:
        """Whether an earlier worker died near this step, so that it should go op by op."""
        return (window := self.orders.window) is not None and window.has(self.run, self._step(step))

    def suspects_from(self, step: int) -> bool:
        return self.suspects(step) and not self.suspects(step - 1)

    def suspects_next_call(self, step: int | None) -> bool:
        """The same for one more piece of work within a step, which this also counts."""
        if not self._pulse:
            return False
        self.beat(step)
        self._position = self._position._replace(call=self._position.call + 1)
        self.beat()
        return (window := self.orders.window) is not None and window.has_call(self._position)

    @contextmanager
    def noting(self, suspect: Suspect | None) -> Iterator[None]:
        """Leave word of what the block evaluates. `None` is anything outside the step."""
        outer = self._suspect
        self._note(suspect)
        try:
            yield
        finally:
            self._note(outer)

    def _note(self, suspect: Suspect | None) -> None:
        if self._pulse:
            self._suspect = suspect
            self._pulse.note(suspect)
            self.beat()

    def _step(self, step: int | None) -> int:
        return AFTERWARDS if not self._live else self._position.step if step is None else step


lookout = _Lookout()
