import csv
import itertools
import json
import math
import os
import shutil
import time
import tracemalloc
from pathlib import Path

import mlx.nn as nn
import numpy as np
import pytest

import workbench as wb
from tests.widgets.models import X, Y, make_trainer
from tests.widgets.records import add_steps, make_record, make_scored
from workbench.errors import WorkbenchError
from workbench.records import sources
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
        (itertools.repeat(run_of()), f"limit is {MAX_RUNS}"),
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


def store(record, folder):
    RunWriter(record, folder).close()
    return record.path


def test_new_columns_give_way_to_a_figure_of_the_same_name():
    record = make_scored("a", 0.5)
    add_steps(record, **{"date": [7.0], "best val_loss": [8.0]})
    columns = compare([Run(record)]).columns
    assert (columns["date"], columns["run date"]) == ([7], [record.began])
    assert (columns["best val_loss"], columns["best val_loss (2)"]) == ([8], [0.5])


def test_the_date_is_when_the_run_began(tmp_path):
    record = make_scored("a", 0.5)
    record.began = "2021-02-03 04:05:06"
    paths = [store(record, tmp_path), tmp_path / "old-20200102-030405-2", tmp_path / "renamed"]
    for path in paths[1:]:
        shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1", path)
    os.utime(paths[2] / "plan.json", (0, time.mktime((2019, 5, 6, 7, 8, 9, 0, 0, -1))))
    columns = compare(paths).columns
    assert columns["date"] == ["2021-02-03 04:05:06", "2020-01-02 03:04:05", "2019-05-06 07:08:09"]
    assert columns["folder"] == list(map(str, paths))


def test_damaged_runs_are_skipped_with_a_notice(tmp_path):
    names = ("sound", "torn", "headless", "odd", "scratched")
    paths = {name: store(make_scored(name, 0.5), tmp_path) for name in names}
    (paths["torn"] / "run.json").write_text('{"format": "mlx-w')
    (paths["headless"] / "run.json").unlink()
    content = json.loads((paths["odd"] / "run.json").read_text())
    (paths["odd"] / "run.json").write_text(json.dumps(content | {"settings": {"changes": [3]}}))
    (paths["scratched"] / "log.json").write_text("?")
    with pytest.warns(RuntimeWarning, match="Skipped torn") as caught:
        comparison = compare(tmp_path)
    assert (len(caught), comparison.labels) == (1, ("scratched", "sound"))
    for name, notice in zip(sorted(names[1:]), comparison.notices, strict=True):
        assert paths[name].name in notice
        assert notice in str(comparison)
    with pytest.raises(wb.CheckpointError, match="damaged"):
        compare(paths["torn"])


def test_runs_past_the_budget_are_let_go_and_read_again_when_they_change(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "KEPT_BYTES", 0)
    records = [make_record(f"run{n}", epochs=0) for n in range(4)]
    for n, record in enumerate(records):
        add_steps(record, loss=np.full(10_000, 4.0 - n))
        store(record, tmp_path)
    tracemalloc.start()
    comparison = compare(tmp_path)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 10_000 * 3 * 8  # The columns of one run.
    assert (comparison.best.name, comparison.best.path) == ("run3", records[3].path)
    assert comparison.best.steps["loss"].tolist() == [1.0] * 10_000
    assert repr(comparison.best) == repr(Run(records[3]))

    add_steps(records[0], loss=np.zeros(50))
    store(records[0], tmp_path)
    assert compare(tmp_path).best.name == "run0"


def test_many_runs_with_long_names_print_briefly_with_the_best_first():
    name = "a long name " * 30
    runs = [Run(make_scored(name, 1 / n, config={"note": name * n})) for n in range(1, 101)]
    lines = str(compare(runs)).splitlines()
    assert "(100)" in lines[2]
    assert len(lines) < 80
    assert max(map(len, lines[1:-3])) <= 120
    assert "to_pandas() has 80 more runs." in lines


def test_a_frame_keeps_a_formula_as_it_is_and_exports_it_as_text():
    runs = [run_of("=1+1", config={"note": "@A1", "shift": -1}), run_of("b", config={"shift": 2})]
    frame = compare(runs).to_pandas()
    assert frame.loc["=1+1", "config.note"] == "@A1"
    assert frame.attrs["note"]
    row, _ = csv.DictReader(frame.sort_values("config.shift").to_csv().splitlines())
    assert (row["run"], row["config.note"], row["config.shift"]) == ("'=1+1", "'@A1", "-1")
