"""A table of ops and types, with a case on each side of every limit that the stand-in assumes."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.engine.backend.calls import Call, type_name
from workbench.engine.backend.trees import arrays_in, evaluate
from workbench.engine.devices.device import Device, streams, use_stream
from workbench.engine.parity import known_losses, measure, tolerances

FLOATS = (mx.float32, mx.float16, mx.bfloat16)
WIDE = (mx.float32, mx.int32, mx.int64, mx.complex64)


def _values(dtype: mx.Dtype, *shape: int) -> mx.array:
    """Distinct values, from 0 to 1 where the type has fractions."""
    size = int(np.prod(shape))
    order = np.random.default_rng(size).permutation(size).reshape(shape) + 1
    return measure.from_numpy(
        order / (size + 1) if mx.issubdtype(dtype, mx.inexact) else order, dtype
    )


def _matrix(dtype: mx.Dtype) -> tuple[mx.array]:
    return (_values(dtype, 8, 8),)


def _definite(dtype: mx.Dtype) -> tuple[mx.array]:
    return (measure.from_numpy(np.eye(8) + 0.1, dtype),)


def _attention(head_size: int) -> Callable[[mx.Dtype], tuple[mx.array, ...]]:
    return lambda dtype: (_values(dtype, 1, 2, 16, head_size),) * 3


def _wide_convolution(dtype: mx.Dtype) -> tuple[mx.array, ...]:
    """The smallest that Metal computes by Winograd's method."""
    shapes = (1, 64, 64, 32), (224, 3, 3, 32)
    return tuple(measure.from_numpy(measure.noise(s, n), dtype) for n, s in enumerate(shapes))


def _scatter(dtype: mx.Dtype) -> tuple[mx.array, ...]:
    return _values(dtype, 8), mx.array([1, 5]), _values(dtype, 2)


def _setitem(array: mx.array, index: mx.array, value: mx.array) -> mx.array:
    array = array.__copy__()
    array[index] = value
    return array


_OPERATORS: dict[str, Callable[..., Any]] = {
    "setitem": _setitem,
    "at.add": lambda array, index, value: array.at[index].add(value),
}

_WIDE = {"padding": 1}
_FUSED = {"scale": 0.125, "force_fused": True}
_ATTENTION = "fast.scaled_dot_product_attention"

# Ops, their types, a function from a type to the arguments, and the keyword arguments.
_TABLE: list[tuple[str, tuple[mx.Dtype, ...], Callable[[mx.Dtype], Any], dict[str, Any]]] = [
    ("exp tanh erf sum softmax logsumexp", (*FLOATS, mx.float64), _matrix, {}),
    ("matmul", (*FLOATS, mx.float64, mx.complex64), lambda t: _matrix(t) * 2, {}),
    ("conv2d", FLOATS, lambda t: (_values(t, 2, 8, 8, 3), _values(t, 4, 3, 3, 3)), {}),
    ("conv2d", FLOATS, _wide_convolution, _WIDE),
    ("fast.cross_entropy", (mx.float32,), lambda t: (*_matrix(t), _values(mx.int32, 8) - 1), {}),
    ("gather_mm", FLOATS, lambda t: (_values(t, 2, 8, 8),) * 2, {}),
    ("fast.rms_norm", FLOATS, lambda t: (*_matrix(t), _values(t, 8), 1e-5), {}),
    (_ATTENTION, FLOATS, _attention(64), {"scale": 0.125}),
    (_ATTENTION, (mx.float16,), _attention(96), _FUSED),
    (_ATTENTION, (mx.float16,), _attention(24), _FUSED),
    ("sort cumsum argmax argmin", WIDE, _matrix, {}),
    ("arcsinh arctanh", (mx.float32, mx.complex64), _matrix, {}),
    ("logcumsumexp", (mx.float32, mx.int32), _matrix, {}),
    ("arange", WIDE, lambda t: (0, 8, 1, t), {}),
    ("diag", WIDE, lambda t: (_values(t, 8),), {}),
    ("identity", WIDE, lambda t: (8, t), {}),
    ("setitem at.add", WIDE, _scatter, {}),
    ("put_along_axis", WIDE, _scatter, {"axis": 0}),
    ("fft.fft fft.rfft", (mx.float32,), lambda t: (_values(t, 100),), {}),
    ("linalg.norm", (mx.float32,), _matrix, {}),
    ("linalg.norm", (mx.float32,), _matrix, {"ord": "nuc"}),
    ("linalg.cholesky linalg.inv linalg.det linalg.pinv", (mx.float32,), _definite, {}),
    ("linalg.eigvalsh linalg.lu_factor linalg.tri_inv", (mx.float32,), _definite, {}),
    ("linalg.svd", (mx.float32,), _definite, {"compute_uv": False}),
    ("linalg.solve", (mx.float32,), lambda t: _definite(t) + _matrix(t), {}),
]


def _call(op: str, dtype: mx.Dtype, arguments: Callable[..., Any], kwargs: dict[str, Any]) -> Call:
    function = _OPERATORS.get(op) or operator.attrgetter(op)(mx)
    with use_stream(streams.cpu):
        return Call("", op, function, tuple(arguments(dtype)), dict(kwargs))


def table() -> dict[str, Callable[[], Call]]:
    """For each probe's name, a function that makes its call."""
    probes: dict[str, Callable[[], Call]] = {}
    for names, dtypes, arguments, kwargs in _TABLE:
        for op, dtype in itertools.product(names.split(), dtypes):
            name = f"{op} {type_name(dtype)}"
            if "ord" in kwargs:
                name += f" ord={kwargs['ord']}"
            if kwargs is _WIDE:
                name += " wide 3 x 3"
            if kwargs is _FUSED:
                name += f" fused, head size {arguments(dtype)[0].shape[-1]}"
            probes[name] = functools.partial(_call, op, dtype, arguments, kwargs)
    return probes


def outcome(make_call: Callable[[], Call], device: Device) -> tuple[str, str]:
    """What `device` does with a call, and its message. A GPU must give the CPU's values."""
    call = make_call()
    moment = "build"
    try:
        outputs = arrays_in(device.build(call))
        moment = "eval"
        with device.evaluating():
            evaluate(outputs)
            mx.synchronize(device.stream)
    except (ValueError, RuntimeError) as error:
        return f"refused at {moment}", str(error).strip()
    if device.name == "gpu" and outcome(make_call, cpu := Device("cpu"))[0] == "works":
        for output, expected in zip(outputs, arrays_in(cpu.build(call)), strict=True):
            error_seen = measure.error(measure.to_numpy(output), measure.to_numpy(expected))
            ruling = measure.Ruling(error_seen, tolerances.of_op(call, output, outputs), "gpu")
            if ruling.status == "differs":
                ruling = known_losses.excused(call, ruling)
                message = f"It differs from the CPU's result by {error_seen:.2%}. {ruling.note}"
                return ruling.excuse or "wrong", message.strip()
    return "works", ""
