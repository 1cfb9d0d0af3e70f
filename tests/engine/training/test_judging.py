import itertools
import warnings

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import workbench as wb
from tests.engine.plain import (
    X,
    Y,
    after_step,
    arrays,
    assert_same,
    fit,
    mse,
    network,
    plain_loop,
    stateful,
    trainer_for,
)
from workbench.engine.checkpoints import schedule
from workbench.records.figures import mode_of

HELD_OUT = {"validation_data": (X[:8], Y[:8])}


def stop_at(last):
    def stop(step):
        if step == last:
            raise wb.StopTraining

    return after_step(stop)


def scripted(scores, model=None, **options):
    """A trainer whose "val_score" is the next of `scores`, and the weights at each validation."""
    seen = []

    def score(outputs, targets):
        seen.append(arrays(trainer.model))
        return scores[len(trainer.run.history.get("loss", ()))]

    options = {"epoch_metrics": {"score": score}, "compile": False} | options
    trainer = trainer_for(model or stateful(), **options)
    return trainer, seen


def test_validate_every_closes_rows_by_steps_and_leaves_training_alone():
    trainer, expected, events, held_out = trainer_for(stateful()), stateful(), [], {}

    def validate(step):
        held_out[step - 1] = mse(expected.eval(), mx.array(X[:8]), mx.array(Y[:8])).item()
        expected.train()

    losses = plain_loop(expected, epochs=5, before=validate)
    validate(16)
    run = fit(trainer, epochs=5, validate_every=6, **HELD_OUT)
    assert_same(trainer.model, expected)
    assert run.history["val_loss"] == pytest.approx([held_out[n] for n in (6, 12, 15)], rel=1e-4)
    sizes = np.tile([8, 8, 4], 5)
    means = [np.average(losses[n : n + 6], weights=sizes[n : n + 6]) for n in (0, 6, 12)]
    assert run.history["loss"] == pytest.approx(means, rel=1e-4)
    fit(trainer, epochs=2, validate_every=2, callbacks=[events.append])
    assert [e.epoch for e in events if isinstance(e, wb.EpochFinished)] == [1, 2, 3]


def test_early_stopping_ends_an_endless_stream():
    trainer, _ = scripted([3, 2, 2.5, 2.6, 0])
    stopper = wb.EarlyStopping("val_score", patience=2, mode="min")
    stream = itertools.repeat((X, Y))
    run = fit(trainer, stream, None, steps=1000, validate_every=3, callbacks=[stopper], **HELD_OUT)
    assert (run.status, run.step) == ("stopped", 12)


@pytest.mark.parametrize("cut", [{"steps": 5}, {"steps": 4}, 3, 4, 6, 7])
def test_a_run_that_validates_by_steps_resumes_exactly(tmp_path, cut):
    def make():
        return trainer_for(stateful(), runs_dir=tmp_path, compile=False)

    options, whole, resumed = {"shuffle": True, **HELD_OUT}, make(), make()
    expected = fit(whole, epochs=3, validate_every=2, **options)
    cut = cut if isinstance(cut, dict) else {"epochs": 3, "callbacks": [stop_at(cut)]}
    path = fit(make(), validate_every=2, **options, **cut).path
    run = fit(resumed, epochs=3, resume=path, **options)
    assert_same(resumed.model, whole.model, 0)
    assert run.history == expected.history == wb.load_run(path).history


@pytest.mark.parametrize("size", [2**28, 0], ids=["held", "too large to hold"])
@pytest.mark.parametrize(
    ("options", "best"),
    [
        ({"monitor": "val_score", "mode": "max"}, 2),
        ({"monitor": "val_score", "mode": "min"}, 4),
        ({"callbacks": [wb.EarlyStopping("val_score", 9, mode="max")]}, 2),
        ({"monitor": "val_score", "callbacks": [wb.EarlyStopping("val_score", 9, mode="max")]}, 2),
    ],
)
def test_best_goes_by_the_monitor_however_short_the_epochs(
    tmp_path, monkeypatch, options, best, size
):
    monkeypatch.setattr(schedule._Budget, "has_room", False)
    monkeypatch.setattr(schedule, "_MOST_HELD_BYTES", size)
    trainer, seen = scripted([1, np.nan, 5, 5, 0, 2, 3], runs_dir=tmp_path)
    run = fit(trainer, epochs=7, **options, **HELD_OUT)
    trainer.load(run.path / "best")
    assert_same(trainer.model, seen[best], 0)
    assert run.settings["monitor"] == "val_score"


