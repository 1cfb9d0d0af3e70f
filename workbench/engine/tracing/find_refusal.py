"""Finds what a device refused, when the error names no op: by trying piece by piece."""

import bisect
import dis
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from workbench.engine.backend.calls import Call, LayerCall
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.internals import forget_failed_tasks
from workbench.engine.backend.mlx_errors import (
    Refusal,
    is_failed_factorisation,
    is_incurable,
    is_left_from_a_trace,
    is_refusal,
    lacks_a_gradient,
)
from workbench.engine.backend.random_state import current_key, set_key
from workbench.engine.backend.trees import evaluate_if_allowed
from workbench.engine.devices.device import Device
from workbench.engine.placement.routing import WHOLE_STEP, Place, Route, Routing, no_device_error
from workbench.engine.tracing.error_notes import check_factorisation, origin_of
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.engine.tracing.trial import Trial
from workbench.errors import DeviceError, WorkbenchError

Rehearse = Callable[[Callable[[Tracer], None]], object]


class _Visits(Observer):
    """Notes each place in the order it ran, and the name of its device."""

    def __init__(self, tracer: Tracer, visited: dict[Place, str]) -> None:
        super().__init__(tracer)
        self._visited = visited

    def call_layer(self, proceed: Function, call: LayerCall) -> Any:
        self._visited.setdefault((call.path, "*"), self.tracer.routing.device_of(call.path).name)
        return proceed(call)

    def built(self, proceed: Function, call: Call, route: Route, *outcome: Any) -> Any:
        self._visited.setdefault(call.place, route.device.name)
        return proceed(call, route, *outcome)


class Probe(Observer):
    """Evaluates each op as it is built, so that an error comes out of the op or layer at fault."""

    can_retry = False

    def call_layer(self, proceed: Function, call: LayerCall) -> Any:
        # Evaluating at both borders pins a failure of unhooked code on the right layer.
        def evaluated(*args: Any, **kwargs: Any) -> Any:
            result = call.function(*args, **kwargs)
            self._evaluate(result)
            return result

        self._evaluate((call.args, call.kwargs))
        return proceed(replace(call, function=evaluated))

    def build(self, proceed: Function, call: Call, wanted: Device, reason: str) -> Any:
        self._evaluate(call.inputs)
        if call.op.startswith("random."):
            self._key = current_key()
        return proceed(call, wanted, reason)

    def prepare(self, proceed: Function, call: Call, route: Route) -> Any:
        if call.op.startswith("random."):
            set_key(self._key)  # A refused draw leaves its split of the key on the device.
        return proceed(call, route)

    def verify(self, proceed: Function, result: Any, device: Device) -> None:
        with device.evaluating():
            evaluate_if_allowed(result)

    def _evaluate(self, tree: Any) -> None:
        with self.tracer.devices.evaluating():
            evaluate_if_allowed(tree)


class _Moves(Observer):
    """Moves every op and layer off one device, except those that are `kept`."""

    def __init__(self, tracer: Tracer, device: str, kept: list[Place]) -> None:
        super().__init__(tracer)
        self._device, self._kept = device, set(kept)

    def prefers_elsewhere(self, proceed: Function, place: Place, device: Device) -> bool:
        return device.name == self._device and place not in self._kept


def find_refusal(routing: Routing, rehearse: Rehearse, step: int | None) -> bool:
    """Add what a failed step's device refused to `routing.refused`.

    Args:
        rehearse: Runs and evaluates the step uncompiled, then undoes it. It is given a function
            that attaches observers to its tracer.

    Returns:
        Whether anything was found. If not, the step works when it is not compiled.
    """
    known, search = len(routing.refused), _Search(routing, rehearse)
    failure = search.failure(functools.partial(_Visits, visited=search.visited))
    if failure and is_failed_factorisation(failure):
        forget_failed_tasks(routing.devices.streams)
    elif failure and search.move_culprit(failure):
        return True
    # What no single move cures is met again slowly, which tells where it comes from.
    if not (failure and (failure := search.failure(Probe))):
        return len(routing.refused) > known
    check_factorisation(failure, search.visited, step, routing.devices)
    if origin_of(failure) and is_refusal(failure):
        _move_layer(routing, failure)
        return True
    if search.leave_gpu(failure):
        return True
    if not is_refusal(failure):
        raise failure
    raise DeviceError(
        f"No placement can run this step's backward pass. MLX says: {failure}\n"
        "Use another op or type there. The weights are those of the last whole step."
    ) from failure


