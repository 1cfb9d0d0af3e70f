"""Devices, placement, fallback, the step and the loop. No MLX array leaves this package."""

from workbench.engine import blas

blas.install()
