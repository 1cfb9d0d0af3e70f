"""The steps of a run at which the user's Python is traced again. See `execution.compiler`."""

import math

from workbench.engine.data.iterable_feed import IterableFeed
from workbench.engine.execution.compiler import Compiler
from workbench.engine.training.job import Job
from workbench.engine.training.resume import Cursor

_FIRST_LOOKS, _FIRST_ROWS = 4, 3


class Looks:
    def __init__(self, job: Job, cursor: Cursor, compiler: Compiler) -> None:
        self._job, self._cursor, self._compiler = job, cursor, compiler
        self._first_step, self._first_row = cursor.step, cursor.rows_done

    def is_due(self, number: int, batches_done: int) -> bool:
        """Whether a step must run its Python, whatever that costs."""
        job, cursor = self._job, self._cursor
        if number <= self._first_step + _FIRST_LOOKS or (job.total_steps or math.inf) - number < 2:
            return True
        every = job.validate_every
        if job.closes_a_row(number - 1) or not batches_done:
            return self.may_have_changed()
        # If the last steps of an epoch are known to be right, a change after it did no harm. The
        # very last may have a shape of its own, so it takes two.
        ends_epoch = (job.train.length or math.inf) - batches_done <= 2 * job.accumulate
        ends_row = -number % every < 2 if every else ends_epoch
        suspects = cursor.rows_done < self._first_row + _FIRST_ROWS or self._compiler.unseen_change
        return ends_row and bool(suspects) and job.has_users_callbacks

    def may_have_changed(self) -> bool:
        """Between epochs with no code of the user's, only a thread or a clock changes anything."""
        is_early = self._cursor.rows_done <= self._first_row + _FIRST_ROWS
        return (
            is_early or self._job.has_users_callbacks or isinstance(self._job.train, IterableFeed)
        )
