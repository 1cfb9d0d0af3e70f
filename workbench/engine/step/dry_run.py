"""A training step to try: what `plan`, `check`, `profile` and `autoplace` work on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import mlx.core as mx

from workbench.engine.backend.trees import evaluate
from workbench.engine.data.batch import Batch
from workbench.engine.devices.failures import raise_if_incurable
from workbench.engine.execution.executor import Executor
from workbench.engine.execution.work import Work
from workbench.engine.placement.routing import Routing
from workbench.engine.step.tasks import Tasks
from workbench.engine.tracing.tracer import Tracer
from workbench.errors import WorkbenchError

T = TypeVar("T")


@dataclass(frozen=True)
class DryRun:
    """One batch's step, on an executor of its own. Get one from `trainer.dry_run`.

    Attributes:
        work: The whole step, as `fit` runs it.
    """

    tasks: Tasks
    executor: Executor
    batch: Batch
    work: Work

    @property
    def routing(self) -> Routing:
        return self.executor.routing

    def under(self, routing: Routing | None = None, compile: bool | None = None) -> "DryRun":
        """The same step under another placement, or compiled differently."""
        return replace(self, executor=self.executor.fork(routing, compile))

    def rehearse(self, observe: Callable[[Tracer], T]) -> T:
        """Run the step uncompiled and undo it. `observe` attaches observers, and returns any."""
        return self.executor.rehearse(self.work, observe)

    def attempt(self, function: Callable[[], Any]) -> Any:
        """What `function` gives, evaluated, or the error if MLX cannot compute that."""
        try:
            with self.routing.devices.evaluating():
                evaluate(result := function())
                # A failed command buffer may say so only now, and would pass for a wrong result.
                mx.synchronize(self.routing.devices.named("gpu").stream)
                return result
        except (ValueError, RuntimeError, WorkbenchError) as error:
            raise_if_incurable(error, self.routing.devices)
            return error

    def has_values(self, array: mx.array) -> bool:
        """Whether `array` can be read. One that was made inside `mx.vmap` cannot."""
        return not isinstance(self.attempt(lambda: array), Exception)
