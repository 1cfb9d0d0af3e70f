"""Faster CPU paths for a few ops, written with MLX's own ops."""

import functools
import operator
import platform
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from workbench.engine.backend import blas
from workbench.engine.kernels import convolution, elementwise, products, reductions
from workbench.engine.kernels.base import Kernel
from workbench.engine.kernels.buffers import BufferCache

__all__ = ["BufferCache", "Kernel", "choose"]

# Each takes its op's arguments, and gives a kernel or None.
_CANDIDATES: dict[str, Callable[..., Kernel | None]] = {
    "conv1d": convolution.plain,
    "conv2d": convolution.plain,
    "conv3d": convolution.plain,
    "conv_general": convolution.general,
    "conv_transpose1d": convolution.transposed,
    "conv_transpose2d": convolution.transposed,
    "conv_transpose3d": convolution.transposed,
    "matmul": products.matmul,
    "addmm": products.addmm,
    "tanh": elementwise.candidate(elementwise.tanh),
    "erf": elementwise.candidate(elementwise.erf),
    "exp": elementwise.candidate(elementwise.exp),
    "sigmoid": elementwise.candidate(elementwise.sigmoid),
    "max": reductions.pooled_max,
    "softmax": reductions.softmax,
    "logsumexp": reductions.logsumexp,
    "fast.scaled_dot_product_attention": reductions.attention,
}


def choose(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], mode: str) -> Kernel | None:
    """The tuned kernel for this call of op `name`, or `None` where the stock one should run.

    Mode "tuned" takes every kernel that can do the call. "auto" takes only those that are known to
    be faster, by platform, type and shape. It times nothing, so a seeded run repeats exactly.
    """
    if name not in _CANDIDATES or not (mode == "tuned" or (mode == "auto" and _measured_here())):
        return None
    try:
        operator.attrgetter(name)(mx)(*args, **kwargs)  # Never evaluated.
        kernel = _CANDIDATES[name](*args, **kwargs)
    except Exception:  # The stock op will refuse it, in MLX's own words.
        return None
    return kernel if kernel and (kernel.worthwhile or mode == "tuned") else None


@functools.cache
def _measured_here() -> bool:
    on_x86_linux = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    return on_x86_linux and blas.describe().startswith("tuned")
