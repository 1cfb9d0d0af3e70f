"""Labelme's own format: one JSON file beside each image."""

import base64
import io
import math
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as run_lengths

import workbench as wb
from workbench.recipes.mask_rcnn.data import layout, outlines
from workbench.recipes.mask_rcnn.data.annotations import Broken, finite_numbers, polygon_runs
from workbench.recipes.mask_rcnn.data.reading import Reading, check_objects, naming
from workbench.recipes.mask_rcnn.data.samples import Instance, Sample, bounds, compress

_NO_AREA = ("point", "points", "line", "linestrip")
_NO_CLASS = ("__ignore__", "_background_")


def read_labelme(file: Path, reading: Reading) -> Sample:
    """One image. Shapes with the same label and `group_id` are parts of one object."""
    document = reading.document(file)
    with naming(file, "the image"):
        if not isinstance(document, dict) or not isinstance(document.get("shapes"), list):
            raise Broken("has no list of shapes, as a file of Labelme's has")
        size = document.get("imageHeight"), document.get("imageWidth")
        folders = layout.image_folders(file)
        name = _image_name(file, document, reading)
        if document.get("imageData"):
            _require_file(file, name, folders)
        sample = reading.listed_sample(name, folders, *size)
        check_objects(len(document["shapes"]))

    objects = defaultdict(list)
    for position, shape in enumerate(document["shapes"], 1):
        where = f"shape {position} of {file.name}"
        with naming(file, f"shape {position}"):
            if not isinstance(shape, dict) or shape.get("label") in (None, ""):
                raise Broken("has no label")
            name = unicodedata.normalize("NFC", str(shape["label"])).strip()
            if name in _NO_CLASS:
                reading.summary.leave_out(f"labelled {name}", where)
            elif (runs := _runs(shape, sample)) and run_lengths.area(runs):
                group = shape.get("group_id")
                objects[name, position if group is None else str(group)].append(runs)
                if shape.get("shape_type") == "rectangle":
                    reading.summary.note("A rectangle is taken as a mask that fills it.")
            else:
                reading.summary.leave_out("points, lines and other shapes with no area", where)
    for (name, _), parts in objects.items():
        runs = run_lengths.merge(parts)
        sample.instances.append(Instance(reading.label(name), bounds(runs), runs))
    return sample


def _image_name(file: Path, document: dict[str, Any], reading: Reading) -> str:
    """The picture named like the file comes first: `imagePath` is stale after both are renamed."""
    stated = str(document.get("imagePath") or "")
    if Path(stated.replace("\\", "/")).stem != file.stem:
        for suffix in (*layout.PICTURES, *map(str.upper, layout.PICTURES)):
            if file.with_suffix(suffix).is_file():
                reading.summary.note("Where imagePath differs, the JSON file's own name is used.")
                return file.with_suffix(suffix).name
    return stated


def _require_file(file: Path, name: str, folders: list[Path]) -> None:
    try:
        layout.find_image(name, folders)
    except OSError:
        raise wb.DataError(
            f"{file} has its picture only inside it, as Labelme's imageData, which is not read. "
            f"Put the picture {name!r} beside it."
        ) from None


def _runs(shape: dict[str, Any], sample: Sample) -> dict[str, Any] | None:
    kind, points = shape.get("shape_type") or "polygon", shape.get("points")
    if kind in _NO_AREA:
        return None
    if not isinstance(points, list) or any(len(finite_numbers(p, "point")) != 2 for p in points):
        raise Broken(f"has the points {points!r:.60}, which must be pairs of x and y")
    flat = np.array(points, float).ravel().tolist()
    match kind, len(points):
        case ("polygon", _) | ("rectangle" | "rotation" | "oriented_rectangle", 4):
            outline = flat
        case "rectangle", 2:
            outline = outlines.rectangle(*flat)
        case "circle", 2:
            radius = math.dist(flat[:2], flat[2:])
            outline = outlines.ellipse(flat[0], flat[1], radius, radius)
        case "mask", 2:
            return _pasted(shape.get("mask"), int(flat[0]), int(flat[1]), sample)
        case _:
            raise Broken(
                f"is a {kind!r} of {len(points)} points, and must be a polygon, a rectangle, a "
                "circle or a mask"
            )
    return polygon_runs([outline], sample.height, sample.width)


def _pasted(encoded: Any, left: int, top: int, sample: Sample) -> dict[str, Any]:
    """Labelme's assisted masks are PNG files in base64, cropped to their boxes."""
    whole = Image.new("L", (sample.width, sample.height))
    try:
        whole.paste(Image.open(io.BytesIO(base64.b64decode(encoded))).convert("L"), (left, top))
    except (OSError, TypeError, ValueError, OverflowError, Image.DecompressionBombError):
        raise Broken("has a mask that is not a PNG file in base64") from None
    return compress(np.asarray(whole) > 0)
