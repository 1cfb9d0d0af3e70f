import shutil
import unicodedata
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.recipes.images.test_decoding import HEIC
from tests.recipes.samples import write_pictures
from workbench.recipes import images, mnist


def tree(folder, *leaves, count=3):
    """Pictures in each of the folders, of which no two are the same."""
    return write_pictures(folder, leaves, count)


def homes(pictures, part):
    """How many pictures of a part each folder gave."""
    for each in getattr(pictures, part):
        assert pictures.classes[each.label] in each.path.parts
    return Counter(str(p.path.parent.relative_to(pictures.folder)) for p in getattr(pictures, part))


def test_each_class_is_split_by_content_and_the_rest_is_named(tmp_path, capsys):
    folder = tree(tmp_path / "pets", "cat", "dog", count=20)
    for clutter in (".DS_Store", "cat/._0.png", "dog/Thumbs.db", "__MACOSX/cat/0.png"):
        (folder / clutter).parent.mkdir(parents=True, exist_ok=True)
        (folder / clutter).write_bytes(b"\0\5\26\7")
    (folder / "cat" / "IMG_1.MOV").write_bytes(b"film")
    shutil.copy(HEIC, folder / "loose.heic")

    pictures = images.load(folder)

    assert homes(pictures, "train") == {"cat": 16, "dog": 16}
    assert homes(pictures, "validation") == homes(pictures, "test") == {"cat": 2, "dog": 2}
    assert len({p.path for p in pictures.train + pictures.validation + pictures.test}) == 40
    said = capsys.readouterr().out
    assert "32 train, 4 validation, 4 test" in said and said.count("Left out") == 2
    assert "is read: cat/IMG_1.MOV" in said and "in no class's folder: loose.heic" in said

    for number, path in enumerate(sorted(folder.glob("*/[0-9]*.png"))):
        path.rename(path.with_name(f"IMG_{99 - number}.PNG"))
    assert images.load(folder.rename(tmp_path / "moved")).checksum() == pictures.checksum()


@pytest.mark.parametrize(
    ("given", "train", "validation", "test"),
    [
        (["train", "test"], "train", "train", "test"),
        (["Training", "valid", "Testing"], "Training", "valid", "Testing"),
        (["train", "val"], "train", "train", "val"),
        (["seg_train", "seg_test", "seg_pred"], "seg_train", "seg_train", "seg_test"),
        (["TrainImages", "TestImages"], "TrainImages", "TrainImages", "TestImages"),
        (["segTrain", "valimages", "CUBTest"], "segTrain", "valimages", "CUBTest"),
        (["train"], "train", "train", "train"),
    ],
)
def test_folders_for_the_parts_are_kept_to(tmp_path, given, train, validation, test):
    tree(tmp_path, *(f"{part}/{name}" for part in given for name in "ab"), count=4)
    pictures = images.load(tmp_path)
    assert pictures.classes == ["a", "b"]
    for part, home in {"train": train, "validation": validation, "test": test}.items():
        assert set(homes(pictures, part)) == {f"{home}/a", f"{home}/b"}


def test_a_part_may_be_unpacked_into_a_folder_of_its_own_name(tmp_path):
    tree(tmp_path, "train/train/a", "train/train/b", "test/a", "test/b", "test/@eaDir", count=4)
    assert images.load(tmp_path).classes == ["a", "b"]


def test_a_test_part_that_lacks_a_class_keeps_the_labels(tmp_path, capsys):
    pictures = images.load(tree(tmp_path, "train/a", "train/b", "test/b"))
    assert [picture.label for picture in pictures.test] == [1, 1, 1]
    assert "The test part has no sample of 'a'" in capsys.readouterr().out


def test_a_test_folder_without_classes_is_not_used(tmp_path, capsys):
    pictures = images.load(tree(tmp_path, "train/a", "train/b", "test"))
    assert set(homes(pictures, "test")) == {"train/a", "train/b"}
    assert "in no class's folder: test/0.png" in capsys.readouterr().out


@pytest.mark.parametrize("names", [["boat", "train"], ["invalid", "valid"], ["cup", "test tube"]])
def test_a_class_may_be_named_like_a_part(tmp_path, names):
    assert images.load(tree(tmp_path, *names)).classes == names


def test_nested_folders_join_their_class_and_stored_runs_are_no_class(tmp_path, capsys):
    tree(tmp_path, "cat/2023", "cat/2024/May", "dog", "runs/images-1")
    (tmp_path / "runs" / "images-1" / "run.json").write_text("{}")
    assert images.load(tmp_path).classes == ["cat", "dog"]
    said = capsys.readouterr().out
    assert "Read 9 pictures" in said and "holds them: cat/2023, cat/2024." in said
    assert "stored runs: runs" in said


