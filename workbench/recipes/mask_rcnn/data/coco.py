"""A data set in COCO's format. Everything but the pixels is read and checked before training."""

from pathlib import Path
from typing import Any

import workbench as wb
from workbench.recipes.mask_rcnn.data import layout
from workbench.recipes.mask_rcnn.data.annotations import Broken, read_instance
from workbench.recipes.mask_rcnn.data.reading import (
    MAX_BYTES,
    MAX_OBJECTS,
    Reading,
    check_objects,
    naming,
)
from workbench.recipes.mask_rcnn.data.samples import Dataset, Sample

_SECTIONS = ("images", "annotations", "categories")

Entries = dict[str, dict[str, Any]]


def read_coco(path: Path, files: list[Path] | None = None) -> Dataset:
    """A folder or one annotation file. Without a file for validation, a tenth is held out.

    `files` are those of the folder's JSON files to choose from.
    """
    train_file, held_out_file = layout.annotation_files(path, files)
    reading = Reading(path)
    document = _document(train_file, reading)
    names = list(_categories(train_file, document).values())
    reading.classes = list(dict.fromkeys(names))
    if len(reading.classes) < len(names):
        reading.summary.note("Categories with the same name are one class.")
    train, held_out = _samples(train_file, document, reading), None
    form = f"COCO's, in {train_file.relative_to(reading.root)}"
    if held_out_file:
        held_out = _samples(held_out_file, _document(held_out_file, reading), reading)
        form += f" and {held_out_file.relative_to(reading.root)}"
    # Stored runs were split at a tenth, and must resume on the same images.
    return reading.finish(form, train, held_out, sort=False, enough=0)


def _document(file: Path, reading: Reading) -> dict[str, list[Any]]:
    document = reading.document(file, MAX_BYTES)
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


def _samples(file: Path, document: dict[str, list[Any]], reading: Reading) -> list[Sample]:
    """A file's samples. Categories are matched by name, as two exports may differ in ids."""
    categories, folders = _categories(file, document), layout.image_folders(file)
    labels = {name: label for label, name in enumerate(reading.classes, 1)}
    images, samples = _by_id(file, document["images"], "image"), {}
    for key, entry in images.items():
        with naming(file, f"image {key}"):
            size = entry.get("height"), entry.get("width")
            samples[key] = reading.listed_sample(entry.get("file_name"), folders, *size)
    for position, entry in enumerate(document["annotations"], 1):
        with naming(file, f"the annotation at position {position}"):
            key = _reference(entry, "image_id", images)
        name = f"annotation {entry['id']}" if "id" in entry else f"the annotation at {position}"
        with naming(file, f"{name}, of {images[key]['file_name']},"):
            category = categories[_reference(entry, "category_id", categories)]
            if category not in labels:
                raise Broken(f"is a {category!r}, which the training file's categories lack")
            sample = samples[key]
            if instance := read_instance(entry, labels[category], sample.height, sample.width):
                sample.instances.append(instance)
            else:
                reading.summary.leave_out("objects with no area", f"{name} of {file.name}")
            check_objects(len(sample.instances), MAX_OBJECTS)
    return list(samples.values())


def _by_id(file: Path, entries: list[Any], kind: str) -> Entries:
    found: Entries = {}
    for position, entry in enumerate(entries, 1):
        with naming(file, f"the {kind} at position {position}"):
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
