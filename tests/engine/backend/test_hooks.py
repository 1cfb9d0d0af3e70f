"""Every hooked operator, method and function does what MLX's own does, errors included."""

import itertools
import operator

import mlx.core as mx
import numpy as np
import pytest

from tests.engine.plain import network, trainer_for
from workbench.engine.backend import op_names
from workbench.engine.backend.trees import arrays_in
from workbench.engine.tracing.tracer import Tracer


def matrix():
    return mx.array([[2.0, 0.5], [0.5, 1.0]])


def integers():
    return mx.array([[1, -1], [1, 1]])


OPERANDS = {
    "matrix": matrix,
    "row": lambda: mx.array([1.0, 3.0]),
    "stack": lambda: mx.array(np.arange(1, 13, dtype=np.float32).reshape(3, 2, 2)),
    "wide": lambda: mx.array([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]),
    "scalar": lambda: mx.array(2.0),
    "half": lambda: mx.array([[1.0, 2.0]], mx.bfloat16),
    "integers": integers,
    "mask": lambda: mx.array([True, False]),
    "float": lambda: 1.5,
    "int": lambda: 2,
    "numpy": lambda: np.array([1.0, 2.0], np.float32),
    "numpy scalar": lambda: np.float32(2),
    "list": lambda: [1, 2],
    "none": lambda: None,
    "text": lambda: "a",
}


def outcome(function, make_arguments):
    """The result or the kind of error, and what became of the arguments."""
    arguments = make_arguments()
    mx.random.seed(0)
    try:
        result = function(*arguments)
        mx.eval(arrays_in(result))
    except Exception as error:
        return next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    is_first = bool(arguments) and result is arguments[0]
    return type(result), is_first, *map(described, arrays_in([result, arguments]))


def described(array):
    return array.shape, array.dtype, repr(array.tolist())


def differences(function, argument_lists):
    """The cases in which the hooks change the outcome, and how many cases MLX takes at all."""
    routing = trainer_for(network(), device="cpu")._tasks.executor.routing
    with mx.stream(mx.cpu):
        plain = [outcome(function, arguments) for arguments in argument_lists]
        hooked = Tracer(routing).run(
            lambda _: [outcome(function, arguments) for arguments in argument_lists], (), ()
        )
    pairs = zip(argument_lists, plain, hooked, strict=True)
    different = [
        (arguments(), old, new)
        for arguments, old, new in pairs
        # The hooks also take a stream by position where MLX wants a keyword.
        if old != new and (isinstance(old, tuple) or arguments is not _with_a_stream)
    ]
    return different, sum(isinstance(each, tuple) for each in plain)


def combinations(count):
    chosen = itertools.product(OPERANDS.values(), repeat=count)
    return [lambda makers=makers: [make() for make in makers] for makers in chosen]


_BINARY = [f"__{form}{word}__" for word in op_names.BINARY_OPERATORS for form in ("", "i")]
_COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [*_BINARY, *_COMPARISONS, "neg", "pos", "abs", "invert"])
def test_operators(name):
    count = 2 if name in _BINARY + _COMPARISONS else 1
    different, taken = differences(getattr(operator, name), combinations(count))
    assert not different and taken


_SUBSCRIPTS = [
    lambda: 0,
    lambda: -1,
    lambda: slice(None, None, -1),
    lambda: (..., 1),
    lambda: (None, 0),
    lambda: (slice(None), None),
    lambda: [1, 0],
    lambda: mx.array([1, 1, -2]),
    lambda: (integers(), integers()),
    lambda: mx.array([True, False]),
    lambda: np.array([1, 0]),
    lambda: np.int64(1),
    lambda: (0, 0, 0, 0),
    lambda: 0.5,
]


def test_at_keeps_the_array_as_it_was():
    def function(array):
        place = array.at[0]
        array += 1
        return place.add(1)

    different, taken = differences(function, [lambda: [matrix()]])
    assert not different and taken


