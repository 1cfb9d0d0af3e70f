"""The private attributes of MLX's layers and optimizers that the engine needs."""

from typing import Any

import mlx.nn as nn
from mlx.optimizers import Optimizer


def frozen_keys(module: nn.Module) -> set[str]:
    """The layer's own set of frozen attributes. Changing it freezes or unfreezes them."""
    return module._no_grad


def set_training(module: nn.Module, training: bool) -> None:
    """Set one layer's mode, and not that of its children."""
    module._set_training_mode(training)


def schedules_of(optimizer: Optimizer) -> dict[str, Any]:
    """The optimizer's own dict of schedules, by the name of the setting that each one drives."""
    return optimizer._schedulers
