"""An exponential moving average of the weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path

from workbench.engine.backend.trees import checksum
from workbench.engine.devices.device import logger, streams, use_stream
from workbench.engine.step.twin import Twin
from workbench.engine.tracing.tracer import Tracer


class Average:
    """Starts at the weights, and moves a share of `1 - decay` towards them at each step.

    Attributes:
        weights: By parameter path, in float32 or wider. With no `decay` there are none.
        twins: The module that shows them, once the user has asked for it. It is part of a step's
            state, so it is right wherever the user keeps it, inside an objective too.
    """

    def __init__(self, model: nn.Module, decay: float | None, masters: dict[str, mx.array]) -> None:
        self.decay = decay
        self.weights: dict[str, mx.array] = {}
        self.twins: list[nn.Module] = []
        self._model, self._masters = model, masters
        self._twin = Twin(model)
        self._checksums: dict[str, int] = {}

    def prepare(self, parameters: list[str]) -> None:
        """Begin to average these. A weight that is frozen later is still averaged."""
        if self.decay is None:
            return
        present = self._present()
        self._forget_all_but({p for p, mean in self.weights.items() if _fits(mean, present.get(p))})
        self.weights |= {p: _wide(present[p]) for p in parameters if p not in self.weights}
        self.show()

    def advance(self) -> None:
        if self.decay is None:
            return
        present = self._present()
        for path, mean in self.weights.items():
            weight = present[path].astype(mean.dtype)
            # What training leaves alone stays exact, even an infinity in a mask.
            moved = self.decay * mean + (1 - self.decay) * weight
            self.weights[path] = mx.where(weight == mean, mean, moved)
        self.show()

    def remember_model(self) -> None:
        """Note the weights that the average belongs to, at the end of a run or after a load."""
        present = self._parameters() if self.weights else {}
        self._checksums = {p: checksum(present[p]) for p in self.weights if p in present}
        self.show()

    def yield_to_user(self) -> None:
        """Between runs, a weight that the user has set starts its average anew."""
        present = self._parameters() if self.weights else {}
        known = self._checksums.keys() & present.keys()
        unchanged = {p for p in known if checksum(present[p]) == self._checksums[p]}
        if changed := sorted((known & self.weights.keys()) - unchanged):
            logger.warning(
                "The model's %r%s changed since it was trained, so the average starts anew there.",
                *(changed[0], " and other weights have" if changed[1:] else " has"),
            )
        self._forget_all_but(unchanged)
        self.show()

    def module(self) -> nn.Module:
        self.twins[:] = [self._twin.follow(self.weights)]
        return self.twins[0]

    def show(self) -> None:
        """Bring the module up to date, if there is one."""
        if self.twins:
            self.module()

    @contextmanager
    def in_model(self, tracer: Tracer) -> Iterator[None]:
        """For one pass, give the model itself these weights, so that its placement applies."""
        if not self.weights:
            yield
            return

        def averaged(path: str, weight: mx.array) -> mx.array:
            mean = self.weights.get(path)
            return mean.astype(weight.dtype) if _fits(mean, weight) else weight  # type: ignore[union-attr]

        own = self._model.parameters()
        with tracer.unobserved("", self.weights):
            self._model.update(tree_map_with_path(averaged, own))
        yield  # After an error, the transaction puts the weights back.
        self._model.update(own)

    def _parameters(self) -> dict[str, mx.array]:
        return dict(tree_flatten(self._model.parameters()))

    def _present(self) -> dict[str, mx.array]:
        return self._parameters() | self._masters

    def _forget_all_but(self, paths: set[str]) -> None:
        for path in self.weights.keys() - paths:
            del self.weights[path]


def _fits(mean: mx.array | None, weight: Any) -> bool:
    return mean is not None and weight is not None and mean.shape == weight.shape


def _wide(weight: mx.array) -> mx.array:
    """In half precision, a thousandth of a change would be rounded away."""
    with use_stream(streams.cpu):
        is_wide = weight.dtype in (mx.float32, mx.float64, mx.complex64)
        return copy.copy(weight) if is_wide else weight.astype(mx.float32)
