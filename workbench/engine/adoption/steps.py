"""Steps whose figures MLX may not have computed yet."""

from dataclasses import dataclass, field
from time import perf_counter

import mlx.core as mx

from workbench.engine.adoption.events import LOSS_NAME, Event
from workbench.engine.backend.mlx_errors import is_failed_factorisation, is_incurable


@dataclass(slots=True)
class Step:
    """An update, with the losses whose gradients were taken since the one before.

    Attributes:
        is_computed: Whether its figures can be read without a wait.
    """

    losses: list[Event]
    update: Event
    is_computed: bool = False
    ended: float = field(default_factory=perf_counter)
    memory: int = field(default_factory=mx.get_active_memory)

    def read(self) -> tuple[dict[str, float], int]:
        """Its figures and the number of its samples."""
        # A script may also take a gradient, and throw it away, to get its validation loss.
        parts = [part for part in self.losses if part.is_training] or self.losses
        losses = [_numbers(part).get(LOSS_NAME) for part in parts]
        known = [loss for loss in losses if loss is not None]
        values = {LOSS_NAME: sum(known) / len(known)} if known and len(known) == len(losses) else {}
        return values | _numbers(self.update), sum(part.samples for part in parts)


def is_told_once(error: BaseException) -> bool:
    """Whether MLX reports `error` to its first reader alone, and gives the next one garbage."""
    return is_failed_factorisation(error) or is_incurable(error)


def _numbers(event: Event) -> dict[str, float]:
    """One that cannot be computed, such as another thread's, leaves a gap in its curve."""
    try:
        return {name: float(array.item().real) for name, array in event.figures.items()}  # type: ignore[union-attr]
    except (ValueError, RuntimeError) as error:
        if is_told_once(error):
            raise
        return {}
