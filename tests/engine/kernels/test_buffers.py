"""The buffer cache that lasts for a run."""

import mlx.core as mx
import pytest

from workbench.engine.kernels import BufferCache

DEFAULT, LARGE = 32 << 20, 48 << 20


@pytest.fixture(autouse=True)
def default_limit():
    previous = mx.set_cache_limit(DEFAULT)
    yield
    mx.set_cache_limit(previous)


def cached_after_two_steps(cache):
    for _ in range(2):
        mx.eval(mx.arange(LARGE // 4))
        mx.synchronize()
        cache.fit()
    return mx.get_cache_memory()


def test_keeps_a_large_buffer_until_released():
    cache = BufferCache("auto")
    assert cached_after_two_steps(cache) >= LARGE
    cache.release()
    assert mx.get_cache_memory() <= DEFAULT == mx.set_cache_limit(DEFAULT)


def test_stock_kernels_keep_the_stock_limit():
    assert cached_after_two_steps(BufferCache("stock")) <= DEFAULT


@pytest.mark.parametrize("midway", [False, True])
def test_the_users_own_limit_stands(midway):
    cache = BufferCache("auto")
    if midway:
        cached_after_two_steps(cache)
    mx.set_cache_limit(0)
    assert cached_after_two_steps(cache) == 0
    cache.release()
    assert mx.set_cache_limit(DEFAULT) == 0
