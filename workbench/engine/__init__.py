"""Devices, placement, fallback, the step and the loop. No MLX array leaves this package."""

from workbench.engine.backend import installation

try:
    from workbench.engine.backend import blas
except ImportError as error:
    if not (causes := installation.problems(installation.Installation.here())):
        raise
    raise ImportError(f"MLX cannot be loaded ({error}). {' '.join(causes)}") from error

blas.install()
