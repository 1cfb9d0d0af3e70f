"""The figure by which a run is judged."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Monitor:
    """With no `name`, it is "val_loss", or "loss" where there is no validation.

    Attributes:
        mode: "min", "max", or "auto" where nothing settles it and lower is assumed.
        is_chosen: Whether the user has said how to judge the run, and so relies on its best.
    """

    name: str | None = None
    mode: str = "min"
    is_chosen: bool = False

    def name_among(self, names: Collection[str]) -> str:
        return self.name or ("val_loss" if "val_loss" in names else "loss")

    def score(self, row: Mapping[str, float], names: Collection[str] = ()) -> float | None:
        """The figure in a `row` of a history with those `names`, such that lower is better."""
        value = row.get(self.name_among(names or row))
        return value and (-value if self.mode == "max" else value)


def rank(score: float | None) -> float:
    """A missing score, or NaN, is the worst."""
    return math.inf if score is None or math.isnan(score) else score
