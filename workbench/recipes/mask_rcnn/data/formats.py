"""Which format a folder's annotations are in, and so which reader gets them."""

from collections import defaultdict
from pathlib import Path

import workbench as wb
from workbench.recipes.data.files import visible_files
from workbench.recipes.data.summary import Summary, listed
from workbench.recipes.data.text import read_text
from workbench.recipes.mask_rcnn.data import layout
from workbench.recipes.mask_rcnn.data.coco import read_coco
from workbench.recipes.mask_rcnn.data.labelme import read_labelme
from workbench.recipes.mask_rcnn.data.masks import pair_masks, read_masks
from workbench.recipes.mask_rcnn.data.reading import Reading
from workbench.recipes.mask_rcnn.data.samples import Dataset, Sample
from workbench.recipes.mask_rcnn.data.via import read_via, via_images

_LARGE = 64 * 2**20  # A larger JSON file is taken to be COCO's, and not parsed twice.
_FORMATS = "COCO's, Labelme's or VIA's JSON, or PNG masks named like their images"
# Formats that are refused by name: an ending, and a text that such a file holds.
_FOREIGN = {
    "Pascal VOC's XML": (".xml", "<bndbox>"),
    "CVAT's XML": (".xml", "<annotations>"),
    "Labelme's older XML": (".xml", "<polygon>"),
    "VIA's CSV": (".csv", "region_shape_attributes"),
    "VIA 3's JSON": (".json", '"vid_list"'),
    "Label Studio's JSON": (".json", '"from_name"'),
    "Supervisely's JSON": (".json", '"classTitle"'),
    "PASCAL's text": (".txt", "PASCAL Annotation"),
}


def read_dataset(path: Path) -> Dataset:
    """A folder or one annotation file. COCO comes first, then VIA, Labelme and PNG masks."""
    if not path.exists():
        raise wb.DataError(f"{path} does not exist. Give a folder with {_FORMATS}.")
    reading = Reading(path)
    files = list(visible_files(path, layout.DEPTH)) if path.is_dir() else [path]
    kinds = defaultdict(list)
    for file in layout.json_files(files) if path.is_dir() else files:
        kinds[_kind(file)].append(file)
    # A name such as stuff.json counts against a file only where there is another to read.
    objects = layout.for_objects(kinds["COCO"])
    if objects or kinds["VIA"] or kinds["Labelme"] or pair_masks(reading.root, files):
        kinds["COCO"] = objects

    unknown = sorted(kinds[None] + kinds["unrelated"])

    if kinds["COCO"]:
        return read_coco(path, sorted(kinds["COCO"] + _near(path, kinds[None])))
    if kinds["VIA"]:
        train, held_out = layout.annotation_files(path, kinds["VIA"] + _near(path, kinds[None]))
        samples = read_via(train, reading)
        return reading.finish("VIA's", samples, read_via(held_out, reading) if held_out else None)
    if kinds["Labelme"]:
        if path.is_file():
            raise wb.DataError(f"{path} is Labelme's file for one image. Give its folder.")
        # A damaged file beside its picture is reported, and not passed over.
        pictures = {f.with_suffix("") for f in files if f.suffix.lower() in layout.PICTURES}
        damaged = [file for file in unknown if file.with_suffix("") in pictures]
        chosen = sorted(kinds["Labelme"] + damaged)
        parts = _parts(reading, {file: read_labelme(file, reading) for file in _used(path, chosen)})
        return reading.finish("Labelme's", *parts)
    if pairs := pair_masks(reading.root, files):
        pairs = {image: pairs[image] for image in _used(path, list(pairs))}
        parts = _parts(reading, dict(zip(pairs, read_masks(pairs, reading), strict=True)))
        return reading.finish("PNG masks", *parts)

    _refuse_foreign(path, files)
    _refuse_deep(path, files)
    if unknown:
        if len(unknown) > 2:
            names = listed(file.name for file in unknown)
            raise wb.DataError(f"The JSON files in {path} ({names}) are none of {_FORMATS}.")
        return read_coco(path, unknown)  # It says what is wrong with them.
    raise wb.DataError(f"{path} has no annotations. Give a folder with {_FORMATS}.")


def _kind(file: Path) -> str | None:
    """A JSON file's format, or `None` if it may be annotations that are damaged."""
    if file.stat().st_size > _LARGE:
        return "COCO"
    try:
        document = Reading(file).document(file)
    except wb.DataError:
        return None
    keys = document.keys() if isinstance(document, dict) else set()
    if "images" in keys and "annotations" in keys:
        return "COCO"
    if "shapes" in keys and "imagePath" in keys:
        return "Labelme"
    if via_images(document):
        return "VIA"
    is_named_as_part = file.stem.lower() in ("train", "val", "valid", "validation", "test")
    has_section = any(isinstance(document[key], list) for key in keys & {"images", "annotations"})
    return None if is_named_as_part or has_section else "unrelated"


def _near(path: Path, files: list[Path]) -> list[Path]:
    """Those of unknown format that may be a damaged part of the data set."""
    return [file for file in layout.for_objects(files) if path in file.parents[:2]]


def _used(root: Path, files: list[Path]) -> list[Path]:
    """Those in the folders for training and for holding out, or all if there are not both."""
    parts = {file: layout.part_of(file.parent.relative_to(root)) for file in files}
    held_out = "val" if "val" in parts.values() else "test"
    if not {"train", held_out} <= set(parts.values()):
        return files
    return [file for file in files if parts[file] in ("train", held_out)]


def _parts(
    reading: Reading, samples: dict[Path, Sample]
) -> tuple[list[Sample], list[Sample] | None]:
    names = {file: layout.part_of(file.parent.relative_to(reading.root)) for file in samples}
    train = [samples[file] for file in samples if names[file] == "train"]
    others = [samples[file] for file in samples if names[file] != "train"]
    is_split = train and others and None not in names.values()
    return (train, others) if is_split else (list(samples.values()), None)


def _refuse_deep(path: Path, files: list[Path]) -> None:
    for folder in files:
        if len(folder.relative_to(path).parts) == layout.DEPTH and any(folder.glob("[!.]*")):
            raise wb.DataError(
                f"{path} has no annotations near its top, and folders as deep as {folder} are not "
                f"searched. Give a folder further in, such as {folder.parents[layout.DEPTH - 2]}."
            )


def _refuse_foreign(path: Path, files: list[Path]) -> None:
    pictures = {file.stem for file in files if file.suffix.lower() in layout.PICTURES}
    for file in files:
        if file.suffix.lower() not in (".xml", ".csv", ".json", ".txt"):
            continue
        try:
            text = read_text(file, _LARGE, Summary(file))
        except wb.DataError:
            continue
        suffix = file.suffix.lower()
        forms = [form for form, (end, sign) in _FOREIGN.items() if end == suffix and sign in text]
        if suffix == ".txt" and file.stem in pictures and text[:1].isdecimal():
            forms.append("YOLO's text")
        if forms:
            raise wb.DataError(
                f"{file} is in the format of {forms[0]}, which is not read. Export the masks as "
                f"{_FORMATS}."
            )
    if masks := [f for f in files if f.stem in pictures and "mask" in str(f.relative_to(path))]:
        raise wb.DataError(
            f"{path} seems to hold PNG masks, such as {masks[0]}, but none is named like an image. "
            "Give each image one mask, as images/7.jpg and masks/7.png, or 7.jpg and 7_mask.png."
        )
