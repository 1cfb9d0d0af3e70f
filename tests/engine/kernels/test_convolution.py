"""The tuned convolution against MLX's own."""

import functools
import gc
from unittest import mock

import mlx.core as mx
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
from workbench.engine.kernels import choose, unfolding


@st.composite
def convolutions(draw, kind):
    """An op's name, its settings, and shapes of an input and a weight that fit them."""
    rank = draw(st.sampled_from([1, 2, 2, 2, 3]))

    def per_axis(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    groups = 1 if rank == 3 else draw(st.sampled_from([1, 1, 1, 2, 3]))
    taps, dilation = per_axis(1, 4 if rank < 3 else 2), per_axis(1, 3)
    spans = [(count - 1) * gap + 1 for count, gap in zip(taps, dilation, strict=True)]
    sizes = [span + extra for span, extra in zip(spans, per_axis(0, 5), strict=True)]
    settings = {"stride": per_axis(1, 3), "padding": per_axis(0, 3), "dilation": dilation}
    if kind == "transposed":
        settings["padding"] = [draw(st.integers(0, span - 1)) for span in spans]
        settings["output_padding"] = [draw(st.integers(0, s - 1)) for s in settings["stride"]]
    if kind == "general":
        name = "conv_general"
        settings["kernel_dilation"] = settings.pop("dilation")
        settings |= {"padding": (per_axis(0, 3), per_axis(0, 3)), "flip": draw(st.booleans())}
    else:
        name = f"conv_transpose{rank}d" if kind == "transposed" else f"conv{rank}d"
        settings = {key: tuple(v) if rank > 1 else v[0] for key, v in settings.items()}
    channels, filters = draw(st.sampled_from([1, 2, 17, 33])), draw(st.integers(1, 3))
    shapes = (
        (draw(st.integers(1, 5)), *sizes, channels * groups),
        (filters * groups, *taps, channels),
    )
    return name, settings | {"groups": groups}, shapes


@pytest.mark.parametrize("kind", ["plain", "general", "transposed"])
@examples(120)
@given(st.data(), st.sampled_from(list(TOLERANCE)), st.sampled_from([1, 20_000, 1 << 22]))
def test_matches_stock_forward_and_backward(kind, data, dtype, scratch):
    name, settings, shapes = data.draw(convolutions(kind))
    arrays = [random(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    with mock.patch.object(unfolding, "SCRATCH_BYTES", scratch):
        actual = with_gradients(functools.partial(tuned(name), **settings), *arrays)
    assert [a.dtype for a in actual] == [dtype] * 3
    if dtype == mx.float64:  # MLX's own kernel either refuses float64 or works in float32.
        actual, arrays = ([a.astype(mx.float32) for a in group] for group in (actual, arrays))
    assert_close(actual, with_gradients(functools.partial(stock(name), **settings), *arrays))


@examples(60)
@given(convolutions("plain"), st.sampled_from([mx.inf, -mx.inf, mx.nan]), st.integers(0, 999))
def test_a_non_finite_input_spoils_only_what_it_does_in_stock(convolution, value, place):
    name, settings, shapes = convolution
    x, weight = random(*shapes[0]).flatten(), random(*shapes[1], seed=1)
    x[place % x.size] = value
    actual, expected = (
        with_gradients(functools.partial(op, **settings), x.reshape(shapes[0]), weight)
        for op in (tuned(name), stock(name))
    )
    assert_close(actual, expected)


@examples(60)
@given(st.sampled_from(["plain", "transposed"]).flatmap(convolutions), st.integers(0, 1))
def test_an_infinity_is_never_hidden(convolution, which):
    # Padding times infinity is NaN here, where some of MLX's kernels skip the padding.
    name, settings, shapes = convolution
    arrays = [random(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    arrays[which][(0,) * len(shapes[0])] = mx.inf
    ops = (functools.partial(op, **settings) for op in (tuned(name), stock(name)))
    for actual, expected in zip(*(with_gradients(op, *arrays) for op in ops), strict=True):
        finite = mx.isfinite(actual) & mx.isfinite(expected)
        assert_close(mx.where(finite, actual, 0), mx.where(finite, expected, 0))
        assert (mx.isnan(actual) | mx.isnan(expected) | finite | (actual == expected)).all()
        assert mx.isfinite(expected).all() or not mx.isfinite(actual).all()


@pytest.mark.parametrize(
    "transform", [t for t in TRANSFORMS if "jvp" not in t and t != "vmap of grad"]
)
@pytest.mark.parametrize(
    ("name", "channels"), [("conv2d", 2), ("conv2d", 16), ("conv_transpose2d", 3)]
)
def test_the_transforms_that_stock_has(transform, name, channels, monkeypatch):
    monkeypatch.setattr(unfolding, "SCRATCH_BYTES", 1)
    arrays = random(2, 5, 4, channels) / 4, random(3, 3, 2, channels, seed=1) / 4
    actual, expected = (
        TRANSFORMS[transform](functools.partial(op, stride=(2, 1), padding=1), arrays)
        for op in (tuned(name), stock(name))
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("window", [(1, 1), (2, 3), (4, 6)])
def test_windows_that_tile_the_input(window):
    arrays = random(2, 4, 6, 3), random(5, *window, 3, seed=1)
    ops = (functools.partial(op, stride=window) for op in (tuned("conv2d"), mx.conv2d))
    assert_close(*(with_gradients(op, *arrays) for op in ops))


def test_scratch_memory_does_not_grow_with_the_unfolded_batch():
    x, weight = mx.ones((512, 24, 24, 8)), mx.ones((1, 9, 9, 8))
    gradient = mx.grad(lambda weight: tuned("conv2d")(x, weight).square().sum())
    mx.eval(x)
    gc.collect()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(gradient(weight))
    unfolded = 512 * 16 * 16 * weight.nbytes
    assert mx.get_peak_memory() - before < unfolded / 8


def test_views_and_mixed_types():
    x = random(3, 40, 9, 8).transpose(0, 3, 2, 1)[::-1, ::2]
    weight = mx.broadcast_to(random(1, 2, 3, 40, dtype=mx.float16), (4, 2, 3, 40))
    assert_close(tuned("conv2d")(x, weight), mx.conv2d(mx.contiguous(x), mx.contiguous(weight)))


@pytest.mark.parametrize(
    ("name", "x", "weight", "settings"),
    [
        ("conv2d", (0, 5, 5, 2), (3, 2, 2, 2), {}),
        ("conv2d", (1, 5, 5, 2), (0, 2, 2, 2), {}),
        ("conv2d", (1, 5, 5, 2), (3, 2, 2, 4), {}),
        ("conv2d", (1, 2, 2, 2), (3, 4, 4, 2), {}),
        ("conv2d", (1, 5, 5, 2), (3, 2, 2, 2), {"stride": 0}),
        ("conv2d", (1, 5, 5, 2), (3, 2, 2, 2), {"strides": 1}),
        ("conv2d", (1, 5, 2), (3, 2, 2), {}),
        ("conv_general", (1, 5, 5, 2), (3, 2, 2, 2), {"input_dilation": 2}),
        ("conv_transpose2d", (1, 5, 5, 2), (3, 2, 2, 2), {"padding": 2, "stride": 2}),
    ],
)
def test_leaves_empty_unusual_and_wrong_calls_to_stock(name, x, weight, settings):
    assert choose(name, (mx.ones(x), mx.ones(weight)), settings, "tuned") is None
