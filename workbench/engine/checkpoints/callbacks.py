"""What the callbacks keep, such as a count of bad epochs, for a run that restarts unasked."""

import inspect
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import mlx.nn as nn
from mlx.optimizers import Optimizer

from workbench.engine.backend.walk import is_container
from workbench.engine.checkpoints.carried import Carried
from workbench.engine.execution.reach import is_librarys
from workbench.engine.execution.transaction import State
from workbench.records.events import Callback


class CallbackState:
    """Whoever resumes by hand sets their callbacks up as they like. After a crash, nobody does."""

    def __init__(
        self, callbacks: Sequence[Callback], model: nn.Module, optimizer: Optimizer
    ) -> None:
        # A walk enters each object once, so these two are not found again under the callbacks.
        self._state = State({"model": model, "optimizer": optimizer, "callbacks": tuple(callbacks)})
        self._carried = Carried(self._state)
        self._carried.begin()

    def take(self) -> dict[str, Any]:
        taken = self._carried.take()
        own = {
            node.full_name
            for node in self._state.captured.nodes.values()
            if node.path[0] == "callbacks"
            and not any(_is_a_librarys_object(above.value) for above in node.ancestors())
        }
        kept = {
            key: {n: v for n, v in taken[key].items() if n in own} for key in ("values", "outlines")
        }
        return kept | {"replaced": [name for name in taken["replaced"] if name in own], "lost": []}

    def restore(self, stored: dict[str, Any]) -> None:
        self._carried.restore(stored, everything=True)


def _is_a_librarys_object(value: Any) -> bool:
    """The insides of a progress bar or a tracker's client belong to the process that made it."""
    is_plain = is_container(value) or callable(value) or isinstance(value, Namespace)
    return not (is_plain or inspect.ismodule(value)) and is_librarys(type(value))
