"""`wb.autoplace`: measure each layer on each device, propose, and race the whole step."""

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

from workbench.engine.placement.rules import Placement, Rule
from workbench.engine.trainer import Trainer
from workbench.errors import DeviceError
from workbench.profiler import search
from workbench.profiler.proposals import DEVICES, Choices, OnDevice
from workbench.profiler.tables import Times
from workbench.profiler.timing import Quartiles, Step, batch_for, borrowed_step, crossing_ms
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

# The rules that earlier calls made. They are told from the user's equal ones by identity.
_made: "weakref.WeakKeyDictionary[Trainer, list[Rule]]" = weakref.WeakKeyDictionary()


@dataclass
class _Candidates:
    """The placements to race by name, why others are left out, and what was measured for them."""

    placements: dict[str, Placement] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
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
    batch = batch_for(trainer, x, y)
    routing = trainer._routing
    earlier, users = _split(trainer)
    choices = Choices(routing.copy(placement=Placement(routing.placement.layers, users)))
    with borrowed_step(trainer, batch) as step:
        step.warm_up()
        obstacle = _obstacle(trainer, choices, step)
        candidates = _Candidates() if obstacle else _candidates(step, choices)
        steps, same_as = _warmed_up(step, candidates, trainer._raises_on_fallback)
        kept, seconds = search.race({name: each.time for name, each in steps.items()}, BEFORE)

    timings = {name: Quartiles.of(values) for name, values in seconds.items()}
    trials = []
    for name in (BEFORE, *candidates.placements, *candidates.failures):
        timing = timings.get(same_as.get(name, name))
        remark = f"The same as {same_as[name]!r}." if name in same_as else ""
        median, spread = (timing.median, timing.spread) if timing else (None, None)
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
        before_ms=timings[BEFORE].median,
        after_ms=timings[kept].median,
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
    rules = trainer._routing.placement.rules
    return [r for r in rules if id(r) in made], [r for r in rules if id(r) not in made]


def _swap_rules(trainer: Trainer, old: list[Rule], new: list[Rule]) -> None:
    placement, gone = trainer._routing.placement, set(map(id, old))
    users = [rule for rule in placement.rules if id(rule) not in gone]
    taken = {(rule.layers, rule.op) for rule in users}
    _made[trainer] = new = [rule for rule in new if (rule.layers, rule.op) not in taken]
    trainer._set_placement(Placement(placement.layers, [*new, *users]))


def _undo(trainer: Trainer, made: list[Rule] | None, earlier: list[Rule], changed: bool) -> None:
    # Once undone, or replaced by a later call's rules, there is nothing left to take back.
    if changed and made is not None and list(map(id, _made[trainer])) == list(map(id, made)):
        _swap_rules(trainer, made, earlier)


def _obstacle(trainer: Trainer, choices: Choices, step: Step) -> str:
    if trainer._routing.devices.gpu is None:
        return "The CPU is the only device here."
    if not any(choices.may_move(op.layer) for op in step.trace.ops):
        return "Your own rules place every layer. Place some on 'auto' to let them move."
    return ""


def _under(step: Step, placement: Placement, compile: bool | None = None) -> Step:
    """`step` under another placement. The two share what they learn about refusals."""
    routing = step.runner.routing.copy(placement=placement)
    routing.refused = step.runner.routing.refused
    return Step(step.runner.fork(routing, compile), step.task, step.batch)


def _candidates(step: Step, choices: Choices) -> _Candidates:
    candidates, measured = _Candidates(), {}
    for device, name in _EVERYTHING_ON.items():
        trial = _under(step, choices.placement(dict.fromkeys(choices.movable, device)), False)
        try:
            trial.time()  # This learns what the device refuses, and warms it up.
            times = Times([trial.time_each_op() for _ in range(_PASSES)])
        except DeviceError as error:
            candidates.failures[name] = str(error)
            continue
        layer_ms = {row.layer: row.self_ms for row in times.layers(times.ops())}
        measured[device] = OnDevice(trial.trace, layer_ms)

    # A layer that is already on a device that refuses part of it may stay. None is moved there.
    routing = step.runner.routing
    present = {
        name: routing.devices.named(routing.wanted(name)[0]).name for name in choices.movable
    }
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
    step: Step, candidates: _Candidates, no_fallbacks: bool
) -> tuple[dict[str, Step], dict[str, str]]:
    """The steps to race, and for each candidate that repeats another, that one's name."""
    places = list(dict.fromkeys((op.layer, op.op) for op in step.trace.ops))

    def devices(trial: Step) -> tuple[str, ...]:
        routing = trial.runner.routing
        return tuple(routing.devices.named(routing.wanted(*place)[0]).name for place in places)

    steps, same_as, seen = {BEFORE: step}, {}, {devices(step): BEFORE}
    for name, placement in list(candidates.placements.items()):
        trial = _under(step, placement)
        if devices(trial) in seen:
            same_as[name] = seen[devices(trial)]
            continue
        try:
            trial.warm_up()
        except DeviceError as error:
            candidates.failures[name] = str(error)
        if no_fallbacks and set(trial.trace.fallbacks) - set(step.trace.fallbacks):
            candidates.failures[name] = "An op would fall back, which fallback='error' forbids."
        if name in candidates.failures:
            del candidates.placements[name]
        else:
            steps[name], seen[devices(trial)] = trial, name
    return steps, same_as
