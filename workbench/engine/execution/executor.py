"""Runs one piece of work as a transaction: compiled where it can be, and past any refusal."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from workbench.engine.backend.hooks import Function
from workbench.engine.backend.mlx_errors import is_incurable, is_refusal, reads_a_value
from workbench.engine.backend.random_state import HostRandomState
from workbench.engine.backend.trees import arrays_in, evaluate, map_arrays
from workbench.engine.devices.device import use_stream
from workbench.engine.execution import why_uncompiled
from workbench.engine.execution.captured import Survey
from workbench.engine.execution.transaction import State, Transaction
from workbench.engine.placement.routing import Retry, Routing
from workbench.engine.tracing import error_notes
from workbench.engine.tracing.find_refusal import Probe, find_refusal
from workbench.engine.tracing.trace import Trace
from workbench.engine.tracing.tracer import Tracer
from workbench.errors import DeviceError
from workbench.records.logs import Fallback, Finding

# Compiled graphs that are kept. Each set of input shapes needs its own.
MAX_PROGRAMS = 32
# A task whose Python values change before this many calls in a row stops being compiled.
MAX_CHANGES_IN_A_ROW = 3
_RECENT_CALLS, _TOO_MANY_COMPILATIONS = 16, 14

_RECOMPILING = Finding(
    "recompiling",
    "",
    0,
    "The shape of the batch changes at nearly every step, and each new shape is compiled again. "
    "Pad the batches to a few fixed lengths, or pass compile=False.",
)


@dataclass(frozen=True, eq=False)
class Task:
    """`function(tracer, *args)` gives a tree of arrays. `code` is the user's functions it calls."""

    function: Function
    code: tuple[object, ...] = ()


@dataclass
class _History:
    """What a task's earlier calls say about compiling it."""

    uncompiled: Fallback | None = None
    survey: Survey | None = None
    identity: object = None
    changes_in_a_row: int = 0
    compilations: deque[bool] = field(default_factory=lambda: deque(maxlen=_RECENT_CALLS))


class _Program:
    """A task compiled for one placement, one set of shapes and one state of the Python around it.

    MLX would silently reuse a stale graph for the same function, so each program is a new closure.
    """

    def __init__(self, task: Task, state: State, make_tracer: Callable[[], Tracer]) -> None:
        self.trace = trace = Trace()

        def function(arrays: list[mx.array], args: tuple[Any, ...]) -> Any:
            state.before_python()
            state.write(arrays)
            tracer = make_tracer()
            result = tracer.run(task.function, args, state.survey.functions)
            vars(trace).update(vars(tracer.trace))
            state.scan()
            return result, state.read()

        random_state = [mx.random.state]
        self.call = mx.compile(function, inputs=random_state, outputs=random_state)
        self.has_float64 = True


