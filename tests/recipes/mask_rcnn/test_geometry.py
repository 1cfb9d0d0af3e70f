"""Box coding, suppression, ROIAlign, anchors and pasting, against plain references."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.recipes.mask_rcnn import references
from tests.recipes.mask_rcnn.references import random_boxes
from workbench.recipes.mask_rcnn import Config, boxes
from workbench.recipes.mask_rcnn.anchors import Anchors
from workbench.recipes.mask_rcnn.detections import Detections, Paste
from workbench.recipes.mask_rcnn.roi_align import ROIAlign, assign_levels
from workbench.recipes.mask_rcnn.suppression import suppress

seeds = st.integers(0, 2**32 - 1)
quick = settings(derandomize=True, deadline=None, max_examples=40)


@quick
@given(seeds)
def test_overlaps_and_coding(seed):
    rng = np.random.default_rng(seed)
    ours, theirs = (random_boxes(rng, (6,)) + np.float32([0, 0, 2, 2]) for _ in range(2))
    overlaps = [[references.iou(a, b) for b in theirs] for a in ours]
    np.testing.assert_allclose(boxes.iou(mx.array(ours), mx.array(theirs)), overlaps, atol=1e-5)
    deltas = [references.encode(a, b) for a, b in zip(ours, theirs, strict=True)]
    np.testing.assert_allclose(boxes.encode(mx.array(ours), mx.array(theirs)), deltas, atol=1e-4)
    np.testing.assert_allclose(boxes.decode(mx.array(deltas), mx.array(theirs)), ours, atol=1e-3)


def test_empty_boxes_and_wild_deltas_stay_finite():
    point, box = mx.array([[5.0, 5, 5, 5]]), mx.array([[0.0, 0, 9, 9]])
    assert boxes.iou(point, point).item() == boxes.iou(point, box).item() == 0
    wild = mx.full((1, 4), 1e4)
    for value in (boxes.encode(point, box), boxes.encode(box, point), boxes.decode(wild, box)):
        assert np.isfinite(value).all()


@quick
@given(seeds, st.integers(1, 30), st.integers(1, 35), st.sampled_from([0.113, 0.317, 0.71]))
def test_suppression_is_the_greedy_one(seed, size, count, threshold):
    rng = np.random.default_rng(seed)
    given_boxes = random_boxes(rng, (3, size), side=6).round()  # With twins, and empty ones.
    usable = rng.random((3, size)) < [[0], [0.7], [1]]
    groups = rng.integers(rng.integers(1, 3), size=(3, size))
    indices, real = suppress(
        mx.array(given_boxes), mx.array(usable), threshold, count, mx.array(groups)
    )
    for image in range(3):
        kept = references.suppress(given_boxes[image], usable[image], threshold, groups[image])
        assert real[image].tolist() == [place < len(kept) for place in range(count)]
        assert indices[image, : len(kept)].tolist() == kept[:count]
    assert indices.max().item() < size


@pytest.mark.parametrize(("bins", "samples"), [(7, 1), (3, 2), (2, 3)])
def test_roi_align_and_its_gradient(bins, samples):
    rng = np.random.default_rng(bins)
    shapes = [(16, 12), (8, 6), (4, 3)]
    levels = [rng.normal(size=(2, *shape, 3)).astype(np.float32) for shape in shapes]
    regions = random_boxes(rng, (2, 9), side=48)
    regions[0, :4] = [(9, 9, 9, 9), (-20, -9, 70, 90), (0, 0, 48, 64), (3, 5, 23, 25)]
    cotangent = rng.normal(size=(2, 9, bins, bins, 3)).astype(np.float32)
    align = ROIAlign(Config(roi_size=8, bin_samples=samples), bins)

    (crops,), gradients = mx.vjp(
        lambda *maps: align(list(maps), mx.array(regions)),
        [mx.array(level) for level in levels],
        [mx.array(cotangent)],
    )

    expected, expected_gradients = np.zeros(cotangent.shape), [np.zeros(x.shape) for x in levels]
    for place, level, cell, weight in references.roi_align_terms(shapes, regions, bins, samples, 8):
        expected[place] += weight * levels[level][cell]
        expected_gradients[level][cell] += weight * cotangent[place]
    np.testing.assert_allclose(crops, expected, atol=1e-4)
    for gradient, wanted in zip(gradients, expected_gradients, strict=True):
        assert wanted.any()
        np.testing.assert_allclose(gradient, wanted, atol=1e-4)


def test_levels_follow_the_pyramid_paper():
    sides = mx.array([0, 111, 112, 223, 224, 448, 5000.0])[:, None]
    levels = assign_levels(sides * mx.array([0, 0, 1, 1]), 56, 4)
    assert (levels + 2).tolist() == [2, 2, 3, 3, 4, 5, 5]  # A side of 224 belongs to level 4.


def test_anchors_are_in_the_order_of_the_features():
    config = Config(widths=(8, 8), anchor_size=10, anchor_ratios=(0.25, 1.0))
    expected = []
    for stride, side, rows, columns in [(4, 10, 2, 4), (8, 20, 1, 2)]:
        for row, column in np.ndindex(rows, columns):
            x, y = (column + 0.5) * stride, (row + 0.5) * stride
            for w, h in [(side * 2, side / 2), (side, side)]:
                expected.append([x - w / 2, y - h / 2, x + w / 2, y + h / 2])
    assert Anchors(config)([mx.zeros((1, 2, 4, 8)), mx.zeros((1, 1, 2, 8))]).tolist() == expected


def test_pasting_is_a_bilinear_enlargement_into_the_box():
    mask = np.random.default_rng(0).random((7, 7), np.float32)
    expected = np.zeros((40, 60), bool)
    enlarged = Image.fromarray(mask).resize((31, 19), Image.Resampling.BILINEAR)
    expected[5:24, 20:51] = np.array(enlarged) >= 0.5
    pasted = Paste()(mx.array([mask.tolist()] * 2), mx.array([[20.0, 5, 51, 24], [0] * 4]), 40, 60)
    np.testing.assert_array_equal(pasted[0], expected)
    assert not pasted[1].any()


def test_detections_are_suppressed_within_a_class_and_use_its_deltas():
    regions = mx.array([[[10.0, 10, 50, 50], [11, 11, 51, 51], [0, 0, 0, 0]]])
    chances = mx.array([[[0.09, 0.9, 0.01], [0.1, 0.5, 0.4], [0.01, 0.98, 0.01]]])
    deltas = mx.zeros((1, 3, 2, 4))
    deltas[0, 1, 1, 0] = 1  # A tenth of the width.
    found, scores, labels = Detections(Config(detections=3))(regions, mx.log(chances), deltas)
    assert labels.tolist() == [[1, 2, 0]]
    np.testing.assert_allclose(scores, [[0.9, 0.4, 0]], atol=1e-6)
    np.testing.assert_allclose(found, [[[10, 10, 50, 50], [15, 11, 55, 51], [0] * 4]], atol=1e-4)
