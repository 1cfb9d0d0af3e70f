"""Ops that are free to choose among equal values, and how to compare them regardless."""

import mlx.core as mx
import numpy as np

from workbench.engine.backend.calls import Call
from workbench.engine.devices.device import streams
from workbench.engine.parity.measure import to_numpy

# Each op, the position of its `axis` argument, and that argument's default.
_AXES = {
    "argmax": (1, None),
    "argmin": (1, None),
    "argsort": (1, -1),
    "argpartition": (2, -1),
    "partition": (2, -1),
    "topk": (2, -1),
}
_UNORDERED = ("partition", "topk")
_ROUTING_GRADIENTS = ("sort", "partition", "topk", "median", "cummax", "cummin")


def may_choose(op: str) -> bool:
    """Whether two right devices may give different results, or gradients, for `op`."""
    return op in _AXES or op in _ROUTING_GRADIENTS


def _axis(call: Call) -> int | None:
    position, default = _AXES[call.op]
    return call.argument(position, "axis", default)


def value(call: Call, output: np.ndarray) -> np.ndarray:
    """`output` in a canonical form: indices become values, and unordered parts are sorted."""
    if call.op not in _AXES or not output.size:
        return output
    axis = _axis(call)
    if call.op.startswith("arg"):
        source = to_numpy(call.inputs[0])
        if axis is None or not source.ndim:
            source, output, axis = source.ravel(), output.ravel(), 0
        indices = output if output.ndim == source.ndim else np.expand_dims(output, axis)
        output = np.take_along_axis(source, np.minimum(indices, source.shape[axis] - 1), axis)
    axis = axis or 0
    if call.op.endswith("partition"):
        kth = call.argument(1, "kth") % output.shape[axis]
        parts = np.split(output, [kth, kth + 1], axis)
        return np.concatenate([np.sort(part, axis) for part in parts], axis)
    return np.sort(output, axis) if call.op == "topk" else output


def without_order(call: Call, output: mx.array) -> mx.array:
    """What to differentiate for `output`: its sum, where each device has an order of its own."""
    if call.op not in _UNORDERED:
        return output
    return mx.sum(output, axis=_axis(call), stream=streams.cpu)


def gradient(call: Call, of_input: np.ndarray) -> np.ndarray:
    """An input's gradient, summed over each set of equal values."""
    if call.op not in _ROUTING_GRADIENTS or not of_input.size:
        return of_input
    _, groups = np.unique(to_numpy(call.inputs[0]), return_inverse=True)
    return np.bincount(groups.ravel(), of_input.ravel())
