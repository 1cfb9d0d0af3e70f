"""Notices linear algebra whose result or gradient is wrong, though MLX raises no error."""

from dataclasses import replace
from typing import Any

import mlx.core as mx

from workbench.engine.backend.calls import Call
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.observer import observed_by
from workbench.engine.backend.trees import like, tap
from workbench.engine.devices.device import streams, use_stream
from workbench.engine.gradients import spectral
from workbench.engine.tracing.assertions import Assertion
from workbench.engine.tracing.tracer import Observer
from workbench.records.logs import Finding

_NOT_DEFINITE = (
    "The matrix given to {where} is not positive definite, so its factor is meaningless, and MLX "
    "raises no error for that. Add a small multiple of the identity to the matrix."
)
_TIED = (
    "The matrix given to {where} has equal values, and the loss depends on their vectors in a way "
    "that leaves the gradient undetermined. A part of it is missing at such steps. Start from a "
    "matrix whose values differ, or add a little noise to it."
)


class Factorisations(Observer):
    """Leaves an assertion for each Cholesky factor, and each gradient through eigenvectors."""

    def built(self, proceed: Function, call: Call, *outcome: Any) -> Any:
        result = proceed(call, *outcome)
        if call.op == "linalg.cholesky":
            with use_stream(streams.cpu):
                # LAPACK stops at the first pivot that is not positive, and leaves it in place.
                failed = ~(mx.diagonal(result, axis1=-2, axis2=-1) > 0).all()
            self._flag(call, failed, "not-positive-definite", _NOT_DEFINITE)
        elif call.op in ("linalg.eigh", "linalg.svd") and not isinstance(result, mx.array):
            return self._watch_ties(call, result)
        return result

    def _watch_ties(self, call: Call, outputs: Any) -> Any:
        if call.inputs[0].dtype == mx.complex64:
            return outputs
        place, vectors_used = replace(call, args=(), kwargs={}), list[Any]()

        def on_gradient(cotangents: Any) -> None:
            if vectors_used:
                with observed_by(None), use_stream(streams.cpu):
                    failed = spectral.is_undetermined(outputs, cotangents)
                self._flag(place, failed, "tied-values", _TIED)

        with use_stream(streams.cpu):
            tapped = tap(outputs, on_gradient)
            # Only a tap of their own shows whether the loss uses the vectors at all.
            return like(
                tapped,
                [
                    a if a.ndim < call.inputs[0].ndim else tap(a, vectors_used.append)
                    for a in tapped
                ],
            )

    def _flag(self, call: Call, failed: mx.array, code: str, text: str) -> None:
        where = call.where
        finding = Finding(code, call.layer, 0, text.format(where=where))
        self.tracer.expect(Assertion(lambda failed: finding if failed else None), failed)
