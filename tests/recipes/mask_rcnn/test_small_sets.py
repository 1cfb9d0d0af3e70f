"""What `large` does for a few photographs: random views, scaled rates, and exact resuming."""

import json
from dataclasses import replace
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.recipes.mask_rcnn.folders import rectangle
from tests.recipes.mask_rcnn.test_training import SHAPES, TINY
from workbench import cli
from workbench.recipes import mask_rcnn
from workbench.recipes.mask_rcnn.boxes import mirrored
from workbench.recipes.mask_rcnn.data.samples import Instance, Sample, bounds, compress
from workbench.recipes.mask_rcnn.detections import rescored, without_doubles
from workbench.recipes.mask_rcnn.optimizer import AdamW

CROPPED = replace(TINY, crop=0.75, scaled_rates=True, roi_objects=3)


def test_a_view_moves_the_image_the_box_and_the_mask_together():
    mask = rectangle(90, 120, 0, 10, 50, 80) - rectangle(90, 120, 0, 10, 25, 40)
    runs = compress(mask)
    samples = [Sample(90, 120, lambda: mask * 255, [Instance(2, bounds(runs), runs)])] * 60
    batches = mask_rcnn.Batches(samples, mask_rcnn.Config(image_size=160, crop=0.6), seed=0)
    rows = [row for batch in batches for row in zip(*batch, strict=True)]
    assert {labels[0] for _, _, labels, _ in rows} == {2, -1, 0}  # Whole, a sliver, out of view.
    for image, boxes, labels, masks in rows:
        bright = image[..., 0] > 110
        assert image.shape == (96, 96, 3)
        if labels[0] == 2:
            np.testing.assert_allclose(boxes[0], bounds(compress(bright)), atol=1)
            inside = Image.fromarray(bright).crop(boxes[0].tolist()).resize(masks[0].shape)
            assert (np.asarray(inside) == masks[0]).mean() > 0.85


def test_held_out_images_are_seen_whole():
    cropped, whole = (list(mask_rcnn.Batches(SHAPES.held_out, c)) for c in (CROPPED, TINY))
    np.testing.assert_equal(cropped, whole)


def test_both_ways_a_mirrored_image_has_mirrored_objects():
    config = replace(TINY, both_ways=True, mask_scoring=True, mask_suppression=True)
    model = mask_rcnn.MaskRCNN(3, config).eval()
    images, regions = mx.random.uniform(0, 255, (1, 32, 32, 3)), mx.array([[[2.0, 4, 20, 30]]])
    model.proposals = lambda *_: regions  # These come from one side only.
    found = model(images)
    regions = mirrored(regions, 32)
    other = model(images[:, :, ::-1])
    np.testing.assert_allclose(found["boxes"], mirrored(other["boxes"], 32), atol=1e-4)
    np.testing.assert_allclose(found["box_masks"], other["box_masks"][..., ::-1], atol=1e-4)


def test_a_doubtful_mask_lowers_its_score_and_its_rank():
    masks = mx.array([[[[0.6, 0.1]], [[1.0, 0.8]], [[0.0, 0.0]]]])
    scores, labels = mx.array([[0.9, 0.8, 0]]), mx.array([[1, 2, 0]])
    found = rescored({"scores": scores, "labels": labels, "box_masks": masks})
    assert found["labels"].tolist() == [[2, 1, 0]]
    np.testing.assert_allclose(found["scores"], [[0.72, 0.54, 0]], rtol=1e-6)


def test_a_mask_that_a_better_one_of_its_class_covers_loses_that_share():
    masks = mx.array([[1, 1, 1, 0], [1, 1, 0, 0], [0, 0, 1, 1], [1, 1, 1, 0], [0, 0, 0, 0]]) > 0
    scores, labels = mx.array([[0.9, 0.8, 0.7, 0.6, 0]]), mx.array([[1, 1, 1, 2, 0]])
    found = without_doubles({"scores": scores, "labels": labels, "masks": masks[None, :, None]})
    assert found["labels"].tolist() == [[1, 2, 1, 1, 0]]
    np.testing.assert_allclose(found["scores"], [[0.9, 0.6, 0.35, 0, 0]], rtol=1e-6)
    np.testing.assert_array_equal(found["masks"][0, 2, 0], masks[2])


