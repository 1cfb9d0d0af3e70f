"""Arrays that a step reads or keeps outside the model, which MLX cannot compile as they are."""

import contextvars
import copy
import gc
import weakref

import mlx.core as mx
import mlx.optimizers as optim
import pytest

import workbench as wb
from tests.engine.plain import (
    after_step,
    assert_same,
    fit,
    mse,
    network,
    plainly_trained,
    rows,
    trained,
    trainer_for,
)
from workbench.engine.execution.reach import MAX_ITEMS

pytestmark = pytest.mark.usefixtures("no_looks_by_the_clock")


def _towards_first_weights(model):
    first = model.layers[0].weight
    return lambda model, x, y: mse(model, x, y) + ((model.layers[0].weight - first) ** 2).sum()


class _RunningMean:
    def __init__(self, model):
        self.mean = mx.array(0.0)

    def __call__(self, model, x, y):
        self.mean = 0.5 * self.mean + mx.stop_gradient(model(x).mean())
        return mse(model, x, y - self.mean)


def _swallows_a_read(model):
    def objective(model, x, y):
        try:
            scale = x.max().item()
        except Exception:
            scale = 1.0
        return mse(model, x / scale, y)

    return objective


def _keeps_a_history(model):
    history = []

    def objective(model, x, y):
        history.append(mx.stop_gradient(y.mean()))
        return mse(model, x, y - history[0])

    return objective


@pytest.mark.parametrize(
    "make", [_towards_first_weights, _RunningMean, _swallows_a_read, _keeps_a_history]
)
def test_a_step_that_cannot_be_compiled_runs_uncompiled_with_a_row(make):
    model, expected = network(), network()
    trainer = trainer_for(model, objective=make(model))
    fit(trainer, epochs=6)
    assert_same(model, plainly_trained(expected, objective=make(expected), epochs=6))
    assert {kind for *_, kind in rows(trainer)} == {"compile"}


def test_a_teacher_that_a_callback_moves_is_read_anew():
    def build():
        student = network()
        teacher = copy.deepcopy(student)

        def follow(_):
            teacher.layers[0].weight = (teacher.layers[0].weight + student.layers[0].weight) / 2

        return student, (lambda model, x, y: mse(model, x, y + 0.5 * teacher(x))), follow

    (model, objective, follow), (expected, other, follow_other) = build(), build()
    run = fit(trainer_for(model, objective=objective), epochs=4, callbacks=[after_step(follow)])
    assert_same(model, plainly_trained(expected, objective=other, epochs=4, before=follow_other))
    assert not run.findings


def test_an_array_that_a_step_stores_out_of_reach_has_its_value():
    def build():
        memory = [0.0] * (2 * MAX_ITEMS)

        def layer(x):
            x, memory[-1] = x - memory[-1], mx.stop_gradient(x.mean())
            return x

        return network(layer)

    trainer = trainer_for(build())
    fit(trainer, epochs=3)
    assert_same(trainer.model, plainly_trained(build(), epochs=3))


def test_an_array_that_is_stored_where_nothing_can_watch_is_explained():
    holder = contextvars.ContextVar("mean", default=0.0)

    def layer(x):
        earlier = holder.get()
        holder.set(mx.stop_gradient(x.mean()))
        return x - earlier

    with pytest.raises(wb.WorkbenchError, match=r"has no value.*compile=False"):
        trained(network(layer))


def test_old_weights_are_freed_as_training_goes_on():
    trainer, alive = trainer_for(network(), optim.Adam(0.01)), []
    watch = after_step(lambda _: alive.append(weakref.ref(trainer.model.layers[0].weight)))
    first = weakref.ref(trainer.model.layers[0].weight)
    gc.disable()
    try:
        fit(trainer, epochs=3, callbacks=[watch])
        assert [ref() is not None for ref in (first, *alive[:-1])] == [False] * 9
    finally:
        gc.enable()
