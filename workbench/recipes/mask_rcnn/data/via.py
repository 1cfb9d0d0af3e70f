"""The VGG Image Annotator's JSON, versions 1 and 2: a project, or its exported annotations."""

from pathlib import Path
from typing import Any

from pycocotools import mask as run_lengths

import workbench as wb
from workbench.recipes.data.summary import listed
from workbench.recipes.mask_rcnn.data import layout, outlines
from workbench.recipes.mask_rcnn.data.annotations import Broken, finite_numbers, polygon_runs
from workbench.recipes.mask_rcnn.data.reading import UNNAMED, Reading, check_objects, naming
from workbench.recipes.mask_rcnn.data.samples import Instance, Sample, bounds

_CLASS_ATTRIBUTES = ("class", "label", "category", "name", "type")  # The likeliest first.


def via_images(document: Any) -> list[dict[str, Any]]:
    """A document's entries for images, or none if it is not VIA's."""
    if isinstance(document, dict):
        document = document.get("_via_img_metadata", document)
    entries = list(document.values()) if isinstance(document, dict) else document
    is_via = isinstance(entries, list) and all(
        isinstance(entry, dict) and {"filename", "regions"} <= entry.keys() for entry in entries
    )
    return entries if is_via else []


def read_via(file: Path, reading: Reading) -> list[Sample]:
    """The images that have regions. VIA also lists those that nobody has annotated yet."""
    images = []
    unused: set[str] = set()
    for entry in via_images(reading.document(file)):
        with naming(file, f"the image {entry['filename']}"):
            images.append((entry["filename"], _regions(entry)))
        if isinstance(attributes := entry.get("file_attributes"), dict):
            unused.update(key for key, value in attributes.items() if value not in ("", {}))
    reading.summary.leave_out("attributes of whole images (file_attributes)", *sorted(unused))
    attribute = _class_attribute(file, [r for _, regions in images for r in regions], reading)
    samples, folders = [], layout.image_folders(file)
    for name, regions in images:
        if not regions:
            reading.summary.leave_out("images with no region", name)
            continue
        with naming(file, "an image"):
            samples.append(sample := reading.listed_sample(name, folders, None, None))
        for position, region in enumerate(regions, 1):
            with naming(file, where := f"region {position} of {name}"):
                outline = _outline(region["shape_attributes"], reading)
                runs = polygon_runs([outline], sample.height, sample.width)
                if runs and run_lengths.area(runs):
                    label = reading.label(_class(region, attribute))
                    sample.instances.append(Instance(label, bounds(runs), runs))
                else:
                    reading.summary.leave_out("points, lines and other shapes with no area", where)
    return samples


def _regions(entry: dict[str, Any]) -> list[dict[str, Any]]:
    regions = entry["regions"] or []
    regions = list(regions.values()) if isinstance(regions, dict) else regions  # Version 1.
    if not isinstance(regions, list) or not all(
        isinstance(region, dict)
        and isinstance(region.get("shape_attributes"), dict)
        and isinstance(region.get("region_attributes") or {}, dict)
        for region in regions
    ):
        raise Broken(f"has the regions {regions!r:.60}, which must each have shape_attributes")
    check_objects(len(regions))
    return regions


def _values(region: dict[str, Any], attribute: str) -> list[str]:
    """What was typed or chosen. Check boxes give a dict of those that are ticked."""
    value = (region.get("region_attributes") or {}).get(attribute)
    values = [key for key in value if value[key]] if isinstance(value, dict) else [value]
    return [text for value in values if value is not None and (text := str(value).strip())]


def _class_attribute(file: Path, regions: list[dict[str, Any]], reading: Reading) -> str | None:
    """VIA has no field for the class: users invent an attribute for it."""
    keys = {key for r in regions for key in r.get("region_attributes") or {} if _values(r, key)}
    usual = [key for word in _CLASS_ATTRIBUTES for key in sorted(keys) if key.lower() == word]
    if len(keys) > 1 and not (len(usual) == 1 or (usual and usual[0].lower() == "class")):
        raise wb.DataError(
            f"The regions in VIA's file {file} have the attributes {listed(sorted(keys))}, and it "
            "is unclear which is the class. Rename that one to 'class'."
        )
    attribute = next(iter(usual or keys), None)
    if attribute:
        reading.summary.note(f"The classes are the values of the attribute {attribute!r}.")
    reading.summary.leave_out("other attributes", *sorted(keys - {attribute}))
    return attribute


def _class(region: dict[str, Any], attribute: str | None) -> str:
    values = _values(region, attribute) if attribute else [UNNAMED]
    if len(values) != 1:
        raise Broken(f"has {len(values)} values of {attribute!r}, and needs one as its class")
    return values[0]


def _outline(shape: dict[str, Any], reading: Reading) -> list[float]:
    def sizes(*keys: str) -> list[float]:
        return finite_numbers([shape.get(key) for key in keys], ", ".join(keys)).tolist()

    match shape.get("name"):
        case "polygon":
            return outlines.polygon(shape.get("all_points_x"), shape.get("all_points_y"))
        case "polyline":  # Many users trace an object with this tool.
            reading.summary.note("A polyline is closed, and taken as a polygon.")
            return outlines.polygon(shape.get("all_points_x"), shape.get("all_points_y"))
        case "rect":
            reading.summary.note("A rectangle is taken as a mask that fills it.")
            x, y, width, height = sizes("x", "y", "width", "height")
            return outlines.rectangle(x, y, x + width, y + height)
        case "circle":
            return outlines.ellipse(*sizes("cx", "cy", "r", "r"))
        case "ellipse":
            return outlines.ellipse(*sizes("cx", "cy", "rx", "ry", *{"theta"} & shape.keys()))
        case "point":
            return []
        case other:
            raise Broken(f"is a {other!r}, and must be a polygon, rect, circle or ellipse")