@pytest.mark.parametrize("method", ["get", "set", *op_names.AT_METHODS])
def test_subscripts(method):
    def function(array, subscript, value):
        if method == "get":
            return array[subscript]
        if method == "set":
            return operator.setitem(array, subscript, value)
        return getattr(array.at[subscript], method)(value)

    makers = itertools.product(
        (matrix, integers, OPERANDS["stack"]), _SUBSCRIPTS, OPERANDS.values()
    )
    different, taken = differences(function, [lambda m=m: [f() for f in m] for m in makers])
    assert not different and taken


def _with_a_stream():
    return [matrix(), mx.cpu]


def _ones(*shape):
    return mx.array(np.ones(shape, np.float32))


def _quantized(*leading):
    return mx.quantize(_ones(*leading, 2, 64), stream=mx.cpu)


_ARGUMENTS = [
    lambda: [],
    lambda: [matrix()],
    lambda: [integers()],
    lambda: [2],
    lambda: [(2, 2)],
    lambda: [matrix(), matrix()],
    lambda: [integers(), integers()],
    lambda: [matrix(), 1],
    lambda: [matrix(), 2.0],
    lambda: [matrix(), (1, 0)],
    lambda: [matrix(), (2, 2)],
    lambda: [matrix(), mx.float16],
    _with_a_stream,
    lambda: [[matrix(), matrix()]],
    lambda: [matrix(), -2, -1],
    lambda: [matrix(), 0, (1, 2)],
    lambda: [matrix(), integers(), 1],
    lambda: [matrix(), matrix(), matrix()],
    lambda: [matrix(), integers(), matrix(), 1],
    lambda: [0, 2],
    lambda: [mx.array([1.0, 2.0])],
    lambda: [mx.array([1.0, 2.0]), mx.array([3.0, 1.0])],
    lambda: [mx.array([1.0, 2.0]), matrix()],
    lambda: [matrix(), mx.array([1, 0])],
    lambda: [matrix(), mx.array([1]), (0,), (1, 2)],
    lambda: [matrix(), _ones(1, 2), mx.array([1]), (0,)],
    lambda: [matrix(), matrix(), mx.array([[0, 2]], mx.uint32)],
    lambda: [matrix(), None, 1e-5],
    lambda: [matrix(), None, None, 1e-5],
    lambda: ["ij->ji", matrix()],
    lambda: [mx.array([1, 2], mx.uint32)],
    lambda: [mx.array([1, 2], mx.uint8)],
    lambda: [_ones(2, 64)],
    _quantized,
    lambda: [_ones(1, 64), *_quantized()],
    *(lambda rank=rank: [_ones(*[2] * rank), _ones(*[2] * rank)] for rank in (3, 4, 5)),
]
_KEYWORDS = {
    "fast.rope": {"traditional": False, "base": 10.0, "scale": 1.0, "offset": 0},
    "fast.scaled_dot_product_attention": {"scale": 1.0},
}
_ARGUMENTS += [lambda: [_ones(1, 2, 2), 2], lambda: [_ones(1, 1, 2, 2) for _ in range(3)]]


def test_functions():
    never_taken = []
    for space, attribute, name, _ in op_names.FUNCTIONS:

        def function(*arguments, space=space, attribute=attribute, name=name):
            return getattr(space, attribute)(*arguments, **_KEYWORDS.get(name, {}))

        different, taken = differences(function, _ARGUMENTS)
        assert not different, name
        never_taken += [name] * (not taken)
    assert len(never_taken) < 0.03 * len(op_names.FUNCTIONS), never_taken


@pytest.mark.parametrize("name", [*op_names.METHODS, *op_names.PROPERTIES])
def test_methods(name):
    def function(array=None, *arguments):
        member = getattr(array, name)
        return member if name in op_names.PROPERTIES else member(*arguments)

    on_arrays = [make for make in _ARGUMENTS if isinstance(next(iter(make()), None), mx.array)]
    # MLX itself crashes on a reshape with no shape.
    if name == "reshape":
        on_arrays = [make for make in on_arrays if make()[1:] and make is not _with_a_stream]
    different, taken = differences(function, on_arrays)
    assert not different and taken
