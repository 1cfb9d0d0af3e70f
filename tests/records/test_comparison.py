import math

import mlx.nn as nn
import numpy as np
import pytest

import workbench as wb
from tests.widgets.models import X, Y, make_trainer
from tests.widgets.records import add_steps, make_record
from workbench.errors import WorkbenchError
from workbench.records.comparison import MAX_RUNS, compare
from workbench.records.events import PlacementChanged
from workbench.records.plan import Hardware
from workbench.records.run import Run
from workbench.records.store import RunWriter
from workbench.widgets.saved import run_summary


def run_of(*arguments, **settings):
    return Run(make_record(*arguments, **settings))


def test_figures_and_speed():
    frame = compare([run_of("slow", 2, 0.04), run_of("fast", 3, 0.01)]).to_pandas()
    assert frame.index.tolist() == ["slow", "fast"]
    assert frame["steps"].tolist() == [200, 300]
    np.testing.assert_allclose(frame["step_ms"], [40, 10])
    np.testing.assert_allclose(frame["samples_per_second"], [800, 3200])
    np.testing.assert_allclose(frame["val_loss"], [1 / 4, 1 / 6])
    assert frame.loc["slow", "loss"] == pytest.approx(np.mean(1 / np.arange(161, 201)))
    assert frame.loc["fast", "accuracy"] == pytest.approx(1 - np.mean(1 / np.arange(251, 301)))


def test_only_what_differs_is_listed():
    one = run_of("a", seed=1, batch_size=32, optimizer={"type": "Adam", "rate": 0.1})
    other = run_of(
        "b", hardware=Hardware("Test CPU"), batch_size=32, optimizer={"type": "Adam", "rate": 0.2}
    )
    other._record.placements.append(PlacementChanged(40, "head on cpu", {}))
    columns = compare([one, other]).columns
    assert columns["seed"] == [1, None]
    assert columns["optimizer.rate"] == [0.1, 0.2]
    assert columns["gpu"] == ["simulated", None]
    assert columns["placement"][1] == "no rules; head on cpu from step 40"
    assert not {"batch_size", "optimizer.type", "cpu", "versions.mlx"} & set(columns)


def test_rules_in_force_from_the_first_step_are_a_difference():
    trainers = make_trainer(), make_trainer(compile=False)
    trainers[1].place("head", "cpu", op="matmul")
    runs = [trainer.fit(X, Y, steps=1, verbose=False) for trainer in trainers]
    assert compare(runs).columns["placement"] == ["no rules", "matmul in head on cpu"]


def test_a_metric_or_setting_never_replaces_a_figure_of_the_same_name():
    one, other = run_of("a", steps=7), run_of("b", steps=8)
    add_steps(one._record, seconds=[123.0])
    columns = compare([one, other]).columns
    assert columns["steps"] == [301, 300]
    assert columns["setting steps"] == [7, 8]
    assert columns["final seconds"] == [123, None]


def test_runs_that_share_a_name_get_labels_of_their_own():
    labels = compare([run_of("a"), run_of("a"), run_of("a (1)"), run_of("b")]).labels
    assert labels == ("a (2)", "a (3)", "a (1)", "b")


@pytest.mark.parametrize("count", [1, 6])
def test_it_prints_as_a_table_even_with_no_steps(count):
    text = str(compare([run_of(f"run{index}", epochs=index) for index in range(count)]))
    assert all(f"run{index}" in text for index in range(count))
    assert "step_ms" in text
    assert "simulated" in text


def test_runs_paths_and_a_folder_give_the_same_table(tmp_path):
    runs = [run_of("a", 1), run_of("b", 2)]
    for run in runs:
        RunWriter(run._record, tmp_path).close()
    (tmp_path / "notes").mkdir()
    (tmp_path / ".DS_Store").touch()
    expected = str(compare(runs))
    assert str(compare(tmp_path)) == expected
    assert str(compare(str(tmp_path))) == expected
    assert str(compare(iter([runs[0], str(runs[1].path)]))) == expected
    assert compare(runs[0].path).labels == ("a",)


def test_bad_input_names_its_cause(tmp_path):
    cases = [
        ([], "no runs"),
        (None, "NoneType"),
        ([run_of(), 3], "int"),
        (tmp_path, "not a stored run"),
        (tmp_path / "absent", "does not exist"),
        ([run_of()] * (MAX_RUNS + 1), f"limit is {MAX_RUNS}"),
    ]
    for runs, message in cases:
        with pytest.raises(WorkbenchError, match=message):
            compare(runs)


def test_a_run_of_one_epoch_is_ranked_by_where_it_ended_and_both_speeds_agree():
    records = [make_record(name, epochs=0) for name in ("slow start", "steady")]
    for record, losses in zip(records, ([50.0] * 40 + [0.01] * 360, [0.2] * 400), strict=True):
        add_steps(record, 5.0, loss=losses[:1])  # The first step compiles.
        add_steps(record, 0.01, loss=losses[1:])
        record.add_epoch({"loss": np.mean(losses)})
    columns = compare(map(Run, records)).columns
    assert columns["loss"] == pytest.approx([0.01, 0.2])
    assert columns["step_ms"] + columns["samples_per_second"] == pytest.approx([10, 10, 3200, 3200])


def test_a_figure_that_ended_as_nan_says_so_and_a_gap_is_no_nan(tmp_path):
    with wb.watch(nn.Linear(2, 2), runs_dir=tmp_path) as session:
        session.log(loss=1.0, ratio=0.5, rare=3.0)
        session.log(val_loss=0.5, val_rare=2.0)
        session.log(loss=0.5, ratio=math.nan)
        session.log(val_loss=math.nan)
    for run in (session.run, wb.load_run(session.run.path)):
        assert repr(run).endswith("loss 0.5, ratio nan, rare 3, val_loss nan, val_rare 2")
        columns = compare([run]).columns
        assert [math.isnan(columns[name][0]) for name in ("ratio", "rare")] == [True, False]
        assert run_summary(run._record)[0].count("nan") == 3  # ratio has both columns
