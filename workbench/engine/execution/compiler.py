"""Builds a task's graph from a compiled program, and checks that program against the user's code.

A *look* traces the task anew in place of one call, and compares what it builds with what was
compiled. The new graph is always the one that runs, so the Python runs at most once for a call.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from contextlib import nullcontext, suppress
from time import perf_counter
from typing import Any

import mlx.core as mx

from workbench.engine.backend import kernel_header
from workbench.engine.backend.assumptions import can_guard_compilation
from workbench.engine.backend.code import Calls
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.installation import compiler_problem
from workbench.engine.backend.random_state import HostRandomState, global_generators
from workbench.engine.execution import why_uncompiled
from workbench.engine.execution.ahead import Ahead
from workbench.engine.execution.captured import Captured
from workbench.engine.execution.guard import MAX_CHANGES_IN_A_ROW, Guard
from workbench.engine.execution.program import Program
from workbench.engine.execution.transaction import State
from workbench.engine.execution.work import Graph, Work, interpret
from workbench.engine.placement.routing import Retry, Routing
from workbench.engine.tracing.compile_mode import compile_is_enabled
from workbench.errors import WorkbenchError
from workbench.records.logs import Fallback, Finding

# Compiled graphs that are kept. Each set of input shapes needs its own.
MAX_PROGRAMS = 32
# The share of the time that looks may take, beside those that are asked for.
LOOKING_SHARE = 0.015
# The looks that follow a difference, and the calm calls before a task is compiled again.
_LOOKS_ON_PROBATION = 3
PATIENCE, _PATIENCE_FOR_UNSEEN = 8, 32

_RECOMPILING = Finding(
    "recompiling",
    "",
    0,
    "The shape of the batch changes at nearly every step, and each new shape is compiled again. "
    "Pad the batches to a few fixed lengths, or pass compile=False.",
)


class Compiler:
    """Keeps the programs of one model's tasks, and knows which tasks cannot be compiled.

    Attributes:
        unseen_change: The op at which a look found a change that no walk could see, if one did.
        programs_made: How many programs were added to those kept, each of which takes memory.
    """

    def __init__(self, routing: Routing, state: State, enabled: bool, looks: bool = True) -> None:
        self.enabled = enabled and can_guard_compilation()
        self.unseen_change, self.programs_made = "", 0
        self._routing, self._state, self._looks = routing, state, looks
        self._programs: OrderedDict[tuple[Any, ...], Program] = OrderedDict()
        self._compiled_for: tuple[object, ...] = ()
        self._guards: defaultdict[Function, Guard] = defaultdict(Guard)
        self._looked_at: set[Function] = set()
        self._next_look = math.inf
        self._mlx_compiles = compile_is_enabled()
        self._lacks_a_compiler = not compile_is_enabled(on_cpu=True) and bool(compiler_problem())

    def fork(self, routing: Routing, enabled: bool) -> "Compiler":
        """A compiler for a dry run. It takes no looks, which would spoil a timing."""
        compiler = Compiler(routing, self._state, enabled, looks=False)
        for task, guard in self._guards.items():
            if guard.uncompiled:
                compiler.give_up(task, guard.uncompiled, math.inf)
        return compiler

    def compiles(self, task: Function) -> bool:
        return self.enabled and self._mlx_compiles and self._guards[task].uncompiled is None

    def give_up(self, task: Function, reason: Fallback, patience: float | None = None) -> None:
        """Stop compiling `task`: for `patience` calm calls, or else until its Python changes."""
        failed_for = self._state.identity if patience is None else None
        self._guards[task].give_up(reason, patience or PATIENCE, failed_for)

    def begin_run(self) -> None:
        """Give every task a new chance to be compiled."""
        self.unseen_change = ""
        self._guards.clear()
        self._programs.clear()
        self.look_again()

    def look_again(self) -> None:
        """Make the next call of each program a look."""
        self._mlx_compiles = compile_is_enabled()
        self._looked_at.clear()
        for (_, trains, *_), program in self._programs.items():
            program.looks_due = max(program.looks_due, 1)
            if not trains:  # An evaluation that is over is not to blame for a change since.
                program.unchecked = None

    def build(self, work: Work, ahead: Ahead | None = None) -> Graph:
        """The graph of `work`. Raises `Retry` if it must be built in the other way."""
        state, guard = self._state, self._guards[work.task]
        if guard.uncompiled and guard.has_settled(state):
            guard.uncompiled = None
            raise Retry
        before, changed = guard.captured, guard.see(state)
        if self.enabled and self._lacks_a_compiler and self._routing.device_of("").name == "cpu":
            work.log_row(why_uncompiled.for_no_compiler(self._routing), work.step)
            return self._interpret(work, guard)
        if not self.compiles(work.task):
            return self._interpret(work, guard)
        key = self._key(work)
        program = self._programs.get(key)
        guard.count(compiled=program is None, changed=changed)
        if program is None:
            self._refuse_to_freeze(work, guard, before)
            if self._routing.device_of("").name == "cpu":
                kernel_header.prepare()
            return self._look(work, key, None)
        graph = ahead.adopt(program, work, state) if ahead and not program.looks_due else None
        if graph is None and self._needs_a_look(program):
            return self._look(work, key, program)
        self._programs.move_to_end(key)
        step = work.step or 0
        program.unchecked = (program.unchecked or (step,))[0], step
        return graph or program(work, state)

    def build_ahead(self, work: Work) -> Ahead | None:
        """The graph of `work` on what the step under way leaves, unless its Python must run."""
        program = self._programs.get(self._key(work)) if self.compiles(work.task) else None
        if program is None or self._needs_a_look(program):
            return None
        with suppress(WorkbenchError):  # Its own step raises that again.
            program.trace.require_fit(work.targets)
            ahead = Ahead(program, work, self._state)
            return ahead if ahead.graph else None
        return None

    def _needs_a_look(self, program: Program) -> bool:
        return self._looks and (program.looks_due > 0 or perf_counter() > self._next_look)

    def check_last(self, work: Work) -> None:
        """Look at `work` without running it, if the steps before it were not checked."""
        key = self._key(work)
        if (program := self._programs.get(key)) and program.unchecked:
            self._look(work, key, program)

    def _key(self, work: Work) -> tuple[Any, ...]:
        compiled_for = (self._routing.placement, len(self._routing.refused))
        if compiled_for != self._compiled_for:
            self._programs.clear()
            self._compiled_for = compiled_for
        ignores = any(targets.has_ignored for targets in work.targets)
        return (
            work.task,
            work.trains,
            work.observers,
            work.recomputed,
            ignores,
            self._state.identity,
            form_of(work.args),
        )

    def _interpret(self, work: Work, guard: Guard) -> Graph:
        thorough = work.task not in self._looked_at
        self._looked_at.add(work.task)
        graph = interpret(work, self._state, work.tracer(self._routing, thorough=thorough))
        if guard.uncompiled:
            graph.trace.add(guard.uncompiled)
        return graph

    def _refuse_to_freeze(self, work: Work, guard: Guard, before: Captured | None) -> None:
        """Raise `Retry`, before any Python runs, where a new program would soon be stale."""
        captured, routing = self._state.captured, self._routing
        if captured.restless:
            self.give_up(work.task, why_uncompiled.for_a_restless_value(captured, routing))
        elif before and guard.keeps_changing:
            reason = why_uncompiled.for_changing_values(before, captured, routing)
            self.give_up(work.task, reason, PATIENCE)
        if guard.uncompiled:
            raise Retry

    def _look(self, work: Work, key: tuple[Any, ...], old: Program | None) -> Graph:
        state, routing, began = self._state, self._routing, perf_counter()
        before, identity = state.captured, state.identity
        host_random = HostRandomState([node.value for node in before.generators])
        program, calls, arrays = Program(work, state, routing), Calls(), state.read()
        program.is_first_trace = old is None
        large = {} if old else before.large_contents()
        # Following the calls slows the trace, so it is done only where they may be new.
        with (
            host_random.noticing_new_generators(),
            nullcontext() if old and not old.differences else calls,
        ):
            graph = program(work, state)
        if calls.caught:
            self._start_again(
                work, identity, why_uncompiled.for_a_caught_read(*calls.caught, routing)
            )
        if reason := why_uncompiled.for_an_array_stored_outside(before, state, routing):
            self._start_again(work, identity, reason)
        if shared := before.shared_slots(arrays, graph.overwritten):
            reason = why_uncompiled.for_a_shared_array(shared[0], before, routing)
            self._start_again(work, identity, reason)

        state.write(graph.arrays)
        self._programs.pop(key, None)
        is_pure = state.identity == identity  # Otherwise the Python would not do the same again.
        state.follow(calls.users_functions(state.captured.reach.functions))
        in_reach = [node.value for node in state.captured.generators]
        if host_random.was_drawn_from([*in_reach, *global_generators() * calls.a_library_may_draw]):
            self.give_up(work.task, why_uncompiled.for_random_draws(state.captured, routing))
        elif is_pure and large and (changed := before.large_contents().items() - large.items()):
            reason = why_uncompiled.for_a_value(before.nodes[changed.pop()[0]], before, routing)
            self.give_up(work.task, reason, math.inf)
        elif old and old.signature != program.signature:
            self._distrust(work, old, program)
        elif old:
            program.trace, program.looks_due = old.trace, max(old.looks_due - 1, 0)
            program.differences = old.differences if program.looks_due else 0
        guard = self._guards[work.task]
        if guard.uncompiled:
            program.trace.add(guard.uncompiled)
        elif is_pure and state.identity == identity:
            self._keep(key, program, guard)
            self.programs_made += old is None
        self._next_look = (now := perf_counter()) + (now - began) / LOOKING_SHARE
        return graph._replace(trace=program.trace, arrays=state.read())

    def _start_again(self, work: Work, identity: object, reason: Fallback) -> None:
        self._guards[work.task].give_up(reason, PATIENCE, identity)
        raise Retry

    def _keep(self, key: tuple[Any, ...], program: Program, guard: Guard) -> None:
        self._programs[key] = program
        if len(self._programs) > MAX_PROGRAMS:
            self._programs.popitem(last=False)
            mx.clear_cache()
        if guard.keeps_recompiling and len(self._programs) > 8:
            program.trace.findings.append(_RECOMPILING)

    def _distrust(self, work: Work, old: Program, new: Program) -> None:
        """The Python has built another graph, though every value in reach is as it was."""
        assert old.signature and new.signature
        op = new.signature.first_difference(old.signature)
        if not old.is_first_trace:  # That one may only have filled a cache.
            self.unseen_change = why_uncompiled.place_of(op)
        new.looks_due, new.differences = _LOOKS_ON_PROBATION, old.differences + 1
        for program in self._programs.values():
            program.looks_due = max(program.looks_due, 1)
        if old.unchecked:
            work.report(why_uncompiled.stale_graph(op, old.unchecked, work.trains))
        if old.unchecked or new.differences >= MAX_CHANGES_IN_A_ROW:
            # A change that has once slipped between two looks could do so again.
            patience = math.inf if old.unchecked else _PATIENCE_FOR_UNSEEN
            self.give_up(work.task, why_uncompiled.for_a_difference(op, self._routing), patience)


def form_of(tree: Any) -> Hashable:
    """All about a task's arguments that a program depends on."""
    if isinstance(tree, mx.array):
        return tree.shape, tree.dtype
    if isinstance(tree, dict):
        return tuple(tree), *map(form_of, tree.values())
    return (type(tree), *map(form_of, tree)) if isinstance(tree, tuple | list) else tree