def test_best_may_be_a_row_that_was_cut_short_and_a_resume_judges_anew(tmp_path):
    scores = [2, 1, 3, 0]
    trainer, seen = scripted(scores, runs_dir=tmp_path)

    def best_of(**options):
        run = fit(trainer, **options, **HELD_OUT)
        trainer.load(run.path / "best")
        return run, arrays(trainer.model)

    run, best = best_of(steps=10, monitor="val_score", mode="min")
    assert_same(best, seen[3], 0)
    scores[3:] = [4, 2]
    assert_same(best_of(steps=12, resume=run)[1], seen[1], 0)
    run, best = best_of(steps=15, resume=run, monitor="val_score", mode="max")
    assert_same(best, seen[4], 0)
    assert run.settings["changes"] == [
        {"step": 13, "name": "mode", "before": "min", "after": "max"}
    ]


@pytest.mark.parametrize(("patience", "status"), [(2, "stopped"), (9, "finished")])
def test_restore_best_leaves_the_validated_weights_in_the_model(patience, status):
    def spoil(event):
        if isinstance(event, wb.EpochFinished):
            trainer.model.layers[0].bias += 0.1

    stopper = wb.EarlyStopping("val_score", patience, mode="max", restore_best=True)
    for scores, best in (([1, 4, 3, 2, 1], 1), ([0, -1, -2, -3, -4], 0)):
        trainer, seen = scripted(scores)
        run = fit(trainer, epochs=5, callbacks=[stopper, spoil], **HELD_OUT)
        assert run.status == status
        assert_same(trainer.model, seen[best], 0)


def test_restore_best_reaches_back_across_a_resume_and_keeps_the_average(tmp_path):
    def attempt(**options):
        trainer, _ = scripted([1, 4, 3, 2, 1], runs_dir=tmp_path, ema=0.7)
        stopper = wb.EarlyStopping("val_score", 3, mode="max", restore_best=True)
        callbacks = [stopper, *options.pop("callbacks", ())]
        return trainer, fit(trainer, epochs=5, callbacks=callbacks, **options, **HELD_OUT)

    whole, expected = attempt()
    path = attempt(callbacks=[stop_at(10)])[1].path
    for _ in range(2):
        resumed, run = attempt(resume=path)
        assert run.history == expected.history
        assert_same(resumed.model, whole.model, 0)
        assert_same(resumed.averaged, whole.averaged, 0)
    loss = mse(resumed.averaged, mx.array(X[:8]), mx.array(Y[:8])).item()
    assert loss == pytest.approx(run.history["val_loss"][1])


@pytest.mark.parametrize("stopper_first", [True, False])
def test_a_figure_that_is_logged_now_and_then_stops_the_run_and_chooses_its_best(
    tmp_path, caplog, stopper_first
):
    scores, seen = {2: 1, 4: 3, 6: 2, 8: 2, 10: 9}, {}

    def attempt(epochs, **options):
        def log(event):
            if isinstance(event, wb.EpochFinished) and event.epoch in scores:
                seen[event.epoch] = arrays(trainer.model)
                trainer.log(bleu=scores[event.epoch])

        trainer = trainer_for(network(), runs_dir=tmp_path, compile=False)
        callbacks = [wb.EarlyStopping("bleu", 2, restore_best=True), log]
        fit(trainer, epochs=epochs, callbacks=callbacks[:: 1 if stopper_first else -1], **options)
        return trainer

    trainer = attempt(12, resume=attempt(7).run)
    assert (trainer.run.status, len(trainer.run.history["bleu"])) == ("stopped", 8)
    assert_same(trainer.model, seen[4], 0)
    trainer.load(trainer.run.path / "best")
    assert_same(trainer.model, seen[4], 0)
    assert caplog.text.count("Only the rows in which a callback logs it") == 1


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.temperature = nn.Linear(4, 3), 1.0

    def __call__(self, x):
        return self.dense(x) / self.temperature


