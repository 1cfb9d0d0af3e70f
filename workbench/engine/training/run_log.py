"""Writes what happens to a model into its run's record: steps, moves, fallbacks and findings."""

import asyncio
import dataclasses
import math
import platform
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from time import perf_counter
from typing import Any

import mlx.core as mx

from workbench.engine.backend import assumptions, blas
from workbench.engine.backend.installation import version_of
from workbench.engine.backend.source_lines import raising_line
from workbench.engine.backend.trees import arrays_in
from workbench.engine.data.batch import Batch
from workbench.engine.devices.device import logger
from workbench.engine.findings.monitors import Divergence, MemoryGrowth
from workbench.engine.placement.rules import RECOMPUTE, Rule
from workbench.engine.step.sample import Sample
from workbench.engine.tracing.trace import Trace, no_gpu_row
from workbench.engine.training import live_runs
from workbench.engine.training.awake import StayAwake
from workbench.engine.training.placed_model import PlacedModel, describe_fallback
from workbench.engine.training.provenance import provenance
from workbench.engine.training.results import Results
from workbench.engine.training.sampling import Health
from workbench.errors import StopTraining
from workbench.records.events import PlacementChanged, Signal
from workbench.records.logs import Fallback, FallbackLog, Finding, merged
from workbench.records.record import RunRecord
from workbench.records.rows import Rows
from workbench.records.run import Run, record_of
from workbench.records.stamp import Stamp


