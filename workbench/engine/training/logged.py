"""Puts what the user logs into a run's record."""

from collections.abc import Mapping
from typing import Any

from workbench.engine.training.run_log import RunLog


def log_between_steps(log: RunLog, values: Mapping[str, Any]) -> None:
    """What `Trainer.log` does."""
    raise NotImplementedError
