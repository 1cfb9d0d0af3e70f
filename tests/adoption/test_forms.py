"""A script has the weights of a plain run, and its stored run has its own figures."""

import copy
import gc
import multiprocessing
import sys
import threading
import weakref

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

import workbench as wb
from tests.adoption import scripts
from tests.adoption.scripts import STEPS, Net, sgd, step_of, train
from workbench.engine.adoption import runs
from workbench.engine.trainer import tasks_of
from workbench.engine.training.run_log import RunLog
from workbench.records.run import record_of

RATES = [0.1 / 2**step for step in range(STEPS)]


def curve(run, name="loss"):
    return record_of(run).values.column(name).tolist()


def plainly(script):
    result = script()
    mx.random.seed(0)
    return result


@pytest.mark.parametrize("form", scripts.FORMS)
def test_trains_as_without_us(form, adopted, stored):
    expected = plainly(lambda: (form(), mx.random.uniform().item()))
    with adopted:
        assert (form(), mx.random.uniform().item()) == expected
    run = stored()[-1]
    assert (run.status, run.settings["loop"]) == ("finished", "script")
    assert curve(run) == pytest.approx(expected[0][1], rel=1e-5)
    assert curve(run, "learning_rate") == pytest.approx(RATES)
    assert not run.findings and not run.fallbacks


@pytest.mark.parametrize("form", [scripts.compiled, scripts.validated_between_steps])
def test_the_plan_is_that_of_one_step(form, adopted, stored):
    with adopted:
        form()
    plan = record_of(*stored()).plan
    assert [(row.layer, row.shape) for row in plan.layers][:4] == [
        *(("", (6, 1)), ("first", (6, 8)), ("drop", (6, 8)), ("last", (6, 1)))
    ]
    assert [op.layer for op in plan.ops if op.op in ("addmm", "tanh")] == ["first", "", "last"]
    assert {"<loss>", "<optimizer>"} < {op.layer for op in plan.ops}


def test_a_step_with_no_loss_leaves_a_gap(adopted, stored):
    model, optimizer, batch = Net(), sgd(), scripts.batches()[0]

    def loss(parameters):
        return scripts.loss_of(model.update(parameters), *batch)

    with adopted:
        first = step_of(model, optimizer)(*batch).item()
        optimizer.update(model, mx.grad(loss)(model.parameters()))
    (run,) = stored()
    assert curve(run) == pytest.approx([first, float("nan")], nan_ok=True)
    assert curve(run, "learning_rate") == pytest.approx(RATES[:2])


def gan():
    maker, critic = nn.Linear(4, 4), Net()
    steps = [
        step_of(critic, sgd(), lambda critic, x, _: (critic(maker(x)) - critic(x)).mean()),
        step_of(maker, sgd(), lambda maker, x, _: -critic(maker(x)).mean()),
    ]
    losses = [[step(*batch).item() for step in steps] for batch in scripts.batches()]
    return [list(column) for column in zip(*losses, strict=True)]


def both_gradients_first():
    models, optimizers, losses = [Net(), nn.Linear(4, 1)], [sgd(), sgd()], []

    def loss(parameters, model, x, y):
        return scripts.loss_of(model.update(parameters), x, y)

    for batch in scripts.batches():
        results = [mx.value_and_grad(loss)(m.parameters(), m, *batch) for m in models]
        for model, optimizer, (_, gradients) in zip(models, optimizers, results, strict=True):
            optimizer.update(model, gradients)
        losses.append([value.item() for value, _ in results])
    return [list(column) for column in zip(*losses, strict=True)]


@pytest.mark.parametrize("script", [gan, both_gradients_first])
def test_each_of_two_models_has_a_run(script, adopted, stored):
    expected = plainly(script)
    with adopted:
        assert script() == expected
    assert {run.settings["model"]: curve(run) for run in stored()} == dict(
        zip(["Net", "Linear"], expected, strict=True)
    )


def test_a_sweep_frees_its_models_and_ends_their_runs(adopted, stored):
    layers = []
    gc.disable()
    try:
        with adopted:
            for _ in range(3):
                train(model := Net(), step_of(model, sgd(), compiled=True))
                layers.append(weakref.ref(model.first))
            assert [layer() is None for layer in layers] == [True, True, False]
            assert [run.status for run in stored()] == ["finished", "finished", "running"]
    finally:
        gc.enable()
    assert [run.step for run in stored()] == [STEPS] * 3


def test_a_sweep_that_keeps_its_models_closes_the_oldest_run(adopted, stored, monkeypatch):
    monkeypatch.setattr(runs, "MOST_LIVE", 2)
    with adopted:
        for model in (models := [Net(), Net(), Net()]):
            train(model, step_of(model, sgd()))
        assert [run.status for run in stored()] == ["finished", "running", "running"]
    assert [run.step for run in stored()] == [STEPS] * len(models)


