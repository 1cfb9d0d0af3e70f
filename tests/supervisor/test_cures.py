"""The supervisor's decisions, for deaths that would take many processes to stage."""

import random

import pytest

from workbench.records.job.orders import Orders, Position
from workbench.records.job.pulse import STATISTICS, Suspect
from workbench.supervisor.cures import MOST_WORKERS, Cures, Death, Incurable


def death(step, suspect=None, has_gpu=True, **facts):
    return Death("It died", Position(1, step), suspect, has_gpu, **facts)


def op(layer, name, device="gpu"):
    return Suspect((layer, name, "site"), device, f"{name} in {layer}")


def test_an_op_that_crashes_on_both_devices_or_on_the_only_one_ends_the_run():
    cures = Cures(Orders())
    cures.after(death(5)), cures.after(death(5, op("a", "tanh")))
    with pytest.raises(Incurable, match="both devices"):
        cures.after(death(5, op("a", "tanh", "cpu")))
    with pytest.raises(Incurable, match="no other device"):
        Cures(Orders()).after(death(5, op("a", "tanh", "cpu"), has_gpu=False))


def test_an_op_that_crashes_in_a_second_layer_moves_in_all():
    cures = Cures(orders := Orders())
    for each in death(5), death(5, op("a", "tanh")), death(5, op("b", "exp")):
        cures.after(each)
    assert len(orders.moves) == 2 and not orders.rows
    cures.after(death(5, op("c", "tanh")))
    assert orders.moves[-1].place == ("*", "tanh")


def test_crashes_that_do_not_repeat_move_nothing():
    cures = Cures(orders := Orders())
    for step in range(1000, 20_000, 1000):
        cures.after(death(step))
    assert not (orders.moves or orders.is_uncompiled or orders.outside_on_cpu)


def test_two_crashes_that_take_turns_are_not_searched_for_ever():
    cures = Cures(orders := Orders())
    for step in 1, 1000, 1:
        cures.after(death(step))
    assert orders.outside_on_cpu


def test_each_kill_lowers_the_limit():
    cures, limits = Cures(orders := Orders()), [8e9]
    for _ in range(3):
        cures.after(death(1, is_kill=True, memory=int(limits[-1]), resident=int(9e9)))
        limits.append(orders.memory_limit)
    assert limits == sorted(set(limits), reverse=True)


@pytest.mark.parametrize("seed", range(30))
def test_any_series_of_deaths_comes_to_an_end(seed):
    draw, cures = random.Random(seed), Cures(Orders())
    with pytest.raises(Incurable):
        for n in range(MOST_WORKERS):
            named = op(draw.choice("abc") * n, draw.choice(["*", f"op{n}"]))
            suspect = draw.choice([None, Suspect(), STATISTICS, named])
            cures.after(death(draw.choice([1, 1000 * n]), suspect, is_kill=draw.random() < 0.1))
