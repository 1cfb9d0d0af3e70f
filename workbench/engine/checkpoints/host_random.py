"""The random generators that a run's data and callbacks draw from."""

import ctypes
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from workbench.engine.backend import random_state
from workbench.engine.backend.random_state import GENERATORS, Key, set_state, state_of
from workbench.engine.backend.walk import Node, walk
from workbench.engine.checkpoints.encoding import decoded, encoded
from workbench.engine.data.views import is_instance
from workbench.engine.execution.reach import Reach

_TWISTER_BYTES = 625 * 4  # its words, and its position in them


class HostRandom:
    """Keeps for a checkpoint the state of those that the run has drawn from.

    They are the global ones of NumPy, Python and PyTorch, and those that the user's iterable holds.
    """

    def __init__(self) -> None:
        self._in_data: dict[str, Any] = {}
        self._at_run: dict[str, bytes] = {}
        self._at_epoch: dict[str, Any] = {}
        self._key_at_epoch: Key | None = None
        self._behind: dict[str, Any] | None = None
        self._numpys: tuple[bytes | None, Any] = None, None

    def begin_run(self, iterable: object) -> None:
        nodes = walk(Node({"data": iterable}, "data"), Reach().members)
        self._in_data = {
            node.full_name: node.value
            for node in nodes
            if isinstance(node.value, GENERATORS) or is_instance(node.value, "torch", "Generator")
        }
        self._at_run = {name: pickle.dumps(state) for name, state in self._states().items()}
        self._at_epoch, self._key_at_epoch, self._behind = {}, None, None

    def stay_behind(self) -> None:
        """Until `catch_up`, leave out all further draws. They are for a step that has not begun."""
        generators = self._generators()
        del generators["numpy"]
        self._behind = {name: state_of(generator) for name, generator in generators.items()}
        self._behind["numpy"] = self._numpys_state()

    def _numpys_state(self) -> Any:
        """Reading it takes a tenth of a small step, so an earlier copy serves while it is right."""
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        is_twister = type(bits) is np.random.MT19937
        raw = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES) if is_twister else None
        known, state = self._numpys
        if raw is None or raw != known or state["has_gauss"]:
            self._numpys = raw, (state := state_of(random_state.global_generators()[0]))
        return state

    def catch_up(self) -> None:
        self._behind = None

    def take(self) -> Any:
        latest = self._behind or self._states()
        now = {n: s for n, s in latest.items() if pickle.dumps(s) != self._at_run.get(n)}
        at_epoch = {name: state for name, state in self._at_epoch.items() if name in now}
        states = {name: encoded([at_epoch.get(name, state), state]) for name, state in now.items()}
        return {"states": states, "key": self._key_at_epoch}

    def restore(self, stored: Any) -> None:
        pairs = {name: decoded(pair) for name, pair in stored.get("states", {}).items()}
        self._set({name: now for name, (_, now) in pairs.items()})
        self._at_epoch = {name: at_epoch for name, (at_epoch, _) in pairs.items()}
        self._at_run = {name: state for name, state in self._at_run.items() if name not in pairs}
        self._key_at_epoch = stored.get("key")

    def begin_epoch(self) -> None:
        self._at_epoch, self._key_at_epoch = self._states(), random_state.current_key()

    @contextmanager
    def replaying_epoch(self) -> Iterator[None]:
        """Go back to the epoch's start for a while, so that its data is shuffled as it was."""
        now, key = self._states(), random_state.current_key()
        self._set(self._at_epoch)
        random_state.set_key(self._key_at_epoch or key)
        try:
            yield
        finally:
            self._set({name: now[name] for name in now.keys() & self._at_epoch.keys()})
            random_state.set_key(key)

    def _generators(self) -> dict[str, Any]:
        names = ("numpy", "python", "torch")
        return dict(zip(names, random_state.global_generators(), strict=False)) | self._in_data

    def _states(self) -> dict[str, Any]:
        return {name: state_of(generator) for name, generator in self._generators().items()}

    def _set(self, states: dict[str, Any]) -> None:
        for name, generator in self._generators().items():
            with suppress(KeyError, TypeError, ValueError):  # The data may be of another kind now.
                set_state(generator, states[name])
