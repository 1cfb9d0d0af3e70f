"""What a trainer and a watched loop share: placement, the fallback log and the latest run."""

import dataclasses
import importlib.metadata
import logging
import os
import platform
from collections.abc import Iterable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from workbench.display import HasPanel
from workbench.engine.arguments import one_of
from workbench.engine.backend import blas
from workbench.engine.backend.calls import layer_name
from workbench.engine.backend.source_lines import callers
from workbench.engine.devices.device import Device, Devices, device_name, logger
from workbench.engine.placement.layers import Layers
from workbench.engine.placement.routing import Routing
from workbench.engine.placement.rules import Placement
from workbench.engine.tracing.plan import outline
from workbench.engine.tracing.trace import Trace, no_gpu_row
from workbench.errors import FallbackError, WorkbenchError
from workbench.records.events import PlacementChanged, Signal
from workbench.records.logs import Fallback, FallbackLog, Finding
from workbench.records.plan import Plan
from workbench.records.record import RunRecord
from workbench.records.rows import Rows
from workbench.records.run import Run


class Bench(HasPanel):
    """A model on its devices. Members with an underscore are for the rest of this package."""

    def __init__(
        self, model: nn.Module, device: Any, gpu: Device | None, fallback: str, cpu_kernels: str
    ) -> None:
        if not isinstance(model, nn.Module):
            raise WorkbenchError(
                f"The model is a {type(model).__name__}, and must be an instance of mlx.nn.Module. "
                "Subclass that, and pass the instance."
            )
        _follow_log_variable()
        self._model = model
        self._raises_on_fallback = one_of("fallback", fallback, ("cpu", "error")) == "error"
        self._routing = Routing(
            Devices(gpu),
            device_name(device),
            Placement(Layers(model)),
            one_of("cpu_kernels", cpu_kernels, ("auto", "tuned", "stock")),
        )
        self._run: Run | None = None
        self._changed = Signal()
        self._log = FallbackLog()
        self._trace = Trace()
        self._run_is_outlined = False
        self._plan: Plan | None = None
        self._unused_rules: set[object] = set()
        self._note_caller()
        self._note_missing_gpu()

    @property
    def model(self) -> nn.Module:
        return self._model

    @property
    def run(self) -> Run | None:
        """The latest run, even one that ended in an error."""
        return self._run

    @property
    def fallbacks(self) -> Rows[Fallback]:
        """What has left its device and why, with one row for each cause."""
        return self._log.rows(self._routing.devices.hardware.note)

    def place(self, layers: Any, device: str, *, op: str | None = None) -> None:
        """Run `layers`, or only one `op` in them, on `device` from the next step on.

        A rule covers a layer's children and its backward pass. An op rule beats a layer rule, then
        deeper beats shallower, then later beats earlier. A stream in your own code beats them all.

        Args:
            layers: A path from `named_modules()`, a glob, a module or a module class. "*" is
                everything, and "<loss>" and "<optimizer>" are those parts of the step.
            device: "gpu" or "cpu". "auto" removes the rule.
            op: A name such as "conv2d" or "linalg.svd". "matmul" covers `addmm` too.

        Example:
            >>> trainer.place("encoder.*", "cpu")
            >>> trainer.place(nn.Conv2d, "gpu", op="conv2d")
        """
        self._notice_new_layers()
        self._set_placement(self._routing.placement.with_rule(layers, device, op))

    @property
    def placement(self) -> dict[str, Any]:
        """The rules, as a value that can be saved to JSON, edited and assigned back."""
        return self._routing.placement.to_json()

    @placement.setter
    def placement(self, value: Any) -> None:
        self._notice_new_layers()
        self._set_placement(self._routing.placement.from_json(value))

    def _set_placement(self, placement: Placement) -> None:
        before = self._routing.placement.rules
        if placement.rules == before:
            return
        self._routing.placement = placement
        changes = [str(rule) for rule in placement.rules if rule not in before] or [
            f"removed: {rule}" for rule in before if rule not in placement.rules
        ]
        summary = ", ".join(changes[:3]) + (f" and {len(changes) - 3} more" if changes[3:] else "")
        logger.debug("placement: %s", summary)
        if record := self._live_record():
            record.placements.append(PlacementChanged(record.step + 1, summary, self.placement))
        self._note_missing_gpu()
        self._outline_changed()

    def _notice_new_layers(self) -> None:
        """The user may have added or replaced layers, as LoRA does."""
        placement, layers = self._routing.placement, Layers(self._model)
        if not layers.same_as(placement.layers):
            self._routing.placement = Placement(layers, placement.rules)
            self._outline_changed()

    def _outline(self) -> Plan:
        """The layers on their present devices, and the latest traced ops. It never traces."""
        if self._plan is None:
            self._plan = outline(self._routing, self._trace)
        return self._plan

    def _outline_changed(self) -> None:
        self._plan = None
        if record := self._live_record():
            record.plan = self._outline()
            record.changed.send()
        self._changed.send()

    def _live_record(self) -> RunRecord | None:
        return self._run._record if self._run and self._run._record.live else None

    def _new_record(self, name: str, settings: dict[str, Any]) -> RunRecord:
        common = {
            "model": type(self._model).__name__,
            "device": self._routing.default,
            "fallback": "error" if self._raises_on_fallback else "cpu",
            "cpu_kernels": self._routing.cpu_kernels,
            "versions": _versions(),
        }
        return RunRecord(name, self._routing.devices.hardware, common | settings)

    def _begin(self, run: Run) -> None:
        self._run, record = run, run._record
        self._run_is_outlined = False
        if not record.placements or record.placements[-1].placement != self.placement:
            record.placements.append(PlacementChanged(record.step + 1, "start", self.placement))
        self._outline_changed()

    def _note_caller(self) -> None:
        """Remember the user's line, for the ops in MLX's layers that no line of theirs calls."""
        self._caller = callers()[1]

    def _note_missing_gpu(self) -> None:
        routing = self._routing
        asked = [routing.default, *(rule.device for rule in routing.placement.rules)]
        missing = routing.devices.gpu is None and not routing.devices.forced
        if missing and "gpu" in asked and not self._raises_on_fallback:
            record = self._live_record()
            self._note_fallbacks([no_gpu_row()], record.step + 1 if record else 1, count=0)

    def _approve(self, trace: Trace) -> None:
        if self._raises_on_fallback and trace.fallbacks:
            row = self._with_source(next(iter(trace.fallbacks.values())))
            raise FallbackError(
                f"{_describe(row)}\nThat is an error because of fallback='error'; with "
                "fallback='cpu' training would go on."
            )

    def _with_source(self, row: Fallback) -> Fallback:
        return row if row.source else dataclasses.replace(row, source=self._caller)

    def _note_fallbacks(self, rows: Iterable[Fallback], step: int, count: int = 1) -> None:
        rows = [self._with_source(row) for row in rows]
        if record := self._live_record():
            record.fallbacks.add(rows, step, count)
        for row in self._log.add(rows, step, count):
            simulated = " (simulated GPU)" if self._routing.devices.hardware.simulated else ""
            logger.warning("Fallback%s: %s", simulated, _describe(row))
            self._changed.send()

    def _note_inference(self, trace: Trace) -> None:
        """Log what falls back outside training. What training meets too is counted there."""
        rows = [row for cause, row in trace.fallbacks.items() if cause not in self._trace.fallbacks]
        self._note_fallbacks(rows, self._run._record.step if self._run else 0)

    def _note_finding(self, finding: Finding) -> None:
        """Report `finding`, unless this run already has."""
        record = self._live_record()
        repeats = finding.code != "unused-rule" and any(
            (known.code, known.layer) == (finding.code, finding.layer)
            for known in (record.findings if record else ())
        )
        if record and not repeats:
            record.findings.append(finding)
            logger.warning("Finding (%s): %s", finding.code, finding.message)
            record.changed.send()

    def _note_trace(self, trace: Trace, step: int) -> None:
        """Take in what a training step's trace shows, if it is news."""
        if trace is self._trace:
            return
        known, self._trace = self._trace, trace
        # An epoch's smaller last batch changes only shapes, and is not worth a new plan.
        if not self._run_is_outlined or _routes(trace) != _routes(known):
            self._run_is_outlined = True
            self._outline_changed()
        for finding in trace.findings:
            self._note_finding(dataclasses.replace(finding, step=step))
        placement = self._routing.placement
        unused = set(placement.rules) - self._unused_rules
        for layer, op in {(op.layer, op.op) for op in trace.ops} if unused else ():
            unused.difference_update(placement.rules_covering(layer, op))
        for rule in (rule for rule in placement.rules if rule in unused):
            self._unused_rules.add(rule)
            message = (
                f"The rule '{rule}' matches no op of the step, so it has no effect. trainer.plan() "
                "lists the ops, and placing it on 'auto' removes the rule."
            )
            self._note_finding(Finding("unused-rule", rule.layers, step, message))


