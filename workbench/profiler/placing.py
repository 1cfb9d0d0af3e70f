"""`wb.autoplace`: times each layer on each device, proposes a placement, and tests it."""

import functools
import weakref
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
    ALL_CPU,
    ALL_GPU,
    BEFORE,
    PROPOSAL,
    Autoplacement,
    ChosenRule,
    LayerCost,
    Trial,
)
from workbench.records.rows import Rows

_PASSES = 3
_EVERYTHING_ON = {"gpu": ALL_GPU, "cpu": ALL_CPU}

# The rules that earlier calls made. They are compared by identity, as a user's may be equal.
_made: "weakref.WeakKeyDictionary[Trainer, list[Rule]]" = weakref.WeakKeyDictionary()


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
        x: All of it is one batch. With none, the latest batch trained on.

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

    trials = []
    for name in (BEFORE, *candidates.placements, *candidates.failures):
        times = seconds.get(same_as.get(name, name))
        remark = f"The same as {same_as[name]!r}." if name in same_as else ""
        if not remark and times and len(times) < search.ROUNDS:
            remark = "Dropped after one much slower step."
        median, spread = (median_ms(times), spread_ms(times)) if times else (None, None)
        remark = candidates.failures.get(name, remark)
        trials.append(Trial(name, median, spread, name == kept, remark))
    rules: list[Rule] = []
    if kept != BEFORE:
        placement = candidates.placements[kept]
        rules = list(placement.rules[: len(placement.rules) - len(users)])
        _swap_rules(trainer, earlier, rules)
    note = routing.devices.hardware.note
    return Autoplacement(
        hardware=routing.devices.hardware,
        before_ms=median_ms(seconds[BEFORE]),
        after_ms=median_ms(seconds[kept]),
        rules=Rows(ChosenRule, (ChosenRule(rule.layers, rule.device) for rule in rules), note),
        trials=Rows(Trial, trials, note),
        layers=Rows(LayerCost, candidates.layers, note),
        crossing_ms=candidates.crossing_ms,
        reason="" if kept != BEFORE else obstacle or "No other was faster by more than the noise.",
        take_back=functools.partial(_undo, trainer, _made.get(trainer), earlier, kept != BEFORE),
    )


def _split(trainer: Trainer) -> tuple[list[Rule], list[Rule]]:
    """The rules in force that `autoplace` made, and the user's."""
    made = set(map(id, _made.get(trainer, ())))
    rules = log_of(trainer).placed.routing.placement.rules
    return [r for r in rules if id(r) in made], [r for r in rules if id(r) not in made]


def _swap_rules(trainer: Trainer, old: list[Rule], new: list[Rule]) -> None:
    placement, gone = log_of(trainer).placed.routing.placement, set(map(id, old))
    users = [rule for rule in placement.rules if id(rule) not in gone]
    taken = {(rule.layers, rule.op) for rule in users}
    _made[trainer] = new = [rule for rule in new if (rule.layers, rule.op) not in taken]
    log_of(trainer).placed.set_placement(Placement(placement.layers, [*new, *users]))


def _undo(trainer: Trainer, made: list[Rule] | None, earlier: list[Rule], changed: bool) -> None:
    # Once undone, or replaced by a later call's rules, there is nothing left to take back.
    if changed and made is not None and list(map(id, _made[trainer])) == list(map(id, made)):
        _swap_rules(trainer, made, earlier)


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
