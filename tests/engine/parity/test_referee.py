"""The referee's NumPy ops against MLX's CPU kernels, in value and gradient, on seeded arguments."""

import operator

import mlx.core as mx
import numpy as np
import pytest

from workbench.engine.backend.calls import Call
from workbench.engine.parity import referee


@pytest.fixture(autouse=True)
def on_the_cpu():
    with mx.stream(mx.cpu):
        yield


def normal(random, *shape, is_complex=False):
    values = random.standard_normal(shape, np.float32)
    return mx.array(
        values + 1j * random.standard_normal(shape, np.float32) if is_complex else values
    )


def assert_agree(op, inputs, *args, **kwargs):
    call = Call("", op, operator.attrgetter(op)(mx), (*inputs, *args), kwargs)
    output = call.build()
    incoming = normal(
        np.random.default_rng(0), *output.shape, is_complex=output.dtype == mx.complex64
    )
    sides = []
    for function in (call.function, referee.rounded(referee.in_float64(call), call).function):
        values, gradients = mx.vjp(
            lambda *a, f=function: f(*a, *args, **kwargs), inputs, [incoming]
        )
        sides.append([np.array(array) for array in (*values, *gradients)])
    for ours, mlxs in zip(sides[1], sides[0], strict=True):
        assert ours.shape == mlxs.shape
        np.testing.assert_allclose(ours, mlxs, atol=1e-4 * max(np.abs(mlxs).max(), 1))


@pytest.mark.parametrize("seed", range(30))
def test_convolutions(seed):
    random = np.random.default_rng(seed)
    axes = seed % 3 + 1
    groups = int(random.integers(1, 3)) if axes < 3 else 1

    def each(low, high):
        values = tuple(random.integers(low, high + 1, axes).tolist())
        return values if axes > 1 else values[0]

    x = normal(random, 2, *random.integers(5, 8, axes), 2 * groups)
    inputs = [x, normal(random, 3 * groups, *random.integers(2, 4, axes), 2)]
    assert_agree(f"conv{axes}d", inputs, each(1, 2), each(0, 1), each(1, 2), groups)
    assert_agree(f"conv_transpose{axes}d", inputs, each(2, 3), each(0, 1), 1, each(0, 1), groups)
    padding = tuple(random.integers(0, 2, (2, axes)).tolist())
    options = {"kernel_dilation": each(1, 2), "groups": groups, "flip": bool(seed % 2)}
    assert_agree("conv_general", inputs, stride=each(1, 2), padding=padding, **options)


@pytest.mark.parametrize("kind", ["fft", "ifft", "rfft", "irfft"])
@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_fourier_transforms(kind, norm):
    random = np.random.default_rng(0)
    for is_complex in {kind == "irfft", kind != "rfft"}:
        x = [normal(random, 3, 6, 5, is_complex=is_complex)]
        for n, axis in ((None, -1), (4, 1), (7, 1), (8, 0)):
            assert_agree(f"fft.{kind}", x, n, axis, norm)
        assert_agree(f"fft.{kind}2", x, norm=norm)
        assert_agree(f"fft.{kind}n", x, norm=norm)
        assert_agree(f"fft.{kind}2", x, s=(4, 7), norm=norm)
        assert_agree(f"fft.{kind}2", x, axes=None, norm=norm)
        assert_agree(f"fft.{kind}n", x, (5, 4), (2, 0), norm)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hop_length": 3, "norm": "ortho"},
        {"center": False},
        {"win_length": 6},
        {"onesided": False},
    ],
)
def test_short_time_transforms(options):
    x = normal(np.random.default_rng(0), 2, 30)
    options = {"n_fft": 8, "window": mx.hamming(options.get("win_length", 8))} | options
    for pad_mode in ("reflect", "constant", "edge"):
        assert_agree("fft.stft", [x], pad_mode=pad_mode, **options)
    for length in (None, 20, 40):
        assert_agree("fft.istft", [mx.fft.stft(x, **options)], length=length, **options)


def test_gathered_products_and_the_cross_entropy():
    random = np.random.default_rng(0)
    a, b = normal(random, 4, 1, 2, 3), normal(random, 5, 3, 6)
    experts = mx.array(random.integers(5, size=(4, 2)))
    assert_agree("gather_mm", [a, b], rhs_indices=experts)
    assert_agree("gather_mm", [a, b], mx.array([3, 3]), experts)
    assert_agree("gather_mm", [a, b])
    assert_agree("fast.cross_entropy", [normal(random, 4, 2, 5)], experts)
