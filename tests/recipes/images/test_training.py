import csv
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from matplotlib.mathtext import MathTextParser
from mlx.utils import tree_flatten
from scipy.special import softmax
from sklearn import metrics

import workbench as wb
from tests.recipes.images.test_decoding import HEIC
from tests.recipes.samples import write_pictures
from workbench import cli
from workbench.recipes import images
from workbench.recipes.images.__main__ import main as predict
from workbench.recipes.images.folder import Picture
from workbench.recipes.images.results import Results

FIXTURE = Path(__file__).parents[2] / "fixtures" / "pictures" / "classifier-1"
NAMES = ["$\\frac$", "<b>green</b>", 'red, "猫"']
# Three steps make an epoch, and the head trains alone for four of twelve.
CONFIG = replace(images.MINIATURE, head_share=1 / 3, head_rate=0.1, backbone_rate=0.03)
QUIET = {"compile": False, "stats_every": 0}  # The C++ compiler would take most of the time.


def weights(model):
    return {name: np.array(value) for name, value in tree_flatten(model.parameters())}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("data"), [n.replace("/", "") for n in NAMES])


@pytest.fixture(scope="module")
def whole(folder, tmp_path_factory):
    return images.train(
        folder, epochs=4, config=CONFIG, runs_dir=tmp_path_factory.mktemp("runs"), **QUIET
    )


def test_the_head_trains_first_and_then_only_the_last_convolutions(folder):
    pictures = images.load(folder)
    trainer = images.make_trainer(pictures, CONFIG, steps=12, runs_dir=None, **QUIET)
    first, moved = weights(trainer.model), {}

    def look(event):
        if isinstance(event, wb.StepFinished):
            now = weights(trainer.model)
            moved[event.step] = {name for name in now if (now[name] != first[name]).any()}

    callbacks = [images.unfreezing(trainer.model, CONFIG, 12), look]
    trainer.fit(images.Batches(pictures.train, CONFIG, 0), steps=5, callbacks=callbacks)

    head = {"head.weight", "head.bias"}
    last = {f"backbone.stages.1.layers.0.{n}.conv.weight" for n in ("first", "second", "shortcut")}
    assert moved[1] == moved[4] == head and moved[5] == head | last