def _routes(trace: Trace) -> list[tuple[str, ...]]:
    return [(op.layer, op.op, op.device, op.reason) for op in trace.ops]


def _describe(row: Fallback) -> str:
    op = "an op" if row.op == "*" else row.op
    where = layer_name(row.layer) + (f" ({row.source})" if row.source else "")
    headline = {
        "no-gpu": "the GPU was asked for, and there is none.",
        "compile": f"{where} cannot be compiled.",
        "gradient": f"MLX has no gradient for {op} in {where}.",
    }.get(row.kind, f"the {row.from_device.upper()} refused {op} in {where}.")
    return f"{headline}\n  {row.message}\n  {row.remedy}"


def _versions() -> dict[str, str]:
    try:
        own = importlib.metadata.version("mlx-workbench")
    except importlib.metadata.PackageNotFoundError:  # run from a checkout that is not installed
        own = "unknown"
    return {
        "mlx-workbench": own,
        "mlx": mx.__version__,  # type: ignore[attr-defined]
        "python": platform.python_version(),
        "platform": platform.platform(),
        "blas": blas.describe(),
    }


def _follow_log_variable() -> None:
    level = os.environ.get("WORKBENCH_LOG", "").strip().lower()
    if level:
        logger.setLevel(
            one_of("WORKBENCH_LOG", level, ("debug", "info", "warning", "error")).upper()
        )
        if not logger.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("workbench: %(message)s"))
            logger.addHandler(handler)
