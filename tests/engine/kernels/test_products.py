"""The tuned matrix products against MLX's own."""

import functools
import gc

import mlx.core as mx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engine.kernels.comparing import (
    TRANSFORMS,
    assert_close,
    examples,
    random,
    tuned,
    with_gradients,
)
from workbench.engine.kernels import choose, products

SIZES = st.integers(0, 9)


@examples(60)
@given(SIZES, SIZES, SIZES, st.sampled_from([(), (2,)]), st.sampled_from([mx.float16, mx.bfloat16]))
def test_matches_stock_forward_and_backward(m, k, n, batch, dtype):
    a, b = random(*batch, m, k, dtype=dtype), random(k, n, dtype=dtype, seed=1)
    assert_close(with_gradients(tuned("matmul"), a, b), with_gradients(mx.matmul, a, b))
    if m and k and n:
        ops = (functools.partial(op, alpha=0.5, beta=2.0) for op in (tuned("addmm"), mx.addmm))
        assert_close(*(with_gradients(op, random(n, dtype=dtype), a, b) for op in ops))


@examples(40)
@given(st.lists(st.integers(1, 4), max_size=3), st.integers(1, 9), st.integers(1, 9))
def test_dense_layer_matches_stock(batch, inputs, outputs):
    arrays = random(outputs), random(*batch, inputs, seed=1), random(outputs, inputs, seed=2).T
    assert_close(with_gradients(tuned("addmm"), *arrays), with_gradients(mx.addmm, *arrays))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_dense_layer_under_transforms(transform):
    arrays = [random(3), random(5, 4, seed=1), random(4, 3, seed=2)]
    assert_close(*(TRANSFORMS[transform](op, arrays) for op in (tuned("addmm"), mx.addmm)))


@pytest.mark.parametrize("transform", ["none", *TRANSFORMS])
def test_a_weight_widened_in_blocks(transform, monkeypatch):
    monkeypatch.setattr(products, "_WORTHWHILE_WEIGHTS", 1)
    monkeypatch.setattr(products, "_BLOCK", 12)
    arrays = [random(2, 3, 4, dtype=mx.float16) / 2, random(7, 4, dtype=mx.float16, seed=1).T / 2]
    apply = TRANSFORMS.get(transform, lambda op, arrays: with_gradients(op, *arrays))
    assert_close(*(apply(op, arrays) for op in (tuned("matmul"), mx.matmul)))


def test_frozen_half_weights_are_not_kept_in_float32():
    weights = [
        mx.full((512, 512), n / 1e4, mx.bfloat16) + mx.eye(512, dtype=mx.bfloat16)
        for n in range(60)
    ]
    mx.eval(weights)
    gradient = mx.grad(lambda x: functools.reduce(tuned("matmul"), weights, x).square().sum())
    gc.collect()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(gradient(mx.ones((2, 512), mx.bfloat16)))
    assert mx.get_peak_memory() - before < sum(weight.nbytes for weight in weights)


def test_overflows_to_infinity_as_stock_does():
    a = mx.array([[300.0, 1.0], [mx.inf, 1.0]], mx.float16)
    assert_close(tuned("matmul")(a, a.T), a @ a.T)


@pytest.mark.parametrize("other", [mx.float32, mx.bfloat16])
def test_leaves_a_float32_result_to_stock(other):
    assert (
        choose("matmul", (mx.ones((2, 2), mx.float16), mx.ones((2, 2), other)), {}, "tuned") is None
    )
