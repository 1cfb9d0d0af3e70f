"""The rule by which each mode picks a kernel."""

import mlx.core as mx
import pytest

from workbench.engine import kernels
from workbench.engine.backend import blas


def chosen(size, mode):
    return kernels.choose("conv2d", (mx.ones((8, size, size, 8)), mx.ones((8, 3, 3, 8))), {}, mode)


@pytest.mark.parametrize(
    ("system", "machine", "library", "measured"),
    [
        ("Linux", "x86_64", "tuned: OpenBLAS", True),
        ("Linux", "x86_64", "stock: WORKBENCH_BLAS=stock is set", False),
        ("Linux", "aarch64", "tuned: OpenBLAS", False),
        ("Darwin", "arm64", "stock", False),
    ],
)
def test_auto_takes_large_calls_on_measured_platforms(
    system, machine, library, measured, monkeypatch
):
    monkeypatch.setattr(kernels.platform, "system", lambda: system)
    monkeypatch.setattr(kernels.platform, "machine", lambda: machine)
    monkeypatch.setattr(blas, "describe", lambda: library)
    monkeypatch.setattr(kernels, "_measured_here", kernels._measured_here.__wrapped__)
    assert (chosen(96, "auto") is not None) == measured
    assert chosen(3, "auto") is None
    assert chosen(3, "tuned").name == "unfolded convolution"
    assert chosen(96, "stock") is None
