"""Which checkpoints a run writes and keeps, and reopening it."""

import resource
import shutil

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

from workbench.engine.checkpoints import Contents, layout, load, schedule
from workbench.engine.checkpoints.schedule import Checkpointer, reopen
from workbench.engine.checkpoints.snapshot import Snapshot
from workbench.errors import CheckpointError
from workbench.records.logs import Fallback, Finding
from workbench.records.plan import Hardware
from workbench.records.record import RunRecord
from workbench.records.store import load_run
from workbench.records.store.writer import RunWriter


def build(seed=0):
    mx.random.seed(seed)
    model = nn.Sequential(nn.Linear(64, 64).freeze(), nn.BatchNorm(64), nn.Linear(64, 1))
    return Contents(model, optim.SGD(0.1))


class Training:
    """Stands for the loop: a step is an epoch, and sets the last bias to the step's number."""

    def __init__(self, runs_dir, contents=None, record=None):
        self.contents = contents or build()
        self.record = record or RunRecord("run", Hardware("cpu"), {})
        self.checkpointer = Checkpointer(self.record, runs_dir, self.contents, self.extras)
        self.checkpointer.checkpoint("start")

    def extras(self):
        return {"step": self.record.step, "epochs_done": len(self.record.epochs)}

    def epochs(self, losses):
        for loss in losses:
            self.contents.model.layers[2].bias[0] = self.record.step + 1
            self.record.add_step({"loss": loss}, self.record.step, 1)
            self.checkpointer.checkpoint("step")
            self.record.add_epoch({"loss": -loss, "val_loss": loss})
            self.checkpointer.checkpoint("epoch")
        return self

    def finish(self):
        self.checkpointer.checkpoint("end")
        self.record.set_status("finished")
        return self.crash()

    def crash(self):
        self.checkpointer.close()
        return self.record.path


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Time stands still unless a test moves it, so checkpoints are free."""
    now = [0.0]
    monkeypatch.setattr(schedule, "monotonic", lambda: now[0])
    return now


def accept(extras):
    pass


def stored_steps(run):
    return [int(path.name.rpartition("-")[2]) for path in layout.checkpoints_in(run)]


def weights(checkpoint):
    return mx.load(str(checkpoint / layout.WEIGHTS))


def test_the_latest_two_and_the_best_are_kept(tmp_path):
    run = Training(tmp_path).epochs([5, 1, float("nan"), 4, 3]).crash()
    assert stored_steps(run) == [5, 4, 2]
    assert weights(run / "best")["layers.2.bias"].item() == 2
    assert load(run / "latest", build(), accept)["step"] == 5


def test_a_step_is_stored_only_every_few_minutes(tmp_path, clock):
    training = Training(tmp_path)
    for clock[0] in (60, 121, 180):
        training.record.add_step({"loss": 1}, clock[0], 1)
        training.checkpointer.checkpoint("step")
    assert stored_steps(training.crash()) == [2, 0]


def test_short_epochs_are_not_all_written_but_the_best_one_is(tmp_path, clock, monkeypatch):
    write, written = Snapshot.write, []

    def slow_write(snapshot, path):
        clock[0] += 1
        written.append(snapshot.step)
        write(snapshot, path)

    monkeypatch.setattr(Snapshot, "write", slow_write)
    run = Training(tmp_path).epochs([9, 8, 2, 7, 3, 6]).finish()
    assert written == [0, 1, 3, 6]
    assert weights(run / "best")["layers.2.bias"].item() == 3


def test_frozen_weights_are_only_a_fingerprint(tmp_path):
    run = Training(tmp_path).epochs([1]).finish()
    assert {name.rpartition(".")[0] for name in weights(run / "latest")} == {"layers.1", "layers.2"}
    assert "layers.1.running_mean" in weights(run / "latest")
    with pytest.raises(CheckpointError, match=r"other frozen weights: layers\.0\.weight"):
        load(run, build(seed=1), accept)


def test_a_frozen_array_that_changes_is_stored_even_after_a_resume(tmp_path):
    training = Training(tmp_path)
    frozen = training.contents.model.layers[0]
    frozen.bias[3] = 7.0
    frozen.weight = frozen.weight * 1
    run = training.epochs([1]).crash()
    contents = build()
    Training(tmp_path, contents, reopen(run, contents, accept)[0]).epochs([1, 1, 1]).finish()
    assert weights(run / "latest")["layers.0.bias"][3].item() == 7
    assert "layers.0.weight" not in weights(run / "latest")


def test_a_damaged_latest_checkpoint_gives_way_and_what_followed_is_dropped(tmp_path):
    training = Training(tmp_path).epochs([3, 2])
    training.record.findings += [Finding("kept", "", 2, ""), Finding("later", "", 3, "")]
    training.record.fallbacks.add([Fallback(*"abcdefgh")], step=1, count=3)
    run = training.epochs([1]).crash()
    (run / "latest" / layout.STATE).write_bytes(b"")
    contents = build()
    with pytest.warns(RuntimeWarning, match="latest checkpoint is damaged.*step-2"):
        record, extras = reopen(run, contents, accept)
    assert (record.step, extras["step"], contents.model.layers[2].bias.item()) == (2, 2, 2)
    assert Training(tmp_path, contents, record).epochs([7]).finish() == run
    loaded = load_run(run)
    assert loaded.steps["loss"].tolist() == loaded.history["val_loss"] == [3, 2, 7]
    assert [finding.code for finding in loaded.findings] == ["kept"]
    assert loaded.fallbacks[0].count == 2
    assert stored_steps(run) == [3, 3, 2]


def test_going_on_from_an_earlier_checkpoint_leaves_the_run_as_it_was(tmp_path):
    run = Training(tmp_path).epochs([1, 2, 3]).finish()
    contents = build()
    branch = Training(tmp_path, contents, reopen(run / "best", contents, accept)[0]).epochs([9])
    assert load_run(branch.finish()).steps["loss"].tolist() == [1, 9]
    assert load_run(run).steps["loss"].tolist() == [1, 2, 3]


def test_a_copied_run_goes_on_with_true_links(tmp_path):
    copied = shutil.copytree(Training(tmp_path).epochs([2]).finish(), tmp_path / "copy")
    contents = build()
    Training(tmp_path, contents, reopen(copied, contents, accept)[0]).epochs([1]).finish()
    assert weights(copied / "best")["layers.2.bias"].item() == 2


def test_a_live_run_is_refused(tmp_path):
    training = Training(tmp_path)
    for path in (training.record.path, training.record.path / "latest"):
        with pytest.raises(CheckpointError, match="still running"):
            reopen(path, build(), accept)


def test_a_run_with_only_curves_cannot_be_resumed(tmp_path):
    record = RunRecord("watched", Hardware("cpu"), {})
    writer = RunWriter(record, tmp_path)
    record.add_step({"loss": 1}, 1, 1)
    writer.close()
    assert load_run(record.path).step == 1
    with pytest.raises(CheckpointError, match="no checkpoint"):
        reopen(record.path, build(), accept)


def test_a_full_disk_gives_one_warning_and_storing_goes_on_when_there_is_room(tmp_path):
    training = Training(tmp_path).epochs([3])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(RuntimeWarning, match="could not be stored") as caught:
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
        try:
            training.epochs([2, 2, 2])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(caught) == 1
    assert load(training.record.path, build(), accept)["step"] == 1
    run = training.epochs([1]).finish()
    assert load_run(run).steps["loss"].tolist() == [3, 2, 2, 2, 1]
    assert not list(run.rglob(".*"))
