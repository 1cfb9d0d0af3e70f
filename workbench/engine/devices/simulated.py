"""A stand-in for the Apple GPU, for machines that have none."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

from workbench.engine.arguments import real_number
from workbench.engine.backend.assumptions import TRIPWIRE, holds
from workbench.engine.backend.calls import Call, type_name
from workbench.engine.backend.internals import crashing_array, failing_array
from workbench.engine.backend.mlx_errors import is_half_mask_product
from workbench.engine.backend.observer import on_this_stream
from workbench.engine.backend.op_names import canonical_name
from workbench.engine.backend.trees import HALF_TYPES, arrays_in, cast, map_arrays
from workbench.engine.devices import metal_limits
from workbench.engine.devices.device import Device, streams, use_stream
from workbench.errors import PlacementError, suggest

_MOMENTS = ("build", "eval", "crash")

# Metal has half-precision kernels for these, and the CPU has not.
_FLOAT32_ONLY_ON_CPU = ("gather_mm", "block_masked_mm")


class SimulatedGPU(Device):
    """A second CPU stream that refuses what Metal refuses, with Metal's error, at Metal's moment.

    It is not a GPU, and its timings say nothing about a Mac. It lets placement and fallback be
    developed and tested on any machine.

    Args:
        refuse: More ops to refuse, each at "build" or at "eval". With "crash", computing the op
            really ends the process in a segmentation fault, which a supervised run survives.
        skew: Ops whose output is wrong, and the factor that scales it.
        skew_gradient: Ops whose gradient alone is wrong, and the factor that scales it.

    Example:
        >>> gpu = wb.SimulatedGPU(refuse={"conv2d": "eval"})
        >>> trainer = wb.Trainer(model, optimizer, loss="mse", gpu=gpu)
    """

    simulated = True

    def __init__(
        self,
        *,
        refuse: Mapping[str, str] | None = None,
        skew: Mapping[str, float] | None = None,
        skew_gradient: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__("gpu")
        self._refuse = _by_op("refuse", refuse)
        for op, moment in self._refuse.items():
            if moment not in _MOMENTS:
                raise PlacementError(
                    f"refuse gives {moment!r} for {op!r}, and an op is refused at 'build' or at "
                    f"'eval', or made to 'crash'. {suggest(moment, _MOMENTS)}"
                )
        self._skew = _factors("skew", skew)
        self._skew_gradient = _factors("skew_gradient", skew_gradient)
        self._planted: Exception | None = None

    @property
    def stream(self) -> mx.Stream:
        """The second CPU stream, on which the stand-in's ops really run."""
        return streams.second_cpu

    @property
    def label(self) -> str:
        return "simulated GPU"

    def build(self, call: Call) -> Any:
        if self._refuse.get(call.op) == "build":
            raise metal_limits.not_on_gpu(call.op.replace(".", "::"))
        if refusal := metal_limits.refusal_at_build(call):
            raise refusal
        with use_stream(self.stream):
            result = _build_as_metal_would(call)
            outputs = arrays_in(result)
            if not outputs:
                return result
            if any(output.dtype == mx.float64 for output in outputs):
                raise ValueError(metal_limits.FLOAT64)
            if call.op in self._skew or call.op in self._skew_gradient:
                result = map_arrays(lambda output: self._skewed(call.op, output), result)
            if self._refuse.get(call.op) == "crash":
                return _behind(crashing_array(), result)
            if refusal := self._refusal_at_eval(call, outputs[0]):
                result = self.fail_when_evaluated(result, refusal)
            return result

    def _refusal_at_eval(self, call: Call, output: mx.array) -> Exception | None:
        if self._refuse.get(call.op) == "eval":
            return metal_limits.missing_kernel(f"{call.op}_{type_name(output.dtype)}")
        return metal_limits.refusal_at_eval(call, output)

    def _skewed(self, op: str, output: mx.array) -> mx.array:
        if not mx.issubdtype(output.dtype, mx.inexact):
            return output
        value_factor = self._skew.get(op, 1.0)
        gradient_factor = self._skew_gradient.get(op, 1.0)
        # Like a faulty kernel, each fault touches one direction and leaves the other right.
        faulty: Any = mx.custom_function(on_this_stream(lambda array: array * value_factor))
        faulty.vjp(on_this_stream(lambda primal, cotangent, output: cotangent * gradient_factor))
        return faulty(output)

    def fail_when_evaluated(self, tree: Any, error: Exception) -> Any:
        """`tree`, made to raise `error` whenever it is evaluated, compiled or not."""
        if not holds(TRIPWIRE):
            raise error
        # A compiled graph runs no Python, so this needs a node that fails by itself.
        self._planted = error
        return _behind(failing_array(), tree)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self._planted is None or not is_half_mask_product(error):
                raise
            raise copy.copy(self._planted).with_traceback(error.__traceback__) from None

    def __repr__(self) -> str:
        faults = {"refuse": self._refuse, "skew": self._skew, "skew_gradient": self._skew_gradient}
        return f"SimulatedGPU({', '.join(f'{k}={v}' for k, v in faults.items() if v)})"


def _behind(tripwire: mx.array, tree: Any) -> Any:
    return map_arrays(lambda array: array + tripwire.astype(array.dtype), tree)


def _build_as_metal_would(call: Call) -> Any:
    if call.kwargs.get("force_fused"):
        return dataclasses.replace(call, kwargs=call.kwargs | {"force_fused": False}).build()
    if call.op in _FLOAT32_ONLY_ON_CPU and call.inputs[0].dtype in HALF_TYPES:
        args, kwargs = cast((call.args, call.kwargs), HALF_TYPES, mx.float32)
        return call.function(*args, **kwargs).astype(mx.result_type(*call.inputs[:2]))
    result = call.build()
    if call.op == "fast.cross_entropy":
        # The CPU's form of this op cancels. Metal's takes the largest logit out first, in float32.
        logits = call.argument(0, "logits").astype(mx.float32)
        shifted = logits - mx.stop_gradient(logits.max(axis=-1, keepdims=True))
        return call.function(shifted, call.argument(1, "targets"))
    return result


def _by_op(argument: str, faults: Mapping[str, Any] | None) -> dict[str, Any]:
    if faults is not None and not isinstance(faults, Mapping):
        raise PlacementError(
            f"{argument}={faults!r} must be a dict by op name, as in "
            "refuse={'conv2d': 'eval'} or skew={'conv2d': 1.5}."
        )
    return {canonical_name(op): value for op, value in (faults or {}).items()}


def _factors(argument: str, faults: Mapping[str, float] | None) -> dict[str, float]:
    return {
        op: float(factor)
        if isinstance(factor, float)
        else real_number(f"{argument}[{op!r}]", factor, error=PlacementError)
        for op, factor in _by_op(argument, faults).items()
    }