@pytest.mark.parametrize(("size", "factor"), [(0.0, 0.25), (0.015, 0.5), (0.06, 2), (1.0, 3)])
def test_the_rate_follows_the_size_of_the_weights(size, factor):
    ours, theirs = (
        kind(rate, weight_decay=0.05, bias_correction=True)
        for kind, rate in [(AdamW, 1e-4), (optim.AdamW, 1e-4 * factor)]
    )
    found = expected = {"weight": mx.full((3, 4), size)}
    for _ in range(3):
        gradients = {"weight": mx.random.normal((3, 4))}
        found = ours.apply_gradients(gradients, found)
        expected = theirs.apply_gradients(gradients, expected)
    np.testing.assert_allclose(found["weight"] - size, expected["weight"] - size, atol=3e-6)


@pytest.mark.parametrize(("images", "held_out"), [(10, 3), (170, 50)])
def test_more_than_a_tenth_of_a_small_set_is_held_out(tmp_path, images, held_out):
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
        for number in range(images):
            Image.fromarray(rectangle(8, 8, 1, 1, 5, 5)).save(tmp_path / folder / f"{number}.png")
    assert len(mask_rcnn.load(tmp_path).held_out) == held_out


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    """Trains with two steps to an epoch, and gives the stored run and its last arrays."""
    monkeypatch.setattr(mask_rcnn, "LARGE", CROPPED)
    monkeypatch.setattr(mask_rcnn, "shapes", lambda: SHAPES)
    monkeypatch.setattr(mask_rcnn, "score", lambda *_: {})
    monkeypatch.setattr(wb, "Trainer", partial(wb.Trainer, compile=False, stats_every=0))

    def run(*words, stop_after=None):
        def stop(event):
            if isinstance(event, wb.StepFinished) and event.step == stop_after:
                raise wb.StopTraining

        monkeypatch.setattr(mask_rcnn, "log_masks", lambda *_: stop)
        common = ["train", "mask-rcnn", "--json", "--device", "cpu", "--runs-dir", str(tmp_path)]
        assert cli.main([*common, *map(str, words)]) == 0
        run = wb.load_run(json.loads(capsys.readouterr().out.splitlines()[-1])["run"])
        files = sorted(max((run.path / "checkpoints").iterdir()).glob("*.safetensors"))
        return run, [{k: np.array(v) for k, v in mx.load(str(f)).items()} for f in files]

    return run


def test_the_command_resumes_bit_for_bit_from_the_middle_of_an_epoch(command):
    whole, expected = command("--large", "--steps", 3, "--seed", 3)
    cut, _ = command("--large", "--steps", 3, "--seed", 3, stop_after=1)
    assert len(cut.steps["loss"]) == 1
    resumed, found = command("--large", "--resume", cut.path)
    assert len(found) == 2 and resumed.history == whole.history
    np.testing.assert_equal(found, expected)


def test_a_large_run_resumes_with_the_sizes_that_it_began_with(tmp_path):
    rows = np.ones((2, 1), np.float32)
    for stored, expected in [(None, mask_rcnn.FIRST_LARGE), (mask_rcnn.LARGE, mask_rcnn.LARGE)]:
        options = {"config": stored, "runs_dir": tmp_path, "compile": False}
        trainer = wb.Trainer(nn.Linear(1, 1), optim.SGD(0.1), "mse", **options)
        run = trainer.fit(rows, rows, verbose=False)
        for resume in (run, str(run.path), max((run.path / "checkpoints").iterdir())):
            assert mask_rcnn._large_config(resume) is expected
