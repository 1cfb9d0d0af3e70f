"""Max-pooling, softmax, logsumexp and attention against MLX's own."""

import functools

import mlx.core as mx
import mlx.nn as nn
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engine.kernels.comparing import (
    TOLERANCE,
    TRANSFORMS,
    assert_close,
    examples,
    random,
    stock,
    tuned,
    with_gradients,
)
from workbench.engine.kernels import choose

ATTENTION = "fast.scaled_dot_product_attention"
SPECIAL = st.sampled_from([0.0, 1e4, mx.inf, -mx.inf, mx.nan])


def pool(maximum, rank=2, size=2, stride=2, padding=0):
    layer = getattr(nn, f"MaxPool{rank}d")(size, stride, padding)
    layer._pooling_function = maximum
    return layer


def with_one(value, x):
    flat = x.flatten()
    flat[x.size // 2] = value
    return flat.reshape(x.shape)


@examples(100)
@given(st.data(), st.integers(1, 3), st.sampled_from(list(TOLERANCE)), SPECIAL)
def test_max_pool_matches_stock_and_shares_ties(data, rank, dtype, special):
    size, stride = data.draw(st.integers(2, 3)), data.draw(st.integers(1, 3))
    padding = data.draw(st.integers(0, size // 2))
    sides = [data.draw(st.integers(size, 6)) for _ in range(rank)]
    x = with_one(
        special, random(2, *sides, data.draw(st.sampled_from([1, 17])), dtype=dtype).round()
    )
    layers = (pool(op, rank, size, stride, padding) for op in (tuned("max"), mx.max))
    assert_close(*(with_gradients(layer, x) for layer in layers))


@examples(100)
@given(
    st.sampled_from(["softmax", "logsumexp"]),
    st.lists(st.integers(1, 5), min_size=2, max_size=3),
    st.sampled_from([None, 0, -1, (0, 1)]),
    st.booleans(),
    SPECIAL,
)
def test_exponentials_match_stock(name, shape, axis, flag, special):
    x = with_one(special, random(*shape) * 5)
    settings = {"axis": axis, "precise" if name == "softmax" else "keepdims": flag}
    ops = (functools.partial(op, **settings) for op in (tuned(name), stock(name)))
    # MLX has two kernels for logsumexp, which put NaN in different parts of this gradient.
    compared = 1 if name == "logsumexp" and special == mx.inf else 2
    assert_close(*(with_gradients(op, x)[:compared] for op in ops))


@examples(60)
@given(
    st.integers(1, 5),
    st.integers(1, 5),
    st.sampled_from(["none", "causal", "bool", "row", "added"]),
)
def test_attention_matches_stock(queries, keys, kind):
    noise = random(2, 1, queries, keys, seed=4)
    added = mx.where(noise > 1, -mx.inf, noise)
    arrays = {"bool": noise > 0, "row": noise[0, 0, 0] > 0, "added": added}
    mask = {"none": None, "causal": "causal", **arrays}[kind]
    arrays = random(2, 3, queries, 4), random(2, 3, keys, 4, seed=1), random(2, 3, keys, 6, seed=2)
    ops = (functools.partial(f(ATTENTION), scale=0.5, mask=mask) for f in (tuned, stock))
    assert_close(*(with_gradients(op, *arrays) for op in ops))


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    "use",
    [
        lambda op: pool(op("max")),
        lambda op: lambda x: op("softmax")(x, -1),
        lambda op: lambda x: op("logsumexp")(x, axis=-1),
        lambda op: lambda x: op(ATTENTION)(x, x, x, scale=0.5, mask="causal"),
    ],
    ids=["max-pool", "softmax", "logsumexp", "attention"],
)
def test_transforms(use, transform):
    assert_close(*(TRANSFORMS[transform](use(op), [random(2, 4, 4, 3)]) for op in (tuned, stock)))


@pytest.mark.parametrize(
    ("name", "shapes", "settings"),
    [
        ("max", [(2, 3, 2, 4)], {}),
        ("max", [(2, 3, 2, 4)], {"axis": (1,)}),
        ("max", [(2, 3, 2, 4)], {"axis": (2,), "keepdims": True}),
        ("max", [(0, 3, 2, 4)], {"axis": (2,)}),
        ("max", [(2, 3, 2, 4)], {"axis": (6,)}),
        ("softmax", [(3, 0)], {"axis": -1}),
        ("logsumexp", [(3, 0)], {"axis": -1}),
        (ATTENTION, [(1, 4, 3, 2), (1, 2, 3, 2), (1, 2, 3, 2)], {"scale": 1.0}),
        (ATTENTION, [(1, 2, 3, 2)] * 3, {"scale": 1.0, "sinks": mx.zeros(2)}),
        (ATTENTION, [(1, 2, 3, 2)] * 3, {"scale": 1.0, "mask": "casual"}),
    ],
)
def test_leaves_empty_unusual_and_wrong_calls_to_stock(name, shapes, settings):
    assert choose(name, tuple(map(mx.ones, shapes)), settings, "tuned") is None
