"""The optimizer's part of a step."""

import math
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.optimizers import Optimizer, clip_grad_norm
from mlx.utils import tree_map, tree_map_with_path

from workbench.engine.backend.calls import LayerCall
from workbench.engine.backend.internals import initialise
from workbench.engine.backend.trees import arrays_in
from workbench.engine.step.average import Average
from workbench.engine.step.phases import Phase, flat, pruned
from workbench.engine.step.rates import groups_of, parts_of
from workbench.engine.tracing.tracer import Tracer
from workbench.errors import WorkbenchError
from workbench.records.plan import OPTIMIZER


class Update:
    """Applies gradients, and measures them and their effect for the findings.

    Attributes:
        optimizer: The one that all phases have, or else what holds theirs.
        masters: float32 copies of the weights that are too narrow to be updated in place. Adam's
            epsilon is zero in float16, which turns a zero gradient into NaN.
        parameters: The paths of the trained parameters, in the order of a step's report.
    """

    def __init__(
        self,
        model: nn.Module,
        phases: list[Phase],
        optimizer: Optimizer,
        clip_norm: float | None,
        bfloat16: bool,
        ema: float | None,
    ) -> None:
        self.model, self.phases, self.optimizer = model, phases, optimizer
        self.masters: dict[str, mx.array] = {}
        self.average = Average(model, ema, self.masters)
        self.parameters: list[str] = []
        self._clip_norm = clip_norm
        self._narrow = (mx.float16, mx.bfloat16) if bfloat16 else (mx.float16,)

    @property
    def state(self) -> Any:
        """The arrays that it keeps beside the model's."""
        return self.optimizer.state, self.masters, self.average.weights

    @property
    def is_fresh(self) -> bool:
        """Whether no update has been made yet."""
        return not any(part.step.item() for part in parts_of(self.optimizer))

    def prepare(self) -> None:
        """Make the optimizer's state now, so that the first step is shaped like all the others."""
        weights = self._trained()
        if not weights:
            paths = f" in {[phase.path for phase in self.phases]}"
            raise WorkbenchError(
                f"This {type(self.model).__name__} has no trainable parameters"
                f"{paths if self.phases[0].path else ''}. Unfreeze some, as in model.unfreeze()."
            )
        if list(weights) != self.parameters:
            self.parameters = list(weights)
        masters = {
            path: self.masters[path] if path in self.masters else weight.astype(mx.float32)
            for path, weight in weights.items()
            if weight.dtype in self._narrow
        }
        self.masters.clear()
        self.masters.update(masters)
        trainable = tree_map_with_path(masters.get, self.model.trainable_parameters())
        for phase in self.phases:
            own = phase.under_root(trainable) if phase.root or not phase.path else None
            initialise(phase.optimizer, self._served_by(phase, trainable) if own is None else own)
        self.average.prepare(self.parameters)

    def _served_by(self, phase: Phase, trainable: Any) -> Any:
        """All that the optimizer of `phase` updates, in that phase or in another."""
        served = [other for other in self.phases if other.optimizer is phase.optimizer]
        return pruned(trainable, lambda p, w: w if any(s.covers(p) for s in served) else None)

    def _trained(self) -> dict[str, mx.array]:
        trainable = self.model.trainable_parameters()
        return flat(*(phase.select(trainable) for phase in self.phases))

    def in_no_phase(self) -> list[str]:
        """The trainable parameters that nothing updates."""
        trained = self._trained()
        return [path for path in flat(self.model.trainable_parameters()) if path not in trained]

    def weights(self) -> list[mx.array]:
        """The trained parameters, at full precision where there is a master."""
        return list((self._trained() | self.masters).values())

    def apply(self, tracer: Tracer, gradients: Any, only: Phase | None = None) -> dict[str, Any]:
        """Update the model, or `only` one phase's part. Gives a report for `read_report`."""
        checks: list[Any] = []
        for phase in [only] if only else self.phases:
            checks += self._apply(tracer, phase.select(gradients), phase)
        # MLX's CPU reductions are not vectorised, so there NumPy reads the arrays in place.
        on_gpu = tracer.routing.device_of(OPTIMIZER).name == "gpu"
        if on_gpu or any(array.dtype != mx.float32 for array in arrays_in(checks)):
            with tracer.unobserved(OPTIMIZER, checks):
                checks = [_probe(*arrays) for arrays in checks]
        groups = groups_of(self.optimizer).items()
        rates = {name: mx.array(group.state["learning_rate"]) for name, group in groups}
        report = {"checks": checks, "rates": rates}
        if self.average.weights and not only:  # An update in place computes each with its weight.
            report["averages"] = [self.average.weights[path] for path in self.parameters]
        return report

    def _apply(self, tracer: Tracer, gradients: Any, phase: Phase) -> list[Any]:
        """For each parameter: its gradient, and its value before and after."""

        def weights() -> dict[str, mx.array]:
            return flat(phase.select(self.model.trainable_parameters()))

        for path in weights().keys() - flat(gradients).keys():
            raise WorkbenchError(
                f"The forward pass stored an array as {path!r}, and MLX takes such an attribute "
                "for a trainable parameter. Start its name with an underscore, or, if it is a "
                "parameter, call the model once before training."
            )
        before = [weight.__copy__() for weight in weights().values()]
        tracer.call_layer(LayerCall(OPTIMIZER, partial(self._update, phase), (gradients,)))
        return list(zip(flat(gradients).values(), before, weights().values(), strict=True))

    def _update(self, phase: Phase, gradients: Any) -> None:
        weights = phase.select(self.model.trainable_parameters())
        if self.masters:
            self.model.update(tree_map_with_path(self._master_of, weights))
        # Gradients are accumulated in float32, and masters need them so.
        gradients = tree_map(_in_type_of, gradients, self.model.trainable_parameters())
        if arrays_in(gradients):  # A phase may be frozen for a while.
            if self._clip_norm is not None:
                gradients, _ = clip_grad_norm(gradients, self._clip_norm)
            phase.optimizer.update(phase.under_root(self.model), phase.under_root(gradients))
        if self.masters:
            updated = phase.select(self.model.trainable_parameters())
            self.model.update(tree_map_with_path(self._narrowed, updated, weights))
        if phase is self.phases[-1]:
            self.average.advance()

    def _master_of(self, path: str, weight: mx.array) -> mx.array:
        if path not in self.masters:
            return weight
        # Where the two disagree, the user has set the weight since the last step.
        master = self.masters[path]
        return mx.where(master.astype(weight.dtype) == weight, master, weight)

    def _narrowed(self, path: str, updated: mx.array, weight: mx.array) -> mx.array:
        if path not in self.masters:
            return updated
        self.masters[path] = updated
        return updated.astype(weight.dtype)


