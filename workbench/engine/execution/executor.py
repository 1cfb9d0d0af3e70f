"""Runs one piece of work as a transaction, and tries again after anything that can be cured."""

import functools
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx

from workbench.engine.backend.lookout import lookout
from workbench.engine.backend.mlx_errors import (
    Refusal,
    is_incurable,
    is_left_from_a_trace,
    is_refusal,
    lacks_a_gradient,
    may_pass,
    reads_a_value,
)
from workbench.engine.backend.random_state import key_arrays
from workbench.engine.backend.trees import evaluate
from workbench.engine.devices.device import use_stream
from workbench.engine.devices.failures import failure_outside_a_step, raise_if_incurable, retry_row
from workbench.engine.execution import why_uncompiled
from workbench.engine.execution.ahead import Ahead
from workbench.engine.execution.compiler import PATIENCE, Compiler
from workbench.engine.execution.transaction import State, Transaction
from workbench.engine.execution.work import Graph, Work, interpret
from workbench.engine.placement.routing import Retry, Routing
from workbench.engine.tracing.ceiling import TooLarge
from workbench.engine.tracing.crash_probe import CrashProbe
from workbench.engine.tracing.error_notes import annotate
from workbench.engine.tracing.find_refusal import find_refusal
from workbench.engine.tracing.indices import IndexRangeError
from workbench.engine.tracing.trace import Trace
from workbench.engine.tracing.tracer import Tracer
from workbench.errors import DeviceError, WorkbenchError
from workbench.records.job.pulse import STATISTICS, Suspect

T = TypeVar("T")

# The pause before a step is run again after a failed command buffer, for the GPU to recover.
_RECOVERY_SECONDS = 0.2

_LOST_ARRAY = (
    "The step uses an array that has no value. An earlier compiled step stored it in a place that "
    "the trainer cannot watch, such as a library's object or a very large container. Make that "
    "object anew, and pass compile=False or keep the array as an attribute of a layer. The "
    "weights are those of the last whole step."
)


class Launch(NamedTuple):
    """Work that the device has been given, and the transaction that can still undo it."""

    work: Work
    graph: Graph
    transaction: Transaction


