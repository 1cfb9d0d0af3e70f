"""Saving and restoring all that training changes. The format is in docs/runs.md."""

from workbench.engine.checkpoints.restore import load
from workbench.engine.checkpoints.snapshot import save
from workbench.engine.checkpoints.trainee import Trainee

__all__ = ["Trainee", "load", "save"]
