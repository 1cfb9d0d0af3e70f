"""The supplied gradients against central differences of MLX's own ops, in float64."""

import functools
import types

import mlx.core as mx
import numpy as np
import pytest

from workbench.engine.gradients import NAMES, differentiable

ours = types.SimpleNamespace(
    **{name.split(".")[1]: functools.partial(differentiable, name) for name in NAMES}
)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with mx.stream(mx.cpu):
        yield


def random(*shape, seed=0):
    return mx.array(np.random.default_rng(seed).normal(size=shape), dtype=mx.float64)


def dominant(a):
    """Well conditioned and positive definite by either triangle, but not symmetric."""
    return a / 2 + 4 * mx.eye(a.shape[-1])


def squares(outputs):
    """The sign of each eigenvector or singular vector is arbitrary."""
    return [output * output for output in outputs]


def thin_svd(linalg, a):
    (u, values, vt), rank = linalg.svd(a), min(a.shape[-2:])
    projector = u[..., rank:] @ u[..., rank:].swapaxes(-1, -2)
    return [*squares([u[..., :rank], values, vt[..., :rank, :]]), projector]


SQUARE, ANY = [(4, 4), (2, 4, 4), (1, 1)], [(4, 4), (2, 5, 3), (2, 3, 5)]
CASES = {
    "cholesky": (lambda m, a: m.cholesky(dominant(a)), SQUARE),
    "cholesky upper": (lambda m, a: m.cholesky(dominant(a), upper=True), SQUARE),
    "cholesky_inv": (lambda m, a: m.cholesky_inv(dominant(a)), SQUARE),
    "cholesky_inv upper": (lambda m, a: m.cholesky_inv(dominant(a), True), SQUARE),
    "det": (lambda m, a: m.det(a), [*SQUARE, (3, 3)]),
    "eigh": (lambda m, a: squares(m.eigh(a)), SQUARE),
    "eigh upper": (lambda m, a: squares(m.eigh(a, UPLO="U")), SQUARE),
    "eigvalsh": (lambda m, a: m.eigvalsh(a), SQUARE),
    "eigvalsh upper": (lambda m, a: m.eigvalsh(a, "U"), SQUARE),
    "inv": (lambda m, a: m.inv(dominant(a)), SQUARE),
    "norm nuclear": (lambda m, a: m.norm(a, "nuc", [-2, -1]), ANY),
    "norm spectral": (lambda m, a: m.norm(a, ord=2, axis=(-1, 0), keepdims=True), ANY),
    "norm smallest": (lambda m, a: m.norm(a, -2), [(3, 4)]),
    "norm of vectors": (lambda m, a: m.norm(a, 2, 0) + m.norm(a), [(3, 4)]),
    "pinv": (lambda m, a: m.pinv(a), ANY),
    "pinv low rank": (lambda m, a: m.pinv(a[:5] @ a[5:].T), [(9, 2)]),
    "qr": (lambda m, a: m.qr(a), ANY),
    "slogdet": (lambda m, a: m.slogdet(a), SQUARE),
    "solve": (lambda m, a: m.solve(dominant(a), a[..., :2] ** 2), SQUARE),
    "solve vector": (lambda m, a: m.solve(dominant(a), a[0]), [(4, 4)]),
    "solve one matrix": (lambda m, a: m.solve(dominant(a[:1]), a), [(2, 3, 3)]),
    "solve one side": (lambda m, a: m.solve(dominant(a), a[:1]), [(2, 3, 3)]),
    "solve_triangular": (lambda m, a: m.solve_triangular(dominant(a), a[..., :2]), SQUARE),
    "solve_triangular upper": (lambda m, a: m.solve_triangular(a, a[0], upper=True), [(3, 3)]),
    "svd": (thin_svd, ANY),
    "svd values": (lambda m, a: m.svd(a, compute_uv=False), ANY),
    "tri_inv": (lambda m, a: m.tri_inv(dominant(a)), SQUARE),
    "tri_inv upper": (lambda m, a: m.tri_inv(dominant(a), upper=True), SQUARE),
}


def scalar(function, linalg):
    def loss(a):
        outputs = function(linalg, a)
        outputs = [outputs] if isinstance(outputs, mx.array) else outputs
        return sum((mx.tanh(y / 4) * random(*y.shape, seed=1)).sum() for y in outputs)

    return loss


def differences(loss, a, step=1e-6):
    nudges = mx.array(np.eye(a.size) * step, dtype=mx.float64).reshape(-1, *a.shape)
    rises = mx.stack([loss(a + nudge) - loss(a - nudge) for nudge in nudges])
    return np.array(rises).reshape(a.shape) / (2 * step)


