import mlx.core as mx
import pytest

from workbench.engine.devices.device import Devices, streams
from workbench.profiler import profiling, stopwatch, timing


class AllocationClock:
    """Advances by a tenth of a second for each megabyte that MLX allocates, whatever the machine.

    The ops really run, so it still shows which wait a lazy op's work falls into.
    """

    def __init__(self):
        self.seconds, self.held = 0.0, mx.get_active_memory()

    def __call__(self):
        for stream in (*Devices(None).streams, streams.second_cpu):
            mx.synchronize(stream)
        # What was freed since the last reading is in the cache.
        allocated = mx.get_active_memory() + mx.get_cache_memory() - self.held
        mx.clear_cache()
        self.seconds, self.held = (
            self.seconds + 1e-5 + max(allocated, 0) / 1e7,
            mx.get_active_memory(),
        )
        return self.seconds


@pytest.fixture(autouse=True, scope="module")
def clock():
    """No test of the profiler depends on real times."""
    with pytest.MonkeyPatch.context() as patch:
        now = AllocationClock()
        for module in (profiling, stopwatch, timing):
            patch.setattr(module, "perf_counter", now)
        yield
