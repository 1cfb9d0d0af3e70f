"""The buffer cache that lasts for a run. Each test sets the limit that some MLX starts with."""

import mlx.core as mx
import numpy as np
import pytest

from tests.engine.plain import network, trainer_for
from workbench.engine.kernels import BufferCache

ON_THE_CPU, ON_A_GPU, LARGE = 32 << 20, 8 << 30, 48 << 20


def limit():
    mx.set_cache_limit(present := mx.set_cache_limit(ON_A_GPU))
    return present


@pytest.fixture(autouse=True)
def limit_restored():
    previous = mx.set_cache_limit(ON_THE_CPU)
    mx.clear_cache()
    mx.reset_peak_memory()
    yield
    mx.set_cache_limit(previous)


def two_steps(cache):
    for _ in range(2):
        mx.eval(mx.arange(LARGE // 4))
        mx.synchronize()
        cache.fit()


def test_keeps_a_large_buffer_until_released():
    two_steps(cache := BufferCache("auto"))
    assert mx.get_cache_memory() >= LARGE
    cache.release()
    assert (mx.get_cache_memory(), limit()) == (0, ON_THE_CPU)


def test_stock_kernels_keep_the_stock_limit():
    two_steps(BufferCache("stock"))
    assert limit() == ON_THE_CPU


@pytest.mark.parametrize("midway", [False, True])
def test_the_users_own_limit_stands(midway):
    cache = BufferCache("auto")
    if midway:
        two_steps(cache)
    mx.set_cache_limit(0)
    two_steps(cache)
    assert limit() == 0
    cache.release()
    assert limit() == 0


def test_the_cache_gives_way_when_it_crowds_the_working_set():
    mx.set_cache_limit(ON_A_GPU)
    mx.eval(mx.zeros(160 << 20, mx.uint8))
    mx.synchronize()
    BufferCache("auto", memory_limit=1 << 30).fit()
    assert mx.get_cache_memory() >= 160 << 20
    BufferCache("auto", memory_limit=150 << 20).fit()
    assert mx.get_cache_memory() == 0


@pytest.mark.parametrize("method", ["fit", "evaluate"])
def test_batches_of_ever_new_lengths_do_not_fill_a_gpus_cache(method):
    mx.set_cache_limit(ON_A_GPU)
    cached = []

    def batches():
        for rows in range(8000, 4000, -200):  # Each leaves tens of megabytes behind.
            cached.append(mx.get_cache_memory())
            yield np.ones((rows, 4), np.float32), np.ones((rows, 3), np.float32)

    trainer = trainer_for(network(lambda x: mx.tile(x, 256)[:, :4]), compile=False)
    trainer.fit(batches, verbose=False) if method == "fit" else trainer.evaluate(batches)
    assert 0 < max(cached) <= max(2 * mx.get_peak_memory(), 128 << 20)
    if method == "fit":
        assert mx.get_cache_memory() < 1 << 20
    assert limit() == ON_A_GPU
