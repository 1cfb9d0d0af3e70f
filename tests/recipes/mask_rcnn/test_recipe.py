"""The generated shapes, the batches, the scores and the command."""

import json
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import workbench as wb
from tests.recipes.mask_rcnn.folders import rectangle, write
from workbench import cli
from workbench.recipes import mask_rcnn
from workbench.recipes.mask_rcnn.data.samples import Instance, Sample, compress
from workbench.recipes.mask_rcnn.scoring import Found, average_precision


def block(left, top, right, bottom, crowd=False):
    corners = left, top, right, bottom
    return Instance(1, corners, compress(rectangle(40, 80, *corners)), crowd)


def test_shapes_repeat_from_their_seed_and_hide_each_other():
    dataset, fewer = mask_rcnn.shapes(30, 5), mask_rcnn.shapes(2, 5)
    assert [s.instances for s in dataset.held_out] == [s.instances for s in fewer.held_out]
    samples = dataset.train + dataset.held_out + mask_rcnn.shapes(5, 0, seed=1).train
    assert len({sample.pixels().tobytes() for sample in samples}) == 40
    assert {len(sample.instances) for sample in samples} == {1, 2, 3, 4}
    square_fills = []
    for sample in samples:
        assert sum(instance.mask() for instance in sample.instances).max() == 1
        for instance in sample.instances:
            mask = instance.mask() > 0
            rows, columns = np.nonzero(mask)
            assert instance.box == (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
            assert sample.pixels()[mask].std(0).max() < 11  # One colour, and the noise.
            if dataset.classes[instance.label - 1] == "square":
                square_fills.append(mask.sum() / (np.ptp(rows) + 1) / (np.ptp(columns) + 1))
    assert min(square_fills) < 0.9 and max(square_fills) == 1


def test_scaling_and_mirroring_move_the_image_the_box_and_the_mask_together():
    mask = rectangle(40, 80, 8, 4, 36, 32) - rectangle(40, 80, 8, 4, 22, 18)
    instances = [Instance(2, (8, 4, 36, 32), compress(mask)), block(60, 0, 80, 9, crowd=True)]
    samples = [Sample(40, 80, lambda: mask * 255, instances)] * 9
    batches = mask_rcnn.Batches(samples, mask_rcnn.Config(image_size=160), seed=0)
    assert [len(batch[0]) for batch in batches] == [4, 4, 1] and len(batches) == 3
    lefts = set()
    for image, boxes, labels, masks in (row for b in batches for row in zip(*b, strict=True)):
        left, top, right, bottom = boxes[0].astype(int)
        np.testing.assert_array_equal(image[top:bottom, left:right, 0] > 127, masks[0])
        assert labels.tolist() == [2, -1] and not image[80:].any()
        lefts.add(left)
    assert lefts == {16, 88}


def test_average_precision_by_hand():
    first, second, crowd = block(0, 0, 10, 10), block(20, 0, 30, 10), block(40, 0, 80, 40, True)
    samples = [Sample(40, 80, None, [first, second, crowd]), Sample(40, 80, None, [])]

    def ap50(*found):
        figures = average_precision(samples, [found, []])
        return figures["box_ap50"], figures["mask_ap50"]

    assert ap50() == (0, 0)
    in_crowd, stray = Found(block(50, 5, 60, 15), 0.9), Found(block(0, 20, 9, 29), 0.9)
    assert ap50(in_crowd, Found(first, 0.8), Found(second, 0.7)) == pytest.approx((1, 1))
    assert ap50(stray, Found(first, 0.8), Found(second, 0.7)) == pytest.approx((2 / 3, 2 / 3))
    wrong_mask = Found(replace(second, runs=stray.instance.runs), 0.7)
    assert ap50(Found(first, 0.8), wrong_mask) == pytest.approx((1, 51 / 101))
    assert np.isnan(average_precision(samples[1:], [[stray]])["mask_ap50"])


@pytest.fixture
def uncompiled():
    mx.disable_compile()
    yield
    mx.enable_compile()


def test_the_command_trains_on_a_coco_folder(tmp_path, capsys, uncompiled):
    folder = write(tmp_path / "données")
    arguments = ["train", "mask-rcnn", "--data", str(folder), "--runs-dir", str(tmp_path / "runs")]
    assert cli.main([*arguments, "--epochs", "2", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (summary["steps"], summary["data"], summary["fallbacks"]) == (2, str(folder), [])
    assert 0 <= summary["box_ap50"] <= 1 and 0 <= summary["mask_ap50"] <= 1
    first, last = wb.load_run(summary["run"]).media
    assert (first.name, first.step, last.step) == ("masks", 1, 2)
    true_masks = last.value[len(last.value) // 2 :]
    assert np.ptp(true_masks, axis=2).any() and not np.ptp(true_masks, axis=2).all()

    (folder / "val2017/grey.png").unlink()
    assert cli.main(arguments) == 1
    assert "'grey.png', which is in none of" in capsys.readouterr().err
