"""The next step's graph, built while the device works on this one and started when that ends."""

from operator import is_

import mlx.core as mx

from workbench.engine.backend.random_state import key_arrays, put_key
from workbench.engine.execution.program import Program
from workbench.engine.execution.transaction import State
from workbench.engine.execution.work import Graph, Work


class Ahead:
    """A replay that changes nothing until it is adopted, so a run can end without it at any time.

    None of the user's code may run in between, since that could change an array in place.

    Attributes:
        graph: `None` if its indices must be checked before it runs.
        failure: What starting it raised. That belongs to its own step.
    """

    def __init__(self, program: Program, work: Work, state: State) -> None:
        self.failure: Exception | None = None
        self._program, self._args, before = program, work.args, key_arrays()
        try:
            self.graph, self._key = program.replay_unless_checked(work, state), key_arrays()
        finally:
            put_key(before)
        self._sources = [*state.read(), *key_arrays()]

    def start(self) -> None:
        assert self.graph
        try:
            mx.async_eval(self.graph.result, self.graph.arrays, self._key)
        except Exception as error:
            self.failure = error

    def adopt(self, program: Program, work: Work, state: State) -> Graph | None:
        """The graph, if it is the one that `program` would build now."""
        is_same_call = program is self._program and work.args is self._args
        if not (is_same_call and all(map(is_, (*state.read(), *key_arrays()), self._sources))):
            return None
        put_key(self._key)
        return self.graph
