"""Saving and restoring all that training changes. The format is in docs/runs.md."""

from workbench.engine.checkpoints.contents import Contents
from workbench.engine.checkpoints.restore import load
from workbench.engine.checkpoints.snapshot import save

__all__ = ["Contents", "load", "save"]
