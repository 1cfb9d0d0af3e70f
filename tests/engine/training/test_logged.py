"""`trainer.log` and `session.log`: what is recorded, stored, refused and kept by a resume."""

import asyncio
import errno
import gc
import io
import shutil
import tracemalloc
import warnings
from pathlib import Path

import mlx.core as mx
import numpy as np
import plotly.graph_objects as go
import pytest
from IPython.display import Audio
from PIL import Image

import workbench as wb
from tests.engine.plain import X, Y, fit, mse, network, trainer_for
from workbench.records.media import log as media_log
from workbench.records.run import record_of
from workbench.records.store import writer

NAN = float("nan")
PIXELS = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
WAVE = np.sin(np.arange(800) / 9).astype(np.float32)
FIXTURE = Path(__file__).parents[2] / "fixtures" / "logged"


@pytest.fixture(scope="module")
def ended():
    trainer = trainer_for(network())
    fit(trainer, validation_data=(X, Y))
    return trainer


def logged(trainer, value):
    trainer.log(value=value)
    return trainer.run.media[-1].value


def listed(run):
    return [(row.name, row.step, row.value) for row in run.media]


def logging_to(trainer):
    """Three steps make an epoch. "both" and "note" are logged at steps and at epochs."""

    def callback(event):
        if isinstance(event, wb.StepFinished):
            trainer.log(both=event.step, note=f"step {event.step}")
            if event.step % 2 == 0:
                trainer.log(even=0)
                trainer.log(even=mx.array(event.step, mx.bfloat16) * 10)
        else:
            trainer.log(both=-event.epoch, val_own=event.epoch / 3, note=f"epoch {event.epoch}")

    return callback


def train(runs_dir, **options):
    trainer = trainer_for(network(), runs_dir=runs_dir)
    return fit(trainer, callbacks=[logging_to(trainer)], **options)


def assert_alike(run, expected):
    assert listed(run) == listed(expected)
    np.testing.assert_equal(run.steps, expected.steps)
    np.testing.assert_equal(run.history, expected.history)


def test_numbers_make_curves_and_join_their_epoch_for_every_reader(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 0)
    trainer, seen, followers = trainer_for(network(), runs_dir=tmp_path), [], []

    def look(event):
        followers.append(wb.load_run(trainer.run.path))
        assert [each.step for each in followers] == [trainer.run.step] * len(followers)
        if isinstance(event, wb.EpochFinished):
            seen.append((event.values["both"], trainer.run.history["both"][-1]))

    run = fit(trainer, epochs=2, callbacks=[logging_to(trainer), look])
    assert seen == [(-1, -1), (-2, -2)]
    for each in (run, *followers):
        np.testing.assert_equal(each.steps["even"], [NAN, 20, NAN, 40, NAN, 60])
        assert each.to_pandas()["both"].tolist() == [1, 2, -1, 4, 5, -2]
        assert each.history["val_own"] == [1 / 3, 2 / 3] and "even" not in each.history
        assert [row.value for row in each.media][1:4] == ["step 2", "epoch 1", "step 4"]
        assert "even 60" in repr(each) and each.media == run.media

    trainer.log(test=0.5, note="afterwards")
    for each in (followers[0], wb.load_run(run.path)):
        assert each.steps["test"][-1] == 0.5 and listed(each)[-1] == ("note", 6, "afterwards")
    assert len(list((run.path / "media").iterdir())) == 8


def test_an_epoch_is_stored_whole_when_a_later_callback_fails(tmp_path):
    trainer = trainer_for(network(), runs_dir=tmp_path)
    callbacks = [logging_to(trainer), lambda event: isinstance(event, wb.EpochFinished) and 1 / 0]
    with pytest.raises(ZeroDivisionError):
        fit(trainer, callbacks=callbacks)
    trainer.log(late=1)
    assert wb.load_run(trainer.run.path).history["both"] == [-1]
    assert "late" not in trainer.run.history


def test_a_cell_logs_during_a_background_run_even_before_its_first_step():
    async def main():
        run = trainer.start(X, Y, steps=3, verbose=False)
        trainer.log(before=1, picture=PIXELS)
        return await run

    trainer = trainer_for(network())
    run = asyncio.run(main())
    assert np.isnan(run.steps["before"]).all() and "before 1" in repr(run)
    assert run.media[0].step == 0