def assert_gradient(function, a):
    value, gradient = mx.value_and_grad(scalar(function, ours))(a)
    stock = scalar(function, mx.linalg)
    np.testing.assert_allclose(np.array(value), np.array(stock(a)), rtol=1e-12)
    np.testing.assert_allclose(np.array(gradient), differences(stock, a), rtol=1e-5, atol=1e-7)


def test_every_name_has_a_case():
    assert {f"linalg.{case.split()[0]}" for case in CASES} == NAMES


@pytest.mark.parametrize("case", CASES)
def test_first_derivative(case):
    function, shapes = CASES[case]
    for shape in shapes:
        assert_gradient(function, random(*shape))


@pytest.mark.parametrize("case", CASES)
def test_second_derivative(case):
    function, shapes = CASES[case]
    for shape in shapes:
        gradient = mx.grad(scalar(function, ours))
        a, along = random(*shape), random(*shape, seed=2)
        product = mx.grad(lambda a, g=gradient, v=along: (g(a) * v).sum())(a)
        expected = np.array(gradient(a + 1e-6 * along) - gradient(a - 1e-6 * along)) / 2e-6
        np.testing.assert_allclose(np.array(product), expected, rtol=1e-4, atol=1e-6)


def whiten(linalg, a):
    values, vectors = linalg.eigh((a + a.T) / 2)
    return (vectors * values**-0.5) @ vectors.T


def shrink(linalg, a):
    u, values, vt = linalg.svd(a)
    return (u * mx.sqrt(values)) @ vt


def polar(linalg, a):
    u, _, vt = linalg.svd(a)
    return u @ vt


def whiten_with_penalty(linalg, a):
    values, vectors = linalg.eigh((a + a.T) / 2)
    return (vectors / values) @ vectors.T, mx.log(values).sum()


@pytest.mark.parametrize("spectrum", [[2, 2, 2, 2], [1, 1, 3, 3], [1, 2, 2, 5]])
@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        whiten,
        whiten_with_penalty,
        shrink,
        polar,
        lambda m, a: (m.eigvalsh(a) ** 3).sum(),
        lambda m, a: (m.eigh(a)[0] ** 3).sum(),
        lambda m, a: m.svd(a)[1].sum(),
        lambda m, a: m.norm(a, "nuc"),
    ],
)
def test_repeated_values(function, turned, spectrum):
    basis = mx.linalg.qr(random(4, 4))[0] if turned else mx.eye(4).astype(mx.float64)
    assert_gradient(function, (basis * mx.array(spectrum)) @ basis.T)


def test_whitening_fewer_samples_than_features_in_float32():
    def loss(x):
        covariance = x.T @ x / len(x) + 0.1 * mx.eye(12)
        return (mx.tanh(x @ whiten(ours, covariance)) * random(5, 12, seed=3).astype(x.dtype)).sum()

    x = random(5, 12)
    single = mx.grad(loss)(x.astype(mx.float32))
    np.testing.assert_allclose(np.array(single), differences(loss, x), atol=2e-4)


def test_singular_matrices():
    a = random(5, 5)
    a[4] = a[3]
    assert_gradient(lambda m, a: m.det(a), a)
    zeros = mx.zeros((5, 5))
    assert mx.isfinite(mx.grad(lambda a: ours.svd(a)[1].sum())(zeros)).all()
    assert mx.isnan(mx.grad(lambda a: ours.slogdet(a)[1])(zeros)).all()
    assert mx.isnan(mx.grad(ours.det)(zeros + mx.nan)).all()


@pytest.mark.parametrize("case", ["cholesky", "eigh", "qr", "solve", "svd values", "slogdet"])
def test_gradient_survives_vmap_and_checkpoint(case):
    loss, batch = scalar(CASES[case][0], ours), random(3, 4, 4)
    expected = np.array(mx.stack([mx.grad(loss)(a) for a in batch]))
    mapped = mx.grad(lambda batch: mx.vmap(loss)(batch).sum())(batch)
    np.testing.assert_allclose(np.array(mapped), expected, atol=1e-10)
    np.testing.assert_allclose(np.array(mx.grad(mx.checkpoint(loss))(batch[0])), expected[0])


def test_compiled_gaussian_process_likelihood_has_its_closed_form_gradient():
    y = random(6, 1).astype(mx.float32)

    def likelihood(noise):
        factor = ours.cholesky(noise * mx.eye(6))
        return (ours.solve_triangular(factor, y) ** 2).sum() / 2 + mx.log(mx.diag(factor)).sum()

    expected = 6 / (2 * 0.5) - (y * y).sum().item() / (2 * 0.5**2)
    assert mx.compile(mx.grad(likelihood))(mx.array(0.5)).item() == pytest.approx(expected, 1e-5)


def test_a_complex_matrix_keeps_mlxs_refusal():
    with pytest.raises(ValueError, match="Not implemented"):
        mx.grad(lambda a: ours.eigvalsh(a * (1 + 0j)).sum())(mx.eye(3))
