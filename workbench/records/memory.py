"""How much memory a training step needs, and what for."""

from dataclasses import dataclass, field

from workbench.display import HasPanel
from workbench.records.plan import Hardware
from workbench.records.profile import size
from workbench.records.rows import Rows, text_table
from workbench.records.stamp import Stamp

PRINTED_LAYERS = 40


@dataclass(frozen=True)
class LayerMemory:
    """`kept` is the bytes that a layer and its children make and the backward pass needs."""

    layer: str
    parent: str | None
    type: str
    kept: int
    recompute: bool


@dataclass(frozen=True, repr=False)
class MemoryEstimate(HasPanel):
    """The memory of one training step on a whole batch. All sizes are in bytes.

    Attributes:
        peak: The most that the step holds at once, with the weights, the optimizer and the batch.
        limit: What the trainer keeps a step under. `limit_name` says where that comes from.
        layers: What each layer keeps for the backward pass.
        largest_batch: The most samples of this shape that fit in one pass, with no cure. It is 0
            if one sample is too large, and `None` if the step has no batch to scale.
        batch_size: The samples in the batch that was given.
        weights: The model's arrays.
        optimizer: The optimizer's state, and any float32 copies of narrow weights.
        gradients: One copy of the gradients.
        verdict: What `fit` would do with this batch, in whole sentences.
    """

    peak: int
    limit: int
    layers: Rows[LayerMemory]
    largest_batch: int | None
    batch_size: int
    weights: int
    optimizer: int
    gradients: int
    limit_name: str
    verdict: str
    hardware: Hardware
    stamp: Stamp = field(default_factory=Stamp)

    @property
    def rest(self) -> int:
        """The peak beyond the weights, the optimizer and the gradients: mostly activations."""
        return max(self.peak - self.weights - self.optimizer - self.gradients, 0)

    def __repr__(self) -> str:
        lines = [
            f"Peak {size(self.peak)} of {size(self.limit)} ({self.limit_name}). {self.verdict}",
            f"Weights {size(self.weights)}, optimizer {size(self.optimizer)}, "
            f"gradients {size(self.gradients)}, activations and the rest {size(self.rest)}.",
        ]
        if self.largest_batch is not None:
            lines.append(f"The largest batch that fits in one pass is {self.largest_batch:,}.")
        # Of a deep model, those that keep most, in the model's order.
        largest = set(sorted(self.layers, key=lambda row: -row.kept)[:PRINTED_LAYERS])
        cells = [
            [row.layer or "<model>", row.type, size(row.kept), "recomputed" * row.recompute]
            for row in self.layers
            if row in largest
        ]
        lines.append(text_table(("layer", "type", "kept", ""), cells))
        if more := len(self.layers) - len(cells):
            lines.append(f"{more} more in .layers keep no more than these.")
        return "\n".join([*lines, str(self.stamp), self.hardware.note]).rstrip()
