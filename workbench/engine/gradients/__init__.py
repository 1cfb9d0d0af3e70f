"""Gradients for the linear algebra that MLX cannot differentiate on any device.

Each is the derivative of what MLX computes. So where an op reads one triangle of its matrix,
the other triangle's gradient is zero.
"""

from collections.abc import Callable
from typing import Any

from workbench.engine.gradients import inverses, spectral, triangular

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "linalg.cholesky": triangular.cholesky,
    "linalg.cholesky_inv": triangular.cholesky_inv,
    "linalg.det": inverses.det,
    "linalg.eigh": spectral.eigh,
    "linalg.eigvalsh": spectral.eigvalsh,
    "linalg.inv": inverses.inv,
    "linalg.norm": spectral.norm,
    "linalg.pinv": inverses.pinv,
    "linalg.qr": triangular.qr,
    "linalg.slogdet": inverses.slogdet,
    "linalg.solve": inverses.solve,
    "linalg.solve_triangular": triangular.solve_triangular,
    "linalg.svd": spectral.svd,
    "linalg.tri_inv": triangular.tri_inv,
}

NAMES = frozenset(_FUNCTIONS)


def differentiable(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """The result of MLX's op `name`, with a gradient. The default stream must be a CPU's."""
    return _FUNCTIONS[name](*args, **kwargs)
