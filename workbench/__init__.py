"""A JupyterLab workbench for training MLX models on the Apple GPU."""

from workbench import commands  # noqa: F401  (lets every run take commands from other processes)
from workbench.engine.devices.device import devices, has_gpu
from workbench.engine.devices.simulated import SimulatedGPU
from workbench.engine.estimate import estimate_memory
from workbench.engine.parity import check
from workbench.engine.rate_search import find_learning_rate
from workbench.engine.trainer import Trainer
from workbench.engine.training.callbacks import EarlyStopping
from workbench.engine.watch import watch
from workbench.errors import (
    CheckpointError,
    DataError,
    DeviceError,
    FallbackError,
    NonFiniteError,
    PlacementError,
    StopTraining,
    WorkbenchError,
)
from workbench.profiler import autoplace, profile
from workbench.records.comparison import compare
from workbench.records.events import EpochFinished, StepFinished
from workbench.records.plan import Plan
from workbench.records.run import Run
from workbench.records.store import load_run
from workbench.supervisor.function import launch

__all__ = [
    "CheckpointError",
    "DataError",
    "DeviceError",
    "EarlyStopping",
    "EpochFinished",
    "FallbackError",
    "NonFiniteError",
    "PlacementError",
    "Plan",
    "Run",
    "SimulatedGPU",
    "StepFinished",
    "StopTraining",
    "Trainer",
    "WorkbenchError",
    "autoplace",
    "check",
    "compare",
    "devices",
    "estimate_memory",
    "find_learning_rate",
    "has_gpu",
    "launch",
    "load_run",
    "profile",
    "watch",
]
