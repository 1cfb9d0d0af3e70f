"""Learning rates: reading one, and letting the user's take over from a schedule."""

from contextlib import suppress

from mlx.optimizers import Optimizer

from workbench.engine.backend.internals import schedules_of
from workbench.engine.devices.device import logger


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers inside a `MultiOptimizer`, or else the optimizer itself."""
    inner = getattr(optimizer, "optimizers", None)
    return [part for other in inner for part in parts_of(other)] if inner else [optimizer]


def learning_rate_of(optimizer: Optimizer) -> float | None:
    """The rate, to the digits that float32 holds. Not every optimizer has one."""
    with suppress(KeyError):
        return float(f"{float(optimizer.learning_rate):.7g}")
    return None


class Schedules:
    """Lets a learning rate that the user sets take over from a schedule, which would overwrite it.

    Attributes:
        dropped: The positions of the optimizers whose schedule has ended that way.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizers = parts_of(optimizer)
        self.dropped: list[int] = []
        self.remember()

    @property
    def active(self) -> bool:
        return bool(self._rates)

    def remember(self) -> None:
        """Note the rates as the schedules, or a checkpoint, left them."""
        self._rates = {
            index: (optimizer.learning_rate, optimizer.step)
            for index, optimizer in enumerate(self._optimizers)
            if "learning_rate" in schedules_of(optimizer)
        }

    def yield_to_user(self) -> None:
        for index, (rate, step) in self._rates.items():
            optimizer = self._optimizers[index]
            # With another step count, the optimizer was used or loaded elsewhere.
            if (
                optimizer.learning_rate.item() != rate.item()
                and optimizer.step.item() == step.item()
            ):
                logger.warning(
                    "The learning rate was set to %g, which ends its schedule.",
                    optimizer.learning_rate.item(),
                )
                self.drop([index])
        self.remember()

    def drop(self, indices: list[int]) -> None:
        for index in indices:
            schedules_of(self._optimizers[index]).pop("learning_rate", None)
        self.dropped = sorted({*self.dropped, *indices})
