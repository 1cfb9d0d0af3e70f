"""The guard notices changed Python, even edited code and values that no walk can reach."""

import functools
import itertools
import os
import queue
import random
import tempfile
import threading
import types
import weakref

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest

import workbench as wb
from tests.engine.plain import (
    Apply,
    X,
    Y,
    after_step,
    assert_same,
    fit,
    line_of,
    mse,
    network,
    plain_loop,
    plainly_trained,
    rows,
    trained,
    trainer_for,
)
from workbench.engine.execution import compiler
from workbench.engine.execution.reach import MAX_ITEMS

pytestmark = pytest.mark.usefixtures("no_looks_by_the_clock")


def _replace_method(kind, helpers):
    kind.__call__ = lambda self, x: mx.tanh(x)


def _replace_code(kind, helpers):  # as %autoreload does
    helpers[0].__code__ = (lambda x: mx.tanh(x)).__code__


def _replace_base(kind, helpers):
    del kind.__call__
    kind.__bases__ = (nn.Tanh,)


@pytest.mark.parametrize("edit", [_replace_method, _replace_code, _replace_base])
def test_code_that_is_edited_between_two_calls_is_the_code_that_runs(edit):
    def build():
        helpers = [lambda x: x * 2]
        kind = type("Layer", (nn.Module,), {"__call__": lambda self, x: helpers[0](x)})
        return network(kind()), lambda: edit(kind, helpers)

    (model, change), (expected, change_expected) = build(), build()
    trainer = trained(model)
    trainer.evaluate(X, Y), trainer.predict(X)
    plain_loop(expected, optimizer := optim.SGD(0.05, momentum=0.5))
    change(), change_expected()
    np.testing.assert_allclose(trainer.predict(X), expected(mx.array(X)), atol=1e-5)
    loss = mse(expected, mx.array(X), mx.array(Y)).item()
    assert trainer.evaluate(X, Y)["loss"] == pytest.approx(loss, 1e-4)
    run = fit(trainer)
    plain_loop(expected, optimizer)
    assert_same(model, expected)
    assert not run.findings and not run.fallbacks


def test_a_value_under_many_containers_and_wrappers_is_watched():
    def build():
        holder = types.SimpleNamespace(k=1.0)
        nested = functools.reduce(lambda inner, _: [inner], range(15), holder)

        def layer(nested, x):
            while isinstance(nested, list):
                (nested,) = nested
            return x * nested.k

        def change(step):
            holder.k = 1.0 if step < 7 else 0.5

        return network(functools.partial(layer, nested)), change

    (model, change), (expected, other) = build(), build()
    fit(trainer_for(model), batch_size=1, callbacks=[after_step(change)])
    plain_loop(expected, batch_size=1, before=lambda step: other(step - 1))
    assert_same(model, expected)


def test_a_value_inside_a_joined_schedule_takes_effect():
    def build():
        rates = {"late": 0.05}
        late = optim.join_schedules(
            [lambda _: mx.array(0.01), lambda _: mx.array(rates["late"])], [2]
        )
        return optim.SGD(late), lambda step: rates.update(late=0.05 if step < 7 else 0.02)

    (optimizer, change), (other, change_other) = build(), build()
    trainer = trainer_for(network(), optimizer)
    fit(trainer, epochs=4, batch_size=4, callbacks=[after_step(change)])
    options = {"epochs": 4, "batch_size": 4, "before": lambda step: change_other(step - 1)}
    assert_same(trainer.model, plainly_trained(network(), optimizer=other, **options))


class File:
    def __init__(self):
        with tempfile.TemporaryFile() as file:
            self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)
        self.set(1.0)

    def set(self, value):
        os.pwrite(self.descriptor, f"{value:30}".encode(), 0)

    def layer(self, x):
        return x * float(os.pread(self.descriptor, 30, 0))


class LargeList:
    def __init__(self):
        self.values = [1.0] * (2 * MAX_ITEMS)

    def set(self, value):
        self.values[-1] = value

    def layer(self, x):
        return x * self.values[-1]


