"""The best values of a comparison, and its winner."""

import math
import re
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import optuna
import pytest

import workbench as wb
from tests.widgets.models import X, Y
from tests.widgets.records import add_steps, make_record, make_scored

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def compare(*records, **options):
    return wb.compare(map(wb.Run, records), **options)


def with_figure(name, figure, *values, **settings):
    record = make_record(name, epochs=0, **settings)
    for value in values:
        record.add_epoch({"val_loss": 1.0, figure: value})
    return record


def test_the_best_value_wins_and_not_the_last():
    records = make_scored("steady", 0.5, 0.3), make_scored("overfits", 0.2, 0.9, status="stopped")
    comparison = compare(*records)
    assert comparison.best is comparison.runs[1]
    assert comparison.columns["val_loss"] == [0.3, 0.9]
    assert comparison.columns["best val_loss"] == [0.3, 0.2]
    assert str(comparison).startswith("Winner: overfits, with the lowest val_loss")
    assert compare(*records, mode="max").columns["best val_loss"] == [0.5, 0.9]


def test_the_runs_own_monitor_and_mode_decide_unless_others_are_given():
    settings = {"monitor": "val_edge", "mode": "max"}
    records = [with_figure(name, "val_edge", n, **settings) for n, name in enumerate("abc")]
    records[1].add_epoch({"val_loss": 0.1, "val_edge": 1.0})
    assert compare(*records).best.name == "c"
    assert "the runs' own mode='max'" in str(compare(*records))
    assert compare(*records, mode="min").best.name == "a"
    assert compare(*records, monitor="val_loss").best.name == "b"

    records[0].settings["mode"] = "min"
    with pytest.raises(wb.WorkbenchError, match=r"no winner.*Pass mode="):
        _ = compare(*records).best


def test_a_direction_is_never_guessed():
    records = with_figure("a", "edge", 1.0, 4.0, 3.0), with_figure("b", "edge", 2.0)
    columns = compare(*records).columns
    assert (columns["lowest edge"], columns["highest edge"]) == ([1, 2], [4, 2])
    assert "best edge" not in columns
    for options, message in [
        ({"monitor": "edge"}, "Pass mode="),
        ({"monitor": "val_los"}, "Did you mean 'val_loss'"),
        ({"monitor": 3}, "monitor=3"),
        ({"mode": "high"}, "mode='high'"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            compare(*records, **options)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (make_scored("out", 0.1, status="failed"), "having failed"),
        (make_scored("out", 0.1, math.nan), "not finite"),
        (make_scored("out", -math.inf), "not finite"),
        (make_scored("out"), "no val_loss"),
    ],
)
def test_a_run_that_cannot_win_is_named(record, reason):
    comparison = compare(record, make_scored("sound", 0.5))
    with pytest.warns(RuntimeWarning, match=f"{reason}: out"):
        assert comparison.best.name == "sound"
    assert f"{reason}: out" in str(comparison)
    with pytest.raises(wb.WorkbenchError, match="no winner"):
        _ = compare(record).best


def test_a_training_loss_is_never_held_against_a_validation_loss():
    unvalidated = make_record("unvalidated", epochs=0)
    add_steps(unvalidated, loss=[0.001])
    with pytest.warns(RuntimeWarning, match="monitor different figures"):
        assert compare(unvalidated, unvalidated, make_scored("other", 0.5)).best.name == "other"


def test_a_tie_is_told():
    assert "ties with b" in str(compare(make_scored("a", 0.5), make_scored("b", 0.5)))


def test_a_lucky_batch_is_no_best_but_a_rare_measurement_is():
    lucky, sound = make_record("lucky", epochs=0), make_record("sound", epochs=0)
    rare = np.full(500, np.nan)
    rare[[99, 199, 299]] = 0.5, 0.9, 0.6
    add_steps(lucky, loss=np.where(np.arange(500) == 70, 0.0, 1.0), test_accuracy=rare)
    add_steps(sound, loss=np.full(500, 0.5), test_accuracy=[*[np.nan] * 499, 0.8])
    assert compare(lucky, sound).columns["best loss"] == pytest.approx([49 / 50, 0.5])
    assert compare(lucky, sound).best.name == "sound"
    assert compare(lucky, sound, monitor="test_accuracy").best.name == "lucky"


def test_the_manuals_search_prunes_and_agrees_on_the_winner(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "comparing.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(def objective.*?)```", manual, re.DOTALL)[1]
    assert len(example.splitlines()) == 10
    seeded = partial(optuna.create_study, sampler=optuna.samplers.RandomSampler(seed=0))
    monkeypatch.setattr(optuna, "create_study", seeded)
    monkeypatch.chdir(tmp_path)
    mx.random.seed(0)
    names = {"wb": wb, "optim": optim, "optuna": optuna, "x": X[:80], "y": Y[:80]}
    names["make_model"] = lambda: nn.Linear(8, 2)
    exec(example, names)

    study, comparison = names["study"], wb.compare("runs")
    by_rate = sorted(comparison.runs, key=lambda run: run.settings["learning_rate"])
    trials = sorted(study.trials, key=lambda trial: trial.params["rate"])
    statuses = {"PRUNED": "stopped", "COMPLETE": "finished"}
    assert [run.status for run in by_rate] == [statuses[trial.state.name] for trial in trials]
    assert any(run.status == "stopped" and len(run.history["loss"]) < 4 for run in by_rate)
    assert comparison.best is by_rate[trials.index(study.best_trial)]
    assert min(comparison.columns["best val_loss"]) == study.best_value


def test_a_lone_row_does_not_hide_a_figures_best_stretch():
    def watched(scores):
        with wb.watch(nn.Linear(1, 1), runs_dir=None) as session:
            for score in scores:
                session.log(test_accuracy=score)
        return session.run

    runs = watched([0.8] * 10), watched([0.5] * 4 + [0.95] * 4 + [0.5] * 2)
    assert wb.compare(runs, monitor="test_accuracy").best is runs[1]


def test_a_direction_that_fit_only_guessed_names_no_winner():
    metrics = {"top1": lambda output, y: output.argmax(axis=1) == y}
    options = {"metrics": metrics, "runs_dir": None, "compile": False}
    trainer = wb.Trainer(nn.Linear(8, 2), optim.SGD(0.1), "cross_entropy", **options)
    with pytest.warns(UserWarning, match="lower is assumed"):
        comparison = wb.compare([trainer.fit(X, Y, monitor="top1", verbose=False)])
    with pytest.raises(wb.WorkbenchError, match="better low or high"):
        _ = comparison.best
