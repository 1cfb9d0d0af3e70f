"""The learning rates of an optimizer's groups, and changes that keep their ratios."""

import functools
import numbers
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import mlx.core as mx
from mlx.optimizers import MultiOptimizer, Optimizer

from workbench.engine.backend.observer import current
from workbench.engine.devices.device import logger
from workbench.engine.step.phases import Phases


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers inside a `MultiOptimizer`, or else the optimizer itself."""
    inner = getattr(optimizer, "optimizers", None)
    return [part for other in inner for part in parts_of(other)] if inner else [optimizer]


def groups_of(optimizer: Optimizer) -> dict[str, Optimizer]:
    """The parts that have a learning rate, by the name of its curve."""
    if isinstance(optimizer, Phases):
        return {
            f"{phase.path}/{name}": group
            for phase in optimizer.firsts()
            for name, group in groups_of(phase.optimizer).items()
        }
    return {
        "learning_rate" + f"_{number}" * (number > 1): part
        for number, part in enumerate(parts_of(optimizer), 1)
        if "learning_rate" in part.state
    }


def learning_rate_of(optimizer: Optimizer) -> float | None:
    """The rate, to the digits that float32 holds. Not every optimizer has one."""
    with suppress(KeyError):
        return float(f"{float(optimizer.learning_rate):.7g}")
    return None


def keep_ratios(optimizer: Optimizer) -> None:
    """From now on, `optimizer.learning_rate *= 0.5` halves the rate of each group.

    MLX reads the first group's rate and writes it to all. Only this object's class is changed.
    """
    kind: Any = type(optimizer)
    if kind.learning_rate is MultiOptimizer.learning_rate:
        optimizer.__class__ = _keeping_ratios(kind)
    for inner in getattr(optimizer, "optimizers", ()):
        keep_ratios(inner)


@functools.cache
def _keeping_ratios(kind: type) -> type:
    members = {"learning_rate": property(_get_rates, _set_rates), "__module__": kind.__module__}
    return type(kind)(kind.__name__, (kind,), members)


def _get_rates(optimizer: MultiOptimizer) -> mx.array:
    rates = [group.learning_rate for group in groups_of(optimizer).values()]
    return _Rates(rates) if rates else optimizer.optimizers[0].learning_rate


def _set_rates(optimizer: MultiOptimizer, rate: Any) -> None:
    groups = list(groups_of(optimizer).values())
    if isinstance(rate, _Rates) and len(rate.each) == len(groups):
        for group, own in zip(groups, rate.each, strict=True):
            group.learning_rate = own
        return
    before = [] if current.observer else list(map(learning_rate_of, groups))
    for inner in parts_of(optimizer):
        inner.learning_rate = rate
    if len(set(before)) > 1:
        logger.warning(
            "The learning rates %s are all set to %g. To keep their ratios, multiply instead, as "
            "in optimizer.learning_rate *= 0.5.",
            *(before, float(rate)),
        )


class _Rates(mx.array):
    """The first group's rate, which carries those of the others through `*` and `/`."""

    __array_priority__ = 1  # A NumPy factor on the left then leaves the product to this.

    def __init__(self, each: list[mx.array]) -> None:
        super().__init__(each[0])
        self.each = [rate.__copy__() for rate in each]

    def _scaled(self, scale: Callable[[Any, Any], Any], factor: Any) -> Any:
        if isinstance(factor, numbers.Real):
            factor = float(factor)
        elif getattr(factor, "shape", None) != ():
            return scale(self.each[0], factor)
        return _Rates([scale(rate, mx.array(factor)) for rate in self.each])

    def __mul__(self, factor: Any) -> Any:
        return self._scaled(operator.mul, factor)

    def __truediv__(self, factor: Any) -> Any:
        return self._scaled(operator.truediv, factor)

    __rmul__, __imul__, __itruediv__ = __mul__, __mul__, __truediv__

    def _not_in_place(self, other: Any) -> Any:
        """Python then uses the plain operator, whose result is one number for all groups."""
        return NotImplemented

    __iadd__ = __isub__ = __ipow__ = __ifloordiv__ = __imod__ = _not_in_place
