"""What the user is told about memory: each cure's row, and why nothing fits."""

import math
from dataclasses import dataclass

from workbench.engine.memory.limit import Limit
from workbench.engine.memory.need import Need, Purpose, Sizes
from workbench.engine.memory.search import Cure
from workbench.engine.memory.splitting import Split
from workbench.records.logs import Fallback
from workbench.records.profile import size

_NAMED_LAYERS = 3


@dataclass(frozen=True)
class Shortage:
    """A batch of `rows` rows that needs `plain` with no cure, where there is only `room`.

    Attributes:
        has_failed: Whether the device ran out of memory, whatever the limit is.
    """

    purpose: Purpose
    rows: int
    plain: Need
    limit: Limit
    room: int
    has_failed: bool

    def __str__(self) -> str:
        what = "A step" if self.purpose.trains else f"The {self.purpose.value}"
        batch = f" on {_samples(self.rows)}" if self.rows else ""
        needs = f"{what}{batch} needs about {size(self.plain.peak)}"
        if self.has_failed:
            return f"{needs}, and the device has run out of memory."
        if self.plain.peak <= self.room:
            return f"{needs}, but an earlier one passed its estimate and the limit of {self.limit}."
        others = self.limit.bytes - self.room
        taken = f", of which other arrays take {size(others)}" * (others > self.limit.bytes / 50)
        return f"{needs}, and the limit is {self.limit}{taken}."

    def fallbacks(self, cure: Cure, split: Split | None, device: str) -> list[Fallback]:
        """A row for each thing that `cure` does, with what it saves and what it costs."""
        parts = math.ceil(self.rows / cure.rows) if self.rows else 1
        saved = f"about {size(cure.need.least)}, which saves "
        saved += size(max(self.plain.peak - cure.need.least, 0))
        more = cure.need.arithmetic * self.rows / cure.rows if parts > 1 else cure.need.arithmetic
        share = max(more / self.plain.arithmetic - 1, 0) if self.plain.arithmetic else None
        cost = "some time" if share is None else f"about {share:.0%} more arithmetic"
        texts = {}
        if split and parts > 1:
            same = "gradient" if self.purpose.trains else "result"
            notes = [
                f"That costs {cost}. {split.caveat}"
                if split.caveat
                else f"That gives the same {same}, and costs {cost}."
            ]
            notes += [
                f"The metric {name!r} is now a mean over the parts." for name in split.inexact
            ]
            texts["split"] = (
                f"In {parts} parts of up to {_samples(cure.rows)} it needs {saved}.",
                " ".join(filter(None, notes)),
            )
        if cure.recomputed:
            why = (
                f" The batch cannot be split: {split.obstacle}." if split and split.obstacle else ""
            )
            texts["recompute"] = (
                f"With {_named(cure)} recomputed in the backward pass it needs {saved}.",
                f"That gives the same gradient, and costs {cost}.{why}",
            )
        texts = texts or {
            "wait": (
                f"If nothing is allocated before the device is ready for it, it needs {saved}.",
                "That gives the same result, and costs short pauses of the device.",
            )
        }
        return [
            Fallback("*", op, "memory", device, device, f"{self} {message}", remedy, "")
            for op, (message, remedy) in texts.items()
        ]

    def why_nothing_fits(self, leanest: Cure, split: Split, sizes: Sizes, is_narrow: bool) -> str:
        least, narrow = (
            size(leanest.need.least),
            "" if is_narrow else ", or use precision='bfloat16'",
        )
        state = sizes.state if self.purpose.trains else sizes.weights
        fixed = sizes.gradients + sizes.piece if self.purpose.trains else 0
        if state + fixed > self.room * 0.9:
            return f"{self} {too_much_state(sizes, self.room, self.purpose.trains)}"
        if self.purpose is Purpose.SHARE and state + 2 * sizes.gradients > self.room * 0.9:
            return (
                f"{self} The gradients are too large to add up: that holds them twice, at "
                f"{size(sizes.gradients)} each, beside {size(state)} of weights and optimizer. "
                "Use accumulate=1, or freeze some layers."
            )
        if leanest.need.is_the_updates:
            return (
                f"{self} The optimizer is too large: whatever the batch is, its update needs "
                f"{least} with the weights and their gradients. Use a simpler one, such as SGD or "
                "Lion, leave out clip_norm, or freeze some layers."
            )
        tried = " with layers recomputed" * bool(leanest.recomputed)
        if leanest.rows > 1 and split.obstacle:
            return (
                f"{self} The batch is too large: it needs {least}{tried}, and cannot be split, "
                f"since {split.obstacle}. Lower batch_size{narrow}."
            )
        if not self.rows:
            return f"{self} It needs {least}{tried}. Have the objective draw fewer samples."
        return (
            f"{self} One sample is too large: by itself it needs {least}{tried}, of which the "
            f"weights and the optimizer are {size(sizes.state)}. Make the samples shorter or "
            f"smaller{narrow}."
        )


def too_much_state(sizes: Sizes, room: int, trains: bool) -> str:
    """For a model that does not fit whatever its batch is."""
    if not trains or sizes.weights + sizes.gradients > room * 0.9:
        gradients = f", and their gradients {size(sizes.gradients)}" * trains
        return (
            f"The weights are too large: they take {size(sizes.weights)}{gradients}. Use a smaller "
            "model, or quantize it and train only adapters, as LoRA does."
        )
    return (
        f"The optimizer is too large: its state takes {size(sizes.optimizer)}, beside "
        f"{size(sizes.weights)} of weights and {size(sizes.gradients)} of gradients. Use one that "
        "keeps less, such as SGD, Lion or Adafactor, or freeze some layers."
    )


def _samples(count: int) -> str:
    return f"{count:,} sample{'s' * (count != 1)}"


def _named(cure: Cure) -> str:
    layers = [repr(layer) for run in cure.recomputed for layer in run]
    more = len(layers) - _NAMED_LAYERS
    return ", ".join(layers[:_NAMED_LAYERS]) + f" and {more} more layers" * (more > 0)
