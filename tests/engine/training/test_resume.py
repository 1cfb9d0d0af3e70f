"""`fit(resume=...)`, `save` and `load`, against a run that was never broken."""

import contextlib
import shutil
from pathlib import Path

import mlx.nn as nn
import mlx.optimizers as optim
import pytest

import workbench as wb
from tests.engine.resumable import (
    STEPS_PER_EPOCH,
    X,
    Y,
    annealed_trainer,
    fit,
    make_trainer,
    outcome,
)

FIXTURES = Path(__file__).parents[2] / "fixtures"


def raising_at(step, error):
    def callback(event):
        if isinstance(event, wb.StepFinished) and event.step == step:
            raise error

    return callback


def unbroken(options=None, **arguments):
    trainer = make_trainer(None, **(options or {}))
    return outcome(trainer, fit(trainer, **arguments))


def assert_resumes(path, expected, options=None, **arguments):
    """With other weights and no seed, so that all of the state has to come from the folder."""
    trainer = make_trainer(path.parent, weights_seed=1, **{"seed": None, **(options or {})})
    run = fit(trainer, resume=path, **arguments)
    assert outcome(trainer, run) == expected
    assert outcome(trainer, wb.load_run(run.path)) == expected
    return trainer, run


@pytest.mark.parametrize(
    ("step", "error"),
    [
        (1, KeyboardInterrupt),
        (4, wb.StopTraining),
        (STEPS_PER_EPOCH, wb.StopTraining),
        (STEPS_PER_EPOCH, KeyboardInterrupt),
        (7, ZeroDivisionError),
        (15, ZeroDivisionError),
    ],
)
def test_a_run_broken_at_any_step_goes_on_exactly(tmp_path, step, error):
    with contextlib.suppress(error):
        fit(make_trainer(tmp_path), epochs=3, callbacks=[raising_at(step, error)])
    (path,) = tmp_path.iterdir()
    _, run = assert_resumes(path, unbroken(epochs=3), epochs=3)
    assert (run.path, run.status) == (path, "finished")


@pytest.mark.parametrize(
    "options", [{"accumulate": 2}, {"precision": "bfloat16"}, {"compile": False}]
)
def test_training_features_go_on_exactly(tmp_path, options):
    stop = raising_at(4, wb.StopTraining)
    path = fit(make_trainer(tmp_path, **options), epochs=3, callbacks=[stop]).path
    assert_resumes(path, unbroken(options, epochs=3), options, epochs=3)


@pytest.mark.parametrize(
    ("first", "total"),
    [
        ({"epochs": 1}, {"epochs": 3}),
        ({"steps": 7}, {"steps": 13}),
        ({"steps": 5}, {"steps": 13}),
        ({"steps": 7}, {"epochs": 2}),
        ({"epochs": 2}, {"epochs": 2}),
    ],
)
def test_a_finished_run_goes_on_to_a_new_total(tmp_path, first, total):
    assert_resumes(fit(make_trainer(tmp_path), **first).path, unbroken(**total), **total)


def test_early_stopping_remembers_its_patience(tmp_path):
    expected = unbroken(epochs=40, callbacks=[wb.EarlyStopping(patience=3)])
    last = len(expected["steps"]["loss"])
    assert last < 40 * STEPS_PER_EPOCH
    callbacks = [wb.EarlyStopping(patience=3), raising_at(last - 7, KeyboardInterrupt)]
    with contextlib.suppress(KeyboardInterrupt):
        fit(make_trainer(tmp_path), epochs=40, callbacks=callbacks)
    (path,) = tmp_path.iterdir()
    assert_resumes(path, expected, epochs=40, callbacks=[wb.EarlyStopping(patience=3)])


def test_placement_comes_back_and_opens_without_that_gpu(tmp_path):
    first = make_trainer(tmp_path, device="gpu", gpu=wb.SimulatedGPU())
    first.place("layers.4", "cpu")
    path = fit(first, steps=3).path
    second = make_trainer(tmp_path, device="gpu", gpu=wb.SimulatedGPU())
    fit(second, steps=4, resume=path)
    assert second.placement == first.placement
    assert fit(make_trainer(tmp_path, device="auto"), steps=6, resume=path).step == 6


def test_a_generator_function_goes_on_from_the_middle_of_an_epoch(tmp_path):
    def batches():
        yield from ((X[at : at + 10], Y[at : at + 10]) for at in range(0, 50, 10))

    whole, broken = make_trainer(None), make_trainer(tmp_path)
    expected = outcome(whole, whole.fit(batches, epochs=2, verbose=False))
    path = broken.fit(batches, steps=7, verbose=False).path
    assert outcome(broken, broken.fit(batches, epochs=2, resume=path, verbose=False)) == expected


def test_running_fit_again_is_a_new_run_from_the_current_weights(tmp_path):
    trainer = make_trainer(tmp_path)
    first, second = fit(trainer, epochs=3), fit(trainer, epochs=1)
    assert first.path != second.path and second.step == STEPS_PER_EPOCH
    assert trainer.optimizer.step.item() == 4 * STEPS_PER_EPOCH


def test_a_run_stands_for_its_folder(tmp_path):
    trainer = make_trainer(tmp_path)
    assert fit(trainer, steps=2, resume=fit(trainer, steps=1)).step == 2
    with pytest.raises(wb.CheckpointError, match="not stored"):
        fit(trainer, resume=fit(make_trainer(None), steps=1))


