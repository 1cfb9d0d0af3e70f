"""MLX's random state, and NumPy's and Python's."""

import pickle
import random
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.engine.arguments import whole_number
from workbench.engine.backend.assumptions import RANDOM_STATE, holds
from workbench.engine.backend.internals import assign
from workbench.errors import WorkbenchError

Key = list[int]

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def global_generators() -> list[Any]:
    """Those behind the functions of `np.random` and `random`, and PyTorch's if that is loaded."""
    found = [np.random.rand.__self__, random.random.__self__]  # type: ignore[attr-defined]
    torchs = getattr(sys.modules.get("torch"), "default_generator", None)
    return found if torchs is None else [*found, torchs]


def key_arrays() -> list[mx.array]:
    """MLX's random state, unevaluated. It is one array, or none if this MLX keeps it otherwise."""
    return [mx.random.state[0]] if holds(RANDOM_STATE) else []  # type: ignore[index]


def key_of(arrays: list[mx.array]) -> Key:
    return arrays[0].tolist() if arrays else [0, 0]  # type: ignore[return-value]


def current_key() -> Key:
    return key_of(key_arrays())


def set_key(key: Key) -> None:
    # MLX's state cannot be assigned, but a seed is simply the key's two halves.
    if holds(RANDOM_STATE):
        mx.random.seed((key[0] << 32) | key[1])


def put_key(arrays: list[mx.array]) -> None:
    """As `set_key`, for what `key_arrays` gave, and without waiting for its value."""
    for array in arrays:
        mx.random.seed(0)  # The state gets a new handle, so that no earlier one changes.
        assign(key_arrays()[0], array)


def checked_seed(seed: object) -> int:
    number = whole_number("seed", seed, minimum=0)
    if number >= 2**63:
        raise WorkbenchError(f"seed={number} is too large. Give a whole number below 2**63.")
    return number


def key_of_seed(seed: int) -> Key:
    return [seed >> 32, seed & 0xFFFFFFFF]


class RandomStream:
    """A trainer's own MLX random state, which it carries from one run to the next.

    Attributes:
        key: Where it stands while it is not in use, or `None` if it simply shares MLX's.
    """

    def __init__(self, key: Key | None) -> None:
        self.key = key
        self._in_use = False

    def peek(self) -> Key:
        return current_key() if self._in_use or self.key is None else self.key

    @contextmanager
    def in_use(self, *, privately: bool = False) -> Iterator[None]:
        """Make this MLX's state. With `privately`, other code's draws in between leave it alone."""
        outside = current_key()
        if self.key is not None:
            set_key(self.key)
        self._in_use = True
        try:
            yield
        finally:
            self._in_use = False
            if privately or self.key is not None:
                self.key = current_key()
            if privately:
                set_key(outside)


class HostRandomState:
    """A copy of the state of the host's generators: the global ones, and `in_reach`."""

    def __init__(self, in_reach: list[Any]) -> None:
        self._made_unseeded = False
        self._in_reach = in_reach
        self._states = [(each, state_of(each)) for each in (*global_generators(), *in_reach)]

    @contextmanager
    def noticing_new_generators(self) -> Iterator[None]:
        """Count an unseeded `np.random.default_rng()` as a draw: it differs at every call."""
        original, thread = np.random.default_rng, threading.get_ident()

        def default_rng(seed: Any = None) -> np.random.Generator:
            self._made_unseeded |= seed is None and threading.get_ident() == thread
            return original(seed)

        try:
            np.random.default_rng = default_rng
            yield
        finally:
            np.random.default_rng = original

    def was_drawn_from(self, in_reach: Sequence[Any]) -> bool:
        return self._made_unseeded or bool(self._advanced(in_reach))

    def restore(self) -> None:
        for generator, state in self._advanced(self._in_reach):
            set_state(generator, state)

    def _advanced(self, in_reach: Sequence[Any]) -> list[tuple[Any, Any]]:
        """A global generator that the step's code does not name may be another thread's."""
        alone, named = threading.active_count() == 1, set(map(id, in_reach))
        return [
            (generator, state)
            for generator, state in self._states
            if (alone or id(generator) in named)
            and pickle.dumps(state_of(generator)) != pickle.dumps(state)
        ]


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if not isinstance(generator, random.Random):
        return generator.get_state().numpy()
    return None if isinstance(generator, random.SystemRandom) else generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif not isinstance(generator, random.Random):
        generator.set_state(sys.modules["torch"].from_numpy(state))
    elif state is not None:
        generator.setstate(state)
