"""The search, on cost models and fake clocks."""

import itertools
import random

import mlx.nn as nn
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.profiler.models import trainer_of
from workbench.engine.training.front import log_of
from workbench.profiler.proposals import Choices
from workbench.profiler.search import ON_CPU, ON_GPU, CostModel, cheapest, race

quick = settings(derandomize=True, deadline=None, max_examples=150)
costs = st.integers(0, 40).map(lambda quarters: quarters / 4)


@st.composite
def cost_models(draw):
    layers = draw(st.dictionaries(st.sampled_from(["", "gpu", *"abcde"]), st.tuples(costs, costs)))
    nodes = st.sampled_from([*layers, ON_GPU, ON_CPU])
    return CostModel(layers, draw(st.dictionaries(st.tuples(nodes, nodes), costs, max_size=12)))


def cost(model, devices):
    where = devices | {ON_GPU: "gpu", ON_CPU: "cpu"}
    own = sum(times[devices[layer] == "cpu"] for layer, times in model.layers.items())
    return own + sum(ms for (a, b), ms in model.crossings.items() if where[a] != where[b])


@quick
@given(cost_models())
def test_the_proposal_is_as_cheap_as_the_best_of_all_placements(model):
    every = itertools.product(("gpu", "cpu"), repeat=len(model.layers))
    best = min(cost(model, dict(zip(model.layers, devices, strict=True))) for devices in every)
    assert cost(model, cheapest(model)) == best


@pytest.mark.parametrize(("crossing", "middle"), [(0.4, "cpu"), (0.6, "gpu")])
def test_a_layer_moves_only_if_it_repays_both_crossings(crossing, middle):
    layers = {"a": (1, 9), "b": (2, 1), "c": (1, 9)}
    model = CostModel(layers, {("a", "b"): crossing, ("b", "c"): crossing})
    assert cheapest(model) == {"a": "gpu", "b": middle, "c": "gpu"}


def test_a_long_chain_agrees_with_dynamic_programming():
    draw = random.Random(0)
    layers = {str(index): (draw.randrange(9), draw.randrange(9)) for index in range(2000)}
    model = CostModel(layers, dict.fromkeys(itertools.pairwise(layers), 5))
    gpu = cpu = 0
    for on_gpu, on_cpu in layers.values():
        gpu, cpu = on_gpu + min(gpu, cpu + 5), on_cpu + min(cpu, gpu + 5)
    assert cost(model, cheapest(model)) == min(gpu, cpu)


def clock(mean, noise, draw):
    return lambda: draw.gauss(mean, noise)


def test_a_clear_gain_wins_and_a_slight_one_does_not():
    draw = random.Random(0)
    timers = {name: clock(mean, 0.1, draw) for name, mean in {"old": 10, "a": 8, "b": 6}.items()}
    assert race(timers, "old")[0] == "b"
    assert race({"old": lambda: 10, "new": lambda: 9.8}, "old")[0] == "old"


def test_noise_alone_almost_never_changes_the_placement():
    draw = random.Random(0)
    timers = {name: clock(10, 2, draw) for name in ("old", "a", "b", "c")}
    assert sum(race(timers, "old")[0] != "old" for _ in range(300)) <= 3


def test_a_machine_that_speeds_up_favours_nobody():
    ticks = itertools.count()
    timers = dict.fromkeys(("old", "a", "b"), lambda: 100 * 0.95 ** next(ticks))
    assert race(timers, "old")[0] == "old"


def branching_trainer():
    shared = nn.Sequential(nn.Linear(2, 2))
    left, right = nn.Sequential(nn.Linear(2, 2), shared), nn.Sequential(shared, nn.Tanh())
    return trainer_of(nn.Sequential(left, right, nn.Linear(2, 2)), gpu=wb.SimulatedGPU())


PATHS = list(log_of(branching_trainer()).placed.routing.placement.layers.parents)
devices = st.sampled_from(["gpu", "cpu"])


@quick
@given(
    st.dictionaries(st.sampled_from([*PATHS, "layers.1.*", "class:Linear"]), devices, max_size=2),
    st.dictionaries(st.sampled_from(PATHS), devices),
)
def test_the_rules_give_each_layer_its_device_and_leave_the_users_layers_alone(users, wanted):
    trainer = branching_trainer()
    for layers, device in users.items():
        trainer.place(layers, device)
    before, choices = (
        log_of(trainer).placed.routing.placement,
        Choices(log_of(trainer).placed.routing),
    )
    wanted = {path: device for path, device in wanted.items() if path in choices.movable}
    after = choices.placement(wanted)
    for path in PATHS:
        rule = after.rule_for(path)
        if before.rule_for(path):
            assert rule is before.rule_for(path)
        elif device := wanted.get(before.layers.aliases(path)[0]):
            assert (rule.device if rule else "gpu") == device


def test_a_much_slower_candidate_leaves_the_race_after_one_step():
    kept, times = race({"old": lambda: 1.0, "slow": lambda: 9.0, "fast": lambda: 0.5}, "old")
    assert (kept, len(times["slow"]), len(times["fast"])) == ("fast", 1, 7)