class _Search:
    """Rehearses one step again and again. Each op has a trial of its own on each device."""

    def __init__(self, routing: Routing, rehearse: Rehearse) -> None:
        self._routing, self._rehearse = routing, rehearse
        self._trial = functools.partial(Trial, tried=set())
        self.visited: dict[Place, str] = {}

    def failure(self, observer: Callable[[Tracer], Observer] = Observer) -> Exception | None:
        def observe(tracer: Tracer) -> None:
            tracer.attach(self._trial)
            tracer.attach(observer)

        try:
            self._rehearse(observe)
        except (ValueError, RuntimeError) as error:
            if (
                is_incurable(error)
                or is_left_from_a_trace(error)
                or isinstance(error, WorkbenchError)
            ):
                raise
            return error
        return None

    def move_culprit(self, failure: Exception) -> bool:
        """Look in the backward pass and in unhooked code for one move that cures `failure`."""
        is_known = is_refusal(failure) or lacks_a_gradient(failure)
        for device in ("gpu", "cpu") if self._routing.devices.gpu else ():

            def fails(kept: list[Place], device: str = device) -> bool:
                error = self.failure(lambda tracer: _Moves(tracer, device, kept))
                # After a known refusal, another error is progress. It gets its own search.
                return error is not None and (str(error) == str(failure) or not is_known)

            places = [place for place, name in self.visited.items() if name == device]
            # A layer's device may decide which ops it has, so the layers are cleared first.
            place = first_culprit(sorted(places, key=lambda place: place[1] != "*"), fails)
            if place and (place, device) not in self._routing.refused:
                origin = origin_of(failure)
                source = origin.source if origin and origin.layer == place[0] else ""
                self._routing.refused[place, device] = Refusal.of(failure, device, source)
                return True
        return False

    def leave_gpu(self, failure: Exception) -> bool:
        """Put the whole step on the CPU, if that cures it."""
        is_cured = False
        if self._routing.leave_gpu(Refusal.of(failure, "gpu")):
            try:
                is_cured = self.failure() is None
            finally:
                if not is_cured:
                    del self._routing.refused[WHOLE_STEP]
        return is_cured


def first_culprit(places: list[Place], fails: Callable[[list[Place]], bool]) -> Place | None:
    """The first place that cannot stay on its device, by halving. `fails` takes those that stay."""
    if not places or fails([]):
        return None
    counts = range(1, len(places))
    return places[bisect.bisect_left(counts, True, key=lambda count: fails(places[:count]))]


def _move_layer(routing: Routing, failure: Exception) -> None:
    """Move the code that no hook sees, such as a custom kernel, in the layer that failed."""
    origin = origin_of(failure)
    assert origin is not None
    place = (origin.layer, "*")
    refusal = Refusal.of(failure, origin.device, origin.source)
    earlier = [known for (where, _), known in routing.refused.items() if where == place]
    if routing.devices.gpu and not earlier:
        routing.refused[place, origin.device] = refusal
        return
    for known in earlier:
        del routing.refused[place, known.device]
    if _raised_by_python(failure):
        raise failure
    raise no_device_error(origin.layer, "an op", origin.source, [*earlier, refusal]) from failure


def _raised_by_python(error: Exception) -> bool:
    """Whether a `raise` statement made `error`, so that it only sounds like one of MLX's."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None:
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