def test_a_saved_trainer_trains_on_like_the_original(tmp_path):
    original, other = make_trainer(None), make_trainer(None, weights_seed=1)
    original.place("layers.0", "cpu")
    fit(original, steps=3)
    original.save(tmp_path / "saved")
    expected = outcome(original, fit(original, steps=3))
    other.load(tmp_path / "saved")
    assert other.placement == original.placement
    assert outcome(other, fit(other, steps=3)) == expected


def test_a_refused_resume_changes_neither_the_trainer_nor_the_run(tmp_path):
    run = fit(make_trainer(tmp_path), epochs=1)
    other = wb.Trainer(nn.Linear(4, 2), optim.Adam(0.1), "cross_entropy", runs_dir=tmp_path)
    before = outcome(other, run)
    with pytest.raises(wb.CheckpointError, match="weight is only in the model"):
        fit(other, epochs=2, resume=run.path)
    assert outcome(other, wb.load_run(run.path)) == before
    assert list(tmp_path.iterdir()) == [run.path]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("length", [{"epochs": 3}, {"steps": 12}])
def test_with_no_length_a_run_goes_on_to_the_stored_one(tmp_path, length):
    run = fit(make_trainer(tmp_path), callbacks=[raising_at(7, wb.StopTraining)], **length)
    assert_resumes(run.path, unbroken(**length))


@pytest.mark.parametrize("length", [{}, {"epochs": 1}, {"steps": 3}])
def test_a_length_that_is_passed_is_said_so_and_leaves_the_run_alone(tmp_path, caplog, length):
    path = fit(make_trainer(tmp_path), epochs=2).path
    before = files_in(path)
    assert_resumes(path, unbroken(epochs=2), **length)
    assert "Nothing was trained" in caplog.text and files_in(path) == before


@pytest.mark.parametrize("x", [X[:30], X + 1], ids=["fewer rows", "other values"])
def test_other_data_is_said_so_and_goes_on_in_a_new_run(tmp_path, caplog, x):
    path = fit(make_trainer(tmp_path), steps=7).path
    before = files_in(path)
    options = {"batch_size": 9, "validation_split": 0.2, "verbose": False}
    run = make_trainer(tmp_path).fit(x, Y[: len(x)], steps=9, resume=path, **options)
    assert "other data" in caplog.text and files_in(path) == before
    assert run.path != path and wb.load_run(run.path).step == 9


def test_rules_that_are_set_before_a_resume_hold_beside_the_stored_ones(tmp_path):
    first, second = (make_trainer(tmp_path, device="gpu", gpu=wb.SimulatedGPU()) for _ in "12")
    first.place("layers.4", "cpu")
    second.place("layers.0", "cpu")
    fit(second, steps=4, resume=fit(first, steps=3).path)
    assert [rule["layers"] for rule in second.placement["rules"]] == ["layers.4", "layers.0"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["steps.jsonl", "epochs.jsonl"])
@pytest.mark.parametrize("damage", [b"", b"\0\xff not JSON\n", None])
def test_a_whole_checkpoint_resumes_though_a_curve_is_damaged(tmp_path, name, damage):
    path = fit(make_trainer(tmp_path), steps=7).path
    (path / name).unlink() if damage is None else (path / name).write_bytes(damage)
    trainer, expected = make_trainer(tmp_path, weights_seed=1), unbroken(steps=12)
    run = fit(trainer, steps=12, resume=path)
    assert outcome(trainer, run)["arrays"] == expected["arrays"]
    assert wb.load_run(run.path).steps["loss"][7:].tolist() == expected["steps"]["loss"][7:]


def test_a_checkpoint_in_format_2_opens_and_goes_on(tmp_path):
    run = wb.load_run(shutil.copytree(FIXTURES / "format-2", tmp_path / "run"))
    assert (run.name, run.status, run.step) == ("fixture", "stopped", 7)
    trainer, whole = annealed_trainer(tmp_path), annealed_trainer(None)
    resumed = fit(trainer, resume=run.path)
    assert trainer.model.layers[0].calls == 12
    assert resumed.steps["loss"] == pytest.approx(fit(whole, steps=12).steps["loss"], rel=1e-2)


def test_a_run_stored_in_format_1_opens_and_goes_on(tmp_path):
    run = wb.load_run(shutil.copytree(FIXTURES / "format-1", tmp_path / "run"))
    assert (run.name, run.status, run.step) == ("fixture", "finished", 7)
    assert run.history["val_accuracy"] == pytest.approx([0.7, 0.7])
    assert [(row.layer, row.op, row.count) for row in run.fallbacks] == [("layers.2", "maximum", 7)]
    assert [change.step for change in run._record.placements] == [1, 4]
    assert run._record.plan.hardware.simulated

    trainer = make_trainer(tmp_path, weights_seed=1)
    resumed = fit(trainer, steps=12, resume=run.path)
    assert [rule["layers"] for rule in trainer.placement["rules"]] == ["layers.4"]
    # Another platform rounds differently.
    assert resumed.steps["loss"] == pytest.approx(unbroken(steps=12)["steps"]["loss"], rel=1e-2)
