"""One call of an op, and the names that messages use for layers and types."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from workbench.engine.backend.trees import arrays_in


@dataclass
class Call:
    """An op about to be built. `function(*args, **kwargs)` builds it and changes no argument.

    Attributes:
        source: The user's file and line, or "" for an op that no code of theirs calls.
        site: The line that made the call, which may be inside MLX's layers.
        compiled: Whether the op is being built into a compiled graph.
    """

    layer: str
    op: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    source: str = ""
    site: str = ""
    compiled: bool = False

    @functools.cached_property
    def inputs(self) -> list[mx.array]:
        return arrays_in((self.args, self.kwargs))

    @functools.cached_property
    def place(self) -> tuple[str, ...]:
        """What identifies this call from one trace to the next."""
        dtype = str(self.inputs[0].dtype) if self.inputs else ""
        return self.layer, self.op, self.site, self.source, dtype

    @property
    def where(self) -> str:
        """The op, its layer and the user's line, as a message names them."""
        return f"{self.op} in {layer_name(self.layer)}" + f" ({self.source})" * bool(self.source)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        """An argument, whether it was passed by position or by name."""
        return self.args[position] if len(self.args) > position else self.kwargs.get(name, default)

    def build(self) -> Any:
        return self.function(*self.args, **self.kwargs)


@dataclass(frozen=True)
class LayerCall:
    """A layer, the loss or the optimizer about to run as `function(*args, **kwargs)`.

    Attributes:
        module: The layer, where one of its methods is being called.
        method: That method's name.
    """

    path: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    module: Any = None
    method: str = ""


def layer_name(path: str) -> str:
    """A layer as a message names it."""
    return f"layer {path!r}" if path else "the model"


def type_name(dtype: mx.Dtype) -> str:
    return str(dtype).removeprefix("mlx.core.")
