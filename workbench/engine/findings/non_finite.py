"""Finds where a step first stopped being finite."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.engine.backend.calls import Call, layer_name
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.observer import observed_by
from workbench.engine.backend.trees import arrays_in, evaluate_if_allowed, map_arrays, tap
from workbench.engine.data.batch import Batch
from workbench.engine.devices.device import Device, streams, use_stream
from workbench.engine.step.sample import Sample
from workbench.engine.step.tasks import Outcome, Step, Tasks
from workbench.engine.tracing.find_refusal import Probe
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.records.logs import Finding
from workbench.records.plan import OPTIMIZER

_REMEDY = "Lower the learning rate, set clip_norm, or keep that op's input inside its domain."
# These fail on values of an ordinary size, whatever the layers before have done.
_PARTIAL = ("sqrt", "rsqrt", "arccos", "arcsin", "arccosh", "linalg.norm", "linalg.cholesky")


def _all_finite(tree: Any) -> bool:
    arrays = [array for array in arrays_in(tree) if mx.issubdtype(array.dtype, mx.inexact)]
    if not evaluate_if_allowed(arrays):
        return True
    with observed_by(None), use_stream(streams.cpu):
        checks = [mx.isfinite(array).all() for array in arrays]
        return not evaluate_if_allowed(checks) or all(check.item() for check in checks)


class _Origins(Observer):
    """Follows each value that is not finite from the op that made it.

    Many are harmless, such as the -inf of an attention mask, so the one that matters is the one
    still alive at the end of the pass.
    """

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        tracer.attach(Probe)
        self.forward: Call | None = None
        self.backward: Call | None = None
        self._made_by: dict[int, tuple[mx.array, Call]] = {}

    def build(self, proceed: Function, call: Call, wanted: Device, reason: str) -> Any:
        if call.layer == OPTIMIZER:
            return proceed(call, wanted, reason)

        def on_gradient(gradient: Any) -> None:
            if self.backward is None and not _all_finite(gradient):
                self.backward = call

        with self.tracer.unobserved(call.layer, call.inputs):
            args, kwargs = map_arrays(lambda a: tap(a, on_gradient), (call.args, call.kwargs))
        result = proceed(dataclasses.replace(call, args=args, kwargs=kwargs), wanted, reason)
        if not _all_finite(result):
            self.forward = self._origin(call)
            self._made_by |= {id(array): (array, self.forward) for array in arrays_in(result)}
        return result

    def _origin(self, call: Call) -> Call:
        for array in call.inputs:
            if id(array) in self._made_by:
                origin = self._made_by[id(array)][1]
                if not _writes_infinity(origin):
                    return origin
            elif self.forward and not _writes_infinity(self.forward) and not _all_finite(array):
                return self.forward  # the same value under a new handle, as after `+=`
        return call


def _writes_infinity(call: Call) -> bool:
    values = (*call.args, *call.kwargs.values())
    return any(isinstance(value, float) and math.isinf(value) for value in values)


def explain(
    tasks: Tasks,
    step: Step,
    outcome: Outcome,
    in_parts: Callable[[Batch], Iterable[Batch]],
    trace_back: Callable[[Finding, Sample], Finding] | None = None,
) -> Finding:
    """Run the undone step again, op by op and `in_parts` that fit, and name the origin.

    Args:
        trace_back: Given a sample of the step, finds the layer in which an overflow began.
    """

    def finding(layer: str, cause: str, may_be_overflow: bool = True) -> Finding:
        found = Finding("non-finite", layer, step.number or 0, f"At step {step.number}, {cause}")
        if not (trace_back and tasks.tapes and may_be_overflow):
            return found
        return trace_back(found, _sample(tasks, step, outcome, part))

    for batch in step.batches:
        if rows := _bad_rows(batch):
            where = "of the data" if batch.rows is not None else "of this batch"
            listed = ", ".join(map(str, rows[:10])) + (", ..." if len(rows) > 10 else "")
            cause = f"the input has NaN or infinity in rows {listed} {where}. Drop or fill them."
            return finding("", cause, may_be_overflow=False)

    layers = tasks.executor.routing.placement.layers
    loss_is_finite = math.isfinite(outcome.values["loss"])
    for part in (part for batch in step.batches for part in in_parts(batch)):
        work = tasks.work_for(step, part, tasks.differentiate)
        origins = tasks.executor.fork().rehearse(work, lambda tracer: tracer.attach(_Origins))
        if call := origins.backward if loss_is_finite else origins.forward:
            what = f"the gradient of {call.op}" if loss_is_finite else call.op
            phase = "backward" if loss_is_finite else "forward"
            return finding(
                call.layer,
                f"{what} in {layer_name(call.layer)}{call.source and f' ({call.source})'} gave NaN "
                f"or infinity in the {phase} pass. {_REMEDY}",
                may_be_overflow=call.op not in _PARTIAL,
            )

    squares = zip(tasks.update.parameters, outcome.gradient_squares, strict=True)
    spoilt = [(square == -math.inf, path) for path, square in squares if not math.isfinite(square)]
    if spoilt:
        is_update, path = min(spoilt, key=lambda pair: pair[0])
        return finding(
            layers.owner_of(path),
            f"the {'update' if is_update else 'gradient'} of {path!r} overflowed or became NaN. "
            "Lower the learning rate, or set clip_norm.",
        )
    return finding("", f"the loss became {outcome.values['loss']}. Lower the learning rate.")


def _sample(tasks: Tasks, step: Step, outcome: Outcome, batch: Batch) -> Sample:
    """The outputs and the weights of a step that has been undone."""
    sample = Sample(step.number or 0, tasks.executor.routing)
    work = tasks.work_for(step, batch, tasks.differentiate).quietly()
    work = dataclasses.replace(work, measure=sample.measure_pass)
    if replay := tasks.executor.fork(compile=False).inspect(work, lambda graph: graph.replay):
        sample.measure_pass(replay)
    sample.keep_pass()
    tasks.complete(
        sample, step, dataclasses.replace(outcome, gradient_squares=[]), tasks.update.weights()
    )
    return sample


def in_validation(values: Mapping[str, float], step: int) -> Finding | None:
    """The finding for a validation figure that is NaN or infinite."""
    name = next((name for name, value in values.items() if not math.isfinite(value)), None)
    if name is None:
        return None
    message = (
        f"val_{name} is {values[name]} after step {step}, so early stopping and the best "
        "checkpoint cannot go by it. Look for NaN or infinity in the validation data, and for "
        "layers that behave differently in evaluation, such as BatchNorm."
    )
    return Finding("non-finite-validation", "", step, message)


def _bad_rows(batch: Batch) -> list[int]:
    """The rows with NaN or infinity. An array with -inf in every row is a mask, and is let be."""
    bad = np.zeros(batch.size, bool)
    for array in arrays_in(batch.parts):
        if mx.issubdtype(array.dtype, mx.floating) and array.shape[:1] == (batch.size,):
            with use_stream(streams.cpu):
                values = np.array(array.astype(mx.float32)).reshape(batch.size, -1)
            if np.isnan(values).any() or not np.isneginf(values).any(axis=1).all():
                bad |= ~np.isfinite(values).all(axis=1)
    positions = np.flatnonzero(bad)
    return sorted((positions if batch.rows is None else batch.rows[positions]).tolist())
