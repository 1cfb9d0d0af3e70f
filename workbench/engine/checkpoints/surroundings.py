"""What a run's callbacks and data loaders keep, such as a count of epochs, for a restart."""

import inspect
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import mlx.nn as nn
from mlx.optimizers import Optimizer

from workbench.engine.checkpoints.carried import Carried
from workbench.engine.execution.reach import is_librarys
from workbench.engine.execution.transaction import State

_OWN = "callbacks"


class Surroundings:
    """Whoever resumes by hand sets these up as they like. After a crash, nobody does.

    Args:
        callbacks: And whatever else is used between steps, such as a validation's loader.
        loader: The iterable of training batches, if it can be read again.

    Attributes:
        has_changed_data: Whether the loader was given back some state of its own.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, callbacks: Sequence[object], loader: object
    ) -> None:
        self._callbacks = _Kept(model, optimizer, tuple(callbacks))
        self._loader = None if loader is None else _Kept(model, optimizer, (loader,))
        self._at_epoch: dict[str, Any] | None = None
        self._restored: dict[str, Any] | None = None
        self.has_changed_data = False

    def begin_epoch(self) -> None:
        """An epoch is resumed by reading it again, so the loader must be as it is now."""
        self._at_epoch, self._restored = self._loader.take() if self._loader else None, None

    def end_epoch(self) -> None:
        self._at_epoch = None

    def take(self) -> dict[str, Any]:
        loader = {"loader": self._at_epoch or self._loader.take()} if self._loader else {}
        return self._callbacks.take() | loader

    def restore(self, stored: dict[str, Any], is_within_an_epoch: bool) -> None:
        self._callbacks.restore(stored)
        if self._loader and (loader := stored.get("loader")):
            self._loader.restore(loader)
            self._at_epoch = loader if is_within_an_epoch else None
            self._restored, self.has_changed_data = stored, bool(loader["values"])

    def catch_up(self) -> None:
        """Once the epoch has been read again. The callbacks may have changed the loader in it."""
        if stored := self._restored:
            self._restored = None
            self._callbacks.restore(stored | {"outlines": {}})


class _Kept:
    """The values that have changed in and around some of the user's `objects`."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, objects: tuple[object, ...]) -> None:
        # A walk enters each object once, so these two are not found again under the others.
        self._state = State({"model": model, "optimizer": optimizer, _OWN: objects})
        self._carried = Carried(self._state)
        self._carried.begin()

    def take(self) -> dict[str, Any]:
        taken, nodes = self._carried.take(), self._state.captured.nodes.values()
        own = {n.full_name for n in nodes if n.path[0] == _OWN and not _is_librarys_object(n.owner)}
        return {
            "values": {name: value for name, value in taken["values"].items() if name in own},
            "outlines": {name: text for name, text in taken["outlines"].items() if name in own},
            "replaced": [name for name in taken["replaced"] if name in own],
            "lost": [],
        }

    def restore(self, stored: dict[str, Any]) -> None:
        self._carried.restore(stored, everything=True)


def _is_librarys_object(value: Any) -> bool:
    """The insides of a progress bar or a tracker's client belong to the process that made it."""
    is_plain = value is None or callable(value) or isinstance(value, Namespace)
    return not (is_plain or inspect.ismodule(value)) and is_librarys(type(value))
