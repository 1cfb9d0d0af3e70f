"""What the arrays of a taped pass are used for, where the layers' calls do not show it."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import mlx.core as mx

from workbench.engine.tracing.tape import Op
from workbench.records.plan import LOSS

# These take integer data too. The integers of the other products are indices or packed weights.
_PLAIN_PRODUCTS = ("addmm", "matmul", "conv1d", "conv2d", "conv3d")
_PRODUCTS = (
    *_PLAIN_PRODUCTS,
    *("conv_general", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("einsum", "tensordot", "gather_mm", "gather_qmm", "quantized_matmul"),
)
_VIEWS = ("reshape", "flatten", "transpose", "swapaxes", "moveaxis", "squeeze", "expand_dims")


class Product(NamedTuple):
    """The op in which `layer` multiplies `signal` with a matrix that no layer has computed."""

    layer: str
    signal: int
    output: int


def derived_from(tape: list[Op], starts: Collection[int]) -> set[int]:
    found = set(starts)
    for op in tape:
        if not found.isdisjoint(op.inputs):
            found.update(op.outputs)
    return found


def products_in(tape: list[Op], signals: set[int], arrays: Mapping[int, mx.array]) -> list[Product]:
    """`signals` are the floats that layers take or give, and all that is computed from those."""
    found = []
    for op in tape:
        if not op.call or op.call.op not in _PRODUCTS or op.call.layer == LOSS:
            continue
        factors = op.inputs[-2:] if op.call.op == "addmm" else op.inputs
        takes_integers = op.call.op in _PLAIN_PRODUCTS
        taken = [
            address
            for address in factors
            if address in signals
            or (takes_integers and mx.issubdtype(arrays[address].dtype, mx.integer))
        ]
        if 0 < len(taken) < len(factors):
            found.append(Product(op.call.layer, taken[0], op.outputs[0]))
    return found


def targets_in(tape: list[Op], answers: set[int]) -> Iterator[int]:
    """What the loss subtracts from something in `answers`, or that from."""
    for op in tape:
        is_difference = op.call and (op.call.layer, op.call.op) == (LOSS, "subtract")
        if is_difference and not answers.isdisjoint(op.inputs):
            yield from (address for address in op.inputs if address not in answers)


def activations_in(tape: list[Op], ends: Collection[int]) -> dict[int, tuple[str, str]]:
    """By the address of its input, the kind of each activation and the layer that applies it.

    Args:
        ends: The inputs and outputs of layers.
    """
    uses = Counter(address for op in tape for address in op.inputs)
    makers = {address: op for op in tape for address in op.outputs}

    def made_by(address: int, names: tuple[str, ...]) -> bool:
        return bool((op := makers.get(address)) and op.call and op.call.op in names)

    found = {}
    for op in tape:
        if not op.call or op.call.layer == LOSS or len(op.inputs) != 1:
            continue
        (address,), call = op.inputs, op.call
        is_relu = call.op == "maximum" and any(type(a) in (int, float) and not a for a in call.args)
        if call.op in ("sin", "cos") and address in ends:
            found[address] = "periodic", call.layer
        elif is_relu or call.op in ("tanh", "sigmoid"):
            while uses[address] == 1 and address not in ends and made_by(address, _VIEWS):
                address = makers[address].inputs[0]
            # After anything else, a tanh or a sigmoid is a part of another function, such as GELU.
            is_direct = address in ends or made_by(address, ("add", *_PLAIN_PRODUCTS))
            if is_direct and uses[address] == 1:
                found[address] = "relu" if is_relu else call.op, call.layer
    return found
