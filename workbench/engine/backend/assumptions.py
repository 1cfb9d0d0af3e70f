"""What the engine assumes about MLX's insides, each with a quick test and what is off without it.

On a version of MLX or of Python that the project was not tested with, they run once.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from workbench.engine.backend import graph, internals, mlx_errors, op_names
from workbench.engine.backend.drawing import draw
from workbench.engine.backend.observer import observed_by

TESTED_VERSIONS = ("0.32.5",)
_NEWEST_TESTED_PYTHON = (3, 15)


class Assumption(NamedTuple):
    """`test` returns true if it holds. Without one that `guards_compilation`, nothing compiles."""

    claim: str
    test: Callable[[], object]
    without: str
    guards_compilation: bool = True

    def problem(self) -> str:
        """Run the test. If it fails, say what is off."""
        try:
            with observed_by(None), mx.stream(mx.cpu):
                if self.test():
                    return ""
        except Exception:  # Whatever has changed in MLX, the engine goes on without it.
            pass
        uncompiled = " Steps run uncompiled." * self.guards_compilation
        return f"In MLX {version()} it is not true that {self.claim}. {self.without}{uncompiled}"


def _finds_ops() -> bool:
    some = "add addmm conv2d take sum linalg.inv fft.fft random.bernoulli fast.layer_norm"
    return set(some.split()) <= op_names.SPELLINGS.keys() and "eval" not in op_names.SPELLINGS


def _classes_take_hooks() -> bool:
    seen = []
    calls = [
        (mx.array, "__matmul__", lambda: mx.ones(1) @ mx.ones(1)),
        (mx.custom_function, "__call__", lambda: mx.custom_function(abs)(mx.ones(1))),
    ]
    for kind, name, call in calls:
        internals.make_mutable(kind)
        original = vars(kind)[name]
        setattr(kind, name, lambda *args: seen.append(args))
        try:
            call()
        finally:
            setattr(kind, name, original)
    internals.assign(array := mx.zeros(2), mx.ones(2))  # The hooks of `+=` and its kin need this.
    return len(seen) == len(calls) and array.tolist() == [1, 1]


def _seed_restores_the_key() -> bool:
    state: Any = mx.random.state
    ((high, low),) = [key.tolist() for key in state]
    draws = []
    for _ in range(2):
        draws.append(mx.random.uniform(shape=(4,)).tolist())
        mx.random.seed(high << 32 | low)
    return draws[0] == draws[1] and state[0] is state[0]


def _drawing_is_readable() -> bool:
    source = mx.array(1.0)
    end = mx.add(mx.exp(source), source)
    graph, names = draw([end], [source])
    by_primitive = {array.primitive: array for array in graph}
    inputs = (by_primitive["Exp"].name, names[id(source)])
    return by_primitive["Add"] == (names[id(end)], "Add", inputs, 0)


@graph.cautiously()
def _graph_is_readable() -> bool:
    source, seen = mx.zeros((3, 4), mx.float16), list[bool]()
    mx.eval(source)
    left, right = mx.split(source, 2, axis=1)
    nodes = graph.read_graph([end := mx.add(left, right)])
    node = nodes[graph.address_of(end)]
    halves = [(half.primitive, half.shape, half.outputs.index(half)) for half in node.inputs]

    def function(*primals: mx.array) -> mx.array:
        seen.extend(graph.is_differentiated(array + 1) for array in (*primals, source, end))
        return primals[0].sum()

    mx.grad(function, argnums=(0, 1))(source, end)
    return (
        (node.primitive, node.nbytes, len(nodes)) == ("Add", 12, 4)
        and halves == [("Split", (3, 2), 0), ("Split", (3, 2), 1)]
        and seen == [True, True, False, False]
    )


def _error_of(function: Callable[..., Any], *args: Any) -> Exception | None:
    try:
        mx.eval(function(*args))
    except Exception as error:
        return error
    return None


def _knows_errors() -> bool:
    """An op that MLX has learnt since raises nothing, and then there is nothing to recognise."""
    half, one = mx.ones((1, 1, 1), mx.float16), mx.array([1.0])
    cases: list[tuple[Any, ...]] = [
        (mlx_errors.reads_a_value, mx.vmap(lambda array: array * array.item()), one),
        (mlx_errors.is_refusal, mx.linalg.inv, half),
        (mlx_errors.is_refusal, mx.gather_mm, half, half),
        (mlx_errors.lacks_a_gradient, mx.grad(lambda a: mx.linalg.inv(a[None]).sum()), one),
    ]
    if mx.device_count(mx.gpu):
        cases.append((mlx_errors.is_refusal, lambda: mx.ones(1, mx.float64, stream=mx.gpu)))
    errors = [(recognises, _error_of(*call)) for recognises, *call in cases]
    return all(error is None or recognises(error) for recognises, error in errors)


def _tripwire_fails() -> bool:
    error = _error_of(internals.failing_array)
    return error is not None and mlx_errors.is_half_mask_product(error)


def _layers_keep_freezing_and_mode() -> bool:
    model = nn.Sequential(child := nn.Identity())
    model.weight = mx.zeros(1)
    internals.frozen_keys(model).add("weight")
    internals.set_training(model, False)
    return "weight" not in model.trainable_parameters() and child.training and not model.training


def _optimizers_keep_schedules() -> bool:
    optimizer = optim.SGD(optim.step_decay(1.0, 0.5, 1))
    return "learning_rate" in internals.schedules_of(optimizer)


RANDOM_STATE = Assumption(
    "the random state is one handle on a key, which a seed restores",
    _seed_restores_the_key,
    "Random draws are not put back after a fallback or a dry run, and do not resume exactly.",
)
CLASS_HOOKS = Assumption(
    "the methods of arrays can be replaced",
    _classes_take_hooks,
    "Operators and methods follow their layer's device, with no op rules, fallback or checks.",
)
TRIPWIRE = Assumption(
    "the CPU refuses block_masked_mm in float16 at evaluation",
    _tripwire_fails,
    "SimulatedGPU refuses at build time what it would refuse at evaluation.",
    guards_compilation=False,
)
GRAPH = Assumption(
    "an array's record has the fields that array.h declares",
    _graph_is_readable,
    "Memory is not estimated, and no step is split or recomputed.",
    guards_compilation=False,
)
ALL = (
    Assumption(
        "each op's docstring names its stream",
        _finds_ops,
        "Ops that are not found follow their layer's device, with no op rules, fallback or checks.",
    ),
    CLASS_HOOKS,
    RANDOM_STATE,
    Assumption(
        "export_to_dot lists each primitive between its inputs and outputs",
        _drawing_is_readable,
        "A compiled step cannot be checked against your code.",
    ),
    Assumption(
        "errors have the wording that the workbench knows",
        _knows_errors,
        "A refusal may end the run with MLX's error, instead of falling back.",
    ),
    TRIPWIRE,
    GRAPH,
    Assumption(
        "a layer keeps its frozen names and its mode in private attributes",
        _layers_keep_freezing_and_mode,
        "Checkpoints may not restore which weights are frozen, so freeze them again.",
    ),
    Assumption(
        "an optimizer keeps its schedules in a private dict",
        _optimizers_keep_schedules,
        "Setting the learning rate does not end a schedule, which then overwrites it.",
        guards_compilation=False,
    ),
)


def version() -> str:
    return mx.__version__  # type: ignore[attr-defined]


@functools.cache
def broken() -> dict[Assumption, str]:
    """The assumptions that this MLX breaks, and a message for each."""
    is_tested = version() in TESTED_VERSIONS and sys.version_info[:2] <= _NEWEST_TESTED_PYTHON
    untested = () if is_tested else ALL
    return {assumption: text for assumption in untested if (text := assumption.problem())}


def holds(assumption: Assumption) -> bool:
    return not broken() or assumption not in broken()


def can_guard_compilation() -> bool:
    return not any(assumption.guards_compilation for assumption in broken())
