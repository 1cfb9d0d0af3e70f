"""The log rows that say why a step runs uncompiled."""

from workbench.engine.backend.source_lines import is_library, shown_name
from workbench.engine.execution.captured import ARRAY_OUTSIDE, Survey, Where
from workbench.engine.placement.routing import Routing
from workbench.engine.tracing.error_notes import origin_of
from workbench.records.logs import Fallback

MODEL = "model"  # the name of the survey's root, which begins each layer's path there


def _row(routing: Routing, layer: str, source: str, message: str, remedy: str) -> Fallback:
    device = routing.devices.named(routing.wanted(layer)[0]).name
    remedy = f"The step runs uncompiled, which is slower and gives the same result. {remedy}"
    return Fallback(layer, "compile", "compile", device, device, message, remedy, source)


def for_reading_a_value(error: Exception, routing: Routing) -> Fallback:
    origin = origin_of(error)
    layer, source = (origin.layer, origin.source) if origin else ("", "")
    remedy = (
        "To compile it, keep values in arrays: use mx.where for an `if`, and no .item() or NumPy."
    )
    return _row(routing, layer, source, str(error), remedy)


def for_a_fused_kernel(error: Exception, routing: Routing) -> Fallback:
    remedy = "Each op works alone, so the fault is in a fused kernel. Report it to MLX."
    return _row(routing, "", "", str(error).strip(), remedy)


def for_random_draws(survey: Survey, routing: Routing) -> Fallback:
    words = ("default_rng", "rand", "randn", "random", "normal", "uniform", "integers", "choice")
    source = next(filter(None, (_users_line(survey, word) for word in words)), "")
    message = (
        "The step draws from NumPy's or Python's generator; compiled, it would draw only once."
    )
    return _row(routing, "", source, message, "To compile it, draw with mx.random.")


def for_changing_values(before: Survey, after: Survey, routing: Routing) -> Fallback:
    changes = _changes(before, after)
    owner, name = changes[0][:2] if changes else (MODEL, "")
    layer = str(owner).removeprefix(MODEL).removeprefix(".")
    if layer not in routing.placement.layers.parents:
        layer = ""
    message = f"The Python value {name!r} changes from step to step; compiled, it would be frozen."
    remedy = "To compile it, keep the value as a frozen mx.array attribute of a layer."
    return _row(routing, layer, _users_line(after, name), message, remedy)


def stores_arrays_outside(before: Survey, after: Survey) -> bool:
    """Whether a trace left an array where a compiled step could not deliver its value."""
    facts = (after.facts.get(where) for where in _changes(before, after))
    return any(isinstance(fact, tuple) and fact[0] == ARRAY_OUTSIDE for fact in facts)


def _changes(before: Survey, after: Survey) -> list[Where]:
    old, new = before.facts, after.facts
    return [where for where in new | old if old.get(where) != new.get(where)]


def _users_line(survey: Survey, name: str) -> str:
    file, _, line = survey.names.read.get(name, "").rpartition(":")
    return f"{shown_name(file)}:{line}" if file and not is_library(file) else ""
