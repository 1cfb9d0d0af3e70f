"""What a script has done, and whose figures MLX may not have computed yet."""

import math
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from workbench.engine.adoption.events import LOSS_NAME, Event
from workbench.engine.backend.mlx_errors import (
    has_no_value,
    is_failed_factorisation,
    is_incurable,
    is_refusal,
)

# A script may take gradients for ever and never update, as an attack on its own model does.
MOST_LOSSES, _MOST_OTHERS = 1024, 64


class Loop:
    """One thread of the script. No other can evaluate what it has built.

    Attributes:
        unevaluated: The figures that it has built since it last called `mx.eval`.
        losses: Those of no known model, since its latest update.
        due: When its steps are next written.
    """

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.unevaluated: deque[mx.array] = deque(maxlen=MOST_LOSSES)
        self.losses: deque[Event] = deque(maxlen=MOST_LOSSES)
        self.latest: Report | None = None
        self.has_stepped, self.due, self.evaluated_at = False, 0.0, 0.0

    def take_losses(self, size: int) -> list[Event]:
        """Those whose gradients have `size` numbers. The latest others may be another model's."""
        taken = [loss for loss in self.losses if loss.size == size]
        others = [loss for loss in self.losses if loss.size != size][-_MOST_OTHERS:]
        self.losses = deque(others, MOST_LOSSES)
        return taken


@dataclass(slots=True)
class Report:
    """The events of one call, as plain tuples. It has `ended` once MLX has computed them."""

    events: Sequence[tuple[Any, ...]]
    loop: Loop
    ended: float

    @property
    def is_computed(self) -> bool:
        return self.ended <= self.loop.evaluated_at


@dataclass(slots=True)
class Step:
    """An update, with the losses whose gradients were taken since the one before."""

    losses: list[Event]
    update: Event
    report: Report

    def read(self) -> tuple[dict[str, float], int]:
        """Its figures and the number of its samples."""
        # A script may also take a gradient, and throw it away, to get its validation loss.
        parts = [part for part in self.losses if part.is_training] or self.losses
        parts = self.losses[-1:] if self.update.takes_the_latest else parts
        losses, samples = list[float](), 0
        for part in parts:
            samples += part.samples
            losses += _numbers(part).values()
        values = {}
        if 0 < len(losses) == len(parts):
            # Scripts skip a batch whose loss is not finite. If this one did not, the next shows it.
            losses = list(filter(math.isfinite, losses)) or losses
            values[LOSS_NAME] = sum(losses) / len(losses)
        return values | _numbers(self.update), samples


def is_told_once(error: BaseException) -> bool:
    """Whether MLX reports `error` to its first reader alone, and gives the next one garbage."""
    return is_failed_factorisation(error) or is_incurable(error)


def is_told_again(error: BaseException) -> bool:
    """Whether the script is sure to meet `error` for itself, if it needs what has failed."""
    return is_refusal(error) or has_no_value(error) or "in current thread" in str(error)


def _numbers(event: Event) -> dict[str, float]:
    """One that cannot be computed, such as another thread's, leaves a gap in its curve."""
    try:
        return {name: float(array.item().real) for name, array in event.figures.items()}  # type: ignore[union-attr]
    except (ValueError, RuntimeError) as error:
        if not is_told_again(error):
            raise
        return {}
