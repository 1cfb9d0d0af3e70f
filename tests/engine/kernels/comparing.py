"""Running an op by its tuned kernel and by MLX's own, and comparing the two."""

import operator

import mlx.core as mx
import numpy as np
from hypothesis import settings

from workbench.engine.kernels import choose

TOLERANCE = {mx.float64: 1e-12, mx.float32: 2e-5, mx.float16: 1e-2, mx.bfloat16: 6e-2}


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


def random(*shape, dtype=mx.float32, seed=0):
    values = np.random.default_rng(seed).normal(size=shape)
    return mx.array(values, dtype=mx.float64).astype(dtype)


def stock(name):
    return operator.attrgetter(name)(mx)


def tuned(name, required=True):
    """The op as the engine runs it. Unless told otherwise, falling back to stock is a failure."""

    def op(*args, **kwargs):
        kernel = choose(name, args, kwargs, "tuned")
        assert kernel or not required, f"no tuned kernel took this {name}"
        return (kernel.run if kernel else stock(name))(*args, **kwargs)

    return op


def assert_close(actual, expected):
    """Equal within rounding of the largest value, with infinities and NaN in the same places."""
    if not isinstance(expected, mx.array):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    tolerance = TOLERANCE[expected.dtype]
    actual, expected = (np.array(a.astype(mx.float64)) for a in (actual, expected))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def with_gradients(function, *arrays):
    """The result, then its gradient for each array under a fixed random cotangent."""
    result = function(*arrays)
    cotangent = random(*result.shape, dtype=result.dtype, seed=9)
    return [result, *mx.vjp(function, arrays, [cotangent])[1]]


def _loss(function):
    return lambda *arrays: mx.sin(function(*arrays)).sum()


def _gradient(function, arrays):
    return mx.grad(_loss(function), argnums=tuple(range(len(arrays))))


def _twice(function, arrays):
    def slope(*arrays):
        gradients = _gradient(function, arrays)(*arrays)
        return mx.concatenate([g.flatten() for g in (gradients if arrays[1:] else [gradients])])

    return _gradient(slope, arrays)(*arrays)


def _stacked(arrays):
    return [mx.stack([a, a / 2]) for a in arrays]


# Each takes a function and its arrays. A kernel must give what the stock op gives under each.
TRANSFORMS = {
    "compile": lambda f, arrays: mx.compile(_gradient(f, arrays))(*arrays),
    "checkpoint": lambda f, arrays: _gradient(mx.checkpoint(f), arrays)(*arrays),
    "second derivative": _twice,
    "vmap": lambda f, arrays: mx.vmap(f)(*_stacked(arrays)),
    "vmap of grad": lambda f, arrays: mx.vmap(_gradient(f, arrays))(*_stacked(arrays)),
    "grad of vmap": lambda f, arrays: _gradient(mx.vmap(f), arrays)(*_stacked(arrays)),
    "jvp": lambda f, arrays: mx.jvp(f, arrays, [mx.cos(a) for a in arrays])[1],
    "jvp of grad": lambda f, arrays: mx.jvp(_gradient(f, arrays), arrays, arrays)[1],
}
