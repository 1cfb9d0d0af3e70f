"""The two things that a script does to train: it takes a gradient, and it updates a model."""

from typing import Any, NamedTuple

import mlx.core as mx
from mlx.optimizers import Optimizer

from workbench.engine.backend.trees import arrays_in
from workbench.engine.step.rates import groups_of

LOSS_NAME = "loss"
NO_MODEL = -1


class Event(NamedTuple):
    """Its fields are all such as a compiled function can return.

    Attributes:
        model: The number of the model's run. `mx.value_and_grad` knows of `NO_MODEL`.
        figures: The loss, or for an update the rates, by the names of their curves.
        is_training: Whether the model was in training mode.
        size: For a gradient by hand, its count of numbers, which tells whose update uses it.
        optimizer: The `id` of the one that made an update.
        takes_the_latest: Whether an update's gradients are the very ones that were taken last.
    """

    model: int
    is_update: bool
    figures: dict[str, mx.array]
    samples: int = 0
    is_training: bool = True
    size: int = 0
    optimizer: int = 0
    takes_the_latest: bool = False


def loss_event(number: int, model: Any, args: Any, value: Any, gradients: Any) -> Event:
    figures = _scalars({LOSS_NAME: value[0] if isinstance(value, tuple | list) else value})
    batches = (each for each in args if isinstance(each, mx.array) and each.ndim)
    samples = next(map(len, batches), 0)
    if model is None:
        return Event(number, False, figures, samples, size=_size(gradients))
    return Event(number, False, figures, samples, bool(model.training))


def update_event(number: int, optimizer: Optimizer, gradients: Any, is_latest: bool) -> Event:
    rates = {name: part.state["learning_rate"] for name, part in groups_of(optimizer).items()}
    return Event(number, True, _scalars(rates), 0, True, _size(gradients), id(optimizer), is_latest)


def _size(gradients: Any) -> int:
    return sum(array.size for array in arrays_in(gradients))


def _scalars(figures: dict[str, Any]) -> dict[str, mx.array]:
    """Each gets a handle of our own, since the script may go on to `loss += ...`."""
    return {
        name: figure.__copy__()
        for name, figure in figures.items()
        if isinstance(figure, mx.array) and figure.size == 1
    }
