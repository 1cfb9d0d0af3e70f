"""The optimizer's part of a step."""

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.optimizers import Optimizer, clip_grad_norm
from mlx.utils import tree_flatten, tree_map, tree_map_with_path

from workbench.engine.backend.calls import LayerCall
from workbench.engine.backend.trees import arrays_in
from workbench.engine.step.schedules import parts_of
from workbench.engine.tracing.tracer import Tracer
from workbench.errors import WorkbenchError
from workbench.records.plan import OPTIMIZER


class Update:
    """Applies gradients, and measures them and their effect for the findings.

    Attributes:
        masters: float32 copies of the weights that are too narrow to be updated in place. Adam's
            epsilon is zero in float16, which turns a zero gradient into NaN.
        parameters: The paths of the trainable parameters, in the order of a step's report.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, clip_norm: float | None, bfloat16: bool
    ) -> None:
        self.model, self.optimizer = model, optimizer
        self.masters: dict[str, mx.array] = {}
        self.parameters: list[str] = []
        self._clip_norm = clip_norm
        self._narrow = (mx.float16, mx.bfloat16) if bfloat16 else (mx.float16,)

    def prepare(self) -> None:
        """Make the optimizer's state now, so that the first step is shaped like all the others."""
        trainable = self.model.trainable_parameters()
        weights = dict(tree_flatten(trainable))
        if not weights:
            raise WorkbenchError(
                f"This {type(self.model).__name__} has no trainable parameters. Unfreeze some, "
                "as in model.unfreeze()."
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
        self.optimizer.init(tree_map_with_path(masters.get, trainable))

    def weights(self) -> list[mx.array]:
        """The trainable parameters, at full precision where there is a master."""
        return list((dict(tree_flatten(self.model.trainable_parameters())) | self.masters).values())

    def apply(self, tracer: Tracer, gradients: Any) -> dict[str, Any]:
        """Update the model. Gives a report for `read_report`."""
        self._refuse_new_parameters(gradients)
        before = [weight.__copy__() for weight in _leaves(self.model.trainable_parameters())]
        tracer.call_layer(LayerCall(OPTIMIZER, self._update, (gradients,)))
        after = _leaves(self.model.trainable_parameters())
        checks: list[Any] = list(zip(_leaves(gradients), before, after, strict=True))
        # MLX's CPU reductions are not vectorised, so there NumPy reads the arrays in place.
        on_gpu = tracer.routing.device_of(OPTIMIZER).name == "gpu"
        if on_gpu or any(array.dtype != mx.float32 for array in arrays_in(checks)):
            with tracer.unobserved(OPTIMIZER, checks):
                checks = [_probe(*arrays) for arrays in checks]
        report: dict[str, Any] = {"checks": checks}
        if "learning_rate" in (state := parts_of(self.optimizer)[0].state):
            report["learning_rate"] = mx.array(state["learning_rate"])
        return report

    def _refuse_new_parameters(self, gradients: Any) -> None:
        known = dict(tree_flatten(gradients))
        for path in dict(tree_flatten(self.model.trainable_parameters())).keys() - known.keys():
            raise WorkbenchError(
                f"The forward pass stored an array as {path!r}, and MLX takes such an attribute "
                "for a trainable parameter. Start its name with an underscore, or, if it is a "
                "parameter, call the model once before training."
            )

    def _update(self, gradients: Any) -> None:
        weights = self.model.trainable_parameters()
        if self.masters:
            self.model.update(tree_map_with_path(self._master_of, weights))
        # Gradients are accumulated in float32, and masters need them so.
        gradients = tree_map(_in_type_of, gradients, self.model.trainable_parameters())
        if self._clip_norm is not None:
            gradients, _ = clip_grad_norm(gradients, self._clip_norm)
        self.optimizer.update(self.model, gradients)
        if self.masters:
            updated = self.model.trainable_parameters()
            self.model.update(tree_map_with_path(self._narrowed, updated, weights))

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


def _leaves(tree: Any) -> list[mx.array]:
    return list(dict(tree_flatten(tree)).values())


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


def read_report(report: dict[str, Any]) -> tuple[list[float], float | None]:
    """The squared norm of each gradient, and the learning rate.

    The square is minus infinity where the gradient is finite and the update made a weight that is
    not. A weight may also hold infinities by design, as a mask does, and those do not count.
    """
    squares: list[Any] = [
        _probe_on_host(*check) if type(check) is tuple else check.item()
        for check in report["checks"]
    ]
    return squares, report["learning_rate"].item() if "learning_rate" in report else None
