"""The names of MLX's ops, however they are spelled: functions, methods or operators."""

from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from workbench.errors import PlacementError, suggest

_NAMESPACES = {
    "": mx,
    "linalg.": mx.linalg,
    "fft.": mx.fft,
    "random.": mx.random,
    "fast.": mx.fast,
}

# These take a stream and are not ops.
_NOT_OPS = {"stream", "synchronize", "load", "clear_streams", "precompiled_cuda_kernel"}

# Two functions for one op. Plain aliases, such as `acos`, already share their function's name.
_SYNONYMS = {"concat": "concatenate", "conj": "conjugate", "permute_dims": "transpose"}

BINARY_OPERATORS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "power",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
}
OTHER_OPERATORS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "neg": "negative",
    "pos": "positive",
    "abs": "abs",
    "invert": "bitwise_invert",
    "getitem": "getitem",
}
PROPERTIES = {"T": "transpose", "mT": "matrix_transpose", "real": "real", "imag": "imag"}
AT_METHODS = ("add", "subtract", "multiply", "divide", "maximum", "minimum")
SCATTERS = frozenset({"setitem", *(f"at.{method}" for method in AT_METHODS)})

# What a rule covers beside the op that it names.
_FAMILIES = {
    "matmul": {"addmm"},
    "gather": {"getitem", "take"},
    "scatter": SCATTERS,
}


def _functions() -> Iterator[tuple[Any, str, str, Callable[..., Any]]]:
    for prefix, namespace in _NAMESPACES.items():
        for attribute, function in vars(namespace).items():
            if not callable(function) or isinstance(function, type):
                continue
            signature = (function.__doc__ or "").partition("\n")[0]
            if "stream:" in signature and not (
                attribute in _NOT_OPS or attribute.endswith("_stream")
            ):
                name = _SYNONYMS.get(function.__name__, function.__name__)
                yield namespace, attribute, prefix + name, function


# (namespace, attribute, op name, MLX's own function), read from the installed MLX.
FUNCTIONS = tuple(_functions())

_PREFIXES = {id(namespace): prefix for prefix, namespace in _NAMESPACES.items()}

# Every accepted spelling of an op's name, and the name that tables show.
SPELLINGS = {_PREFIXES[id(space)] + attribute: name for space, attribute, name, _ in FUNCTIONS}
SPELLINGS |= {name: name for name in ("getitem", *SCATTERS, *_FAMILIES)}

METHODS = {
    name: SPELLINGS[name] for name in vars(mx.array) if name in SPELLINGS and name not in PROPERTIES
}


def covered_by(op: str) -> frozenset[str]:
    """The ops that a rule for `op` applies to."""
    return frozenset({op, *_FAMILIES.get(op, ())})


def canonical_name(op: object) -> str:
    """The name that tables use for `op`, however the user spelled it."""
    name = op.removeprefix("mx.") if isinstance(op, str) else ""
    if name in SPELLINGS:
        return SPELLINGS[name]
    qualified = [known for known in SPELLINGS if known.endswith(f".{name}")]
    hint = f"Did you mean {qualified[0]!r}?" if qualified else suggest(op, SPELLINGS)
    raise PlacementError(f"MLX has no op named {op!r}. {hint}")
