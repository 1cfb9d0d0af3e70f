"""Writing a record and reading it back, whole, cut short or damaged."""

import json
import math
import os
import shutil
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.errors import CheckpointError
from workbench.records.events import PlacementChanged
from workbench.records.logs import Fallback, Finding
from workbench.records.plan import Hardware, Plan, PlannedLayer, PlannedOp
from workbench.records.record import RunRecord
from workbench.records.rows import Rows
from workbench.records.store import RunWriter, load_run, writer
from workbench.records.store.reader import read_record

HARDWARE = Hardware("a CPU", "a stand-in", simulated=True)


def new_record(name="digits"):
    return RunRecord(name, HARDWARE, {"batch_size": 32, "versions": {"mlx": "0.32.5"}})


def add_steps(record, count):
    for step in range(record.step + 1, record.step + count + 1):
        record.add_step({"loss": step}, step / 10, 32)


def stored(runs_dir, lines=3):
    """A finished run with two steps on each line, whose loss is the step's number."""
    record = new_record()
    store = RunWriter(record, runs_dir)
    for _ in range(lines):
        add_steps(record, 2)
        store.flush()
    record.set_status("finished")
    store.close()
    return record.path


def assert_strict_json(folder):
    for path in folder.glob("*.json*"):
        text = path.read_text()
        for document in text.splitlines() if path.suffix == ".jsonl" else [text]:
            json.loads(document, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def test_everything_in_a_record_comes_back(tmp_path):
    record = new_record('a "name"\n<b>é\ud800')
    store = RunWriter(record, tmp_path)
    record.total_steps, record.memory, record.error = 9, 1234, "it broke"
    record.placements.append(PlacementChanged(1, "start", {"rules": [{"layers": "*"}]}))
    record.fallbacks.add([Fallback("a", "svd", "dtype", "gpu", "cpu", "no", "fix", "f:1")], 2, 3)
    record.findings.append(Finding("dead", "a", 2, "Lower the rate."))
    record.plan = Plan(
        Rows(PlannedOp, [PlannedOp("a", "addmm", "gpu", "rule", "float32", (2, 3), "f:1")]),
        Rows(PlannedLayer, [PlannedLayer("a", None, "Linear", 6, 6, None, "gpu", "rule")]),
        HARDWARE,
    )
    add_steps(record, 3)
    record.add_epoch({"loss": 0.1, "val_loss": math.inf})
    record.set_status("failed")
    store.close()
    record.attach("check", {"rows": [{"error": -math.inf, "text": "NaN", "ok": None}]})

    loaded = read_record(record.path)
    compared = {"values", "clock", "epochs", "fallbacks", "changed", "refresh", "id", "began"}
    for name in vars(record).keys() - compared - {"media", "layer_stats", "owns_folder", "read_as"}:
        assert getattr(loaded, name) == getattr(record, name), name
    for name in ("values", "clock", "epochs"):
        np.testing.assert_equal(getattr(loaded, name).columns(), getattr(record, name).columns())
    assert loaded.fallbacks.rows() == record.fallbacks.rows()
    assert_strict_json(record.path)


values = st.dictionaries(st.sampled_from(["loss", "", 'a"\n', "first"]), st.floats(width=32))
values |= st.dictionaries(st.sampled_from(["loss", "ü"]), st.floats())


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.lists(values, max_size=4), max_size=5))
def test_any_values_come_back_exactly_while_following(stretches):
    with tempfile.TemporaryDirectory() as folder:
        record = new_record()
        store = RunWriter(record, Path(folder))
        follower = load_run(record.path)
        for stretch in stretches:
            for step in stretch:
                record.add_step(step, record.step / 7, 1)
            store.flush()
            assert follower.step == record.step
            for name, column in record.values.columns().items():
                assert np.array_equal(follower.steps[name], column, equal_nan=True)
        assert_strict_json(record.path)


def test_a_run_is_running_while_its_writer_lives_and_crashed_after(tmp_path):
    record = new_record()
    store = RunWriter(record, tmp_path)
    follower, news = load_run(record.path), []
    follower._record.changed.connect(lambda: news.append(follower.status))
    assert follower.status == "running"
    add_steps(record, 5)
    record.set_status("paused")
    assert (follower.status, follower.step) == ("paused", 5)
    store.close()
    assert follower.status == load_run(record.path).status == "crashed"
    assert news == ["paused", "crashed"]


