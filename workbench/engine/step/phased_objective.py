"""The objectives of a step that has phases, and the names of their curves."""

from collections.abc import Mapping
from typing import Any

import mlx.nn as nn

from workbench.engine.step.objective import COUNT, Objective, Values
from workbench.engine.tracing.tracer import Tracer
from workbench.errors import WorkbenchError


class PhasedObjective(Objective):
    """One objective for each phase, or one that all of them minimise.

    A phase's values are named as in "critic/loss". "loss" is the sum of the phases' losses. Where
    they share an objective, the first phase's values also keep their plain names.
    """

    def __init__(
        self, model: nn.Module, loss: Any, objective: Any, metrics: Any, bfloat16: bool, paths: Any
    ) -> None:
        self._is_shared = not isinstance(objective, Mapping)
        functions = dict.fromkeys(paths, objective) if self._is_shared else objective
        self.parts = {
            path: Objective(model, loss, function, metrics, bfloat16)
            for path, function in functions.items()
        }
        super().__init__(model, loss, next(iter(functions.values())), metrics, bfloat16)
        self.code = tuple({id(f): f for part in self.parts.values() for f in part.code}.values())
        if not self._is_shared:
            self.name = ", ".join(f"{path}: {part.name}" for path, part in self.parts.items())

    def takes(self, parts: int) -> bool:
        return all(part.takes(parts) for part in self.parts.values())

    def values_and_output(self, tracer: Tracer, parts: tuple[Any, ...]) -> tuple[Values, Any]:
        if self._is_shared:
            return super().values_and_output(tracer, parts)
        passes = {path: self.of_phase(path, tracer, parts) for path in self.parts}
        outputs = (output for _, output in passes.values() if output is not None)
        values = self.joined({path: values for path, (values, _) in passes.items()})
        return values, next(outputs, None)

    def of_phase(self, path: str, tracer: Tracer, parts: tuple[Any, ...]) -> tuple[Values, Any]:
        """It has the metrics only if it calls the whole model."""
        return self.parts[path].measured(tracer, parts)

    def joined(self, by_phase: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """The values of a step, which may be arrays or numbers."""
        first, *others = by_phase.values()
        if self._is_shared:
            values = {**first, **{f"{path}/loss": own["loss"] for path, own in by_phase.items()}}
        else:
            values = {"loss": sum((own["loss"] for own in others), first["loss"])}
            for path, own in by_phase.items():
                for name, value in own.items():
                    values.setdefault(name if name in self.metrics else f"{path}/{name}", value)
        self.require_metrics(values)
        return values

    def weights(self, figures: dict[str, float], samples: float) -> Any:
        """Each phase may give a count of its own."""
        if self._is_shared:
            return super().weights(figures, samples)
        counts = {
            path: self.checked_count(figures.pop(f"{path}/{COUNT}", samples)) for path in self.parts
        }
        return {name: counts.get(name.partition("/")[0], samples) for name in figures}


def objective_for(
    model: nn.Module, loss: Any, objective: Any, metrics: Any, bfloat16: bool, paths: list[str]
) -> Objective:
    """`paths` are those of the phases."""
    if isinstance(loss, Mapping):
        raise WorkbenchError(
            f"loss is a dict of {list(loss)}, and must be one name or function. For a loss for "
            "each layer, pass objective={path: fn(model, *batch)}."
        )
    if paths != [""]:
        return PhasedObjective(model, loss, objective, metrics, bfloat16, paths)
    only = objective[""] if isinstance(objective, Mapping) else objective
    return Objective(model, loss, only, metrics, bfloat16)
