"""A step starts before the last one is recorded, and data is made early, with no other result."""

import itertools
import logging
import math
import signal

import numpy as np
import pytest

import workbench as wb
from tests.engine.plain import (
    X,
    Y,
    after_step,
    assert_same,
    fit,
    plain_loop,
    stateful,
    trainer_for,
)
from workbench.engine.backend import blas
from workbench.engine.checkpoints.host_random import HostRandom
from workbench.engine.execution.ahead import Ahead
from workbench.engine.training.run_log import RunLog

pytestmark = pytest.mark.usefixtures("no_looks_by_the_clock")
IN_TURN = {"callbacks": [lambda event: None]}
TIMEOUT = "[METAL] Command buffer execution failed: Timeout"


@pytest.fixture
def started(monkeypatch):
    """A list with an item for each step that was started early."""
    steps, start = [], Ahead.start
    monkeypatch.setattr(Ahead, "start", lambda ahead: (start(ahead), steps.append(1)))
    return steps


def noisy_batches(count=30, at=lambda number, x: x):
    for number in range(1, count + 1):
        yield at(number, X[:8] + np.random.normal(size=(8, 4)).astype("f")), Y[:8]


def seeded_fit(trainer, batches, **options):
    np.random.seed(0)
    return trainer.fit(batches, verbose=False, **options)


def after(steps, **options):
    """The model of a run of that many steps, each of which waited for its turn."""
    seeded_fit(
        trainer := trainer_for(stateful(), **options), noisy_batches(), steps=steps, **IN_TURN
    )
    return trainer.model


@pytest.mark.parametrize("callbacks", [[], [wb.EarlyStopping(patience=9)]])
def test_steps_that_start_early_are_those_of_a_plain_loop(gpu, started, callbacks):
    trainer, model = trainer_for(stateful(), gpu=gpu), stateful()
    run = fit(trainer, batch_size=2, epochs=3, callbacks=callbacks)
    np.testing.assert_allclose(run.steps["loss"], plain_loop(model, epochs=3, batch_size=2), 1e-3)
    assert_same(trainer.model, model, 1e-3)
    assert len(started) >= 15


def test_a_step_that_starts_early_runs_no_python(gpu, started):
    record = logging.getLogger("tests.calls")  # The trainer does not watch a logger.
    record.calls = 0

    def counting(x):
        record.calls += 1
        return x

    fit(trainer_for(stateful(counting), gpu=gpu), batch_size=2)
    assert record.calls + len(started) <= 10 + 1 and started


def test_no_step_starts_before_a_callback_has_seen_the_last(started):
    fit(trainer_for(stateful()), batch_size=2, epochs=2, callbacks=[after_step(lambda _: None)])
    assert not started


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_iterable_is_read_early_but_never_past_the_last_step(accumulate):
    recorded, lags = [], []

    def note(number, x):
        lags.append(math.ceil(number / accumulate) - len(recorded))
        return x

    trainer = trainer_for(stateful(), accumulate=accumulate)
    add_step = RunLog.add_step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            RunLog,
            "add_step",
            lambda *args: (add_step(*args), recorded.append(1)),
        )
        seeded_fit(trainer, noisy_batches(at=note), steps=12)
    assert len(lags) == 12 * accumulate and set(lags) == {1, 2}
    assert_same(trainer.model, after(12, accumulate=accumulate), 0)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: f(), lambda f: map(tuple, f())])
def test_an_iterable_that_can_see_the_run_keeps_its_turn(wrap):
    trainer, seen = trainer_for(stateful()), []

    def batches():
        for _ in range(20):
            seen.append(trainer.run.step)
            yield X[:8], Y[:8]

    trainer.fit(wrap(batches), verbose=False)
    assert seen == list(range(20))


def test_a_value_that_the_iterable_sets_holds_from_its_own_batch_on():
    def train(**options):
        settings = {"scale": 1}
        trainer = trainer_for(stateful(lambda x: x * settings["scale"]))
        batches = noisy_batches(at=lambda n, x: settings.update(scale=1 + n // 12) or x)
        return seeded_fit(trainer, batches, **options).steps["loss"]

    np.testing.assert_array_equal(train(), train(**IN_TURN))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, wb.StopTraining])
def test_an_error_in_the_next_batch_leaves_the_step_under_way_whole(error):
    def fail(number, x):
        if number == 13:
            raise error
        return x

    trainer = trainer_for(stateful())
    try:
        seeded_fit(trainer, noisy_batches(at=fail))
    except error:
        assert trainer.run.status in ("failed", "interrupted")
    assert trainer.run.step == 12
    assert_same(trainer.model, after(12), 0)


def test_a_nan_is_blamed_on_its_own_step(started):
    trainer = trainer_for(stateful())
    with pytest.raises(wb.NonFiniteError, match="step 13"):
        seeded_fit(
            trainer, noisy_batches(at=lambda n, x: x * (1e30 if n == 13 else 1) * 1e8 ** (n == 13))
        )
    assert started
    assert_same(trainer.model, after(12), 0)


def test_ctrl_c_drops_the_early_step_and_the_run_resumes_exactly(tmp_path, monkeypatch):
    calls, start = itertools.count(1), Ahead.start

    def interrupted(ahead):
        start(ahead)
        if next(calls) == 5:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Ahead, "start", interrupted)
    first, second = (trainer_for(stateful(), runs_dir=tmp_path) for _ in range(2))
    with pytest.raises(KeyboardInterrupt):
        seeded_fit(first, noisy_batches)
    assert_same(first.model, after(first.run.step), 0)
    second.fit(noisy_batches, resume=first.run.path, verbose=False)
    assert_same(second.model, after(30), 0)


def test_a_label_out_of_range_never_reaches_the_device(started):
    labels = [np.array([0, 1, 2, 2 if number < 12 else 10**9]) for number in range(20)]
    trainer = trainer_for(stateful(), loss="cross_entropy")
    with pytest.raises(wb.DataError, match="1000000000"):
        trainer.fit([(X[:4], y) for y in labels], verbose=False)
    assert started and trainer.run.step == 12


@pytest.mark.parametrize("at", ["eval", "synchronize"])
def test_an_early_step_that_the_gpu_fails_in_is_run_again(host_gpu, started, at):
    trainer = trainer_for(stateful(), stats_every=0)
    with host_gpu.fault("AddMM", TIMEOUT, at=at, after=24, times=1):
        run = seeded_fit(trainer, noisy_batches())
    assert started and [(row.kind, row.first_step) for row in run.fallbacks] == [("retry", 13)]
    assert_same(trainer.model, after(30), 0)


def test_the_draws_before_an_early_batch_are_kept_though_numpy_holds_one_back():
    random = HostRandom()
    random.begin_run(None)
    for _ in range(4):  # Every second one comes from NumPy's store, and moves no bits.
        np.random.normal()
        random.stay_behind()
        expected = np.random.normal(size=2)
        random.restore(random.take())
        np.testing.assert_array_equal(np.random.normal(size=2), expected)
        random.restore(random.take())


@pytest.mark.parametrize(("rows", "spares"), [(2, True), (200_000, False)])
def test_only_a_short_step_takes_a_core_from_the_blas(monkeypatch, started, rows, spares):
    asked = []
    monkeypatch.setattr(blas, "threads_on_all_cores", lambda: 2)
    monkeypatch.setattr(blas, "spare_a_core", asked.append)
    batch = np.resize(X, (rows, 4)), np.resize(Y, (rows, 3))
    trainer_for(stateful(), device="cpu").fit([batch] * 9, verbose=False)
    assert any(asked) == bool(started) == spares and not asked[-1]
