"""The whole model through the trainer: empty batches, refusals, the profile and the check."""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten

import workbench as wb
from benchmarks.planted import alarms
from workbench.recipes import mask_rcnn
from workbench.recipes.mask_rcnn.data.samples import Instance, Sample, compress

TINY = mask_rcnn.Config(
    image_size=32,
    widths=(8, 8),
    channels=8,
    anchor_size=8,
    anchor_samples=16,
    candidates=16,
    proposals=4,
    roi_samples=6,
    mask_samples=2,
    roi_size=6,
    hidden=16,
    mask_layers=1,
    detections=3,
    batch_size=2,
)
TERMS = ["rpn_class", "rpn_box", "class", "box", "mask"]
PARTS = {
    *("backbone", "pyramid", "anchors", "rpn", "anchor_targets", "proposals", "roi_targets"),
    *("box_align", "box_head", "mask_targets", "mask_align", "mask_head"),
}
SHAPES = mask_rcnn.shapes(4, 2)


def make(**options):
    return mask_rcnn.make_trainer(3, TINY, steps=4, runs_dir=None, **{"compile": False, **options})


def fit(trainer):
    batches, held_out = (mask_rcnn.Batches(part, TINY) for part in (SHAPES.train, SHAPES.held_out))
    run = trainer.fit(batches, epochs=2, validation_data=held_out, verbose=False)
    assert not alarms(run)
    return run


def batch():
    return next(iter(mask_rcnn.Batches(SHAPES.train, TINY)))


def weights(trainer):
    return {name: np.array(value) for name, value in tree_flatten(trainer.model.parameters())}


def part_of(row):
    return row.layer.partition(".")[0]


@pytest.mark.parametrize(
    ("label", "box"),
    [(0, [0, 0, 0, 0]), (1, [9, 9, 9, 9]), (2, [4, 4, 4, 20]), (-1, [0, 0, 32, 32])],
    ids=["no objects", "a point", "a line", "all crowd"],
)
def test_a_batch_with_no_positive_region_gives_finite_losses_and_weights(label, box):
    images, boxes, labels, masks = batch()
    boxes[:], labels[:] = box, label
    trainer = make()
    steps = trainer.fit([(images, boxes, labels, masks)], verbose=False).steps
    assert [steps[term][0] for term in ("rpn_box", "box", "mask")] == [0, 0, 0]
    assert (steps["class"][0] > 0) == (steps["rpn_class"][0] > 0) == (label >= 0)
    assert np.isfinite(steps["loss"]).all()
    assert all(np.isfinite(value).all() for value in weights(trainer).values())


def test_it_learns_to_find_the_objects_of_one_image():
    pixels, instances = np.zeros((96, 128, 3), np.uint8), []
    for label, (left, top) in enumerate([(8, 12), (68, 36)], 1):
        mask = np.zeros((96, 128), bool)
        mask[top : top + 48, left : left + 48] = np.tri(48) if label == 1 else True
        pixels[mask, label] = 255
        instances.append(Instance(label, (left, top, left + 48, top + 48), compress(mask)))
    samples = [Sample(96, 128, pixels.copy, instances)]
    config = replace(TINY, widths=(16, 16), channels=16, hidden=64, anchor_samples=128)
    config = replace(
        config, image_size=64, anchor_size=12, proposals=8, roi_samples=12, mask_samples=4
    )
    trainer = mask_rcnn.make_trainer(2, config, steps=1, runs_dir=None, compile=False)
    assert mask_rcnn.score(trainer, samples)["mask_ap50"] < 0.5

    # A plain loop, which is many times faster here than compiling or tracing every step.
    model, arrays = trainer.model, list(map(mx.array, *mask_rcnn.Batches(samples, config)))
    gradients = nn.value_and_grad(model, lambda: sum(model.losses(*arrays).values()))
    optimizer = optim.Adam(3e-3)
    for step in range(1, 501):  # About 150 do, by the luck of the samples.
        optimizer.update(model, gradients()[1])
        mx.eval(model.state, optimizer.state)
        if step % 50 == 0:
            figures = mask_rcnn.score(trainer, samples)
            if min(figures["box_ap"], figures["mask_ap"]) > 0.6:
                return
    pytest.fail(f"After 500 steps on one image: {figures}")


