"""Faster CPU paths for a few ops, written with MLX's own ops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Kernel:
    """A replacement for one call of an op. `run` takes the op's own arguments."""

    name: str
    run: Callable[..., Any]


_CANDIDATES: dict[str, Callable[..., Kernel | None]] = {}


def choose(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], mode: str) -> Kernel | None:
    """The tuned kernel for this call of op `name`, or `None` where the stock one should run."""
    candidate = _CANDIDATES.get(name)
    return candidate(*args, **kwargs) if candidate and mode != "stock" else None