class Runner:
    """Runs tasks on one model's state.

    Attributes:
        step: The training step under way, for messages.
    """

    def __init__(self, routing: Routing, state: State, compile: bool) -> None:
        self.routing = routing
        self.state = state
        self.compile = compile
        self.step: int | None = None
        self._programs: OrderedDict[Hashable, _Program] = OrderedDict()
        self._compiled_for: tuple[object, ...] = ()
        self._histories: defaultdict[Task, _History] = defaultdict(_History)

    def run(
        self,
        task: Task,
        args: tuple[Any, ...],
        approve: Callable[[Trace], object] | None = None,
        meanwhile: Callable[[], object] | None = None,
    ) -> tuple[Any, Trace]:
        """Run and evaluate `task`. If it raises, the state is as it was.

        Args:
            approve: Sees what was built before it is evaluated, and may raise.
            meanwhile: Work for Python to do while the device computes.
        """
        history = self._histories[task]
        unexplained = False
        while True:
            compiled = self.compile and history.uncompiled is None
            evaluating = False
            with Transaction(self.state) as transaction:
                try:
                    with use_stream(self._base_stream()), self.routing.devices.evaluating():
                        build = self._build_compiled if compiled else self._build_uncompiled
                        result, arrays, trace, has_float64 = build(task, args)
                        if approve:
                            approve(trace)
                        evaluating = True
                        self._evaluate(result, arrays, has_float64, meanwhile)
                    self.state.write(arrays)
                    transaction.keep()
                    return result, trace
                except Retry:
                    continue
                except Exception as error:
                    if is_incurable(error):
                        raise error_notes.device_failure(
                            error, self.routing.devices, self.step
                        ) from error
                    if compiled and reads_a_value(error):
                        history.uncompiled = why_uncompiled.for_reading_a_value(error, self.routing)
                        continue
                    from_mlx = type(error) in (ValueError, RuntimeError)
                    if not (is_refusal(error) or (evaluating and from_mlx)):
                        error_notes.annotate(error, "", "", args, self.step)
                        raise
                    failure = error
            if self._find_refusal(task, args):
                continue
            if compiled:
                history.uncompiled = why_uncompiled.for_a_fused_kernel(failure, self.routing)
            elif unexplained:
                raise DeviceError(
                    f"The step fails as a whole, though each op works alone. MLX says: {failure}\n"
                    "Try device='cpu'. The weights are those of the last whole step."
                ) from failure
            unexplained = not compiled

    def rehearse(self, task: Task, args: tuple[Any, ...], tracer: Tracer) -> Any:
        """Run and evaluate `task` uncompiled under `tracer`, then undo all that it changed."""
        transaction = Transaction(self.state)
        with transaction, use_stream(self._base_stream()), self.routing.devices.evaluating():
            try:
                result = self._interpret(task, args, tracer)
                evaluate((result, self.state.read()))
                return result
            finally:
                transaction.undo(python_too=True)
                transaction.keep()

    def probe(self, task: Task, args: tuple[Any, ...]) -> Trace:
        """What running `task` would show, refusals included. The state is left as it was."""
        while True:
            probe = Probe(self.routing, step=self.step)
            try:
                self.rehearse(task, args, probe)
                return probe.trace
            except (ValueError, RuntimeError) as error:
                if is_incurable(error):
                    raise error_notes.device_failure(
                        error, self.routing.devices, self.step
                    ) from error
                if not is_refusal(error) or not self._find_refusal(task, args):
                    raise

    def fork(self, routing: Routing | None = None, compile: bool | None = None) -> "Runner":
        """A runner for the same state, to try things in without teaching this one anything."""
        runner = Runner(
            routing or self.routing.copy(), self.state, self.compile if compile is None else compile
        )
        for task, history in self._histories.items():
            runner._histories[task].uncompiled = history.uncompiled
        return runner

    def _base_stream(self) -> mx.Stream:
        """The stream for what belongs to no layer, such as MLX's copies of the weights."""
        routing = self.routing
        name = "cpu" if self.state.survey.has_float64 else routing.wanted("")[0]
        return routing.devices.named(name).stream

    def _find_refusal(self, task: Task, args: tuple[Any, ...]) -> bool:
        try:
            return find_refusal(self.routing, lambda t: self.rehearse(task, args, t), self.step)
        except (ValueError, RuntimeError) as error:
            if is_incurable(error):
                raise error_notes.device_failure(error, self.routing.devices, self.step) from error
            raise

    def _interpret(self, task: Task, args: tuple[Any, ...], tracer: Tracer) -> Any:
        self.state.before_python()
        # The user's code can change an array in place, so it gets new handles on the same data.
        self.state.write([array.__copy__() for array in self.state.read()])
        args = map_arrays(mx.array.__copy__, args)
        result = tracer.run(task.function, args, self.state.survey.functions)
        self.state.scan()
        return result

    def _build_uncompiled(self, task: Task, args: tuple[Any, ...]) -> tuple[Any, Any, Trace, bool]:
        tracer = Tracer(self.routing, step=self.step)
        result = self._interpret(task, args, tracer)
        if row := self._histories[task].uncompiled:
            tracer.trace.add(row)
        return result, self.state.read(), tracer.trace, True

    def _build_compiled(self, task: Task, args: tuple[Any, ...]) -> tuple[Any, Any, Trace, bool]:
        state, history = self.state, self._histories[task]
        compiled_for = (self.routing.placement, len(self.routing.refused))
        if compiled_for != self._compiled_for:
            self._programs.clear()
            self._compiled_for = compiled_for
        key = (task, state.identity, *((array.shape, array.dtype) for array in arrays_in(args)))
        program = self._programs.get(key)
        if program is None:
            return self._compile(task, args, key)
        self._programs.move_to_end(key)
        history.compilations.append(False)
        history.survey, history.identity, history.changes_in_a_row = state.survey, state.identity, 0
        result, arrays = program.call(state.read(), args)
        return result, arrays, program.trace, program.has_float64

    def _compile(
        self, task: Task, args: tuple[Any, ...], key: Hashable
    ) -> tuple[Any, Any, Trace, bool]:
        state, history, routing = self.state, self._histories[task], self.routing
        survey, identity, step = state.survey, state.identity, self.step
        changed = history.survey is not None and history.identity != identity
        history.changes_in_a_row = history.changes_in_a_row + 1 if changed else 0
        if history.survey and history.changes_in_a_row >= MAX_CHANGES_IN_A_ROW:
            history.uncompiled = why_uncompiled.for_changing_values(history.survey, survey, routing)
            raise Retry
        history.survey, history.identity = survey, identity

        host_random = HostRandomState(survey.generators)
        program = _Program(task, state, lambda: Tracer(routing, compiled=True, step=step))
        with host_random.noticing_new_generators():
            result, arrays = program.call(state.read(), args)
        if host_random.was_drawn_from():
            history.uncompiled = why_uncompiled.for_random_draws(survey, routing)
        elif why_uncompiled.stores_arrays_outside(survey, state.survey):
            history.uncompiled = why_uncompiled.for_changing_values(survey, state.survey, routing)
        if history.uncompiled:
            raise Retry

        program.has_float64 = any(a.dtype == mx.float64 for a in arrays_in((result, arrays)))
        # A trace that changed the Python around it would not do the same again.
        if state.identity == identity:
            self._programs[key] = program
        if len(self._programs) > MAX_PROGRAMS:
            self._programs.popitem(last=False)
            mx.clear_cache()
        history.compilations.append(not changed)
        if sum(history.compilations) >= _TOO_MANY_COMPILATIONS and len(self._programs) > 8:
            program.trace.findings.append(_RECOMPILING)
        return result, arrays, program.trace, program.has_float64

    def _evaluate(
        self,
        result: Any,
        arrays: list[mx.array],
        has_float64: bool,
        meanwhile: Callable[[], object] | None,
    ) -> None:
        outputs = (result, arrays, mx.random.state[0])  # type: ignore[index]
        if has_float64:
            evaluate(outputs)
        else:
            if meanwhile:
                mx.async_eval(outputs)
                meanwhile()
            mx.eval(outputs)
        # Metal can report a failed command buffer on a later call, when it is too late to undo.
        if gpu := self.routing.devices.gpu:
            mx.synchronize(gpu.stream)
