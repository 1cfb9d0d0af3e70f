import gc
import importlib.util
import os
import signal

import mlx.core as mx
import mlx.nn as nn
import pytest

import workbench as wb
from tests import hostgpu
from workbench.engine.execution import compiler
from workbench.engine.tracing.compile_mode import compile_is_enabled

# Beside the tests that take the `gpu` or the `host_gpu` fixture.
ABOUT_DEVICES = (
    *("doctor", "engine/devices", "engine/gradients", "engine/placement", "engine/test_watch"),
    *("engine/parity/test_check", "engine/step/test_like_a_plain_loop", "profiler"),
    *("engine/training/test_on_a_mac", "engine/training/test_training", "recipes/test_recipes"),
)
# These start first, so that neither worker is left with one of them at the end.
LONGEST = ("test_notebooks", "browser", "recipes", "test_lora", "engine/memory")


def pytest_configure():
    # On an M5 or with CUDA, float32 products would otherwise have half precision's digits.
    os.environ["MLX_ENABLE_TF32"] = "0"
    if os.environ.get("CI") and not importlib.util.find_spec("torch"):
        raise pytest.UsageError("CI must run the tests that compare with PyTorch. Install torch.")


def pytest_addoption(parser):
    parser.addoption("--devices-only", action="store_true", help="only the tests about devices")


def pytest_collection_modifyitems(config, items):
    def is_in(item, paths):
        return item.nodeid.startswith(tuple(f"tests/{path}" for path in paths))

    def is_about_devices(item):
        if "gpu" in (params := item.callspec.params if hasattr(item, "callspec") else {}):
            return params["gpu"] != "simulated"
        return "host_gpu" in item.fixturenames or is_in(item, ABOUT_DEVICES)

    if config.option.devices_only:
        items[:] = filter(is_about_devices, items)
    items.sort(key=lambda item: not is_in(item, LONGEST))


def pytest_collection_finish():
    """Otherwise each full collection of garbage walks all that PyTorch and the rest have loaded."""
    gc.collect()
    gc.freeze()


def _hookable():
    owners = (mx, mx.linalg, mx.random, mx.array, mx.custom_function, nn.Linear, nn.Sequential)
    return [dict(vars(owner)) for owner in owners]


def _default_streams():
    return mx.default_stream(mx.default_device()), mx.default_stream(mx.cpu)


@pytest.fixture(autouse=True)
def seeded():
    """No test's draws depend on which tests ran before it."""
    mx.random.seed(0)


@pytest.fixture(autouse=True)
def leaves_mlx_as_it_was():
    """Fails any test that leaves a hook, a stream or a compile mode behind."""
    compiling = compile_is_enabled()
    before, streams = _hookable(), _default_streams()
    yield
    left = [
        name
        for old, new in zip(before, _hookable(), strict=True)
        for name, value in old.items()
        if new[name] is not value
    ]
    assert not left
    assert _default_streams() == streams
    assert compile_is_enabled() == compiling


@pytest.fixture(params=["simulated", "real"] if wb.has_gpu() else ["simulated"])
def gpu(request):
    """The `gpu` argument for each GPU that is present: the stand-in, and a real one if any."""
    return wb.SimulatedGPU() if request.param == "simulated" else None


@pytest.fixture
def host_gpu():
    """The controls of the host-computed GPU, on which faults can be planted."""
    if not hostgpu.is_installed():
        pytest.skip("needs the host-computed GPU, which `make test` adds in its second pass")
    return hostgpu


@pytest.fixture
def no_looks_by_the_clock(monkeypatch):
    """Only the looks that are promised take place, whatever the machine's speed."""
    monkeypatch.setattr(compiler, "LOOKING_SHARE", 1e-12)


@pytest.fixture(autouse=True)
def ctrl_c():
    """A shell's background job starts with Ctrl-C ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)
