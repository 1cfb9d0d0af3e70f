"""`wb.autoplace`: times each layer on each device, proposes a placement, and tests it."""

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.engine.placement.rules import Placement, Rule
from workbench.engine.trainer import Trainer
from workbench.engine.training.front import log_of
from workbench.errors import DeviceError
from workbench.profiler import search
from workbench.profiler.proposals import DEVICES, Choices, OnDevice
from workbench.profiler.tables import Times
from workbench.profiler.timing import Timer, crossing_ms, median_ms, spread_ms, timer_for
from workbench.records.autoplacement import (
    ADOPTED,
    ALL_CPU,
    ALL_GPU,
    BEFORE,
    EDITED,
    IN_FORCE,
    PROPOSAL,
    REMOVED,
    REPLACED,
    UNDONE,
    Autoplacement,
    ChosenRule,
    LayerCost,
    Trial,
)
from workbench.records.rows import Rows

_PASSES = 3
_EVERYTHING_ON = {"gpu": ALL_GPU, "cpu": ALL_CPU}
_TOO_SMALL_A_GAIN = f"Its gain is within the noise, or under {search.LEAST_GAIN:.0%}."
_LOST_THE_FIRST_RACE = (
    "It was slower when they took turns. The kept one's time is from a later race."
)


@dataclass(eq=False)
class _Change:
    """The rules that one call put in place of an `earlier` call's.

    Rules are compared by identity here, as a user's own may be equal to them.

    Attributes:
        timed: The whole placement whose time was measured.
    """

    rules: list[Rule]
    earlier: list[Rule]
    timed: tuple[Rule, ...] = ()
    is_undone: bool = False


# Each trainer's changes that have not been undone, in order.
_changes: "weakref.WeakKeyDictionary[Trainer, list[_Change]]" = weakref.WeakKeyDictionary()


@dataclass
class _Candidates:
    """The placements to race by name, why others are left out, and what was measured for them.

    Attributes:
        hopeless: The seconds of those that one step has shown to be far too slow.
    """

    placements: dict[str, Placement] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    hopeless: dict[str, float] = field(default_factory=dict)
    layers: list[LayerCost] = field(default_factory=list)
    crossing_ms: float = 0.0


def autoplace(trainer: Trainer, x: Any = None, y: Any = None) -> Autoplacement:
    """Find the fastest placement by measuring, and keep it. Only the placement changes.

    The step is timed as it is, all on the GPU, all on the CPU, and as each layer's own times
    propose. A gain within the noise changes nothing. Your own rules stand, and no layer is moved
    to a device that refuses it.

    Args:
        x: All of it is one batch. With none, the latest full batch trained on.

    Example:
        >>> result = wb.autoplace(trainer, x[:128], y[:128])
        >>> result.before_ms, result.after_ms, result.rules
        >>> result.undo()
    """
    with timer_for(trainer, x, y) as timer:
        routing, (earlier, users) = timer.routing, _split(trainer)
        choices = Choices(routing.copy(placement=Placement(routing.placement.layers, users)))
        timer.warm_up()
        obstacle = _obstacle(choices, timer)
        candidates = _Candidates() if obstacle else _candidates(timer, choices)
        steps, same_as = _warmed_up(timer, candidates, log_of(trainer).placed.raises_on_fallback)
        kept, seconds = search.race({name: each.time for name, each in steps.items()}, BEFORE)
    seconds = {name: [one] for name, one in candidates.hopeless.items()} | seconds

    change, moved = _Change([], earlier), []
    link = weakref.ref(trainer)
    if kept != BEFORE:
        placement = candidates.placements[kept]
        change.rules = list(placement.rules[: len(placement.rules) - len(users)])
        change.timed = placement.rules
        after = replace(routing, placement=placement)
        moved = [
            replace(cost, device=after.device_of(cost.layer).name)
            for cost in candidates.layers
            if after.device_of(cost.layer) is not routing.device_of(cost.layer)
        ]
        _changes.setdefault(trainer, []).append(change)
        _swap_rules(trainer, earlier, change.rules)
    note = routing.devices.hardware.note
    result = Autoplacement(
        hardware=routing.devices.hardware,
        before_ms=median_ms(seconds[BEFORE]),
        after_ms=median_ms(seconds[kept]),
        rules=Rows(ChosenRule, (ChosenRule(r.layers, r.device) for r in change.rules), note),
        trials=Rows(Trial, _trials(candidates, seconds, same_as, kept), note),
        layers=Rows(LayerCost, candidates.layers, note),
        crossing_ms=candidates.crossing_ms,
        reason="" if kept != BEFORE else obstacle or "No other was faster by more than the noise.",
        take_back=functools.partial(_undo, link, change),
        moved=Rows(LayerCost, moved, note),
        stamp=log_of(trainer).stamp(timer.step.batch),
        find_state=functools.partial(_state, link, change),
        find_trainer=link,
    )
    log_of(trainer).add_result(result)
    return result


def _trials(
    candidates: _Candidates, seconds: dict[str, list[float]], same_as: dict[str, str], kept: str
) -> Iterator[Trial]:
    for name in (BEFORE, *candidates.placements, *candidates.failures):
        times = seconds.get(same_as.get(name, name))
        if not times:
            yield Trial(name, None, None, False, candidates.failures.get(name, ""))
            continue
        remark = ""
        if name in same_as:
            remark = f"The same as {same_as[name]!r}."
        elif len(times) < search.ROUNDS:
            remark = "Dropped after one much slower step."
        elif median_ms(times) < median_ms(seconds[kept]):
            remark = _LOST_THE_FIRST_RACE if kept != BEFORE else _TOO_SMALL_A_GAIN
        yield Trial(name, median_ms(times), spread_ms(times), name == kept, remark)


