"""Lets a learning rate that the user sets take over from a schedule."""

import copy
from typing import Any

import mlx.core as mx
from mlx.optimizers import Optimizer

from workbench.engine.backend.internals import schedules_of
from workbench.engine.devices.device import logger, streams, use_stream
from workbench.engine.step.rates import groups_of, keep_ratios, learning_rate_of, parts_of


def _compute_first_values(optimizer: Optimizer) -> None:
    """A new optimizer leaves its schedules' values lazy on the GPU, where no fallback reaches."""
    for name, schedule in schedules_of(optimizer).items():
        try:
            mx.eval(optimizer.state.get(name))
        except RuntimeError:
            with use_stream(streams.cpu):
                optimizer.state[name] = mx.array(schedule(optimizer.step))


class Schedules:
    """Ends a schedule when the user sets the learning rate, which it would otherwise overwrite."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizers = parts_of(optimizer)
        self._optimizer, self._ratios = optimizer, list[float]()
        self._ended: dict[int, Any] = {}
        keep_ratios(optimizer)
        for part in self._optimizers:
            _compute_first_values(part)
        self.remember()

    @property
    def dropped(self) -> list[int]:
        """The positions of the optimizers whose schedule has ended that way."""
        return sorted(self._ended)

    @property
    def active(self) -> bool:
        return bool(self._rates)

    def set_rate(self, rate: float) -> None:
        """Give the first group this rate. The others keep their ratios, through zero too."""
        groups = list(groups_of(self._optimizer).values())
        rates = [learning_rate_of(group) or 0.0 for group in groups]
        if any(rates):  # There is no ratio to a first group that alone stands still.
            self._ratios = [other / rates[0] for other in rates] if rates[0] else [1.0]
        for group, ratio in zip(groups, self._ratios or [1.0] * len(groups), strict=False):
            group.learning_rate = rate * ratio

    def remember(self) -> None:
        """Note the rates as the schedules, or a checkpoint, left them."""
        # A rate can be changed in place, so its value needs a handle of our own.
        self._rates = {
            index: (optimizer.learning_rate, copy.copy(optimizer.learning_rate), optimizer.step)
            for index, optimizer in enumerate(self._optimizers)
            if "learning_rate" in schedules_of(optimizer)
        }

    def yield_to_user(self) -> None:
        for index, (handle, value, step) in self._rates.items():
            optimizer = self._optimizers[index]
            rate = optimizer.learning_rate
            # With another step count, the optimizer was used or loaded elsewhere.
            if (rate is not handle and optimizer.step is step) or (
                rate.item() != value.item() and optimizer.step.item() == step.item()
            ):
                logger.warning(
                    "The learning rate was set to %g, which ends its schedule.", rate.item()
                )
                self._ended[index] = schedules_of(optimizer).pop("learning_rate")
        self.remember()

    def restore(self, dropped: list[int]) -> None:
        """End just the schedules that had ended at a checkpoint."""
        for index, optimizer in enumerate(self._optimizers):
            schedules = schedules_of(optimizer)
            if index in dropped:
                self._ended.setdefault(index, schedules.pop("learning_rate", None))
            elif schedule := self._ended.pop(index, None):
                schedules["learning_rate"] = schedule
        self.remember()