class RunLog:
    """The runs of one placed model, one at a time.

    Attributes:
        run: The latest run.
        loaded_run: The folder of the run whose checkpoint has been loaded since, if one has.
        changed: Sent when a run begins, and when the plan, the fallbacks or the results change.
        health: The samples of the latest run's layers.
        loading: For the latest steps, the seconds that their data took, and that they waited.
    """

    def __init__(self, placed: PlacedModel) -> None:
        self.placed = placed
        self.run: Run | None = None
        self.loaded_run: Path | None = None
        self.changed = Signal()
        self.loading: deque[tuple[float, float]] = deque(maxlen=100)
        # A fallback is written once: to the live run's log, or else to one of no run.
        self._fallbacks, self._earlier = FallbackLog(), list[Fallback]()
        self._rules = placed.routing.placement.rules
        self._unused_rules: dict[Rule, Finding] = {}
        self.results = Results()
        self._said_outside_runs: set[tuple[str, str]] = set()
        placed.changed.connect(self._on_new_plan)
        self._note_missing_gpu()
        self.note_finding(_broken_assumptions())

    @property
    def live(self) -> RunRecord | None:
        """The record of the run that is under way, if one is."""
        record = self.run and record_of(self.run)
        return record if record and record.live else None

    def fallbacks(self) -> Rows[Fallback]:
        """Every fallback that this model has met, in its runs and between them."""
        rows = merged(self._earlier, self._fallbacks.added())
        return Rows(Fallback, rows, self.placed.routing.devices.hardware.note)

    def fallbacks_since_run(self) -> list[Fallback]:
        """Those that `evaluate` and `predict` have met since the latest run ended."""
        return [] if self.live else self._fallbacks.added()

    def outdated_findings(self) -> list[Finding]:
        """The latest run's findings about rules that have since been removed."""
        rules = self.placed.routing.placement.rules
        return [finding for rule, finding in self._unused_rules.items() if rule not in rules]

    def stamp(self, batch: Batch | None = None) -> Stamp:
        """The stamp for a result that is taken now."""
        shape = next((array.shape for array in arrays_in(batch and batch.parts)), None)
        stamp = Stamp(batch=shape, rules=self.placed.routing.placement.to_json()["rules"])
        if record := self.run and record_of(self.run):
            return dataclasses.replace(stamp, run=record.name, run_id=record.id, step=record.step)
        return stamp

    def add_result(self, result: Any) -> None:
        self.results.add(result)
        self.changed.send()

    def blank_record(self) -> RunRecord:
        """What a dashboard shows before the first run."""
        hardware = self.placed.routing.devices.hardware
        return RunRecord(type(self.placed.model).__name__, hardware, {"versions": _versions()})

    def new_record(self, name: str, settings: dict[str, Any]) -> RunRecord:
        placed, routing = self.placed, self.placed.routing
        parameters, trainable = routing.placement.layers.parameter_counts()[""]
        common = {
            "model": type(placed.model).__name__,
            "parameters": parameters,
            "trainable_parameters": trainable,
            "device": routing.default,
            "fallback": "error" if placed.raises_on_fallback else "cpu",
            "cpu_kernels": routing.cpu_kernels,
            "versions": _versions(),
        }
        return RunRecord(name, routing.devices.hardware, common | provenance() | settings)

    def begin(self, run: Run, is_fresh: bool = True) -> None:
        """The run `is_fresh` if its optimizer has taken no step."""
        self.run, self.loaded_run, record = run, None, record_of(run)
        self._earlier, self._fallbacks = list(self.fallbacks()), record.fallbacks
        self._divergence, self._memory = Divergence(), MemoryGrowth()
        self.health = Health(record, record.settings.get("stats_every"), is_fresh)
        self._clock_start, self._has_trace = perf_counter() - record.seconds, False
        self.loading.clear()
        self._unused_rules.clear()
        self.results.begin(record)
        StayAwake(record)
        placement = self.placed.routing.placement.to_json()
        if not record.placements or record.placements[-1].placement != placement:
            record.placements.append(PlacementChanged(record.step + 1, "start", placement))
        if (finding := _broken_assumptions()) and finding not in record.findings:
            record.findings.append(finding)  # It was logged when the trainer was made.
        self.placed.replan()
        live_runs.add(run)

    def end(self, cause: BaseException | None) -> None:
        """Give the run the status that follows from the exception that ended it, if any did."""
        record, status = self.live, status_after(cause)
        assert record
        self._earlier, self._fallbacks = list(self.fallbacks()), FallbackLog()
        if cause and status == "failed":
            notes = [*getattr(cause, "__notes__", []), *filter(None, [raising_line(cause)])]
            record.error = "\n".join([f"{type(cause).__name__}: {cause}", *notes])
        record.set_status(status)

    def leave_out(self, seconds: float) -> None:
        """Do not count a pause or a measurement as training time."""
        if self.live:
            self._clock_start += seconds

    def add_step(
        self,
        values: dict[str, float],
        samples: int,
        has_data: bool = True,
        compiled: bool = False,
        peak: float = math.nan,
        memory: int | None = None,
        sample: Sample | None = None,
        rate: float | None = None,
        ended: float | None = None,
    ) -> None:
        """Record a whole step, whose trace `note_trace` has been given."""
        record = self.live
        assert record
        step, loss = record.step + 1, values.get("loss", 0.0)
        self.note_fallbacks(self.placed.trace.fallbacks.values(), step)
        record.memory = mx.get_active_memory() if memory is None else memory
        if has_data and samples > (record.settings.get("effective_batch_size") or 0):
            record.settings["effective_batch_size"] = samples
        for finding in self.health.add(sample, loss, rate) if sample else ():
            self.note_finding(finding)
        self.health.see_rate(step, rate)
        if math.isfinite(loss):
            self._see_loss(step, loss, samples if has_data else None)
        self.note_finding(self._memory.see(step, record.memory, compiled))
        record.add_step(values, (ended or perf_counter()) - self._clock_start, samples, peak)

    def _see_loss(self, step: int, loss: float, samples: int | None) -> None:
        if (finding := self._divergence.see(step, loss, samples)) and not self.has("diverging"):
            self.note_finding(self.traced_back(finding))
        elif self._divergence.has_leapt:
            self.health.schedule.begin_again(step)

    def traced_back(self, finding: Finding, failed: Sample | None = None) -> Finding:
        """`finding`, which is about a loss that has blown up, with the layer where that began."""
        return self.health.traced_back(finding, self._divergence.calm_step, failed)

    def has(self, code: str) -> bool:
        """Whether the live run has such a finding, for any layer."""
        return any(finding.code == code for finding in (self.live.findings if self.live else ()))

    def note_trace(self, trace: Trace, step: int) -> None:
        """Take in what a new trace of a training step shows."""
        if self.live and not self._has_trace:  # A resumed run's rules are judged anew below.
            self.live.findings[:] = [row for row in self.live.findings if row.code != "unused-rule"]
        self.placed.set_trace(trace, replan=not self._has_trace)
        self._has_trace = True
        for finding in trace.findings:
            self.note_finding(dataclasses.replace(finding, step=step))
        placement = self.placed.routing.placement
        unused = {rule for rule in placement.rules if rule.op != RECOMPUTE} - {*self._unused_rules}
        for layer, op in {(op.layer, op.op) for op in trace.ops} if unused else ():
            unused.difference_update(placement.rules_covering(layer, op))
        for rule in (rule for rule in placement.rules if rule in unused):
            message = (
                f"The rule '{rule}' matches no op of the step, so it has no effect. trainer.plan() "
                "lists the ops, and placing it on 'auto' removes the rule."
            )
            self._unused_rules[rule] = Finding("unused-rule", rule.layers, step, message)
            self.note_finding(self._unused_rules[rule])

    def note_inference(self, trace: Trace) -> None:
        """Log what falls back outside training. What training meets too is counted there."""
        known = self.placed.trace.fallbacks
        rows = [row for cause, row in trace.fallbacks.items() if cause not in known]
        step = record_of(self.run).step if self.run else 0
        self.note_fallbacks(rows, step)

    def note_row(self, row: Fallback, step: int | None) -> None:
        self.note_fallbacks([row], step or 0)

    def note_fallbacks(self, rows: Iterable[Fallback], step: int, count: int = 1) -> None:
        for row in self._fallbacks.add(map(self.placed.with_source, rows), step, count):
            if all(row.cause != known.cause for known in self._earlier):
                simulated = self.placed.routing.devices.hardware.simulated
                logger.warning(
                    "Fallback%s: %s", " (simulated GPU)" * simulated, describe_fallback(row)
                )
            self.changed.send()

    def note_finding(self, finding: Finding | None, *, quietly: bool = False) -> None:
        """Report `finding`, unless this run already has. `quietly` suits one that is raised."""
        if finding is None:
            return
        if (record := self.live) is None:  # It comes from `evaluate` or `predict`.
            if (finding.code, finding.layer) not in self._said_outside_runs:
                self._said_outside_runs.add((finding.code, finding.layer))
                logger.warning("Finding (%s): %s", finding.code, finding.message)
            return
        known = [(other.code, other.layer) for other in record.findings]
        if finding.code == "unused-rule" or (finding.code, finding.layer) not in known:
            record.findings.append(finding)
            if not quietly:
                logger.warning("Finding (%s): %s", finding.code, finding.message)
            record.changed.send()

    def _on_new_plan(self) -> None:
        record, placement = self.live, self.placed.routing.placement
        before, self._rules = self._rules, placement.rules
        if placement.rules != before:
            summary = placement.changes_since(before)
            logger.debug("placement: %s", summary)
            if record:
                record.placements.append(
                    PlacementChanged(record.step + 1, summary, placement.to_json())
                )
                outdated = self.outdated_findings()
                record.findings[:] = [row for row in record.findings if row not in outdated]
                self._unused_rules = {
                    r: f for r, f in self._unused_rules.items() if f not in outdated
                }
            self._note_missing_gpu()
        self.results.follow_placement()
        if record:
            self.placed.freezing.mark(record)
            record.plan = self.placed.plan()
            record.changed.send()
        self.changed.send()

    def _note_missing_gpu(self) -> None:
        routing = self.placed.routing
        asked = [routing.default, *(rule.device for rule in routing.placement.rules)]
        missing = routing.devices.gpu is None and not routing.devices.forced
        if missing and "gpu" in asked and not self.placed.raises_on_fallback:
            self.note_fallbacks([no_gpu_row()], self.live.step + 1 if self.live else 1, count=0)


def status_after(cause: BaseException | None) -> str:
    if cause is None:
        return "finished"
    if isinstance(cause, StopTraining):
        return "stopped"
    return (
        "interrupted"
        if isinstance(cause, KeyboardInterrupt | SystemExit | asyncio.CancelledError)
        else "failed"
    )


def _broken_assumptions() -> Finding | None:
    if not (messages := assumptions.broken().values()):
        return None
    remedy = f"Upgrade mlx-workbench, or install MLX {assumptions.TESTED_VERSIONS[-1]}."
    return Finding("untested-mlx", "", 0, " ".join([*messages, remedy]))


def _versions() -> dict[str, str]:
    return {
        "mlx-workbench": version_of("mlx-workbench") or "unknown",
        "mlx": assumptions.version(),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "blas": blas.describe(),
    }
