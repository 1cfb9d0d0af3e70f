"""A placed model that is freed when the script lets go of it, as in a sweep."""

import weakref
from typing import Any

import mlx.nn as nn

from workbench.engine.placement.layers import Layers
from workbench.engine.training.placed_model import PlacedModel


class WeakPlacedModel(PlacedModel):
    """`model` is `None` once it has been freed."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, "auto", None, "cpu", "stock")
        _weaken(self.routing.placement.layers)

    @property
    def model(self) -> Any:
        return self._model()

    @model.setter
    def model(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def notice_new_layers(self) -> None:
        if self.model is not None:
            super().notice_new_layers()
            _weaken(self.routing.placement.layers)

    def replan(self) -> None:
        if self.model is not None:
            super().replan()


def _weaken(layers: Layers) -> None:
    vars(layers).update(model=None, by_path=weakref.WeakValueDictionary(layers.by_path))
