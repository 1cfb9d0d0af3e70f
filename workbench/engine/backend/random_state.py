"""MLX's random state, and NumPy's and Python's."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.engine.arguments import whole_number
from workbench.errors import WorkbenchError

Key = list[int]

# The objects whose methods the functions of `np.random` and `random` are.
_GLOBAL_GENERATORS = (np.random.rand.__self__, random.random.__self__)  # type: ignore[attr-defined]


def current_key() -> Key:
    return mx.random.state[0].tolist()  # type: ignore[index]


def set_key(key: Key) -> None:
    # MLX's state cannot be assigned, but a seed is simply the key's two halves.
    mx.random.seed((key[0] << 32) | key[1])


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
    """A copy of the state of NumPy's and Python's generators: the global ones, and `others`."""

    def __init__(self, others: list[Any]) -> None:
        self._made_unseeded = False
        self._generators = [*_GLOBAL_GENERATORS, *others]
        self._states = [_state_of(generator) for generator in self._generators]

    @contextmanager
    def noticing_new_generators(self) -> Iterator[None]:
        """Count an unseeded `np.random.default_rng()` as a draw: it differs at every call."""
        original = np.random.default_rng

        def default_rng(seed: Any = None) -> np.random.Generator:
            self._made_unseeded |= seed is None
            return original(seed)

        try:
            np.random.default_rng = default_rng
            yield
        finally:
            np.random.default_rng = original

    def was_drawn_from(self) -> bool:
        return self._made_unseeded or list(map(_state_of, self._generators)) != self._states

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            if state is not None:
                _engine_of(generator).__setstate__(pickle.loads(state))


def _engine_of(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def _state_of(generator: Any) -> bytes | None:
    if isinstance(generator, random.SystemRandom):
        return None
    return pickle.dumps(_engine_of(generator).__getstate__())