class LargeArray:
    def __init__(self):
        self.values = np.ones((2 * MAX_ITEMS, 4), np.float32)

    def set(self, value):
        self.values[-1] = value

    def layer(self, x):
        return x * mx.array(self.values[-1])


@pytest.fixture(params=[File, LargeList, LargeArray])
def hidden(request):
    return request.param


def with_a_hidden_value(kind, value_after, **options):
    """A trained model, its run, and the plain loop's model."""
    plain = kind()
    expected = plainly_trained(
        network(plain.layer), before=lambda step: plain.set(value_after(step - 1)), **options
    )
    home = kind()
    trainer = trainer_for(network(home.layer))
    run = fit(trainer, callbacks=[after_step(lambda step: home.set(value_after(step)))], **options)
    return trainer.model, run, expected


@pytest.mark.parametrize(
    "value_after",
    [
        lambda step: 1 / (1 + step),
        lambda step: 1 / (1 + step // 10),
        lambda step: 1 / (1 + (step > 1)),
    ],
    ids=["every step", "each epoch", "in the first steps"],
)
def test_a_hidden_value_that_changes_where_looks_are_taken_gives_exact_weights(hidden, value_after):
    model, run, expected = with_a_hidden_value(hidden, value_after, epochs=6, batch_size=2)
    assert_same(model, expected)
    assert not run.findings


def test_a_hidden_change_between_two_looks_is_reported_with_its_steps_op_and_line(hidden):
    _, run, _ = with_a_hidden_value(hidden, lambda step: 1.0 + (step >= 6), epochs=2, batch_size=2)
    (finding,) = run.findings
    assert (finding.code, finding.layer) == ("stale-graph", "layers.1")
    assert "Steps 5 to 8" in finding.message
    assert "multiply" in finding.message and line_of(hidden.layer, 1) in finding.message
    assert [row.kind for row in run.fallbacks] == ["compile"]


def test_a_step_of_thousands_of_ops_and_arrays_is_compiled_and_looked_at():
    home = LargeList()
    layer = Apply(lambda x: home.layer(x) * mx.stack([a[None] for a in layer._tables]).mean())
    layer._tables = [mx.array(float(n % 3)) for n in range(1100)]
    trainer = trainer_for(network(layer))
    assert not fit(trainer, epochs=2).fallbacks
    run = fit(trainer, batch_size=2, callbacks=[after_step(lambda step: home.set(1 + (step > 5)))])
    assert [finding.code for finding in run.findings] == ["stale-graph"]


def test_a_run_that_is_stopped_on_a_stale_graph_says_so(hidden):
    def change_and_stop(step):
        home.set(1.0 + (step >= 6))
        if step == 9:
            raise wb.StopTraining

    home = hidden()
    run = fit(
        trainer_for(network(home.layer)), batch_size=1, callbacks=[after_step(change_and_stop)]
    )
    assert [(f.code, f.message[:12]) for f in run.findings] == [("stale-graph", "Steps 5 to 9")]


def test_a_hidden_change_between_calls_is_seen_at_the_start_of_each(hidden):
    home = hidden()
    trainer = trained(network(home.layer))
    for value in (1.0, 0.5, 0.25):
        home.set(value)
        output = trainer.model(mx.array(X))
        np.testing.assert_allclose(trainer.predict(X, batch_size=2), output, atol=1e-5)
        loss = nn.losses.mse_loss(output, mx.array(Y)).item()
        assert trainer.evaluate(X, Y, batch_size=2)["loss"] == pytest.approx(loss, 1e-4)
    assert not fit(trainer).findings


def test_looks_follow_the_time_that_they_may_take(monkeypatch):
    monkeypatch.setattr(compiler, "LOOKING_SHARE", 1e12)
    model, run, expected = with_a_hidden_value(
        LargeList, lambda step: 1.0 + (step % 7 == 6), epochs=2, batch_size=1
    )
    assert_same(model, expected)
    assert not run.findings


@pytest.mark.parametrize(
    "make",
    [
        lambda: itertools.count(1),
        lambda: itertools.cycle([1, 1, 1, 1, 1, 1, 1, 2]),
        lambda: (1 + n // 7 for n in range(99)),
    ],
)
def test_an_iterator_advances_once_a_step(make):
    def build():
        source = make()
        return network(lambda x: x / next(source)), source

    (model, source), (expected, other) = build(), build()
    trainer = trainer_for(model)
    fit(trainer, epochs=2, batch_size=2)
    assert_same(model, plainly_trained(expected, epochs=2, batch_size=2))
    assert next(source) == next(other)
    assert [kind for *_, kind in rows(trainer)] == ["compile"]


def _from_a_queue():
    source = queue.SimpleQueue()
    for number in range(1, 99):
        source.put(number)
    return source.get


def _from_a_large_array():
    counts = np.zeros(2 * MAX_ITEMS)

    def count():
        counts[0] += 1
        return counts[0]

    return count


def _from_pytorch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return lambda: int(torch.randint(1, 15, ()))


@pytest.mark.parametrize(
    "make",
    [
        lambda: itertools.count(1).__next__,
        lambda: functools.partial(next, itertools.count(1)),
        _from_a_queue,
        _from_a_large_array,
        _from_pytorch,
    ],
)
def test_a_rare_branch_on_something_that_the_step_advances_is_taken(make):
    def build():
        draw = make()
        return network(lambda x: x * (0.5 if draw() % 7 == 0 else 1))

    expected = plainly_trained(build(), batch_size=1)
    trainer = trainer_for(build())
    assert not fit(trainer, batch_size=1).findings
    assert_same(trainer.model, expected)


def test_an_iterator_that_a_search_for_a_refusal_advances_is_reported():
    source = itertools.count(1)
    gpu = wb.SimulatedGPU(refuse={"tanh": "eval"})
    run = fit(trainer_for(network(lambda x: mx.tanh(x) / next(source)), gpu=gpu))
    (finding,) = run.findings
    assert finding.code == "repeated-step" and "'source'" in finding.message


def test_a_log_file_in_reach_is_no_iterator(tmp_path):
    class Experiment:
        def objective(self, model, x, y):
            return mse(model, x, y)

        def callback(self, event):
            print(event, file=self.log)

    mine = Experiment()
    with open(tmp_path / "log", "w") as mine.log:
        run = fit(trainer_for(network(), objective=mine.objective), callbacks=[mine.callback])
    assert not run.fallbacks


def test_a_constant_from_a_seeded_generator_stays_compiled():
    layer = Apply(lambda x: x + mx.array(np.random.default_rng(0).normal(size=4)))
    assert not fit(trainer_for(network(layer)), epochs=3).fallbacks


def test_another_threads_draws_are_not_the_models():
    asked, answered = threading.Semaphore(0), threading.Semaphore(0)

    def draw():
        while asked.acquire(timeout=1):
            np.random.rand(), random.random()
            answered.release()

    def layer(x):
        asked.release()
        answered.acquire()
        return x

    (thread := threading.Thread(target=draw)).start()
    trainer = trained(network(layer))
    thread.join()
    assert not rows(trainer)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.k = 1.0

    def __call__(self, x):
        return x * self.k


def test_a_step_is_compiled_again_once_its_value_has_settled_and_in_a_new_run():
    def warm_up(model, step):
        model.layers[1].k = min(0.1 * (1 + step), 1.0)

    model, expected = network(Scale()), network(Scale())
    warm_up(model, 0)
    trainer = trainer_for(model)
    run = fit(trainer, epochs=5, batch_size=2, callbacks=[after_step(lambda n: warm_up(model, n))])
    plain_loop(expected, epochs=5, batch_size=2, before=lambda step: warm_up(expected, step - 1))
    assert_same(model, expected)
    assert 0 < run.fallbacks[0].count < 25

    fit(trainer, batch_size=2, callbacks=[after_step(lambda n: warm_up(model, n))])
    assert not fit(trainer, batch_size=2).fallbacks
