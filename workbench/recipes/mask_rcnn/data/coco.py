"""A data set in COCO's format. Everything but the pixels is read and checked before training."""

import json
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import workbench as wb
from workbench.recipes.mask_rcnn.data import layout
from workbench.recipes.mask_rcnn.data.annotations import Broken, read_instance
from workbench.recipes.mask_rcnn.data.pictures import picture
from workbench.recipes.mask_rcnn.data.samples import Dataset, Sample

MAX_BYTES = 2 * 2**30  # COCO's own largest file holds 470 MB.
MAX_OBJECTS = 2_000  # In an image, where COCO has at most 93. Every batch is padded to the most.

_SECTIONS = ("images", "annotations", "categories")

Entries = dict[str, dict[str, Any]]


def read_coco(path: Path) -> Dataset:
    """A folder or one annotation file. Without a file for validation, a tenth is held out."""
    train_file, held_out_file = layout.annotation_files(path)
    document = _document(train_file)
    categories = _categories(train_file, document)
    names = list(dict.fromkeys(categories.values()))
    train = _samples(train_file, document, names)
    if held_out_file:
        held_out = _samples(held_out_file, _document(held_out_file), names)
    elif len(train) < 2:
        raise wb.DataError(f"{train_file} has one image. Add another, so that one is held out.")
    else:
        chosen = np.random.default_rng(0).permutation(len(train)) < max(1, len(train) // 10)
        held_out = [train[index] for index in np.flatnonzero(chosen)]
        train = [train[index] for index in np.flatnonzero(~chosen)]
    if all(instance.crowd for sample in train for instance in sample.instances):
        raise wb.DataError(
            f"The {len(train)} training images of {train_file} have no object to learn, only "
            "crowds or masks of no area if anything. Annotate some, with iscrowd 0."
        )
    return Dataset(str(path), names, train, held_out)


def _document(file: Path) -> dict[str, list[Any]]:
    if (size := file.stat().st_size) > MAX_BYTES:
        raise wb.DataError(
            f"{file} holds {size:,} bytes, and the most is {MAX_BYTES:,}. Give a part of it."
        )
    content = file.read_bytes()
    try:
        try:
            document = json.loads(content)  # It knows UTF-8, 16 and 32, with or without a mark.
        except UnicodeDecodeError:
            document = json.loads(content.decode("cp1252"))
    except (ValueError, RecursionError) as error:
        raise wb.DataError(f"{file} is not JSON ({error}). Export it again as COCO.") from error
    for section in _SECTIONS:
        entries = document.get(section) if isinstance(document, dict) else None
        if not isinstance(entries, list) or not (entries or section == "annotations"):
            raise wb.DataError(
                f"{file} lists no {section}. A file in COCO's format is an object with lists of "
                "images, annotations and categories. Export it again as COCO."
            )
    return document


def _categories(file: Path, document: dict[str, list[Any]]) -> dict[str, str]:
    """Names by id, in the order of the ids, which may have gaps."""
    entries = _by_id(file, document["categories"], "category")
    ordered = sorted(entries, key=lambda key: (len(key), key))
    return {key: str(entries[key].get("name") or key).strip() for key in ordered}


def _samples(file: Path, document: dict[str, list[Any]], names: list[str]) -> list[Sample]:
    """A file's samples. Categories are matched by name, as two exports may differ in ids."""
    categories, folders = _categories(file, document), layout.image_folders(file)
    labels = {name: label for label, name in enumerate(names, 1)}
    images, samples = _by_id(file, document["images"], "image"), {}
    for key, entry in images.items():
        with _naming(file, f"image {key}"):
            samples[key] = _sample(entry, folders)
    for position, entry in enumerate(document["annotations"], 1):
        with _naming(file, f"the annotation at position {position}"):
            key = _reference(entry, "image_id", images)
        name = f"annotation {entry['id']}" if "id" in entry else f"the annotation at {position}"
        with _naming(file, f"{name}, of {images[key]['file_name']},"):
            category = categories[_reference(entry, "category_id", categories)]
            if category not in labels:
                raise Broken(f"is a {category!r}, which the training file's categories lack")
            sample = samples[key]
            if instance := read_instance(entry, labels[category], sample.height, sample.width):
                sample.instances.append(instance)
            if len(sample.instances) > MAX_OBJECTS:
                raise Broken(f"is past the limit of {MAX_OBJECTS:,} objects in an image")
    return list(samples.values())


def _sample(entry: dict[str, Any], folders: list[Path]) -> Sample:
    name = entry.get("file_name")
    if not isinstance(name, str) or not name:
        raise Broken("has no file_name")
    try:
        path = layout.find_image(name, folders)
    except OSError:
        searched = ", ".join(str(folder) for folder in folders)
        raise Broken(f"is the file {name!r}, which is in none of {searched}") from None
    stated = None
    if entry.get("height") and entry.get("width"):
        try:
            stated = int(float(entry["height"])), int(float(entry["width"]))
        except (TypeError, ValueError, OverflowError):
            size = reprlib.repr([entry["height"], entry["width"]])
            raise Broken(f"has the height and width {size}, which must be numbers") from None
    return Sample(*picture(path, stated), [])


def _by_id(file: Path, entries: list[Any], kind: str) -> Entries:
    found: Entries = {}
    for position, entry in enumerate(entries, 1):
        with _naming(file, f"the {kind} at position {position}"):
            if (key := _key(entry, "id")) in found:
                raise Broken(f"has the id {key}, which an earlier {kind} has too")
            found[key] = entry
    return found


def _reference(entry: Any, field: str, known: dict[str, Any]) -> str:
    if (key := _key(entry, field)) not in known:
        raise Broken(f"has the {field} {key}, which the file does not list")
    return key


def _key(entry: Any, field: str) -> str:
    """An id as text, since tools write the same one as 7, 7.0 or "7"."""
    if not isinstance(entry, dict) or entry.get(field) is None:
        raise Broken(f"has no {field}")
    value = entry[field]
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


@contextmanager
def _naming(file: Path, entry: str) -> Iterator[None]:
    try:
        yield
    except Broken as problem:
        raise wb.DataError(f"In {file}, {entry} {problem}. Correct or remove it.") from None