def _split(trainer: Trainer) -> tuple[list[Rule], list[Rule]]:
    """The rules in force that `autoplace` made, and the user's."""
    made = {id(rule) for change in _changes.get(trainer, ()) for rule in change.rules}
    rules = log_of(trainer).placed.routing.placement.rules
    return [r for r in rules if id(r) in made], [r for r in rules if id(r) not in made]


def _swap_rules(trainer: Trainer, old: list[Rule], new: list[Rule]) -> None:
    placed, gone = log_of(trainer).placed, set(map(id, old))
    users = [rule for rule in placed.routing.placement.rules if id(rule) not in gone]
    taken = {(rule.layers, rule.op) for rule in users}
    new = [rule for rule in new if (rule.layers, rule.op) not in taken]
    placed.set_placement(Placement(placed.routing.placement.layers, [*new, *users]))


def _state(link: Callable[[], Any], change: _Change) -> str:
    if change.is_undone:
        return UNDONE
    if (trainer := link()) is None:
        return IN_FORCE
    if change not in _changes.get(trainer, [])[-1:]:
        return REPLACED
    made, users = _split(trainer)
    if change.rules and not made:
        return ADOPTED if set(change.rules) <= set(users) else REMOVED
    return IN_FORCE if {*made, *users} == set(change.timed) else EDITED


def _undo(link: Callable[[], Any], change: _Change) -> None:
    if (trainer := link()) and _state(link, change) in (IN_FORCE, EDITED):
        change.is_undone = True
        _changes[trainer].pop()
        _swap_rules(trainer, change.rules, change.earlier)


def _obstacle(choices: Choices, timer: Timer) -> str:
    if timer.routing.devices.gpu is None:
        return "The CPU is the only device here."
    if not any(choices.may_move(op.layer) for op in timer.trace.ops):
        return "Your own rules place every layer. Place some on 'auto' to let them move."
    return ""


def _under(timer: Timer, placement: Placement, compile: bool | None = None) -> Timer:
    """The step under another placement. The two share what they learn about refusals."""
    return Timer(timer.step.under(replace(timer.routing, placement=placement), compile))


def _timed_by_op(trial: Timer, to_beat: float, is_cold: bool) -> tuple[OnDevice, float]:
    """Each layer's time, and the seconds of all of them. A hopeless step is run only once."""
    if is_cold:
        trial.time()  # A GPU loads each kernel at its first use, which would look hopeless.
    passes = []
    for _ in range(_PASSES):
        passes.append(trial.time_each_op())
        times = Times(passes)
        layer_ms = {row.layer: row.self_ms for row in times.layers(times.ops())}
        if search.is_hopeless(seconds := sum(layer_ms.values()) / 1000, to_beat):
            break
    return OnDevice(passes[-1].tracer.trace, layer_ms), seconds


def _candidates(timer: Timer, choices: Choices) -> _Candidates:
    candidates, measured, to_beat = _Candidates(), {}, timer.time()
    if timer.compiled:  # Ops that are timed one by one gain nothing from fusion.
        to_beat = max(to_beat, timer.time_unfused()[1])
    for device, name in _EVERYTHING_ON.items():
        trial = _under(timer, choices.placement(dict.fromkeys(choices.movable, device)), False)
        try:
            measured[device], seconds = _timed_by_op(trial, to_beat, is_cold=device == "gpu")
        except DeviceError as error:
            candidates.failures[name] = str(error)
            continue
        if search.is_hopeless(seconds, to_beat):
            candidates.hopeless[name] = seconds

    # A layer that is already on a device that refuses part of it may stay. None is moved there.
    routing = timer.routing
    present = {name: routing.device_of(name).name for name in choices.movable}
    fixed = {
        name: present[name]
        for name, device in choices.refused(measured).items()
        if present[name] != device
    }
    for device in measured:
        everything = dict.fromkeys(choices.movable, device)
        candidates.placements[_EVERYTHING_ON[device]] = choices.placement(everything | fixed)
    if len(measured) == len(DEVICES):
        candidates.crossing_ms = crossing_ms(routing.devices)
        model = choices.cost_model(measured, candidates.crossing_ms, fixed)
        proposal = search.cheapest(model)
        candidates.placements[PROPOSAL] = choices.placement(proposal | fixed)
        candidates.layers = [LayerCost(n, *model.layers[n], proposal[n]) for n in proposal]
    return candidates


def _warmed_up(
    timer: Timer, candidates: _Candidates, no_fallbacks: bool
) -> tuple[dict[str, Timer], dict[str, str]]:
    """The steps to race, and for each candidate that repeats another, that one's name."""
    places = list(dict.fromkeys((op.layer, op.op) for op in timer.trace.ops))

    def devices(trial: Timer) -> tuple[str, ...]:
        routing = trial.routing
        return tuple(routing.device_of(*place).name for place in places)

    steps, same_as, seen = {BEFORE: timer}, {}, {devices(timer): BEFORE}
    for name, placement in list(candidates.placements.items()):
        trial = _under(timer, placement)
        if devices(trial) in seen:
            same_as[name] = seen[devices(trial)]
            continue
        if name in candidates.hopeless:
            seen[devices(trial)] = name
            continue
        try:
            trial.warm_up()
        except DeviceError as error:
            candidates.failures[name] = str(error)
        if no_fallbacks and set(trial.trace.fallbacks) - set(timer.trace.fallbacks):
            candidates.failures[name] = "An op would fall back, which fallback='error' forbids."
        if name in candidates.failures:
            del candidates.placements[name]
        else:
            steps[name], seen[devices(trial)] = trial, name
    return steps, same_as