def test_a_forked_child_does_not_keep_a_run_alive(tmp_path):
    record = new_record()
    store = RunWriter(record, tmp_path)
    (started, start), (ended, end) = os.pipe(), os.pipe()
    with warnings.catch_warnings(action="ignore"):  # Forking with threads is deprecated.
        child = os.fork()
    if not child:
        os.write(start, b".")
        os.read(ended, 1)
        os._exit(0)
    os.read(started, 1)
    before = load_run(record.path).status
    store.close()
    after = load_run(record.path).status
    os.write(end, b".")
    os.waitpid(child, 0)
    assert (before, after) == ("running", "crashed")


def test_steps_are_written_by_the_clock_not_one_by_one(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(writer, "monotonic", lambda: now[0])
    record = new_record()
    RunWriter(record, tmp_path)
    add_steps(record, 100)
    assert load_run(record.path).step == 1
    now[0] = 1.0
    add_steps(record, 1)
    assert load_run(record.path).step == 101


def test_many_short_lines_are_packed_at_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_APPENDS", 2)
    path = stored(tmp_path, lines=5)
    assert len((path / "steps.jsonl").read_text().splitlines()) == 1
    assert load_run(path).steps["loss"].tolist() == list(range(1, 11))


@pytest.mark.parametrize("name", ["../up", "/abs", "", ".", "a\0b", "名前" * 300, "x:y\\z"])
def test_a_name_is_text_never_a_path(tmp_path, name):
    record = new_record(name)
    RunWriter(record, tmp_path / "runs").close()
    assert list(tmp_path.glob("*/*")) == [record.path]
    assert load_run(record.path).name == name


def test_runs_started_together_never_share_a_folder(tmp_path):
    records = [new_record() for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda record: RunWriter(record, tmp_path).close(), records))
    assert sorted(record.path for record in records) == sorted(tmp_path.iterdir())


def test_curves_cut_at_any_byte_give_the_steps_before_the_cut(tmp_path):
    path = stored(tmp_path)
    whole = (path / "steps.jsonl").read_bytes()
    for length in range(0, len(whole) - 1, 7):
        (path / "steps.jsonl").write_bytes(whole[:length])
        with pytest.warns(RuntimeWarning, match="cut short"):
            run = load_run(path)
        assert list(run.steps.get("loss", [])) == list(range(1, run.step + 1))


@pytest.mark.parametrize("junk", ["\0\0\0", "[]", '{"first":3,"count":2,"values":{},"clock":{}}'])
def test_a_damaged_line_loses_only_its_own_steps(tmp_path, junk):
    path = stored(tmp_path)
    lines = (path / "steps.jsonl").read_text().splitlines()
    lines[-2] = junk
    (path / "steps.jsonl").write_text("\n".join(lines))
    with pytest.warns(RuntimeWarning, match="1 damaged"):
        np.testing.assert_equal(load_run(path).steps["loss"], [1, 2, np.nan, np.nan, 5, 6])


def test_files_saved_again_on_windows_read_the_same(tmp_path):
    path = stored(tmp_path)
    for file in path.glob("*.json*"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    with warnings.catch_warnings(action="error"):
        assert load_run(str(path) + "/").steps["loss"].tolist() == [1, 2, 3, 4, 5, 6]


def test_a_damaged_log_does_not_cost_the_curves(tmp_path):
    path = stored(tmp_path)
    (path / "log.json").write_text("{")
    with pytest.warns(RuntimeWarning, match=r"log\.json is damaged"):
        assert load_run(path).step == 6


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:40], r"run\.json is damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"hardware"', '"other"'), "damaged.*hardware"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer format 2.*Upgrade"),
    ],
)
def test_a_bad_description_names_its_cause(tmp_path, edit, message):
    file = stored(tmp_path) / "run.json"
    file.write_text(edit(file.read_text()))
    with pytest.raises(CheckpointError, match=message):
        load_run(file.parent)


def test_a_wrong_path_points_to_the_runs_nearby(tmp_path):
    path = stored(tmp_path)
    for wrong in (tmp_path, str(path)[:-1]):
        with pytest.raises(CheckpointError, match=path.name):
            load_run(wrong)
    with pytest.raises(CheckpointError, match="None is not a path"):
        load_run(None)


def test_an_unusable_runs_dir_gives_one_warning(tmp_path):
    (tmp_path / "file").touch()
    record = new_record()
    with pytest.warns(RuntimeWarning, match="could not be stored") as caught:
        store = RunWriter(record, tmp_path / "file" / "runs")
        add_steps(record, 3)
        store.close()
    assert (len(caught), record.path) == (1, None)


def test_removing_a_live_run_harms_neither_writer_nor_follower(tmp_path):
    record = new_record()
    store = RunWriter(record, tmp_path)
    follower = load_run(record.path)
    shutil.rmtree(record.path)
    with pytest.warns(RuntimeWarning) as caught:
        add_steps(record, 3)
        store.close()
    assert (len(caught), follower.status) == (1, "crashed")
