"""Measures where a step's time and memory go, and which placement is fastest."""

from workbench.profiler.capture import capture_step
from workbench.profiler.placing import autoplace
from workbench.profiler.profiling import profile

__all__ = ["autoplace", "capture_step", "profile"]