@pytest.mark.parametrize("steps", [3, 4])
def test_a_resumed_run_has_what_an_unbroken_one_has(tmp_path, steps):
    first = train(tmp_path, steps=steps)
    resumed = train(tmp_path, steps=9, resume=first.path)
    assert resumed.path == first.path
    for run in (resumed, wb.load_run(resumed.path)):
        assert_alike(run, train(None, steps=9))


def test_an_earlier_checkpoint_gives_a_new_folder_that_can_be_moved(tmp_path):
    first = train(tmp_path / "runs", steps=7)
    earlier = min((first.path / "checkpoints").iterdir())
    branch = train(tmp_path / "runs", steps=8, resume=earlier)
    assert branch.path != first.path
    assert_alike(wb.load_run(first.path), train(None, steps=7))
    shutil.move(branch.path, tmp_path / "moved")
    shutil.rmtree(tmp_path / "runs")
    assert_alike(wb.load_run(tmp_path / "moved"), train(None, steps=8))


def test_a_folder_that_was_resumed_takes_nothing_from_its_old_trainer(tmp_path, caplog):
    trainer = trainer_for(network(), runs_dir=tmp_path)
    path = fit(trainer).path
    assert not list(path.glob("media*")) and not (path / "logged.jsonl").exists()
    fit(trainer_for(network(), runs_dir=tmp_path), epochs=2, resume=path)
    trainer.log(stale=1, text="stale")
    assert "is not stored" in caplog.text
    assert "stale" not in wb.load_run(path).steps and not wb.load_run(path).media


@pytest.mark.parametrize("name", ["loss", "grad_norm", "val_loss"])
def test_a_call_with_a_name_that_is_taken_records_nothing(ended, name):
    with pytest.raises(wb.WorkbenchError, match=f"Cannot log '{name}'"):
        ended.log(**{"good": 1, name: 2})
    assert "good" not in record_of(ended.run).logged


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (WAVE, r"its mean, \(samples, rate\)"),
        (np.zeros((3, 8, 8)), "moveaxis"),
        (np.zeros((2, 8, 8, 3)), "one image of a batch"),
        (np.zeros((0, 8)), r"shape \(0, 8\)"),
        (mx.zeros((10**5, 10**5)), "the limit"),
        (np.ones((2, 2), complex), "real numbers"),
        ("x" * 1_000_001, "the limit"),
        ((16_000, WAVE), r"\(samples, rate\)"),
        ((np.zeros((4, 99)), 16_000), "one clip"),
        ((np.zeros(9, np.int64), 16_000), "int16 or floats"),
        (["a", "b"], "join texts"),
        (None, "NoneType"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_call_with_a_bad_value_records_nothing(ended, value, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        ended.log(good=1, fine="text", bad=value)
    assert "good" not in ended.run.steps and "fine" not in [row.name for row in ended.run.media]


@pytest.mark.parametrize("compile", [True, False])
def test_logging_needs_a_run_and_cannot_be_inside_the_step(compile):
    def objective(model, x, y):
        trainer.log(inside=1)
        return mse(model, x, y)

    trainer = trainer_for(network(), objective=objective, compile=compile)
    with pytest.raises(wb.WorkbenchError, match="has none yet"):
        trainer.log(early=1)
    with pytest.raises(wb.WorkbenchError, match=r"return \(loss, \{name: value\}\)"):
        fit(trainer)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (PIXELS, PIXELS),
        (PIXELS[None] / 255, PIXELS),
        (Image.fromarray(PIXELS), PIXELS),
        (Image.fromarray(PIXELS).quantize(), PIXELS),
        (np.dstack([PIXELS, PIXELS[..., 0]]), np.dstack([PIXELS, PIXELS[..., 0]])),
        (PIXELS[..., :1].astype(np.int64), PIXELS[..., 0]),
        (PIXELS[None, ..., 0], PIXELS[..., 0]),
        (np.eye(2, dtype=bool), [[255, 0], [0, 255]]),
        (mx.array([[0, 0.25]], mx.bfloat16) * 2, [[0, 128]]),
        (np.array([[-0.6, 0.2, 1]]), [[51, 153, 255]]),
        (np.array([[280, 284, 300.0]]), [[0, 51, 255]]),
        (np.array([[1, NAN]]), [[[255, 255, 255], [255, 0, 255]]]),
    ],
)
def test_an_image_comes_back_as_bytes(ended, given, expected):
    np.testing.assert_array_equal(logged(ended, given), np.array(expected, np.uint8), strict=True)


