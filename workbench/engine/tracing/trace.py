"""What one pass through the user's code showed."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from workbench.engine.backend import mlx_errors
from workbench.engine.backend.calls import Call
from workbench.engine.backend.mlx_errors import Refusal
from workbench.engine.data.batch import TargetRange
from workbench.engine.devices.device import gpu_problem
from workbench.engine.placement.layers import lineage
from workbench.engine.placement.routing import Route
from workbench.records.logs import Cause, Fallback, Finding
from workbench.records.plan import PlannedOp


def no_gpu_row() -> Fallback:
    remedy = (
        "Everything runs on the CPU. `workbench doctor` says more. To try placement without a GPU, "
        "pass gpu=wb.SimulatedGPU()."
    )
    return Fallback("*", "*", "no-gpu", "gpu", "cpu", gpu_problem(), remedy, "")


class LayerCost(NamedTuple):
    """A layer's own share of a training pass, without that of its children.

    Attributes:
        kept: The bytes that it makes and the backward pass reads.
        output: The bytes that it returns.
        arithmetic: A rough measure of the time of its forward pass.
    """

    kept: int
    output: int
    arithmetic: float


@dataclass
class Trace:
    """The ops in order, each layer's output shape, what fell back and what looks wrong.

    Attributes:
        costs: Where the pass was surveyed, those of each layer, in the order in which they ended.
        recomputed: The layers that are recomputed for want of memory.
        check_targets: Raises if the loss cannot take targets of a given range.
        on_fallback: A function that receives each new fallback at the moment it happens.
    """

    ops: list[PlannedOp] = field(default_factory=list)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    fallbacks: dict[Cause, Fallback] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    costs: dict[str, LayerCost] = field(default_factory=dict)
    recomputed: frozenset[str] = frozenset()
    check_targets: Callable[[TargetRange], None] | None = None
    on_fallback: Callable[[Fallback], object] | None = None
    _float64_layers: set[str] = field(default_factory=set)

    @classmethod
    def joined(cls, traces: list["Trace"]) -> "Trace":
        """A step that ran in parts: the ops of its first batch and its update, and every row."""
        whole = cls(ops=traces[0].ops + (traces[-1].ops if traces[1:] else []))
        for trace in traces:
            whole.shapes = trace.shapes | whole.shapes
            whole.fallbacks |= trace.fallbacks
            whole.findings += trace.findings
            whole.costs = whole.costs or trace.costs
            whole.recomputed |= trace.recomputed
        return whole

    def kept(self) -> dict[str, int]:
        """The bytes that each layer keeps for the backward pass, with those of its children."""
        kept = Counter[str]()
        for path, cost in self.costs.items():
            kept.update(dict.fromkeys(lineage(path), cost.kept))
        return kept

    def require_fit(self, targets: Iterable[TargetRange]) -> None:
        """Raise if the loss of this pass cannot take such targets."""
        for known in targets if self.check_targets else ():
            self.check_targets(known)  # type: ignore[misc]

    def add(self, row: Fallback) -> None:
        if row.cause not in self.fallbacks:
            if self.on_fallback:
                self.on_fallback(row)
            self.fallbacks[row.cause] = row

    def no_gpu(self) -> None:
        self.add(no_gpu_row())

    def op_moved(self, call: Call, refused: list[Refusal], route: Route) -> None:
        """Log why `call` took `route`. A device that was only tried on the way is no cause."""
        for refusal in refused:
            if refusal is refused[0] or refusal.device == route.device.name:
                self.moved(call.layer, call.op, call.source, refusal, route)

    def moved(self, layer: str, op: str, source: str, refusal: Refusal, route: Route) -> None:
        if refusal.is_of_float64:
            # Every op of a float64 island is refused, for one cause.
            if layer in self._float64_layers:
                return
            self._float64_layers.add(layer)
        device = route.device.name
        remedy = mlx_errors.remedy(refusal, layer, op, device, route.widened)
        kind = "dtype" if refusal.device == device else refusal.kind
        self.add(Fallback(layer, op, kind, refusal.device, device, refusal.message, remedy, source))

    def gradient_supplied(self, call: Call, device: str, message: str) -> None:
        remedy = "MLX has no gradient for this op, so the workbench supplies it."
        self.add(
            Fallback(call.layer, call.op, "gradient", device, device, message, remedy, call.source)
        )
