"""Folders in COCO's format, as tools export them and as they break."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

import workbench as wb
from tests.recipes.mask_rcnn.folders import document, rectangle, write
from workbench.recipes.mask_rcnn import load
from workbench.recipes.mask_rcnn.data import coco
from workbench.recipes.mask_rcnn.data.annotations import Broken, read_instance
from workbench.recipes.mask_rcnn.data.samples import compress

TRAIN = "annotations/instances_train2017.json"


def assert_is_the_folder(dataset):
    assert dataset.classes == ["ring", "crème"]
    wide, grey, empty = dataset.train
    (polygon, crowd), (ring,) = wide.instances, grey.instances
    assert [(i.label, i.box, i.crowd) for i in (polygon, crowd, ring)] == [
        (2, (4, 5, 20, 15), False),
        (1, (0, 0, 2, 30), True),
        (1, (2, 10, 18, 40), False),
    ]
    np.testing.assert_array_equal(polygon.mask(), rectangle(30, 40, 4, 5, 20, 15))
    np.testing.assert_array_equal(crowd.mask(), rectangle(30, 40, 0, 0, 2, 30))
    assert ring.mask().sum() == 16 * 30 - 6 * 10 and not ring.mask()[25, 9]
    assert not empty.instances
    assert wide.pixels().shape == (30, 40, 3)
    np.testing.assert_array_equal(grey.pixels(), np.full((50, 20, 3), 77))
    assert empty.pixels()[0, 0].tolist() == [0, 0, 255]


@pytest.mark.parametrize(
    ("file", "images"),
    [
        ("annotations/instances_{}2017.json", "{}2017"),
        ("annotations/instances_{}.json", "images/{}"),
        ("{}/_annotations.coco.json", "{}"),
        ("{}/labels.json", "{}/data"),
        ("{}.JSON", "images"),
    ],
)
def test_layouts(tmp_path, file, images):
    write(tmp_path, file=file, images=images)
    for stray in ("._train.json", "captions_train2017.json"):
        (tmp_path / stray).write_text("?")
    dataset = load(tmp_path)
    assert_is_the_folder(dataset)
    assert len(dataset.held_out) == 3


def test_one_file_is_split_and_two_unnamed_ones_are_not_guessed_at(tmp_path):
    write(tmp_path, file="result.json", images="images")
    for path in (tmp_path, tmp_path / "result.json"):
        dataset = load(path)
        assert len(dataset.held_out) == 1
        assert sorted(sample.height for sample in dataset.train + dataset.held_out) == [16, 30, 50]
    (tmp_path / "other.json").write_text('{"images": []}')
    with pytest.raises(wb.DataError, match=r"other\.json, result\.json\), and it is unclear"):
        load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_other_tools_write_it(tmp_path, encoding):
    content = document()
    wide, grey, _ = content["images"]
    wide.update(file_name="C:\\Users\\me\\wide.jpg", height=30.0, width="40", id="7")
    del grey["height"], grey["width"]
    polygon, crowd, point, ring = content["annotations"]
    polygon.update(segmentation=polygon["segmentation"][0], category_id=90.0, iscrowd="0")
    point.update(segmentation=[])
    crowd["segmentation"]["size"] = ["30", "40"]
    content["categories"][1]["name"] = " ring "
    del ring["bbox"], ring["iscrowd"], ring["id"]
    text = json.dumps(content, ensure_ascii=False, indent=1).replace("\n", "\r\n")
    (write(tmp_path) / TRAIN).write_bytes(text.encode(encoding))
    assert_is_the_folder(load(tmp_path))


def test_the_validation_file_may_number_its_categories_differently(tmp_path):
    content, path = document(), write(tmp_path) / TRAIN.replace("train", "val")
    content["categories"] = [{"id": 3, "name": "crème"}, {"id": 90, "name": "ring"}]
    path.write_text(json.dumps(content))
    assert [i.label for i in load(tmp_path).held_out[0].instances] == [1, 2]
    content["categories"][0]["name"] = "cat"
    path.write_text(json.dumps(content))
    with pytest.raises(wb.DataError, match=r"annotation 101, of wide\.jpg, is a 'cat'"):
        load(tmp_path)


def test_photographs_are_turned_and_deep_greys_keep_their_contrast(tmp_path):
    folder = write(tmp_path) / "train2017"
    sideways, exif = Image.new("RGB", (30, 40)), Image.Exif()
    sideways.paste("white", (0, 0, 30, 16))
    exif[ExifTags.Base.Orientation] = 6  # The stored top is the right.
    sideways.save(folder / "wide.jpg", exif=exif)
    ramp = np.linspace(0, 4095, 50).astype(np.uint16)[:, None].repeat(20, 1)
    Image.fromarray(ramp).save(folder / "grey.png")
    wide, grey, _ = (sample.pixels() for sample in load(tmp_path).train)
    assert wide.shape == (30, 40, 3) and wide[:, 26:].min() > 200 and wide[:, :22].max() < 50
    np.testing.assert_allclose(grey[:, 0, 0], np.linspace(0, 255, 50), atol=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"category_id": 4}, "category_id 4"),
        ({"segmentation": []}, "no segmentation"),
        ({"segmentation": "mask.png"}, "not polygons or run lengths"),
        ({"segmentation": [[1, 2, 3, 4, 5]]}, "polygon of 5 numbers"),
        ({"segmentation": [[1, 2, 3, None, 5, 6]]}, "list of numbers"),
        ({"segmentation": [[1, 2, 3, 4, 5, 1e9]]}, "far outside"),
        ({"segmentation": {"size": [40, 30], "counts": [1200]}}, "size [40, 30]"),
        ({"segmentation": {"size": [30, 40], "counts": [5, 5]}}, "add up to 10"),
        ({"segmentation": {"size": [30, 40], "counts": "55"}}, "add up to 10"),
        ({"segmentation": {"size": [30, 40], "counts": "5 5"}}, "not COCO's run lengths"),
        ({"bbox": [4, 5, -1, 3]}, "[left, top, width, height]"),
        ({"bbox": [0.1, 0.17, 0.4, 0.33]}, "in pixels"),
        ({"bbox": [4, 5, 20, 15]}, "about [4.0, 5.0, 16.0, 10.0]"),
        ({"iscrowd": "no"}, "iscrowd 'no'"),
    ],
)
def test_a_broken_annotation_is_named(tmp_path, change, message):
    content = document()
    content["annotations"][0].update(change)
    named = rf"train2017\.json, annotation 100, of wide\.jpg, .*{re.escape(message)}"
    with pytest.raises(wb.DataError, match=named):
        load(write(tmp_path, content))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c["images"][1].update(file_name="gone.png"), "image 0 is the file 'gone.png'"),
        (lambda c: c["images"][1].update(id=7), "position 2 has the id 7"),
        (lambda c: c["images"][1].update(height=51), "grey.png is 20 x 50 pixels"),
        (lambda c: c["images"][1].pop("file_name"), "image 0 has no file_name"),
        (lambda c: c["annotations"][3].update(image_id=5), "has the image_id 5"),
        (lambda c: c["annotations"].append(None), "position 5 has no image_id"),
        (lambda c: c["annotations"].clear(), "no object to learn"),
        (lambda c: c.pop("categories"), "lists no categories"),
    ],
)
def test_a_broken_file_is_explained(tmp_path, damage, message):
    content = document()
    damage(content)
    with pytest.raises(wb.DataError, match=re.escape(message)):
        load(write(tmp_path, content))


def test_unreadable_and_oversized_files_are_named(tmp_path, monkeypatch):
    for path, message in [(tmp_path, "has no annotations"), (tmp_path / "x", "does not exist")]:
        with pytest.raises(wb.DataError, match=message):
            load(path)
    image = write(tmp_path) / "train2017/grey.png"
    image.write_bytes(image.read_bytes()[:50])
    with pytest.raises(wb.DataError, match=r"grey\.png cannot be read as an image"):
        load(tmp_path).train[1].pixels()
    monkeypatch.setattr(coco, "MAX_OBJECTS", 1)
    with pytest.raises(wb.DataError, match="limit of 1 objects"):
        load(tmp_path)
    (tmp_path / TRAIN).write_text('{"images": [\n')
    with pytest.raises(wb.DataError, match=r"train2017\.json is not JSON .*line 2"):
        load(tmp_path)
    monkeypatch.setattr(coco, "MAX_BYTES", 5)
    with pytest.raises(wb.DataError, match="the most is 5"):
        load(tmp_path)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 2**32 - 1), st.sampled_from([0.001, 0.05, 0.5, 0.999]))
def test_compressed_masks_from_pycocotools_come_back_the_same(seed, density):
    mask = np.random.default_rng(seed).random((70, 90)) < density
    mask[3, 3] = True
    runs = {"size": [70, 90], "counts": compress(mask)["counts"].decode()}
    np.testing.assert_array_equal(read_instance({"segmentation": runs}, 1, 70, 90).mask(), mask)


anything = st.recursive(
    st.none() | st.integers(-3, 12) | st.floats() | st.text("019Ao", max_size=9),
    lambda inner: (
        st.lists(inner, max_size=8)
        | st.fixed_dictionaries({"size": st.just([4, 5]), "counts": inner})
    ),
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(anything, st.none() | anything)
def test_any_annotation_is_read_or_explained(segmentation, bbox):
    try:
        instance = read_instance({"segmentation": segmentation, "bbox": bbox}, 1, 4, 5)
    except Broken as problem:
        assert str(problem).startswith("has ")
    else:
        assert instance is None or instance.mask().shape == (4, 5)
