"""The log rows that say why a step runs uncompiled, and the finding for a stale graph."""

import functools

import mlx.core as mx

from workbench.engine.backend.calls import layer_name
from workbench.engine.backend.installation import compiler_problem
from workbench.engine.backend.mlx_errors import (
    is_unbuilt_cpu_kernel,
    reads_a_value,
    reads_an_uncaptured_array,
)
from workbench.engine.backend.walk import Node
from workbench.engine.execution.captured import Captured, is_slot
from workbench.engine.execution.signature import Op
from workbench.engine.execution.transaction import State
from workbench.engine.placement.routing import Routing
from workbench.engine.tracing.error_notes import origin_of
from workbench.records.logs import Fallback, Finding
from workbench.records.plan import LOSS

_KEEP_IN_ARRAYS = (
    "To compile it, keep values in arrays: use mx.where for an `if`, and no .item() or NumPy."
)
_CHANGES = "changes from step to step"
_KEEP_IN_A_LAYER = (
    "To compile it, keep the value as a frozen mx.array attribute of a layer, or do the counting "
    "and logging in a callback."
)
_MAKE_IT_VISIBLE = "To compile it, keep the value that changes as an attribute of a layer."


def _row(routing: Routing, layer: str, source: str, message: str, remedy: str) -> Fallback:
    device = routing.device_of(layer).name
    remedy = f"The step runs uncompiled, which is slower and gives the same result. {remedy}"
    return Fallback(layer, "compile", "compile", device, device, message, remedy, source)


def for_an_error(error: Exception, routing: Routing) -> Fallback:
    """The row for a step that raised while it was compiled, and then works uncompiled."""
    origin = origin_of(error)
    layer, source = (origin.layer, origin.source) if origin else ("", "")
    if reads_a_value(error):
        return _row(routing, layer, source, str(error), _KEEP_IN_ARRAYS)
    remedy = "To compile it, change the line that this error comes from."
    if reads_an_uncaptured_array(error):
        remedy = (
            "It reads one of the model's arrays from a variable outside the model. To compile it "
            "from the first step, keep a copy there, as in `array * 1`."
        )
    return _row(routing, layer, source, f"{type(error).__name__}: {error}", remedy)


def for_a_caught_read(error: BaseException, source: str, routing: Routing) -> Fallback:
    return _row(routing, "", source, str(error), _KEEP_IN_ARRAYS)


def for_a_fused_kernel(error: Exception, routing: Routing) -> Fallback:
    remedy = "Each op works alone, so the fault is in a fused kernel. Report it to MLX."
    if is_unbuilt_cpu_kernel(error):
        remedy = compiler_problem() or (
            "MLX could not build a fused CPU kernel with g++. Check that g++ works, and that the "
            "folder for temporary files can be written to."
        )
    return _row(routing, "", "", str(error).strip(), remedy)


def for_no_compiler(routing: Routing) -> Fallback:
    return _row(routing, "", "", "MLX does not compile for the CPU here.", compiler_problem())


def for_random_draws(captured: Captured, routing: Routing) -> Fallback:
    words = ("default_rng", "rand", "randn", "random", "normal", "uniform", "integers", "choice")
    message = (
        "The step draws from a generator that is not MLX's; compiled, it would draw only once."
    )
    return _row(
        routing, "", captured.line_of(*words), message, "To compile it, draw with mx.random."
    )


def for_changing_values(before: Captured, after: Captured, routing: Routing) -> Fallback:
    changes = after.changes_since(before)
    # A new array shifts the places of those after it, which are not to blame.
    node = next((node for node in changes if not is_slot(node)), changes[0])
    return for_a_value(node, after, routing)


def for_a_value(node: Node, captured: Captured, routing: Routing) -> Fallback:
    return _about(node, _CHANGES, _KEEP_IN_A_LAYER, captured, routing)


def for_a_shared_array(node: Node, captured: Captured, routing: Routing) -> Fallback:
    remedy = (
        "To compile it, give each place an array of its own, or write `a = a + b` for `a += b`."
    )
    fault = "is an array that is changed in place and held in two places"
    return _about(node, fault, remedy, captured, routing)


def for_a_restless_value(captured: Captured, routing: Routing) -> Fallback:
    remedy = "To compile it, pass what it gives in the batch, or set an array from a callback."
    return _about(captured.restless[0], "can advance at every step", remedy, captured, routing)


def _about(node: Node, fault: str, remedy: str, captured: Captured, routing: Routing) -> Fallback:
    # A partial's arguments are named by their own keys.
    name = str(node.key if isinstance(node.owner, functools.partial) else node.attribute.key)
    paths = (routing.placement.layers.paths_of(above.value) for above in node.ancestors())
    layer = next(filter(None, paths), [LOSS if node.path[0] == "objective" else ""])[0]
    message = f"The Python value {name!r} {fault}; compiled, it would be frozen."
    return _row(routing, layer, captured.line_of(name), message, remedy)


def for_a_difference(op: Op | None, routing: Routing) -> Fallback:
    message = (
        "The step's Python builds another graph from one step to the next, first at "
        f"{place_of(op)}; compiled, it would be frozen."
    )
    layer, source = (op.layer, op.source) if op else ("", "")
    return _row(routing, layer, source, message, _MAKE_IT_VISIBLE)


def stale_graph(op: Op | None, steps: tuple[int, int], trains: bool) -> Finding:
    first, last = steps
    which = f"Step {first}" if first == last else f"Steps {first} to {last}"
    message = (
        f"{which if trains else 'Some batches of an evaluation'} may have run on a stale compiled "
        f"graph: the Python now builds another one, first at {place_of(op)}. Something changed "
        "that the trainer cannot watch, such as a clock or an item of a large container. From here "
        "on the step runs uncompiled. For the plain loop's weights, train again with "
        f"compile=False. {_MAKE_IT_VISIBLE}"
    )
    return Finding("stale-graph", op.layer if op else "", 0, message)


def repeated_step(iterator: Node) -> Finding:
    message = (
        f"The step's Python had to run again for a fallback, which advanced "
        f"{iterator.attribute.key!r} further than a plain loop would. For the plain loop's "
        "weights, train again with the rule that the fallback suggests."
    )
    return Finding("repeated-step", "", 0, message)


def place_of(op: Op | None) -> str:
    if op is None:
        return "an op that no hook sees"
    return f"{op.op} in {layer_name(op.layer)}" + (f" ({op.source})" if op.source else "")


def for_an_array_stored_outside(
    before: Captured, state: State, routing: Routing
) -> Fallback | None:
    """The row for a trace that left an array where a compiled step could not deliver its value."""
    after, large = state.captured, set(map(id, state.large_containers_given_arrays()))
    nodes = [] if after is before else after.changes_since(before)
    nodes = [node for node in nodes if isinstance(node.value, mx.array) and not is_slot(node)]
    if large := large - {id(slot.holder) for slot in after.slots}:
        nodes += [node for node in after.nodes.values() if id(node.value) in large]
    return for_a_value(nodes[0], after, routing) if nodes else None