def _in_type_of(gradient: mx.array, weight: mx.array) -> mx.array:
    return gradient if gradient.dtype == weight.dtype else gradient.astype(weight.dtype)


def _probe(gradient: mx.array, before: mx.array, after: mx.array) -> mx.array:
    """One number for `read_report`. All but its sum is fused into the kernel of the update."""
    gradient = (gradient.abs() if gradient.dtype == mx.complex64 else gradient).astype(mx.float32)
    if before.shape != gradient.shape or after.shape != gradient.shape:
        return gradient.square().sum()
    # A plain square would be merged with the optimizer's own, and then be fused with neither.
    square = gradient * gradient
    otherwise = mx.where(before.abs() < math.inf, square - math.inf, square)
    # MLX fuses only eleven ops deep, and Adam takes eight, so `after` must be near the sum.
    return mx.where(after.abs() < math.inf, square, otherwise).sum()


def _probe_on_host(gradient: mx.array, before: mx.array, after: mx.array) -> float:
    values, weights = np.asarray(gradient).ravel("K"), np.asarray(after).ravel("K")
    square = float(np.vdot(values, values))
    if math.isfinite(np.vdot(weights, weights)) or before.shape != after.shape:
        return square
    return square - math.inf if (np.isfinite(before) & ~np.isfinite(after)).any() else square


def read_report(report: dict[str, Any]) -> tuple[list[float], dict[str, float]]:
    """The squared norm of each gradient, and the learning rates by the names of their curves.

    The square is minus infinity where the gradient is finite and the update made a weight that is
    not. A weight may also hold infinities by design, as a mask does, and those do not count.
    """
    squares: list[Any] = [
        _probe_on_host(*check) if type(check) is tuple else check.item()
        for check in report["checks"]
    ]
    return squares, {name: rate.item() for name, rate in report["rates"].items()}