@pytest.mark.parametrize("size", [2**28, 0], ids=["held", "too large to hold"])
@pytest.mark.parametrize("changed", ["weights", "setting"])
def test_the_best_is_what_was_validated_though_a_callback_changes_it(
    tmp_path, monkeypatch, changed, size
):
    monkeypatch.setattr(schedule, "_MOST_HELD_BYTES", size)

    def attempt(**options):
        def change(event):
            if isinstance(event, wb.EpochFinished) and changed == "setting":
                model.temperature *= 2
            elif isinstance(event, wb.EpochFinished):
                model.dense.bias += 1

        mx.random.seed(0)
        trainer, _ = scripted([1, 4, 3, 2], model := Tempered(), runs_dir=tmp_path)
        stopper = wb.EarlyStopping("val_score", 9, mode="max", restore_best=True)
        return trainer, fit(trainer, epochs=4, callbacks=[change, stopper], **options, **HELD_OUT)

    trainer, run = attempt()
    for _ in ("restored", "loaded"):
        assert mse(trainer.model, mx.array(X[:8]), mx.array(Y[:8])).item() == pytest.approx(
            run.history["val_loss"][1]
        )
        trainer.load(run.path / "best")
    assert attempt(resume=run.path / "best")[1].history == run.history


def test_a_resume_keeps_the_figure_that_judged_the_run(tmp_path):
    trainer = trainer_for(network(), metrics=["mae"], runs_dir=tmp_path, compile=False)
    for first in ({"monitor": "val_mae"}, {"callbacks": [wb.EarlyStopping("val_mae")]}):
        run = fit(trainer, **first, **HELD_OUT)
        for epochs, given, mode in ((2, "auto", "min"), (3, "max", "max"), (4, "auto", "max")):
            settings = fit(trainer, epochs=epochs, resume=run, mode=given, **HELD_OUT).settings
            assert (settings["monitor"], settings["mode"]) == ("val_mae", mode)


def test_a_subclass_may_stop_on_a_figure_of_its_own():
    class Negated(wb.EarlyStopping):
        def __call__(self, event):
            if isinstance(event, wb.EpochFinished):
                super().__call__(wb.EpochFinished(event.epoch, {"val_loss": -event.values["loss"]}))

    trainer = trainer_for(network(), compile=False)
    assert fit(trainer, epochs=9, callbacks=[Negated("val_loss", 2)]).step == 9


RISING = (
    "macroF1 val_acc/top1 f1/macro "
    "acc val_top5_acc valAccuracy F1 macro_f1 roc_auc precision recall@5 mIoU AP50 mAP r2 R²"
)


def test_auto_knows_the_usual_names_and_warns_of_a_guess():
    assert {mode_of(name) for name in RISING.split()} == {"max"}
    assert {mode_of(n) for n in ("val_loss", "iou_loss", "loss_dice", "mape", "map/loss")} == {
        "min"
    }
    assert {mode_of(name) for name in ("gap", "layer2", "acceleration", "conf1")} == {None}

    trainer = trainer_for(network(), metrics={"off": "mae", "own": lambda o, t: o}, compile=False)
    with pytest.warns(UserWarning, match="'own' is better when lower or higher") as caught:
        fit(trainer, callbacks=[wb.EarlyStopping("own")])
    assert [warning.filename.endswith("plain.py") for warning in caught] == [True]
    with warnings.catch_warnings(action="error"):
        fit(trainer, monitor="off")
        fit(trainer, monitor="own", mode="max", callbacks=[wb.EarlyStopping("own")])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "val_loss"}, "need validation data"),
        ({"monitor": "val_los", "mode": "min", "callbacks": [id], **HELD_OUT}, "mean 'val_loss'"),
        ({"mode": "maximum"}, "Did you mean 'max'"),
        ({"monitor": 3}, "not a name"),
        ({"validate_every": 0}, "at least 1"),
        ({"callbacks": [lambda e, s=wb.EarlyStopping(restore_best=True): s(e)]}, "itself"),  # noqa: B008
    ],
)
def test_bad_ways_to_judge_are_refused(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        fit(trainer_for(network(), compile=False), **options)


def test_figures_are_drawn_and_not_minimised():
    def objective(model, x, y):
        return mse(model, x, y), {"size": model(x).square(), "large": y > 1, "constant": 2}

    trainer, expected = trainer_for(network(), objective=objective), network()
    run = fit(trainer, **HELD_OUT)
    np.testing.assert_allclose(run.steps["loss"], plain_loop(expected), rtol=1e-5)
    assert_same(trainer.model, expected)
    assert run.history["large"] + run.history["constant"] == pytest.approx([(Y > 1).mean(), 2])
    size = expected(mx.array(X[:8])).square().mean().item()
    assert run.history["val_size"] == pytest.approx([size], rel=1e-5)


@pytest.mark.parametrize(
    ("figures", "message"), [({"loss": 1}, "both named 'loss'"), ({"a": "text"}, "trainer.log")]
)
def test_bad_figures_are_refused(figures, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        fit(trainer_for(network(), objective=lambda m, x, y: (mse(m, x, y), figures)))
