"""The public members that a trainer and a watched session have in common."""

from typing import Any

import mlx.nn as nn

from workbench.display import HasPanel
from workbench.engine.training.run_log import RunLog
from workbench.records.logs import Fallback
from workbench.records.rows import Rows
from workbench.records.run import Run


class Front(HasPanel):
    """Passes the user's calls on to a placed model and its log."""

    def __init__(self, log: RunLog) -> None:
        self._run_log = log

    @property
    def model(self) -> nn.Module:
        return self._run_log.placed.model

    @property
    def run(self) -> Run | None:
        """The latest run, even one that ended in an error."""
        return self._run_log.run

    @property
    def fallbacks(self) -> Rows[Fallback]:
        """What has left its device and why, with one row for each cause."""
        return self._run_log.fallbacks()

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
        placed = self._run_log.placed
        placed.notice_new_layers()
        placed.set_placement(placed.routing.placement.with_rule(layers, device, op))

    @property
    def placement(self) -> dict[str, Any]:
        """The rules, as a value that can be saved to JSON, edited and assigned back."""
        return self._run_log.placed.routing.placement.to_json()

    @placement.setter
    def placement(self, value: Any) -> None:
        placed = self._run_log.placed
        placed.notice_new_layers()
        placed.set_placement(placed.routing.placement.from_json(value))


def log_of(front: Front) -> RunLog:
    """The log and the placed model of a trainer or a session, for the tools and the panels."""
    return front._run_log
