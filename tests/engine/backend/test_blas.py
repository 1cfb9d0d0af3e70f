"""The switch lasts for a process, so most of these tests start their own."""

import os
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest

from workbench.engine.backend import blas

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux needs another BLAS")

# The two libraries sum in different orders, so a product's bits tell which of them made it.
PRODUCT = """
import zlib, numpy as np, mlx.core as mx
def product():
    a = mx.array(np.random.default_rng(0).normal(size=(64, 999)).astype("f"))
    return zlib.crc32(np.array(mx.matmul(a, a.T, stream=mx.cpu)))
"""


def run(code, setting=""):
    environment = os.environ | {"WORKBENCH_BLAS": setting}
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_switches_in_either_import_order_unless_turned_off():
    install = "\nfrom workbench.engine.backend import blas; blas.install(); blas.install()\n"
    report = "print(product()); print(blas.describe())"
    stock, late, said = run(PRODUCT + "print(product())" + install + report)
    assert late != stock
    assert said.startswith("tuned: OpenBLAS")
    assert run(install + PRODUCT + report) == [late, said]
    off = run(install + PRODUCT + report, "stock")
    assert off == [stock, "stock: WORKBENCH_BLAS=stock is set"]


def test_a_wrong_product_restores_every_slot(monkeypatch):
    blas.install()
    slots = {name: blas.ctypes.c_void_p(1234) for name in blas._GEMMS}
    monkeypatch.setenv("WORKBENCH_BLAS", "tuned")
    monkeypatch.setattr(blas, "_find_slots", lambda: slots)
    monkeypatch.setattr(blas, "_multiplies_correctly", lambda _, dtype: dtype is np.float32)
    assert "cblas_dgemm gave a wrong product" in blas._choose.__wrapped__()
    assert [slot.value for slot in slots.values()] == [1234] * 3


def test_the_check_notices_a_function_that_does_not_multiply():
    idle = blas.ctypes.CFUNCTYPE(None)(lambda: None)
    slot = blas.ctypes.cast(idle, blas.ctypes.c_void_p)
    assert not blas._multiplies_correctly(slot, np.float32)


def test_a_missing_package_or_unknown_setting_keeps_stock(monkeypatch):
    monkeypatch.setenv("WORKBENCH_BLAS", "fast")
    assert "'fast' is neither" in blas._choose.__wrapped__()
    monkeypatch.delenv("WORKBENCH_BLAS")
    monkeypatch.setitem(sys.modules, "scipy_openblas32", None)
    assert blas._choose.__wrapped__().endswith("package is not installed")


@pytest.mark.parametrize("dtype", [mx.float32, mx.float64, mx.complex64])
def test_products_match_numpy(dtype):
    blas.install()
    values = np.random.default_rng(0).normal(size=(2, 3, 70, 90))
    with mx.stream(mx.cpu):
        a, b = mx.array(values, dtype=mx.float64).astype(dtype)
        a = a * (1 + 2j) if dtype == mx.complex64 else a
        expected = np.array(a) @ np.array(b).swapaxes(1, 2)
        np.testing.assert_allclose(np.array(a @ b.swapaxes(1, 2)), expected, atol=1e-4)