def test_a_changed_image_or_sound_is_said_once(ended, caplog):
    for _ in range(2):
        ended.log(plain=PIXELS / 255, signed=np.array([[-1, NAN]]), loud=(3 * WAVE, 8000))
    image, sound = caplog.messages
    assert "Magenta" in image and "-1 is black" in image and "Divided by 3" in sound


def test_audio_text_and_figures_come_back(ended):
    stereo = np.stack([WAVE, -WAVE])
    for given, expected in [
        ((mx.array(WAVE), 8000), WAVE),
        ((stereo, 8000.0), stereo.T),
        (Audio(stereo, rate=8000, normalize=False), stereo.T),
    ]:
        samples, rate = logged(ended, given)
        assert rate == 8000
        np.testing.assert_allclose(samples, expected, atol=1e-4, strict=True)
    assert logged(ended, "<b>a\r\n\ud800é") == "<b>a\r\n\ud800é"
    np.testing.assert_equal(logged(ended, go.Figure(go.Heatmap(z=stereo))).data[0].z, stereo)
    assert list(ended.run.media.to_pandas()) == ["name", "step", "kind", "value"]


def test_torch_tensors_are_taken(ended):
    torch = pytest.importorskip("torch")
    image = torch.tensor([[0, 0.5]], dtype=torch.bfloat16, requires_grad=True)
    ended.log(mean=image.mean())
    assert logged(ended, image).tolist() == [[0, 128]] and ended.run.steps["mean"][-1] == 0.25


def test_a_session_takes_samples_without_a_step_and_labels_them_with_its_own(tmp_path):
    with wb.watch(network(), runs_dir=tmp_path) as session:
        session.log(text="first")
        session.log(step=100, loss=1, text="with a step")
        session.log(**{"../more": "at the same step"})
        session.log(step=150, text="alone")
        session.log(step=50, loss=2, text="back")
        with pytest.raises(wb.WorkbenchError, match="such as its mean"):
            session.log(loss=mx.ones((4, 4)), accuracy=1)
    for run in (session.run, wb.load_run(session.run.path)):
        assert {k: v.tolist() for k, v in run.steps.items()} == {"step": [100, 50], "loss": [1, 2]}
        assert [row.step for row in run.media] == [0, 100, 100, 150, 50]


@pytest.mark.parametrize("stored", [True, False])
def test_too_many_samples_are_thinned_evenly(tmp_path, monkeypatch, caplog, stored):
    monkeypatch.setattr(
        media_log, "MAX_SAMPLES" if stored else "MAX_HELD_BYTES", 40 if stored else 4000
    )
    with wb.watch(network(), runs_dir=tmp_path if stored else None) as session:
        follower = wb.load_run(session.run.path) if stored else session.run
        session.log(once="kept")
        for step in range(1, 301):
            session.log(loss=0, text=f"{step:100}")
            if step % 50 == 0:
                record_of(session.run).set_status("paused")  # It is written at once.
                record_of(session.run).set_status("running")
                assert follower.media == session.run.media
    assert listed(follower) == [
        ("once", 0, "kept"),
        *(("text", step, f"{step:100}") for step in (*range(1, 301, 8), 300)),
    ]
    assert caplog.text.count("thinned") == 1
    assert not stored or len(list((follower.path / "media").iterdir())) == 40


def test_a_new_name_at_every_step_stays_within_the_limit(monkeypatch):
    monkeypatch.setattr(media_log, "MAX_SAMPLES", 10)
    with wb.watch(network(), runs_dir=None) as session:
        for step in range(50):
            session.log(loss=0, **{f"text {step}": "a"})
    assert 5 <= len(session.run.media) <= 10 and session.run.media[-1].name == "text 49"