class Executor:
    """Runs work on one model's state. Whenever a method raises, the state is as it was."""

    def __init__(self, routing: Routing, state: State, compiler: Compiler) -> None:
        self.routing, self.state, self.compiler = routing, state, compiler
        self._is_evaluating = False

    def fork(self, routing: Routing | None = None, compile: bool | None = None) -> "Executor":
        """An executor for the same state, to try things in without teaching this one anything."""
        routing = routing or self.routing.copy()
        enabled = self.compiler.enabled if compile is None else compile
        return Executor(routing, self.state, self.compiler.fork(routing, enabled))

    def settle(self) -> None:
        """Compute what the user's code has left lazy in the state.

        Inside a step, a failed command buffer would spoil those arrays beyond a second attempt.
        """
        gpu = self.routing.devices.gpu
        if gpu is None or gpu.simulated:
            return
        self.state.scan()
        try:
            evaluate((self.state.read(), key_arrays()))
            mx.synchronize(gpu.stream)
        except RuntimeError as error:
            if is_left_from_a_trace(error):
                raise WorkbenchError(_LOST_ARRAY) from error
            raise failure_outside_a_step(error) from error

    def launch(self, work: Work, ahead: Ahead | None = None) -> Launch:
        """Build `work` and start the device on it. Leave the state alone until `finish`."""
        if lookout.suspects_next_call(work.step):
            self._probe(work)
            with lookout.noting(Suspect()):
                return self._retrying(work, lambda t: self._launch(work, t, wait=True))
        unused = [ahead]  # It is for the first attempt alone.
        return self._retrying(
            work, lambda t: self._launch(work, t, unused.pop() if unused else None)
        )

    def build_ahead(self, work: Work) -> Ahead | None:
        """While launched work runs, the graph of the work after it, for that one's `launch`."""
        with use_stream(self._base_stream()):  # Under another, MLX would run the Python again.
            return self.compiler.build_ahead(work)

    def finish(self, launch: Launch) -> tuple[Any, Trace]:
        """Wait for launched work, and give its result. If it failed, it is launched again."""

        def attempt(transaction: Transaction) -> tuple[Any, Trace]:
            is_first = transaction is launch.transaction
            graph = (launch if is_first else self._launch(launch.work, transaction)).graph
            self._evaluate(graph, wait=True)
            self.judge(launch.work, graph, before=False)
            return graph.result, graph.trace

        return self._retrying(launch.work, attempt, launch.transaction)

    def run(self, work: Work, meanwhile: Callable[[], object] = lambda: None) -> tuple[Any, Trace]:
        launches = [self.launch(work)]
        meanwhile()
        return self.finish(launches.pop())

    def rehearse(self, work: Work, observe: Callable[[Tracer], T]) -> T:
        """Run and evaluate `work` uncompiled, and undo it.

        `observe` attaches observers to the tracer, and what it returns is returned.
        """
        if lookout.suspects_next_call(work.step):
            self._probe(work)
        return self._retrying(work, lambda _: self._rehearse(work, observe), rehearsing=True)

    def _probe(self, work: Work) -> None:
        """An earlier worker died near here. If this one does too, it leaves word of the op."""
        room = self.routing.devices.named("auto").working_set
        trial = replace(
            work.quietly(), ceiling=min(filter(None, (work.ceiling, room)), default=None)
        )
        self.compute(work.args)  # What the user's code has left lazy is no part of the step.
        with suppress(TooLarge):  # Then it is probed in the parts that it is split into.
            self._retrying(
                trial,
                lambda _: self._rehearse(trial, lambda tracer: tracer.attach(CrashProbe)),
                rehearsing=True,
            )

    def inspect(self, work: Work, see: Callable[[Graph], T], *, will_evaluate: bool = False) -> T:
        """Build `work`, undo it, and give what `see` makes of its graph."""

        def attempt(transaction: Transaction) -> T:
            graph = self._build(work)
            transaction.undo(python_too=True)
            self._is_evaluating = True
            with self.routing.devices.evaluating():
                return see(graph)

        if will_evaluate and lookout.suspects_next_call(work.step):
            self._probe(work)
        return self._retrying(work, attempt)

    def stage(self, work: Work) -> Graph:
        """Build `work` and put its arrays in the state, but leave them to the caller to compute."""
        return self._retrying(work, lambda _: self._build(work))

    def compute(self, arrays: Any) -> None:
        """Evaluate `arrays`, and raise now if the device failed."""
        with self.routing.devices.evaluating():
            evaluate(arrays)
            self._synchronize()

    def drain(self) -> None:
        """Wait out the work after a failure, since its other command buffers may fail too."""
        with suppress(RuntimeError):
            mx.synchronize(self.routing.devices.named("gpu").stream)

    def check_last(self, work: Work) -> None:
        """At the end of a run, make sure that its last steps did not run on a stale graph."""
        with suppress(Exception, Retry), self.state.borrowed(), use_stream(self._base_stream()):
            self.compiler.check_last(work)

    def _retrying(
        self,
        work: Work,
        attempt: Callable[[Transaction], T],
        begun: Transaction | None = None,
        rehearsing: bool = False,
    ) -> T:
        routing, unexplained, ran_python = self.routing, False, False
        interruptions: list[str] = []
        while True:
            if ran_python and (iterators := self.state.captured.iterators):
                work.report(why_uncompiled.repeated_step(iterators[0]))
            compiled = not rehearsing and self.compiler.compiles(work.task)
            self._is_evaluating = False
            with begun or Transaction(self.state) as transaction:
                begun = None
                try:
                    result = attempt(transaction)
                    transaction.keep()
                    return result
                except Retry:
                    continue
                except TooLarge:
                    transaction.undo(python_too=True)
                    raise
                except Exception as error:
                    if is_incurable(error):
                        transaction.undo(python_too=True)
                        self._recover(work, error, interruptions)
                        continue
                    if isinstance(error, IndexRangeError) and work.step:
                        error.add_note(f"Raised at step {work.step}.")
                    if is_left_from_a_trace(error) and not compiled:
                        raise WorkbenchError(_LOST_ARRAY) from error
                    if not self._may_be_cured_by_a_move(error):
                        annotate(error, "", "", work.args, work.step)
                        if not compiled or self._is_evaluating or isinstance(error, WorkbenchError):
                            raise
                        # If the fault is the user's own, the uncompiled pass raises it again.
                        transaction.undo(python_too=True)
                        self._try_uncompiled(work, error)
                        continue
                    failure = error
                finally:
                    ran_python = transaction.python is not None
            if self._find_refusal(work, interruptions):
                continue
            if compiled:
                self.compiler.give_up(
                    work.task, why_uncompiled.for_a_fused_kernel(failure, routing)
                )
            elif unexplained and not routing.leave_gpu(Refusal.of(failure, "gpu")):
                raise DeviceError(
                    f"The step fails as a whole, though each op works alone. MLX says: {failure}\n"
                    "Try device='cpu'. The weights are those of the last whole step."
                ) from failure
            unexplained = not compiled

    def _may_be_cured_by_a_move(self, error: Exception) -> bool:
        if lacks_a_gradient(error):  # The layer may have another branch for the other device.
            return self.routing.devices.gpu is not None
        from_mlx = type(error) in (ValueError, RuntimeError)
        return is_refusal(error) or (self._is_evaluating and from_mlx)

    def _recover(self, work: Work, error: Exception, earlier: list[str]) -> None:
        """Get ready to try again after the device failed as a whole, or raise if that is no use.

        Args:
            earlier: The failures that this work has already met. It is added to.
        """
        devices, buffers = self.routing.devices, self.state.captured.buffers
        self.state.leftovers.distrust([*self.state.read(), *(node.value for node in buffers)])
        self.compiler.look_again()
        self.drain()
        if earlier or not may_pass(error):
            raise_if_incurable(error, devices, work.step)
        earlier.append(str(error))
        work.log_row(retry_row(error), work.step)
        time.sleep(_RECOVERY_SECONDS)

    def _try_uncompiled(self, work: Work, error: Exception) -> None:
        # A penalty towards the first weights can be compiled once the weights have moved on.
        patience = None if reads_a_value(error) else PATIENCE
        self.compiler.give_up(work.task, why_uncompiled.for_an_error(error, self.routing), patience)

    def _find_refusal(self, work: Work, interruptions: list[str]) -> bool:
        """Whether there is now a reason to try `work` again."""
        try:
            return find_refusal(self.routing, functools.partial(self._rehearse, work), work.step)
        except (ValueError, RuntimeError) as error:
            if is_incurable(error):
                self._recover(work, error, interruptions)
                return True
            if is_left_from_a_trace(error):
                raise WorkbenchError(_LOST_ARRAY) from error
            annotate(error, "", "", work.args, work.step)
            raise

    def _build(self, work: Work, ahead: Ahead | None = None) -> Graph:
        with use_stream(self._base_stream()), self.routing.devices.evaluating():
            graph = self.compiler.build(work, ahead)
        graph.trace.require_fit(work.targets)
        work.approve(graph.trace)
        work.admit(work, graph)
        self.state.write(graph.arrays)
        return graph

    def _launch(
        self, work: Work, transaction: Transaction, ahead: Ahead | None = None, wait: bool = False
    ) -> Launch:
        graph = self._build(work, ahead)
        if ahead is None or graph is not ahead.graph:
            self.judge(work, graph, before=True)
            self._measure(work, graph)
            self._evaluate(graph, wait)
        elif ahead.failure:
            self._is_evaluating = True
            raise ahead.failure
        return Launch(work, graph, transaction)

    def _measure(self, work: Work, graph: Graph) -> None:
        """Before the step, while its activations take no memory yet."""
        if work.measure and graph.replay:
            self._is_evaluating = True
            with self.routing.devices.evaluating(), lookout.noting(STATISTICS):
                work.measure(graph.replay)

    def judge(self, work: Work, graph: Graph, *, before: bool) -> None:
        """Check what must hold `before` or after the graph is evaluated.

        It goes in order, since an index may come from an earlier gather.
        """
        for assertion, array in graph.assertions:
            if assertion.before == before:
                self._is_evaluating = True
                with self.routing.devices.evaluating():
                    work.report(assertion.check(array, work.columns))

    def _rehearse(self, work: Work, observe: Callable[[Tracer], T]) -> T:
        observers = observe(tracer := work.tracer(self.routing, thorough=True))
        with (
            self.state.borrowed(),
            use_stream(self._base_stream()),
            self.routing.devices.evaluating(),
        ):
            self._evaluate(interpret(work, self.state, tracer), wait=True)
        return observers

    def _base_stream(self) -> mx.Stream:
        """The stream for what belongs to no layer, such as MLX's copies of the weights."""
        on_cpu = self.state.captured.has_float64 or lookout.has_moved_unhooked_code
        return (self.routing.devices.cpu if on_cpu else self.routing.device_of("")).stream

    def _evaluate(self, graph: Graph, wait: bool) -> None:
        self._is_evaluating = True
        outputs = (graph.result, graph.arrays, key_arrays())
        with self.routing.devices.evaluating():
            if graph.may_have_float64:
                evaluate(outputs, mx.eval if wait else mx.async_eval)
            else:
                (mx.eval if wait else mx.async_eval)(outputs)
            if wait:
                self._synchronize()

    def _synchronize(self) -> None:
        """Metal can report a failed command buffer on a later call, when it is too late to undo."""
        if gpu := self.routing.devices.gpu:
            mx.synchronize(gpu.stream)
