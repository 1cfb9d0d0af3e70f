"""What happens during a run, as plain immutable values. Steps and epochs count from 1."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StepFinished:
    """One update of the weights is complete. `values` holds the loss and the metrics."""

    step: int
    values: Mapping[str, float]


@dataclass(frozen=True)
class EpochFinished:
    """One pass over the data is complete. Validation names in `values` start with `val_`."""

    epoch: int
    values: Mapping[str, float]


@dataclass(frozen=True)
class PlacementChanged:
    """`placement` applies from `step` on. `summary` says what changed, in a few words."""

    step: int
    summary: str
    placement: Mapping[str, Any]


@dataclass(frozen=True)
class FreezingChanged:
    """From `step` on, other weights are trained. `summary` says which, in a few words."""

    step: int
    summary: str


Callback = Callable[[StepFinished | EpochFinished], object]


class Signal:
    """Tells listeners that something changed. They read the new state for themselves."""

    def __init__(self) -> None:
        self._listeners: tuple[Callable[[], object], ...] = ()

    def connect(self, listener: Callable[[], object]) -> None:
        self._listeners += (listener,)

    def disconnect(self, listener: Callable[[], object]) -> None:
        self._listeners = tuple(other for other in self._listeners if other != listener)

    def send(self) -> None:
        for listener in self._listeners:
            listener()
