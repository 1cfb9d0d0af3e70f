"""Finds what a device refused, when the error names no op: by evaluating piece by piece."""

import bisect
import dis
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from workbench.engine.backend.calls import Call, LayerCall
from workbench.engine.backend.hooks import Function
from workbench.engine.backend.mlx_errors import Refusal, is_incurable, is_refusal
from workbench.engine.backend.trees import evaluate_if_allowed
from workbench.engine.devices.device import Device
from workbench.engine.placement.routing import Place, Route, Routing, no_device_error
from workbench.engine.tracing.error_notes import check_factorisation, origin_of
from workbench.engine.tracing.tracer import Observer, Tracer
from workbench.errors import DeviceError, WorkbenchError


class Probe(Observer):
    """Evaluates each op as it is built, so that a refusal at evaluation meets the op at fault.

    The op then moves at once, and `routing.refused` remembers it.

    Attributes:
        visited: Each place in the order it ran, and the name of its device.
    """

    can_retry = False

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self.visited: dict[Place, str] = {}

    def call_layer(self, proceed: Function, call: LayerCall) -> Any:
        # Evaluating at both borders pins a failure of unhooked code on the right layer.
        def evaluated(*args: Any, **kwargs: Any) -> Any:
            result = call.function(*args, **kwargs)
            self._evaluate(result)
            return result

        self._evaluate((call.args, call.kwargs))
        self.visited.setdefault((call.path, "*"), self.tracer.routing.device_of(call.path).name)
        return proceed(replace(call, function=evaluated))

    def build(self, proceed: Function, call: Call, wanted: Device, reason: str) -> Any:
        self._evaluate(call.inputs)
        return proceed(call, wanted, reason)

    def verify(self, proceed: Function, result: Any, device: Device) -> None:
        with device.evaluating():
            evaluate_if_allowed(result)

    def built(self, proceed: Function, call: Call, route: Route, *outcome: Any) -> Any:
        self.visited.setdefault(call.place, route.device.name)
        return proceed(call, route, *outcome)

    def _evaluate(self, tree: Any) -> None:
        with self.tracer.devices.evaluating():
            evaluate_if_allowed(tree)


@dataclass(frozen=True)
class _Suspects:
    """The ops on one device, or with `layers` the unhooked code of the layers on it."""

    device: str
    layers: bool

    def include(self, place: Place, device: str) -> bool:
        return device == self.device and (place[1] == "*") == self.layers


class _Moves(Observer):
    """Moves every suspect off its device, except those that are `kept`."""

    def __init__(self, tracer: Tracer, suspects: _Suspects, kept: list[Place]) -> None:
        super().__init__(tracer)
        self._suspects, self._kept = suspects, set(kept)

    def prefers_elsewhere(self, proceed: Function, place: Place, device: Device) -> bool:
        return self._suspects.include(place, device.name) and place not in self._kept


def find_refusal(routing: Routing, rehearse: Callable[[Callable[[Tracer], None]], object]) -> bool:
    """Add what a failed step's device refused to `routing.refused`.

    Args:
        rehearse: Runs and evaluates the step uncompiled, then undoes it. It is given a function
            that attaches observers to its tracer.

    Returns:
        Whether anything was found. If not, the step works when it is not compiled.
    """
    probes: list[Probe] = []

    def failure_of(moves: Callable[[Tracer], Observer] = Observer) -> Exception | None:
        def observe(tracer: Tracer) -> None:
            probes[1:] = [tracer.attach(Probe)]
            tracer.attach(moves)

        try:
            rehearse(observe)
        except (ValueError, RuntimeError) as error:
            if is_incurable(error) or isinstance(error, WorkbenchError):
                raise
            return error
        return None

    known = len(routing.refused)
    failure = failure_of()
    if failure is None:
        return len(routing.refused) > known
    check_factorisation(failure, probes[0].visited, probes[0].tracer.step, routing.devices)
    origin = origin_of(failure)
    if origin and not is_refusal(failure):
        raise failure

    # Left are the backward pass, `mx.vmap` and unhooked code. Search for a move that cures it.
    for layers in (False, True) if routing.devices.gpu and not origin else (False,):
        for device in ("gpu", "cpu") if routing.devices.gpu else ():
            suspects = _Suspects(device, layers)
            places = [p for p, on in probes[0].visited.items() if suspects.include(p, on)]

            def fails(kept: list[Place], suspects: _Suspects = suspects) -> bool:
                return str(failure_of(lambda tracer: _Moves(tracer, suspects, kept))) == str(
                    failure
                )

            place = first_culprit(places, fails)
            if place and (place, device) not in routing.refused:
                routing.refused[place, device] = Refusal.of(failure, device)
                return True
    if origin:
        _move_layer(routing, failure)
        return True
    if not is_refusal(failure):
        raise failure
    raise DeviceError(
        f"No placement can run this step's backward pass. MLX says: {failure}\n"
        "Use another op or type there. The weights are those of the last whole step."
    ) from failure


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
