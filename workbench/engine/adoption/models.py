"""The models of a script, and which of them each layer belongs to."""

import itertools
import threading
from collections.abc import Callable

import mlx.nn as nn

from workbench.engine.adoption.script_run import ScriptRun
from workbench.engine.backend.hooks import Patch, layer_patches
from workbench.engine.backend.trees import arrays_in


class _Latest(threading.local):
    """The model whose gradient a thread took last, and the last that it updated without one."""

    differentiated: ScriptRun | None = None
    by_hand: ScriptRun | None = None
    gradient: Callable[[], object] = staticmethod(lambda: None)  # The first array of the latest.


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

    @property
    def refusals(self) -> int:
        return sum(len(run.placed.routing.refused) for run in self.by_number.values())

    def owner_of(self, module: object) -> ScriptRun | None:
        """The latest of the models that have `module` for a layer."""
        run = self._owners.get(id(module))
        return run if run and run.has_layer(module) else None

    def adopt(self, model: nn.Module) -> ScriptRun:
        if run := next((run for run in self.by_number.values() if run.model is model), None):
            return run
        if run := next((run for run in self.by_number.values() if run.is_remade_as(model)), None):
            run.placed.model, self._owners[id(model)] = model, run
            run.placed.notice_new_layers()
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
        if run and not is_module and len(self.by_number) > 1:
            return self._holder_of(model) or run
        if run and (not is_module or run.has_layer(model)):
            return run
        if isinstance(model, nn.Module):
            self.latest.by_hand = self.owner_of(model) or self.adopt(model)
            return self.latest.by_hand
        return None

    def _holder_of(self, weights: object) -> ScriptRun | None:
        """The model that has these very arrays, or else the only one that has such a tree."""
        given = arrays_in(weights)
        runs = [run for run in self.by_number.values() if run.model is not None]
        trees = [(run, arrays_in(run.model.trainable_parameters())) for run in runs]
        holders = [run for run, own in trees if given and any(given[0] is array for array in own)]
        shapes = [array.shape for array in given]
        holders = holders or [run for run, own in trees if [a.shape for a in own] == shapes]
        latest = self.latest.differentiated
        return latest if latest in holders else next(iter(holders), None)

    def take_freed(self) -> list[ScriptRun]:
        """The runs whose models the script has let go of."""
        if freed := [run for run in self.by_number.values() if run.is_freed]:
            self.by_number = {n: run for n, run in self.by_number.items() if run not in freed}
            self._owners = {key: run for key, run in self._owners.items() if run not in freed}
        return freed
