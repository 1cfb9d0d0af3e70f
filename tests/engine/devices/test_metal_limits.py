"""The stand-in against the checks that are compiled into MLX, and against MLX's source."""

import itertools
import operator
import os
import re
from pathlib import Path

import mlx.core as mx
import pytest

import workbench as wb
from tests.engine.relabelled import relabelled_stream
from workbench.doctor import probes
from workbench.engine.backend import op_names
from workbench.engine.backend.calls import Call
from workbench.engine.backend.mlx_errors import is_refusal
from workbench.engine.backend.trees import arrays_in
from workbench.engine.devices import metal_limits

TYPES = (mx.float32, mx.bfloat16, mx.float64, mx.complex64, mx.int32, mx.int64, mx.bool_)
SOURCE = os.environ.get("MLX_SOURCE", "")

# Given float64, MLX builds nothing for some calls of these. The stand-in refuses them regardless.
MAY_NOT_READ_THEIR_INPUT = {
    *("flatten", "positive", "array_equal", "zeros_like", "ones_like", "split", "tile", "real"),
    *("broadcast_arrays", "conjugate", "atleast_1d", "atleast_2d", "atleast_3d"),
}


@pytest.fixture(scope="module")
def stream():
    return mx.default_stream(mx.gpu) if wb.has_gpu() else relabelled_stream()


def refusal(build, *args, **kwargs):
    try:
        build(*args, **kwargs)
    except (ValueError, RuntimeError) as error:
        return type(error), str(error)
    return None


def calls_of(function, dtype):
    """The calls from a few common shapes of arguments that the CPU accepts."""
    with mx.stream(mx.cpu):
        matrix, index = mx.ones((4, 4), dtype), mx.zeros((4, 4), mx.int32)
        vector, image = matrix[0], matrix[None, :, :, None]
    shapes = [
        (matrix,),
        (vector,),
        (matrix, matrix),
        (matrix, 1),
        (matrix, index, 0),
        (image, image),
    ]
    shapes += [(matrix, matrix, matrix), (matrix, index, matrix, 0), (vector, matrix)]
    shapes += [(4, dtype), (4, 4, 0, dtype), (0, 4, 1, dtype)]
    shapes += [((4,), dtype), (matrix, mx.float32), (matrix, "nuc"), (matrix, 2), (matrix, 2, 1)]
    for args in shapes:
        try:
            function(*args, stream=mx.cpu)
        except Exception:
            continue
        yield args


def test_every_op_is_refused_at_build_when_and_as_mlx_refuses_it(stream):
    stand_in, differences, refused = wb.SimulatedGPU(), [], set()
    functions = {function: op for _, _, op, function in op_names.FUNCTIONS}
    for (function, op), dtype in itertools.product(functions.items(), TYPES):
        for args in calls_of(function, dtype):
            real = refusal(function, *args, stream=stream)
            simulated = refusal(stand_in.build, Call("", op, function, args, {}))
            refused.add(real and op)
            stricter = real is None and dtype == mx.float64 and op in MAY_NOT_READ_THEIR_INPUT
            if simulated != real and not stricter:
                differences.append((op, dtype, len(args), real, simulated))
    assert not differences, "\n".join(map(str, differences))
    assert {"linalg.svd", "linalg.norm", "random.multivariate_normal", "exp", "diag"} <= refused


@pytest.mark.parametrize("dtype", [mx.int32, mx.int64, mx.uint64, mx.complex64])
def test_a_scatter_is_refused_as_mlx_refuses_it(stream, dtype):
    # Operators take no stream, and the gradient of `take` is the same adding scatter.
    array, index, value = mx.ones(4, dtype), mx.array([0, 1]), mx.ones(2, dtype)
    real = refusal(mx.vjp, lambda a: mx.take(a, index, stream=stream), [array], [value])
    call = Call("", "at.add", lambda a, i, v: a.at[i].add(v), (array, index, value), {})
    assert refusal(wb.SimulatedGPU().build, call) == real
    assert (real is None) == (dtype in (mx.int32, mx.complex64))


def unprobed_refusals():
    """The limits that are too large or too rare for the doctor's table."""
    with mx.stream(mx.cpu):
        indexed = (mx.zeros((1,) * 21), (mx.array([0]),) * 21)
        yield Call("", "getitem", operator.getitem, indexed, {})
        yield Call("", "setitem", lambda a, i, v: a.at[i].add(v), (*indexed, 1.0), {})
        for queries, keys in [((1, 24), (1, 24)), ((4, 64), (2, 64)), ((8, 64), (8, 64))]:
            args = (mx.zeros((1, 8, *queries)), *[mx.zeros((1, 1, *keys))] * 2)
            function, kwargs = mx.fast.scaled_dot_product_attention, {"force_fused": True}
            yield Call("", "fast.scaled_dot_product_attention", function, args, kwargs)
        yield Call("", "fft.fft", mx.fft.fft, (mx.zeros(2**23 + 1),), {})


def messages():
    probed = (make_call() for make_call in probes.table().values())
    for call in itertools.chain(probed, unprobed_refusals()):
        with mx.stream(mx.cpu):
            error = metal_limits.refusal_at_build(call)
            if error is None and not call.kwargs.get("force_fused"):
                error = metal_limits.refusal_at_eval(call, arrays_in(call.build())[0])
        if error:
            yield error


def test_the_engine_knows_every_message_of_the_stand_in_for_a_refusal():
    errors = list(messages())
    assert len({str(error).partition("]")[0] for error in errors}) > 12
    assert [error for error in errors if not is_refusal(error)] == []


@pytest.mark.skipif(not SOURCE, reason="set MLX_SOURCE to a checkout of MLX")
def test_every_message_is_in_mlxs_source_with_its_exception():
    files = [*Path(SOURCE, "mlx").glob("*.cpp"), *Path(SOURCE, "mlx/backend/metal").glob("*.cpp")]
    # Joins the literals of one message, which the source spreads over lines.
    source = re.sub(r'"\s*(<<\s*)?"', "", "".join(file.read_text() for file in files))
    filled_in = r"\[linalg::\w+\]|\b\d+\b|\b(?:u?int|complex)64\b|(?<=function )\w+"
    for error in messages():
        phrases = [
            phrase.strip(" .")
            for phrase in re.split(f"{filled_in}|(?<=available:)", str(error).strip())
        ]
        assert [phrase for phrase in phrases if phrase not in source] == []
        if "available:" not in str(error):
            after = source[source.index(max(phrases, key=len)) - 60 :]
            thrown = re.search(r"throw std::(\w+)", after)[1]
            assert {"invalid_argument": ValueError, "runtime_error": RuntimeError}[thrown] is type(
                error
            )