def test_it_learns_and_leaves_its_results_in_the_run(whole):
    assert whole.figures == {"test_accuracy": 1, "test_balanced": 1}
    stored = wb.load_run(whole.run.path)
    assert {row.name for row in stored.media} == {"confusion", "mistakes"}
    assert {path.name for path in stored.path.glob("*.png")} == {"confusion.png", "mistakes.png"}
    with (stored.path / "predictions.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 3
    assert all(Path(row["file"]).parent.name == row["true"] == row["predicted"] for row in rows)


@pytest.mark.parametrize("step", [2, 3, 4, 8])
def test_a_run_resumes_exactly_from_either_phase(folder, whole, tmp_path, monkeypatch, step):
    def unfreezing(*arguments, real=images.unfreezing):
        def then_stop(event, unfreeze=real(*arguments)):  # noqa: B008
            unfreeze(event)
            if isinstance(event, wb.StepFinished) and event.step == step:
                raise wb.StopTraining

        return then_stop

    monkeypatch.setattr(images, "_report", lambda *_: None)  # Drawing is slow.
    train = partial(images.train, folder, config=CONFIG, runs_dir=tmp_path, **QUIET)
    with monkeypatch.context() as patch:
        patch.setattr(images, "unfreezing", unfreezing)
        stopped = train(epochs=4).run
    assert stopped.step == step

    resumed = train(resume=stopped.path)

    np.testing.assert_array_equal(resumed.run.steps["loss"], whole.run.steps["loss"])
    np.testing.assert_equal(weights(resumed.trainer.model), weights(whole.trainer.model))


def test_resuming_on_other_pictures_or_at_another_size_is_refused(folder, whole, tmp_path):
    other = write_pictures(tmp_path, [path.name for path in sorted(folder.iterdir())], seed=1)
    with pytest.raises(wb.CheckpointError, match="other pictures"):
        images.train(other, config=CONFIG, resume=whole.run.path)
    with pytest.raises(wb.CheckpointError, match="size=16, not 224"):
        images.train(folder, large=True, resume=whole.run.path)


def test_the_command_trains_with_no_pictures_to_validate_on(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(images, "DEFAULT", CONFIG)
    monkeypatch.setattr(images, "make_trainer", partial(images.make_trainer, **QUIET))
    data = write_pictures(tmp_path / "data", count=3)
    words = ["train", "images", "--data", str(data), "--runs-dir", str(tmp_path), "--json"]
    assert cli.main([*words, "--steps", "2"]) == 0
    summary = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert summary["steps"] == 2 and "test_accuracy" in summary
    assert images.Classifier.load(summary["run"]).classes == ["blue", "green", "red"]


def test_another_process_predicts_from_the_saved_folder_alone(folder, whole, tmp_path):
    names = sorted(path.name for path in folder.iterdir())
    files = sorted(write_pictures(tmp_path / "new", names, count=1, seed=2).glob("*/*"))
    saved = shutil.copytree(whole.run.path / "classifier", tmp_path / "copy")
    logits = whole.trainer.predict(images.Batches([Picture(f, 0, "") for f in files], CONFIG))

    command = [sys.executable, "-m", "workbench.recipes.images", saved, "gone.jpg", *files]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")

    assert done.returncode == 1 and "gone.jpg cannot be read" in done.stderr
    _, said, probabilities = zip(*(line.split("\t") for line in done.stdout.splitlines()))  # noqa: B905
    assert list(said) == names
    np.testing.assert_allclose(np.float32(probabilities), softmax(logits, 1).max(1), atol=1e-3)


def test_a_classifier_of_version_1_predicts_as_it_did():
    classifier = images.Classifier.load(FIXTURE)
    assert classifier.classes == ["blue", "green", "red"]
    np.testing.assert_allclose(
        classifier.probabilities([HEIC]), [[2.71e-4, 0.0114, 0.988]], rtol=0.1
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "version 2 .* Upgrade"),
        ({"classes": ["blue", "green"]}, "is damaged"),
        ({"size": 10**6}, "is damaged"),
        ("weights.safetensors", "is damaged"),
        ("classifier.json", "is damaged"),
    ],
)
def test_a_newer_or_damaged_classifier_is_refused(tmp_path, change, words):
    saved = shutil.copytree(FIXTURE, tmp_path / "copy")
    if isinstance(change, dict):
        manifest = saved / "classifier.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    else:
        (saved / change).write_bytes((saved / change).read_bytes()[:-40])
    with pytest.raises(wb.CheckpointError, match=words):
        images.Classifier.load(saved)
    assert predict([str(saved), str(HEIC)]) == 1


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_the_figures_are_those_of_scikit_learn():
    random = np.random.default_rng(0)
    truth, chances = random.choice(3, 60, p=[0.7, 0.2, 0.1]), random.dirichlet(np.ones(4), 60)
    results = Results("abcd", [Picture(HEIC, label, "") for label in truth], chances)
    pair = truth, chances.argmax(axis=1)

    np.testing.assert_array_equal(results.confusion(), metrics.confusion_matrix(*pair))
    expected = metrics.accuracy_score(*pair), metrics.balanced_accuracy_score(*pair)
    assert tuple(results.figures().values()) == pytest.approx(expected)
    wrong = [row for row in range(60) if pair[0][row] != pair[1][row]]
    assert list(results.mistakes()) == sorted(wrong, key=lambda row: chances[row, truth[row]])


def test_names_are_drawn_as_plain_text(tmp_path, monkeypatch):
    monkeypatch.setattr(MathTextParser, "parse", lambda _, text, *__, **___: pytest.fail(text))
    path = shutil.copy(HEIC, tmp_path / "$5 or $6.heic")
    results = Results(NAMES, [Picture(path, 0, "")], np.array([[0.1, 0.2, 0.7]]))
    for drawing in (results.draw_confusion(), results.draw_mistakes()):
        assert np.ptp(drawing) > 200
