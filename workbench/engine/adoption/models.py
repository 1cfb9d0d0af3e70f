"""The models of a script, and which of them each layer belongs to."""

import itertools
import threading
from collections.abc import Callable

import mlx.nn as nn

from workbench.engine.adoption.script_run import ScriptRun
from workbench.engine.backend.hooks import Patch, layer_patches


class _Latest(threading.local):
    """The model whose gradient a thread took last, and the last that it updated without one."""

    differentiated: ScriptRun | None = None
    by_hand: ScriptRun | None = None


class Models:
    """Finds a run for each model, and hooks its layers.

    Args:
        install: Puts patches in place until the script ends.

    Attributes:
        version: Changes with any model's rules, when each compiled function must be traced anew.
    """

    def __init__(self, install: Callable[[list[Patch]], object]) -> None:
        self.by_number: dict[int, ScriptRun] = {}
        self.version, self.latest = 0, _Latest()
        self._install, self._numbers = install, itertools.count()
        self._owners: dict[int, ScriptRun] = {}
        self._hooked: set[type] = set()

    def owner_of(self, module: object) -> ScriptRun | None:
        """The latest of the models that have `module` for a layer."""
        run = self._owners.get(id(module))
        return run if run and run.has_layer(module) else None

    def adopt(self, model: nn.Module) -> ScriptRun:
        if run := next((run for run in self.by_number.values() if run.model is model), None):
            return run
        run = ScriptRun(model, next(self._numbers))
        self.by_number[run.number], rules = run, run.placed.routing.placement.rules

        def follow() -> None:
            nonlocal rules
            placement = run.placed.routing.placement
            if placement.rules != rules:
                rules, self.version, run.traces_wanted = placement.rules, self.version + 1, 1
            for module in placement.layers.by_path.values():
                if self.owner_of(module) is None:
                    self._owners[id(module)] = run
                if type(module) not in self._hooked:
                    self._hooked.add(type(module))
                    self._install(layer_patches(type(module)))

        self._owners |= dict.fromkeys(map(id, model.modules()), run)
        run.placed.changed.connect(follow)
        follow()
        return run

    def updated(self, model: object) -> ScriptRun | None:
        """The run of an update of `model`, which may be a part of one or a mere tree of weights."""
        run, is_module = self.latest.differentiated, isinstance(model, nn.Module)
        if run and (not is_module or run.has_layer(model)):
            return run
        if isinstance(model, nn.Module):
            self.latest.by_hand = self.owner_of(model) or self.adopt(model)
            return self.latest.by_hand
        return None

    def take_freed(self) -> list[ScriptRun]:
        """The runs whose models the script has let go of."""
        if freed := [run for run in self.by_number.values() if run.model is None]:
            self.by_number = {n: run for n, run in self.by_number.items() if run not in freed}
            self._owners = {key: run for key, run in self._owners.items() if run not in freed}
        return freed
