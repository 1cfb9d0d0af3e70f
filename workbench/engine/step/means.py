"""Named values averaged over batches."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

from workbench.engine.step.distributed import Ranks

# That of a batch: one for all its values, or one for each.
Weight = float | Mapping[str, float]


@dataclass
class Means:
    """Each name has its own weight, since a value may be missing from some batches.

    Attributes:
        roots: The names of values that are a root of a mean, and so are averaged as squares.
        by_samples: The names of values that are a mean over all samples, whatever the count is.
    """

    roots: Container[str] = ()
    by_samples: Container[str] = ()
    sums: dict[str, float] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)

    def add(self, values: Mapping[str, float], count: Weight, samples: float = 0) -> None:
        for name, value in values.items():
            weight = count if isinstance(count, int | float) else count[name]
            weight = samples if name in self.by_samples else weight
            # A batch with nothing to count has no mean, and its NaN must not spread.
            term = weight and weight * (value * value if name in self.roots else value)
            self.sums[name] = self.sums.get(name, 0.0) + term
            self.weights[name] = self.weights.get(name, 0.0) + weight

    def over(self, ranks: Ranks) -> "Means":
        sums, weights = map(ranks.total_of_values, (self.sums, self.weights))
        return replace(self, sums=sums, weights=weights)

    def values(self, empty: float = math.nan) -> dict[str, float]:
        """The means. A name whose weights add up to zero gets `empty`."""
        means = {
            n: total / self.weights[n] if self.weights[n] else empty
            for n, total in self.sums.items()
        }
        return {
            name: math.sqrt(mean) if name in self.roots else mean for name, mean in means.items()
        }
