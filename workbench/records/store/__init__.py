"""A run's folder: writing it as the run goes, and reading it back. See docs/runs.md."""

from workbench.records.store.reader import load_run
from workbench.records.store.writer import RunWriter

__all__ = ["RunWriter", "load_run"]
