"""What the panels' controls do. A command is plain JSON, and its effect shows in the records.

Example:
    >>> carry_out({"action": "place", "layer": "head", "device": "cpu"}, front=trainer)
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from workbench.engine.backend.calls import layer_name
from workbench.engine.parity import check
from workbench.engine.step.phases import flat
from workbench.engine.trainer import Trainer, has_a_batch, planner_of, tasks_of
from workbench.engine.training import live_runs
from workbench.engine.training.front import log_of
from workbench.engine.training.listener import Listener
from workbench.errors import DeviceError, WorkbenchError, suggest
from workbench.profiler import autoplace, profile
from workbench.records.run import Run

_MEASUREMENTS = {"profile": profile, "autoplace": autoplace, "check": check}
_ACTIONS = (
    *("pause", "resume", "stop", "place", "recompute", "freeze", "learning_rate"),
    *(*_MEASUREMENTS, "undo", "apply"),
)
_FIELDS = {
    "place": {"layer", "device"},
    "recompute": {"layer", "enabled"},
    "freeze": {"layer", "frozen"},
    "learning_rate": {"value"},
}


def carry_out(command: Mapping[str, Any], run: Run | None = None, front: Any = None) -> None:
    """Apply `command` to a run, or to a trainer or session.

    A click can arrive after the end of what it was for, and then it does nothing.
    """
    results = front and log_of(front).results
    match command:
        case {"action": "stop", "run": other}:
            if found := live_runs.by_id().get(other):
                found.stop()
        case {"action": "pause" | "resume" | "stop" as action} if run:
            getattr(run, action)()
        case {"action": "place", "layer": layer, "device": device} if front:
            front.place(layer, device, op=command.get("op"))
        case {"action": "recompute", "layer": layer, "enabled": on} if isinstance(front, Trainer):
            front.recompute(layer, enabled=on)
        case {"action": "freeze", "layer": layer, "frozen": on} if isinstance(front, Trainer):
            _freeze(front, layer, on)
        case {"action": "learning_rate", "value": text} if isinstance(front, Trainer):
            _require_one_process(front, "Set trainer.optimizer.learning_rate")
            tasks_of(front).schedules.set_rate(_parse_rate(text))
        case {"action": "profile" | "autoplace" | "check" as action} if front:
            if reason := obstacles(front).get(action):
                raise WorkbenchError(reason)
            _MEASUREMENTS[action](front)
        case {"action": "undo"} if results and results.to_undo:
            results.to_undo.undo()
        case {"action": "apply"} if results and results.check:
            results.check.apply()


def _carry_out_from_afar(command: Mapping[str, Any], run: Run, front: Any) -> None:
    """A sender cannot see what this release and this kind of run offer, so it is told."""
    action = command.get("action")
    if action not in _ACTIONS or "run" in command:
        raise WorkbenchError(f"{action!r} is not a command. {suggest(action, _ACTIONS)}")
    if action not in _ACTIONS[:4] and not isinstance(front, Trainer):
        raise WorkbenchError(f"{action!r} needs a wb.Trainer, and this run has a loop of its own.")
    if missing := _FIELDS.get(str(action), set()) - command.keys():
        raise WorkbenchError(f"The command {action!r} lacks {sorted(missing)}. Add that.")
    carry_out(command, run, front)


def offers(front: Any) -> dict[str, Any]:
    """What a panel can ask of a trainer or a session now, beside placing, as plain JSON."""
    trainer, results = front if isinstance(front, Trainer) else None, log_of(front).results
    return {
        "measures": bool(trainer),
        "recomputes": bool(trainer),
        "freezes": bool(trainer),
        "obstacles": obstacles(trainer) if trainer else {},
        "can_apply": bool(results.check and results.check.can_apply),
        "can_undo": results.to_undo is not None,
        "followed": results.followed,
    }


def obstacles(trainer: Trainer) -> dict[str, str]:
    """For each measurement that cannot be taken now, the reason."""
    reasons = {}
    if not has_a_batch(trainer):
        reasons = dict.fromkeys(
            _MEASUREMENTS, "There is no batch to measure until a run has begun."
        )
    if log_of(trainer).placed.routing.devices.gpu is None:
        reasons["autoplace"] = "Autoplace chooses between two devices, and there is no GPU here."
        reasons["check"] = "Check compares two devices, and there is no GPU here."
    return reasons


def _freeze(trainer: Trainer, layer: str, frozen: bool) -> None:
    """Refuses a change with which the next step would fail."""
    placed, tasks = log_of(trainer).placed, tasks_of(trainer)

    def require_something_to_train() -> None:
        trainable = flat(trainer.model.trainable_parameters())
        if not any(phase.covers(path) for phase in tasks.update.phases for path in trainable):
            raise WorkbenchError(
                f"Freezing {layer_name(layer)} would leave nothing to train. Unfreeze another "
                "layer first."
            )

    def require_room() -> None:
        tasks.state.scan()
        try:
            with tasks.borrowed(lazily=True):
                planner_of(trainer).require_room_for_state(trains=True)
        except DeviceError as error:
            raise WorkbenchError(f"Cannot unfreeze {layer_name(layer)}. {error}") from None

    _require_one_process(trainer, "Call freeze() or unfreeze()")
    placed.notice_new_layers()
    placed.freezing.toggle(layer, frozen, require_something_to_train if frozen else require_room)
    placed.replan()


def _require_one_process(trainer: Trainer, remedy: str) -> None:
    if (live := log_of(trainer).live) and (processes := live.settings.get("processes", 1)) > 1:
        raise WorkbenchError(
            f"This run has {processes} processes, and a toggle reaches only this one. {remedy} "
            "from a callback, which runs in all of them."
        )


def _parse_rate(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < 1e38:
            return float(text)
    raise WorkbenchError(
        f"{text!r} is not a learning rate. Type a number that is 0 or more, such as 0.001 or 1e-3."
    )


Listener.carry_out, Listener.offers = _carry_out_from_afar, offers
