"""The global generators of NumPy, Python and PyTorch, which data and callbacks draw from."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from workbench.engine.backend.random_state import global_generators, set_state, state_of
from workbench.engine.checkpoints.encoding import decoded, encoded


class HostRandom:
    """Keeps their state for a checkpoint, if the run has drawn from them."""

    def __init__(self) -> None:
        self._at_run: bytes | None = None
        self._at_epoch: list[Any] | None = None

    def start_afresh(self) -> None:
        self._at_run, self._at_epoch = pickle.dumps(_states()), None

    def take(self) -> Any:
        if pickle.dumps(now := _states()) == self._at_run:
            return None
        return encoded([self._at_epoch, now])

    def restore(self, stored: Any) -> None:
        if stored is None:
            self.start_afresh()
        else:
            self._at_run, (self._at_epoch, now) = None, decoded(stored)
            _set_states(now)

    def begin_epoch(self) -> None:
        self._at_epoch = _states()

    @contextmanager
    def replaying_epoch(self) -> Iterator[None]:
        """Go back to the epoch's start for a while, so that its data is shuffled as it was."""
        now = _states()
        _set_states(self._at_epoch or [])
        try:
            yield
        finally:
            _set_states(now if self._at_epoch else [])


def _states() -> list[Any]:
    return [state_of(generator) for generator in global_generators()]


def _set_states(states: list[Any]) -> None:
    for generator, state in zip(global_generators(), states, strict=False):
        set_state(generator, state)