def test_only_a_part_that_is_placed_leaves_the_gpu(gpu):
    trainer = make(gpu=gpu, fallback="error")
    trainer.place("proposals", "cpu")
    ops = trainer.plan(batch()).ops
    assert {part_of(row) for row in ops if row.device == "cpu"} == {"proposals"}
    assert {part_of(row) for row in ops if row.device == "gpu"} >= PARTS - {"proposals"}
    assert trainer.predict(batch()[0])["masks"].shape == (2, 3, 32, 32)


def test_refusals_in_sampling_and_roi_align_cost_nothing_but_a_row_each():
    gpu = wb.SimulatedGPU(refuse={"random.uniform": "eval", "take": "eval"})
    refusing, on_cpu = make(gpu=gpu), make(device="cpu", cpu_kernels="stock")
    initial = weights(on_cpu)
    run, expected = fit(refusing), fit(on_cpu)

    assert run.status == "finished" and len(run.history["val_mask"]) == 2
    assert sorted((row.layer, row.op) for row in run.fallbacks) == [
        ("anchor_targets", "random.uniform"),
        ("box_align", "take"),
        ("mask_align", "take"),
        ("mask_targets", "take"),
        ("roi_targets", "random.uniform"),
    ]
    assert {(row.first_step, row.count) for row in run.fallbacks} == {(1, 4)}
    assert run.history == expected.history
    np.testing.assert_equal(weights(refusing), weights(on_cpu))
    assert all((value != initial[name]).any() for name, value in weights(on_cpu).items())


def test_no_shape_depends_on_the_data_so_training_and_inference_compile():
    model, arrays = mask_rcnn.MaskRCNN(3, TINY), [mx.array(part) for part in batch()]
    # Tracing is what would fail. Evaluating would add a minute of building fused CPU kernels.
    state = [mx.random.state, model.state]
    assert list(mx.compile(model.losses, state, state)(*arrays)) == TERMS
    assert mx.compile(model.eval().__call__, state)(arrays[0])["boxes"].shape == (2, 3, 4)


def test_the_profile_has_every_part_and_changes_nothing():
    trainer = make()
    before = weights(trainer)
    rows = wb.profile(trainer, batch()).layers
    assert {part_of(row) for row in rows if row.forward_ms > 0} >= PARTS
    backward = {part_of(row) for row in rows if row.backward_ms > 0}
    assert backward >= {"backbone", "pyramid", "rpn", "box_align", "mask_align", "mask_head"}
    assert not backward & {"anchors", "anchor_targets", "roi_targets", "mask_targets"}
    np.testing.assert_equal(weights(trainer), before)


def test_the_check_passes_a_sound_device(gpu):
    assert wb.check(make(gpu=gpu), batch()).ok


def test_the_check_finds_a_wrong_gradient_in_roi_align():
    first = wb.check(make(gpu=wb.SimulatedGPU(skew_gradient={"take": 3.0})), batch()).first
    assert first.layer in ("box_align", "mask_align")
    assert (first.op, first.phase, first.device) == ("take", "backward", "gpu")


def test_bfloat16_gives_nearly_the_same_losses():
    half, full = (make(precision=name).evaluate([batch()]) for name in ("bfloat16", "float32"))
    assert half != full
    assert half["rpn_box"] == pytest.approx(full["rpn_box"], rel=0.05)
    assert half["loss"] == pytest.approx(full["loss"], rel=0.2)


def test_images_of_the_wrong_form_are_explained():
    trainer = make()
    with pytest.raises(wb.DataError, match=r"takes \(N, 32, 32, 3\)"):
        trainer.predict(mx.zeros((1, 40, 40, 3)))
    with pytest.raises(wb.DataError, match=r"float64 of shape \(32, 32, 3\)"):
        mask_rcnn.detect(trainer, np.zeros((32, 32, 3)))
