"""Where the annotation files and the images are, in the layouts that labelling tools export."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

import workbench as wb
from workbench.recipes.data.files import PART_ENDINGS, spaced, visible_files

DEPTH = 3  # As in train/masks/7.png.
PICTURES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".heic", ".heif")

_PARTS = {"train": "train|training", "val": "val|valid|validation", "test": "test|testing"}
# COCO's own download has these beside its instances.
_OTHER_TASKS = re.compile(r"(captions|(person_)?keypoints|panoptic|stuff|image_info)(?![a-z])")


def json_files(files: Iterable[Path]) -> list[Path]:
    """Those of `files` that are named as JSON."""
    return [file for file in files if file.suffix.lower() == ".json" and file.is_file()]


def for_objects(files: list[Path]) -> list[Path]:
    """Those of COCO's `files` that are not named for another of its tasks."""
    return [file for file in files if not _OTHER_TASKS.match(file.name)]


def annotation_files(path: Path, files: list[Path] | None = None) -> tuple[Path, Path | None]:
    """The file to train on, and the file of held-out images if there is one.

    They are chosen from `files`, by default the JSON files in the folder or one level down.
    """
    if path.is_file():
        return path, None
    if not path.is_dir():
        raise wb.DataError(f"{path} does not exist. Give a folder or a JSON file in COCO's format.")
    files = files or for_objects(json_files(visible_files(path, 2)))
    files = [file for file in files if path in file.parents[:2]] or files
    names = [file.relative_to(path) for file in files]
    if not names:
        raise wb.DataError(
            f"{path} has no annotations. Give a folder with a JSON file in COCO's format, in it or "
            "in a folder such as annotations or train."
        )
    train = _named(names, "train") or _named(names, "training") or names
    held_out = _named(names, _PARTS["val"]) or _named(names, "test")
    held_out = [name for name in held_out if name not in train]
    if len(train) > 1 or len(held_out) > 1:
        listed = ", ".join(str(name) for name in names[:6])
        raise wb.DataError(
            f"{path} has {len(names)} JSON files ({listed}), and it is unclear which to use. Give "
            "the path of one, or put 'train' in the name of one and 'val' in that of another."
        )
    return path / train[0], path / held_out[0] if held_out else None


def part_of(folder: Path) -> str | None:
    """Which of train, val and test a relative path is named for."""
    return next((part for part, words in _PARTS.items() if _named([folder], words)), None)


def _named(names: list[Path], word: str) -> list[Path]:
    """Those with the word set apart, or failing that with it as in TrainImages or trainset."""
    plain = re.compile(f"(?<![a-z])({word})(?![a-z])")
    joined = re.compile(f"(?<![a-z])({word})({PART_ENDINGS}|masks?|labels?)?(?![a-z])")
    found = [name for name in names if plain.search(str(name).lower())]
    return found or [name for name in names if joined.search(spaced(str(name)).lower())]


def image_folders(file: Path) -> list[Path]:
    """The folders that may hold a file's images, the likeliest first."""
    split, here = file.stem.removeprefix("instances_"), file.absolute().parent
    inner = (split, f"images/{split}", "", "images", "data")
    folders = [root / name for root in (here, here.parent) for name in inner]
    return [folder for folder in folders if folder.is_dir()]


def find_image(name: str, folders: list[Path]) -> Path:
    """The file that a `file_name` means, which may be a path on the annotator's own machine."""
    parts = PureWindowsPath(name).parts  # It splits at both kinds of slash.
    endings = [name, *("/".join(parts[start:]) for start in range(len(parts)))]
    for ending in endings:
        for spelling in (ending, *(unicodedata.normalize(form, ending) for form in ("NFC", "NFD"))):
            for folder in folders:
                if (folder / spelling).is_file():
                    return folder / spelling
    raise FileNotFoundError(name)