def test_threads_train_side_by_side(adopted, stored):
    results, together = {}, threading.Barrier(2)

    def work(seed):
        mx.random.seed(seed)
        losses = train(model := Net(), step_of(model, sgd()), lambda _: together.wait(60))[1]
        results.setdefault(seed, []).append(losses)
        mx.clear_streams()

    def script():
        threads = [threading.Thread(target=work, args=[seed]) for seed in (1, 2)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))

    script()
    with adopted:
        script()
    assert all(plain == ours for plain, ours in results.values())
    assert sorted(map(curve, stored())) == sorted(plain for plain, _ in results.values())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_loader_leaves_the_run_alone(adopted, stored):
    def load(_):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply(abs, [-1]) == 1

    with adopted:
        losses = train(model := Net(), step_of(model, sgd()), load)[1]
    assert [(run.status, curve(run)) for run in stored()] == [("finished", losses)]


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (SystemExit(0), "finished"),
        (SystemExit(3), "failed"),
        (KeyError("label"), "failed"),
        (KeyboardInterrupt(), "interrupted"),
    ],
)
def test_the_scripts_end_is_the_runs(ending, status, adopted, stored):
    with pytest.raises(type(ending)) as raised, adopted:
        train(model := Net(), step_of(model, sgd()))
        raise ending
    assert raised.value is ending
    assert [(run.status, run.step) for run in stored()] == [(status, STEPS)]


def test_a_script_that_never_trains_is_told_so(adopted, stored, said):
    with adopted:
        Net()(mx.ones((1, 4)))
    assert "No run was stored" in said.text and not stored()


def test_a_fault_of_ours_is_reported_and_changes_nothing(adopted, stored, said, monkeypatch):
    expected = plainly(scripts.compiled)
    monkeypatch.setattr(RunLog, "add_step", lambda *_, **__: 1 / 0)
    with adopted:
        assert scripts.compiled() == expected
    assert said.text.count("failed to follow the script: ZeroDivisionError") == 1
    assert [finding.code for finding in stored()[0].findings] == ["incomplete"]


def test_an_error_that_mlx_tells_only_once_reaches_the_script(adopted):
    def loss(model, x, y):
        singular = mx.linalg.inv(mx.zeros((2, 2)), stream=mx.cpu)
        return scripts.loss_of(model, x, y) * singular.sum()

    with pytest.raises(RuntimeError, match="factorization failed"), adopted:
        train(model := Net(), step_of(model, sgd(), loss))


def test_a_trainer_turns_it_all_off(adopted, stored, tmp_path):
    def script():
        model = nn.Sequential(Net(), mx.tanh, mx.compile(lambda x: x * scale[0]))
        scale, (x, y) = [2.0], scripts.batches()[0]
        trainer = wb.Trainer(model, optim.SGD(0.1), "mse", seed=0, runs_dir=None)
        trainer.fit(x, y, steps=3, batch_size=3, verbose=False)
        scale[0] = 3.0  # The trainer must see this through our hook on `mx.compile`.
        run = trainer.fit(x, y, steps=3, batch_size=3, verbose=False)
        ops = [(op.layer, op.op) for op in trainer.plan().ops]
        return scripts.weights(model), ops, list(run.fallbacks), mx.eval, scripts.eager()

    expected = plainly(script)
    with adopted:
        assert script() == expected
    assert not stored()


def test_a_trainer_sees_into_what_was_compiled_before_it(adopted):
    def script():
        scale, (x, y) = [2.0], scripts.batches()[0]
        model = nn.Sequential(Net(), mx.compile(lambda x: x * scale[0]))
        trainer = wb.Trainer(model, optim.SGD(0.1), "mse", seed=0, runs_dir=None)
        trainer.fit(x, y, steps=1, verbose=False)
        before = tasks_of(trainer).state.identity
        scale[0] = 3.0
        tasks_of(trainer).state.scan()
        return tasks_of(trainer).state.identity != before

    with adopted:
        assert script()


def test_toggles_pause_and_stop(adopted, stored, said):
    def click(step):
        if step == 1:
            stored()[0].place("first", "cpu")
        if step == 2:
            stored()[0].pause()
            resumer.start()
        if step == 3:
            seen.append("went on")
            kept.update(copy.deepcopy(model.parameters()))
            stored()[0].stop()

    def resume():
        seen.append((run := stored()[0]).status)
        run.resume()

    model, kept, seen, resumer = Net(), Net(), [], threading.Thread(target=resume)
    with pytest.raises(SystemExit) as ending, adopted:
        train(model, step_of(model, sgd(), compiled=True), click)
        sys.exit("The script was not stopped.")
    resumer.join()
    (run,) = stored()
    assert (ending.value.code, run.status, run.step) == (0, "stopped", 3)
    assert seen == ["paused", "went on"]
    assert {op.reason for op in record_of(run).plan.ops if op.layer == "first"} == {"rule"}
    assert str(file := run.path / "weights.safetensors") in said.text
    assert scripts.weights(Net().load_weights(str(file))) == scripts.weights(kept)
