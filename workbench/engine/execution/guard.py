"""Decides, for one task, when to stop compiling it and when to try again."""

from collections import deque
from typing import Any

from workbench.engine.execution.captured import Captured
from workbench.engine.execution.transaction import State
from workbench.records.logs import Fallback

# A task whose Python changes at this many calls in a row stops being compiled.
MAX_CHANGES_IN_A_ROW = 3
_RECENT_CALLS, _TOO_MANY_COMPILATIONS = 16, 14


class Guard:
    """What a task's earlier calls say about compiling it.

    Attributes:
        uncompiled: Why it is not compiled at present, if it is not.
        captured: The Python values as they were before its latest call.
    """

    def __init__(self) -> None:
        self.uncompiled: Fallback | None = None
        self.captured: Captured | None = None
        self._identity: object = None
        self._changes_in_a_row = self._calm_calls = 0
        self._patience, self._failed_for = 0.0, None
        self._compilations: deque[bool] = deque(maxlen=_RECENT_CALLS)

    def give_up(self, reason: Fallback, patience: float, failed_for: Any = None) -> None:
        """Run uncompiled until the Python values have been the same for `patience` calls.

        Args:
            failed_for: An identity of those values under which a new attempt would only fail again.
        """
        self.uncompiled, self._failed_for, self._calm_calls = reason, failed_for, 0
        self._patience = max(patience, 2 * self._patience)

    def see(self, state: State) -> bool:
        """Note the Python values before a call. Returns whether they have changed."""
        changed = (
            self.captured is not None
            and state.identity is not self._identity
            and state.identity != self._identity
        )
        self.captured, self._identity = state.captured, state.identity
        self._calm_calls = 0 if changed else self._calm_calls + 1
        return changed

    def has_settled(self, state: State) -> bool:
        is_calm = self._calm_calls >= self._patience and state.identity == self._identity
        return is_calm and state.identity != self._failed_for

    def count(self, *, compiled: bool, changed: bool) -> None:
        self._changes_in_a_row = self._changes_in_a_row + 1 if compiled and changed else 0
        self._compilations.append(compiled and not changed)

    @property
    def keeps_changing(self) -> bool:
        return self._changes_in_a_row >= MAX_CHANGES_IN_A_ROW

    @property
    def keeps_recompiling(self) -> bool:
        """Whether nearly every call has had a new shape."""
        return sum(self._compilations) >= _TOO_MANY_COMPILATIONS
