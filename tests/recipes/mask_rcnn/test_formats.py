"""Labelme, VIA and PNG masks against masks drawn by NumPy, and what the readers say."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image, ImageFilter

import workbench as wb
from tests.recipes.mask_rcnn.folders import document, rectangle, write
from workbench.recipes.mask_rcnn import load

LEFT, RIGHT = rectangle(30, 40, 2, 3, 12, 20), rectangle(30, 40, 20, 5, 36, 25)
BAND = rectangle(30, 40, 0, 1, 14, 22) - LEFT + rectangle(30, 40, 18, 3, 38, 27) - RIGHT
CORNERS = [[2, 3], [12, 3], [12, 20], [2, 20]]
Y, X = np.mgrid[:30, :40] + 0.5


def save(path, content=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".png", ".jpg"):
        (content or Image.new("RGB", (40, 30))).save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))


def objects(dataset):
    """Of the first training image."""
    return [(dataset.classes[i.label - 1], i.mask()) for i in dataset.train[0].instances]


def assert_objects(dataset, expected, wrong_pixels=0):
    assert [name for name, _ in objects(dataset)] == [name for name, _ in expected]
    for (_, found), (_, mask) in zip(objects(dataset), expected, strict=True):
        assert (found != mask).sum() <= wrong_pixels


def write_labelme(folder, shapes, count=2):
    for n in range(count):
        save(folder / f"{n}.jpg")
        content = {"imagePath": f"C:\\old\\{n}.jpg", "imageHeight": 30, "imageWidth": 40}
        save(folder / f"{n}.json", {**content, "shapes": shapes})
    return folder


def shape(label, kind, points, **more):
    return {"label": label, "shape_type": kind, "points": points, "group_id": None, **more}


def test_labelme(tmp_path, capsys):
    patch = io.BytesIO()
    Image.new("L", (10, 17), 1).save(patch, "PNG")
    shapes = [
        shape("stem", "polygon", CORNERS, group_id=2),
        shape("leaf", "rectangle", [[36, 25], [20, 5]]),
        shape("stem", "rectangle", [[20, 5], [36, 25]], group_id=2),
        shape("bud", "mask", [[2, 3], [11, 19]], mask=base64.b64encode(patch.getvalue()).decode()),
        shape("tip", "point", [[4, 4]]),
    ]
    dataset = load(write_labelme(tmp_path, shapes))
    assert dataset.classes == ["bud", "leaf", "stem"]
    assert_objects(dataset, [("stem", LEFT | RIGHT), ("leaf", RIGHT), ("bud", LEFT)])
    assert "no area: shape 5 of 0.json" in capsys.readouterr().out

    write_labelme(tmp_path, [shape("o", "circle", [[20, 15], [26, 23]])])
    assert_objects(load(tmp_path), [("o", np.hypot(X - 20, Y - 15) < 10)], wrong_pixels=12)
    (tmp_path / "1.json").write_text('{"shapes": [')
    with pytest.raises(wb.DataError, match=r"1\.json is not JSON"):
        load(tmp_path)


def test_folders_named_for_parts_are_kept_apart(tmp_path, capsys):
    for part, count in {"train": 3, "val": 2, "test": 1}.items():
        write_labelme(tmp_path / part, [shape("leaf", "polygon", CORNERS)], count)
    dataset = load(tmp_path)
    assert (len(dataset.train), len(dataset.held_out)) == (3, 2)
    assert "not used: test/0.json" in capsys.readouterr().out
    write_labelme(tmp_path / "val", [shape("bud", "polygon", CORNERS)], 1)
    with pytest.raises(wb.DataError, match="no training sample of 'bud'"):
        load(tmp_path)


def write_via(folder, regions, wrap=lambda images: images):
    images = {f"{n}.png9": {"filename": f"{n}.png", "regions": regions} for n in range(2)}
    for n in range(3):
        save(folder / f"{n}.png")
    save(folder / "via.json", wrap({**images, "2.png9": {"filename": "2.png", "regions": []}}))
    return folder


def region(attributes, name, **sizes):
    return {"shape_attributes": {"name": name, **sizes}, "region_attributes": attributes}


@pytest.mark.parametrize("form", ["export", "project", "version 1"])
def test_via(tmp_path, capsys, form):
    xs, ys = np.transpose(CORNERS).tolist()
    regions = [
        region({"Class": "stem", "note": "dry"}, "polygon", all_points_x=xs, all_points_y=ys),
        region({"Class": {"leaf": True, "stem": False}}, "rect", x=20, y=5, width=16, height=20),
    ]
    regions = dict(enumerate(regions)) if form == "version 1" else regions
    write_via(tmp_path, regions, lambda i: {"_via_img_metadata": i} if form == "project" else i)
    assert_objects(load(tmp_path), [("stem", LEFT), ("leaf", RIGHT)])
    said = capsys.readouterr().out
    assert "no region: 2.png" in said and "other attributes: note" in said


def test_a_turned_ellipse_and_an_unclear_class(tmp_path):
    sizes = {"cx": 20, "cy": 15, "rx": 14, "ry": 4, "theta": np.pi / 4}
    along, across = (X - 20 + Y - 15) / 2**0.5, (Y - 15 - X + 20) / 2**0.5
    dataset = load(write_via(tmp_path, [region({}, "ellipse", **sizes)]))
    assert_objects(dataset, [("object", np.hypot(along / 14, across / 4) < 1)], wrong_pixels=12)
    with pytest.raises(wb.DataError, match="attributes age, kind, and it is unclear"):
        load(write_via(tmp_path, [region({"kind": "a", "age": "1"}, "ellipse", **sizes)]))


def write_masks(folder, mask, images="PNGImages/{}.png", masks="PedMasks/{}_mask.png", count=2):
    for n in range(count):
        save(folder / images.format(f"Ped{n}"))
        save(folder / masks.format(f"Ped{n}"), mask)
    return folder


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("PNGImages/{}.png", "PedMasks/{}_mask.png"),
        ("segmentation/images/{}.jpg", "segmentation/masks/{}.png"),
        ("{}.jpg", "{}-mask.png"),
        ("labeled_images/{}.jpg", "masks/{}.png"),
        ("images/{}.jpg", "label_images/{}.png"),
    ],
)
def test_masks_are_found_and_some_are_held_out(tmp_path, capsys, images, masks):
    write_masks(tmp_path, Image.fromarray(LEFT + 2 * RIGHT), images, masks, count=20)
    save(tmp_path / "Annotation/Ped0.txt", "# Compatible with PASCAL Annotation Version 1.00")
    save(tmp_path / images.format("alone"))
    dataset = load(tmp_path)
    assert (len(dataset.train), len(dataset.held_out)) == (14, 6)
    assert_objects(dataset, [("object", LEFT), ("object", RIGHT)])
    said = capsys.readouterr().out
    assert "Annotation/Ped0.txt" in said and "alone." in said


def palette(ids, colours=None):
    image = Image.fromarray(ids)
    image.putpalette(colours or np.random.default_rng(0).bytes(768))
    return image


@pytest.mark.parametrize(
    "mask",
    [
        Image.fromarray(255 * (LEFT | RIGHT)),
        Image.fromarray((LEFT | RIGHT) > 0),
        Image.fromarray(LEFT * np.uint16(256) + RIGHT * np.uint16(512)),
        Image.fromarray(np.dstack([RIGHT, 0 * LEFT, LEFT]) * 200),
        palette(LEFT + 2 * RIGHT + 255 * rectangle(30, 40, 12, 3, 14, 20)),
        palette(2 - LEFT - 2 * RIGHT, [255, 0, 0, 0, 255, 0, 0, 0, 0]),
        palette(1 - LEFT - RIGHT, [255, 255, 255, 0, 0, 0]),
        palette(LEFT + RIGHT, [255, 255, 255, 0, 0, 0]),
        Image.fromarray(255 - 255 * (LEFT | RIGHT)),
        Image.fromarray(1 + LEFT + 2 * RIGHT),
        Image.fromarray(LEFT + 2 * RIGHT + 255 * BAND),
        Image.fromarray(np.dstack([LEFT + 2 * RIGHT + 255 * BAND] * 3)),
        Image.fromarray(LEFT + 255 * RIGHT),
    ],
    ids=lambda mask: mask.mode,
)
def test_masks_in_any_mode_give_the_same_objects(tmp_path, mask):
    assert_objects(load(write_masks(tmp_path, mask)), [("object", LEFT), ("object", RIGHT)])


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (Image.fromarray((1 + (Y > 15)).astype(np.uint8)), "no pixel of 0"),
        (Image.fromarray(LEFT[:25]), "annotated as 40 x 25"),
        (Image.fromarray(255 * LEFT).filter(ImageFilter.GaussianBlur(1)), "smoothed"),
    ],
)
def test_a_mask_that_would_mislead_is_refused(tmp_path, mask, message):
    with pytest.raises(wb.DataError, match=message):
        load(write_masks(tmp_path, mask))


@pytest.mark.parametrize(
    ("name", "text", "form"),
    [
        ("a.xml", "<annotation><object><bndbox></bndbox></object></annotation>", "Pascal VOC"),
        ("labels/a.txt", "0 0.5 0.5 0.1 0.1", "YOLO"),
        ("via.csv", "filename,region_shape_attributes", "VIA's CSV"),
        ("tasks.json", '[{"annotations": [{"result": [{"from_name": "a"}]}]}]', "Label Studio"),
        ("masks/other.png", None, "PNG masks, such as"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, name, text, form):
    save(tmp_path / "a.jpg")
    save(tmp_path / name, text)
    with pytest.raises(wb.DataError, match=form):
        load(tmp_path)


def test_coco_says_what_it_took_and_left(tmp_path, capsys):
    save(write(tmp_path) / "annotations/instances_test2017.json", document())
    save(tmp_path / "train2017/new.jpg")
    load(tmp_path)
    said = " ".join(capsys.readouterr().out.split())
    for words in (
        "3 train, 3 held out. class train held out ring 1 1 crème 1 1",
        "no area: annotation 102",
        "2 crowds",
        "not used: annotations/instances_test2017.json",
        "refers to: train2017/new.jpg",
    ):
        assert words in said


def test_the_only_image_of_a_class_is_not_held_out(tmp_path):
    dataset = load(write(tmp_path, file="result.json", images="images"))
    assert [sample.height for sample in dataset.held_out] == [16]


def areas(dataset):
    samples = dataset.train + dataset.held_out
    return sorted([int(i.mask().sum()) for i in sample.instances] for sample in samples)


@pytest.mark.parametrize(
    ("usual", "odd", "expected"),
    [
        (255 * (LEFT | RIGHT), 255 * LEFT + 254 * RIGHT, [[170, 320]] * 4),
        (255 * (LEFT | RIGHT), 255 * (LEFT | RIGHT) - LEFT * (Y < 5), [[170, 320]] * 4),
        (255 * (LEFT | RIGHT), 255 - 255 * (LEFT | RIGHT), [[170, 320]] * 4),
        (255 * LEFT, 255 * rectangle(30, 40, 0, 0, 40, 25), [[170]] * 3 + [[1000]]),
        (LEFT | RIGHT, LEFT + 2 * RIGHT, [[170, 320]] + [[490]] * 3),
    ],
    ids=["odd object", "odd pixels", "inverted", "close-up", "numbered"],
)
def test_one_unusual_mask_is_named_and_changes_no_other(tmp_path, capsys, usual, odd, expected):
    write_masks(tmp_path, Image.fromarray(usual), count=4)
    write_masks(tmp_path, Image.fromarray(odd), count=1)
    assert areas(load(tmp_path)) == expected
    assert "PedMasks/Ped0_mask.png" in capsys.readouterr().out


@pytest.mark.parametrize("masks", ["{}Masks", "Masks"])
def test_parts_may_be_named_in_camel_case(tmp_path, masks):
    for part, count in {"Train": 2, "Test": 3}.items():
        names = f"{part}Images/{part}{{}}.jpg", f"{masks.format(part)}/{part}{{}}.png"
        write_masks(tmp_path, Image.fromarray(LEFT), *names, count)
    dataset = load(tmp_path)
    assert (len(dataset.train), len(dataset.held_out)) == (2, 3)


def test_vias_attributes_of_whole_images_are_named(tmp_path, capsys):
    def tagged(images):
        return [
            entry | {"file_attributes": {"breed": "pug", "memo": ""}} for entry in images.values()
        ]

    load(write_via(tmp_path, [region({}, "circle", cx=9, cy=9, r=5)], tagged))
    assert "(file_attributes): breed\n" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["stuffed_toy1", "stuff_2", "captions"])
def test_a_labelme_file_may_be_named_like_a_task_of_coco(tmp_path, name):
    write_labelme(tmp_path, [shape("toy", "polygon", CORNERS)], 3)
    for suffix in (".jpg", ".json"):
        (tmp_path / f"0{suffix}").rename(tmp_path / f"{name}{suffix}")
    assert areas(load(tmp_path)) == [[170]] * 3


@pytest.mark.parametrize("form", ["COCO", "VIA"])
def test_an_unrelated_json_file_is_named_but_a_damaged_one_is_refused(tmp_path, capsys, form):
    if form == "COCO":
        write(tmp_path, file="result.json", images="images")
    else:
        write_via(tmp_path, [region({}, "circle", cx=9, cy=9, r=5)])
    save(tmp_path / "notes.json", {"categories": [], "images": 3})
    load(tmp_path)
    assert "not used: notes.json" in capsys.readouterr().out
    save(tmp_path / "val.json", '{"images": [')
    with pytest.raises(wb.DataError, match=r"val\.json"):
        load(tmp_path)


def test_a_set_that_lies_too_deep_says_which_folder_to_give(tmp_path):
    write_masks(tmp_path / "data/train", Image.fromarray(LEFT))
    with pytest.raises(wb.DataError, match=f"further in, such as {tmp_path}/data\\.$"):
        load(tmp_path)
    assert areas(load(tmp_path / "data")) == [[170]] * 2


def test_a_picture_that_is_only_inside_labelmes_file_is_asked_for(tmp_path):
    save(tmp_path / "0.json", {"imagePath": "0.jpg", "imageData": "/9j/", "shapes": []})
    with pytest.raises(wb.DataError, match=r"imageData.*Put the picture '0\.jpg' beside it"):
        load(tmp_path)


@pytest.mark.parametrize("names", [("{}_mask", "{}_mask_1"), ("masks/{}_mask0", "masks/{}_mask1")])
def test_each_object_may_have_its_own_mask_file(tmp_path, names):
    hidden_in_part = RIGHT * (abs(Y - 15) > 2).astype(np.uint8)
    for n in ("a (1)", "a (2)"):
        save(tmp_path / f"{n}.png")
        for name, mask in zip(names, (LEFT, hidden_in_part), strict=True):
            save(tmp_path / f"{name.format(n)}.png", Image.fromarray(255 * mask))
    assert_objects(load(tmp_path), [("object", LEFT), ("object", hidden_in_part)])


def test_a_picture_is_not_taken_for_another_of_its_name(tmp_path, capsys):
    content = document()
    content["images"][0]["file_name"] = "day1/wide.jpg"
    load(write(tmp_path, content))
    assert "day1/wide.jpg as train2017/wide.jpg" in capsys.readouterr().out
    content["images"].append(content["images"][0] | {"id": 50, "file_name": "day2/wide.jpg"})
    with pytest.raises(wb.DataError, match=r"day2/wide\.jpg.*day1/wide\.jpg"):
        load(write(tmp_path, content))


@pytest.mark.parametrize(
    ("image", "mask"),
    [("images/{}/{}.png", "masks/{}/{}.png"), ("{}/{}.png", "{}/{}_mask_1.png")],
)
def test_a_mask_belongs_to_the_image_in_its_own_folder(tmp_path, image, mask):
    for group, grey, shape in [("cats", 1, LEFT), ("dogs", 2, RIGHT)]:
        for n in (1, 2):
            save(tmp_path / image.format(group, n), Image.new("L", (40, 30), grey))
            save(tmp_path / mask.format(group, n), Image.fromarray(255 * shape))
    (tmp_path / image.format("cats", 2)).unlink()
    (tmp_path / mask.format("dogs", 2)).unlink()
    dataset = load(tmp_path)
    found = {s.pixels()[0, 0, 0]: s.instances[0].mask() for s in dataset.train + dataset.held_out}
    assert len(dataset.train + dataset.held_out) == 2
    np.testing.assert_array_equal([found[1], found[2]], [LEFT, RIGHT])


def test_a_mask_of_all_the_numbered_ones_is_no_further_object(tmp_path):
    for n in (1, 2):
        save(tmp_path / f"{n}.png")
        for name, mask in {"": LEFT | RIGHT, "_0": LEFT, "_1": RIGHT}.items():
            save(
                tmp_path / f"{n}_mask{name}.png",
                Image.fromarray((255 - (Y > 9)).astype("u1") * mask),
            )
    assert_objects(load(tmp_path), [("object", LEFT), ("object", RIGHT)])
