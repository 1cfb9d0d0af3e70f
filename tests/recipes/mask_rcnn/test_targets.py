"""Sampling and mask targets, against the rules spelled out box by box."""

import mlx.core as mx
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.recipes.mask_rcnn import references
from tests.recipes.mask_rcnn.references import random_boxes
from workbench.recipes.mask_rcnn.targets import CROWD, MaskTargets, Sampler


def sample(boxes, objects, labels, count=8, positives=3, rescue=False):
    sampler = Sampler(count, positives, low=0.2, high=0.4, rescue=rescue)
    batch = [mx.array(np.float32(boxes)), mx.array(np.float32([objects])), mx.array([labels])]
    targets = sampler(*batch)
    return type(targets)(*(np.array(values[0]) for values in targets))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 2**32 - 1), st.integers(1, 40), st.integers(1, 12))
def test_samples_obey_the_thresholds_and_the_quota(seed, size, count):
    rng = np.random.default_rng(seed)
    boxes, objects = (random_boxes(rng, (n,), 20) + np.float32([0, 0, 9, 9]) for n in (size, 3))
    labels = rng.integers(0, 3, 3).tolist()
    overlaps = np.array([[references.iou(box, other) for other in objects] for box in boxes])
    overlaps *= np.array(labels) > 0
    best = overlaps.max(1)

    targets = sample(boxes, objects, labels, count, positives=(count + 1) // 2)

    positives = min((best >= 0.4).sum(), (count + 1) // 2)
    used = min(positives + (best < 0.2).sum(), count)
    assert targets.used.tolist() == [slot < used for slot in range(len(targets.used))]
    assert len(set(targets.indices[:used])) == used
    assert (best[targets.indices[positives:used]] < 0.2).all()
    assert not targets.labels[positives:].any()
    for slot, index in enumerate(targets.indices[:positives]):
        match = overlaps[index].argmax()
        assert best[index] >= 0.4
        assert (targets.matches[slot], targets.labels[slot]) == (match, labels[match])
        wanted = references.encode(objects[match], boxes[index])
        np.testing.assert_allclose(targets.deltas[slot], wanted, atol=1e-4)


def test_every_candidate_gets_its_turn():
    mx.random.seed(0)
    boxes = [[0, 0, 9, 9]] * 5 + [[20, 20, 30, 30]] * 5
    drawn = [sample(boxes, [[0, 0, 9, 9]], [1], count=2, positives=1).indices for _ in range(60)]
    assert set(np.concatenate(drawn)) == set(range(10))


def test_boxes_in_a_crowd_and_empty_boxes_are_not_sampled():
    boxes = [[0, 0, 40, 40], [5, 5, 9, 9], [50, 50, 60, 60], [70, 70, 70, 70]]
    targets = sample(boxes, [[0, 0, 40, 40]], [CROWD])
    assert targets.indices[targets.used].tolist() == [2]
    assert not targets.labels.any()


def test_an_object_too_small_for_any_anchor_gets_its_best_one():
    boxes, tiny = [[0, 0, 30, 30], [0, 0, 16, 16], [40, 40, 50, 50]], [[2, 2, 5, 5], [9, 9, 9, 9]]
    assert not sample(boxes, tiny, [2, 1]).labels.any()
    targets = sample(boxes, tiny, [2, 1], rescue=True)
    assert targets.indices[targets.labels > 0].tolist() == [1]
    assert targets.labels[0] == 2


def test_a_mask_target_is_the_image_under_the_region():
    masks = np.random.default_rng(0).random((2, 2, 8, 8)) < 0.5
    objects = np.array([[[0, 0, 8, 8], [10, 4, 18, 12]]] * 2, np.float32)
    regions = np.array([[[7, 6, 19, 18]], [[2, 1, 14, 13]]], np.float32)
    matches = [[1], [0]]
    wanted = MaskTargets(12)(*map(mx.array, (regions, matches, objects, masks)))
    canvas = np.zeros((2, 20, 20), bool)
    canvas[0, 4:12, 10:18], canvas[1, :8, :8] = masks[0, 1], masks[1, 0]
    np.testing.assert_array_equal(wanted[:, 0], [canvas[0, 6:18, 7:19], canvas[1, 1:13, 2:14]])