def test_stored_samples_leave_memory(tmp_path):
    with wb.watch(network(), runs_dir=tmp_path) as session:
        gc.collect()
        tracemalloc.start()
        for step in range(40):
            session.log(loss=0, text=f"{step:500000}")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 4e6 and int(session.run.media[7].value) == 7


def test_a_full_disk_loses_no_sample_and_ends_nothing(tmp_path, monkeypatch):
    def full(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.warns(RuntimeWarning, match="No space") as caught:
        run = train(tmp_path, steps=4)
    assert len(caught) == 1
    with pytest.warns(RuntimeWarning, match="it has 0 of 6 samples"):
        assert wb.load_run(run.path).status == "finished"
    assert_alike(run, train(None, steps=4))


def test_the_stored_form_opens_and_damage_is_named(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "run")
    run = wb.load_run(folder)
    text, image, sound, figure = run.media
    np.testing.assert_equal(run.steps["score"], [0.1, NAN, 0.5])
    assert (text.value, image.value.tolist()) == ("two\nlines", PIXELS.tolist())
    assert (sound.value[0].tolist(), sound.value[1]) == ([0, 0.5, -1], 8000)
    assert figure.value.data[0].y == (1, 2)

    [picture] = (folder / "media").glob("*.png")
    assert np.array(Image.open(io.BytesIO(picture.read_bytes()))).tolist() == PIXELS.tolist()
    picture.unlink()
    next((folder / "media").glob("*.txt")).write_text("two\nlinez")
    for file in ("media.jsonl", "logged.jsonl"):
        with (folder / file).open("a") as journal:
            journal.write('{"name": 3}\n{"half')
    with pytest.warns(RuntimeWarning, match="1 damaged lines") as caught:
        run = wb.load_run(folder)
    assert len(caught) == 2 and "4 by 5 pixels" in repr(run.media)
    for row, words in zip(run.media, ["is damaged", "is missing"], strict=False):
        with pytest.raises(wb.CheckpointError, match=words):
            _ = row.value
    assert "is missing" in run.to_html(tmp_path / "report.html").read_text()


def test_a_run_that_validates_by_steps_resumes_with_what_it_logged(tmp_path):
    options = {"validate_every": 2, "validation_data": (X, Y)}
    first = train(tmp_path, steps=5, **options)
    resumed = train(tmp_path, steps=8, resume=first.path, **options)
    assert resumed.history["both"] == [-1, -2, -3, -4]
    assert_alike(wb.load_run(resumed.path), train(None, steps=8, **options))


def test_a_score_goes_to_the_run_whose_weights_the_model_has(tmp_path):
    trainer = trainer_for(network(), runs_dir=tmp_path, compile=False)
    first, second = fit(trainer), fit(trainer)
    trainer.load(first.path / "best")
    with pytest.raises(wb.WorkbenchError, match="To log to that run"):
        trainer.log(score=1)
    for score in (2, 3):
        fit(trainer, resume=first.path)
        trainer.load(first.path / "best")
        trainer.log(score=score)
        assert wb.load_run(first.path).steps["score"][-1] == score
    assert "score" not in wb.load_run(second.path).steps
    assert wb.load_run(first.path).history == first.history
    with pytest.raises(wb.WorkbenchError, match="name of a number"):
        trainer.log(score=np.zeros((4, 4)))


@pytest.mark.parametrize("file", ["logged.jsonl", "media.jsonl", "epochs.jsonl"])
def test_a_file_that_was_cut_short_gives_a_warning(tmp_path, file):
    trainer = trainer_for(network(), runs_dir=tmp_path, compile=False)
    run = fit(trainer)
    trainer.log(score=0.5, text="late")
    whole = (run.path / file).read_bytes()
    (run.path / file).write_bytes(whole.rstrip())
    with warnings.catch_warnings(action="error"):
        opened = wb.load_run(run.path)
    assert (opened.steps["score"][-1], opened.media[0].value) == (0.5, "late")
    for cut in (whole[:-10], b""):
        (run.path / file).write_bytes(cut)
        with pytest.warns(RuntimeWarning, match=f"{file} is cut short: it has 0 of 1"):
            wb.load_run(run.path)
