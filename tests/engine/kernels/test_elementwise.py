"""The arithmetic versions of tanh, erf, exp and sigmoid against MLX's and against closed forms."""

import math

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engine.kernels.comparing import (
    TRANSFORMS,
    assert_close,
    examples,
    random,
    stock,
    tuned,
    with_gradients,
)
from workbench.engine.kernels import choose

EXACT = {
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "exp": np.exp,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


@pytest.mark.parametrize("name", EXACT)
def test_relative_error_is_a_few_roundings_everywhere(name):
    sizes = np.concatenate([np.geomspace(1e-30, 87, 20_000), np.linspace(0, 12, 80_000)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    np.testing.assert_allclose(tuned(name)(mx.array(x)), EXACT[name](x.astype(float)), rtol=5e-7)


@pytest.mark.parametrize("name", EXACT)
def test_limits_are_exact(name):
    x = mx.array([0.0, 90, 1e10, 1e30, mx.inf, mx.nan])
    x = mx.concatenate([x, -2 * x])
    np.testing.assert_array_equal(tuned(name)(x), stock(name)(x))
    np.testing.assert_allclose(
        *(mx.grad(lambda x, f=f: f(x).sum())(x) for f in (tuned(name), stock(name))), rtol=1e-6
    )


@pytest.mark.parametrize("name", ["tanh", "erf", "sigmoid"])
def test_never_leaves_its_range(name):
    assert mx.abs(tuned(name)(mx.linspace(-30, 30, 200_001))).max() == 1


@examples(60)
@given(
    st.sampled_from(list(EXACT)),
    st.lists(st.integers(0, 5), max_size=3),
    st.sampled_from([mx.float32, mx.float16, mx.bfloat16]),
)
def test_matches_stock_forward_and_backward(name, shape, dtype):
    x = random(*shape, dtype=dtype) * 2
    assert_close(with_gradients(tuned(name), x), with_gradients(stock(name), x))


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", EXACT)
def test_transforms(name, transform):
    arrays = [random(3, 4) / 2]
    assert_close(*(TRANSFORMS[transform](op, arrays) for op in (tuned(name), stock(name))))


def test_leaves_other_types_to_stock():
    for x in (0.5, mx.array([1]), mx.array([1j]), random(2, dtype=mx.float64)):
        assert choose("tanh", (x,), {}, "tuned") is None
