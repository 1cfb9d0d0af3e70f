"""The log rows that say why a step runs uncompiled."""

from typing import Any

from workbench.engine.backend.source_lines import is_library, shown_name
from workbench.engine.execution.captured import ARRAY_OUTSIDE, Captured
from workbench.engine.placement.routing import Routing
from workbench.engine.tracing.error_notes import origin_of
from workbench.records.logs import Fallback


def _row(routing: Routing, layer: str, source: str, message: str, remedy: str) -> Fallback:
    device = routing.device_of(layer).name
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


def for_random_draws(captured: Captured, routing: Routing) -> Fallback:
    words = ("default_rng", "rand", "randn", "random", "normal", "uniform", "integers", "choice")
    source = next(filter(None, (_users_line(captured, word) for word in words)), "")
    message = (
        "The step draws from NumPy's or Python's generator; compiled, it would draw only once."
    )
    return _row(routing, "", source, message, "To compile it, draw with mx.random.")


def for_changing_values(before: Captured, after: Captured, routing: Routing) -> Fallback:
    node = next(((before.nodes | after.nodes)[path] for path in _changes(before, after)), None)
    name = node.attribute.key if node else ""
    paths = (
        routing.placement.layers.paths_of(above.value)
        for above in (node.ancestors() if node else ())
    )
    layer = next(filter(None, paths), [""])[0]
    message = f"The Python value {name!r} changes from step to step; compiled, it would be frozen."
    remedy = "To compile it, keep the value as a frozen mx.array attribute of a layer."
    return _row(routing, layer, _users_line(after, name), message, remedy)


def stores_arrays_outside(before: Captured, after: Captured) -> bool:
    """Whether a trace left an array where a compiled step could not deliver its value."""
    facts = (after.facts.get(where) for where in _changes(before, after))
    return any(isinstance(fact, tuple) and fact[0] == ARRAY_OUTSIDE for fact in facts)


def _changes(before: Captured, after: Captured) -> list[tuple[Any, ...]]:
    old, new = before.facts, after.facts
    return [where for where in new | old if old.get(where) != new.get(where)]


def _users_line(captured: Captured, name: str) -> str:
    file, _, line = captured.names.read.get(name, "").rpartition(":")
    return f"{shown_name(file)}:{line}" if file and not is_library(file) else ""