def test_an_accent_is_one_class_however_it_is_stored(tmp_path):
    apart = unicodedata.normalize("NFD", "café")
    pictures = images.load(tree(tmp_path, "train/café", "train/tea", f"test/{apart}"))
    assert pictures.classes == ["café", "tea"] and pictures.test[0].label == 0


def test_no_picture_is_both_trained_and_tested_on(tmp_path, capsys):
    tree(tmp_path, "train/a", "train/b", "test/a", "test/b", count=4)
    shutil.copy(tmp_path / "test/a/0.png", tmp_path / "train/a/leak.png")
    shutil.copy(tmp_path / "train/a/1.png", tmp_path / "train/a/twin.png")
    shutil.copy(tmp_path / "train/a/2.png", tmp_path / "train/b/stray.png")

    pictures = images.load(tmp_path)

    kept = [p.path.read_bytes() for p in pictures.train + pictures.validation + pictures.test]
    assert len(kept) == len(set(kept)) == 15 and len(pictures.test) == 8
    said = capsys.readouterr().out
    assert "a copy of a test picture: train/a/leak.png = test/a/0.png" in said
    assert "a copy of another picture: train/a/twin.png = train/a/1.png" in said
    assert "in different classes: train/a/2.png = train/b/stray.png" in said


@pytest.mark.parametrize(
    ("leaves", "words"),
    [
        ([], "has no pictures"),
        (["."], r"in no class's folder\. .*\n.*: 0\.png"),
        (["cat"], "one class, 'cat'"),
        (["pets/cat", "pets/dog"], r"one class, 'pets'.* are in \S+/pets, give that"),
        (["train/a", "train/b", "test/a", "test/c"], "no training sample of 'c'"),
        (["train", "test"], "no train folder with a folder for each class"),
        (["cat", "dog", "test/cat"], "no train folder with a folder for each class"),
        (["cat/train", "cat/test", "dog/train"], "cat/test, which would be trained on"),
        (["cat/TestImages", "dog/TrainImages"], "cat/TestImages, which would be trained on"),
        (["train/steam", "train/diesel", "boat"], "may be a class or the training part"),
        (["train/a", "train/b", "train_masks/a"], "more than one folder for a part"),
    ],
)
def test_a_layout_that_would_mislead_is_refused(tmp_path, leaves, words):
    with pytest.raises(wb.DataError, match=words):
        images.load(tree(tmp_path, *leaves))


def test_an_empty_class_and_a_set_too_small_to_test_are_refused(tmp_path):
    with pytest.raises(wb.DataError, match="too few pictures"):
        images.load(tree(tmp_path, "cat", "dog", count=2))
    (tmp_path / "fox").mkdir()
    with pytest.raises(wb.DataError, match="no training sample of 'fox'"):
        images.load(tree(tmp_path, "cat", "dog"))


def test_all_damaged_files_are_named_together(tmp_path):
    folder = tree(tmp_path, "cat", "dog") / "cat"
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (96, 96, 3), np.uint8))
    for name in ("cut.jpg", "cut.png", "cut.webp"):
        noise.save(folder / name)
    shutil.copy(HEIC, folder / "cut.heic")
    for path in folder.glob("cut.*"):
        path.write_bytes(path.read_bytes()[:-60])
    (folder / "empty.jpg").touch()
    (folder / "page.jpg").write_text("<html>Not found</html>")
    (folder / "link.jpg").symlink_to("gone.jpg")

    with pytest.raises(wb.DataError, match="7 pictures cannot be used") as refusal:
        images.load(tmp_path)
    assert all(str(path) in str(refusal.value) for path in folder.glob("[a-z]*"))


@pytest.mark.parametrize("given", ["pets", "pets/train/cat/0.png", "last.npz", "first.npz"])
def test_the_digits_recipe_points_here(tmp_path, given):
    tree(tmp_path / "pets", "train/cat", "train/dog")
    for name, shape in {"last.npz": (2, 8, 8, 3), "first.npz": (2, 3, 8, 8)}.items():
        x, y = np.zeros(shape, np.uint8), np.arange(2)
        np.savez(tmp_path / name, x_train=x, y_train=y, x_test=x, y_test=y)
    with pytest.raises(wb.DataError, match="workbench train images --data"):
        mnist.load(tmp_path / given)
