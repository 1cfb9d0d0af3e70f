"""PNG masks beside their images, with one value for each object, as in Penn-Fudan."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy import ndimage

import workbench as wb
from workbench.recipes.data.summary import listed
from workbench.recipes.mask_rcnn.data import layout
from workbench.recipes.mask_rcnn.data.pictures import opened
from workbench.recipes.mask_rcnn.data.reading import UNNAMED, Reading, check_objects, naming
from workbench.recipes.mask_rcnn.data.samples import Instance, Sample, bounds, compress

_LOSSLESS = (".png", ".bmp", ".tif", ".tiff", ".gif")
_WORDS = "masks?|seg|segmentation|labels?|gt|instances?"
_AFFIX = re.compile(rf"[-_. ]({_WORDS})$|^({_WORDS})[-_. ]", re.IGNORECASE)
_IMAGE_AFFIX = re.compile(r"[-_. ](image|img)$|^(image|img)[-_. ]", re.IGNORECASE)
_FOLDER = re.compile(r"mask|label|annot|seg|instance|ground.?truth|\bgt\b", re.IGNORECASE)
_IMAGES = re.compile("image|img|photo|picture", re.IGNORECASE)
_BY_OBJECT = re.compile("object|instance", re.IGNORECASE)
_VOID = 255  # In a palette, Pascal VOC's band around each object.

_ByName = dict[tuple[str | None, str], list[Path]]


def pair_masks(root: Path, files: list[Path]) -> dict[Path, Path]:
    """The mask of each image that has one. They share a name, and a part such as train."""
    images: _ByName = defaultdict(list)
    masks: _ByName = defaultdict(list)
    for file in files:
        if file.suffix.lower() in layout.PICTURES:
            folder = file.parent.relative_to(root)
            is_mask = _AFFIX.search(file.stem) or _holds_masks(folder)
            stem = _IMAGE_AFFIX.sub("", _AFFIX.sub("", file.stem)).lower()
            (masks if is_mask else images)[layout.part_of(folder), stem].append(file)
    pairs = {}
    for key in images.keys() & masks.keys():
        for image in images[key]:
            pairs[image] = _choose(image, masks[key], root)
    if len(set(pairs.values())) < len(pairs):
        shared = next(found for key, found in images.items() if len(found) > 1 and key in masks)
        raise wb.DataError(f"{listed(shared)} would share one mask. Give each a name of its own.")
    return dict(sorted(pairs.items()))


def _holds_masks(folder: Path) -> bool:
    """The innermost telling name decides, as in segmentation/images or masks/train."""
    telling = (
        name for name in reversed(folder.parts) if _FOLDER.search(name) or _IMAGES.search(name)
    )
    return bool(_FOLDER.search(next(telling, "")))


def _choose(image: Path, masks: list[Path], root: Path) -> Path:
    """Of several, the nearest, and then the one that tells objects apart rather than classes."""

    def rank(mask: Path) -> tuple[int, bool]:
        shared = len(set(image.parents) & set(mask.parents))
        return shared, bool(_BY_OBJECT.search(str(mask.relative_to(root))))

    best = [mask for mask in masks if rank(mask) == max(map(rank, masks))]
    if len(best) > 1:
        raise wb.DataError(f"{image} has {len(best)} masks ({listed(best)}). Keep one.")
    return best[0]


def read_masks(pairs: dict[Path, Path], reading: Reading) -> list[Sample]:
    """One sample for each pair. Such masks name no classes, so every object has the same."""
    samples, label = [], reading.label(UNNAMED)
    for image, mask in pairs.items():
        reading.use(mask)
        ids = _ids(mask, reading)
        samples.append(sample := reading.sample(image, ids.shape))
        sample.instances.extend(_instances(mask, ids, label))
    if any(len(sample.instances) > 1 for sample in samples):
        reading.summary.note(
            "Each value in a mask is taken as one object. If the values are classes, export the "
            "annotations as COCO instead."
        )
        return samples
    reading.summary.note("No mask has two values but 0, so each connected region is one object.")
    for sample, mask in zip(samples, pairs.values(), strict=True):
        if sample.instances:
            regions, _ = ndimage.label(sample.instances[0].mask(), np.ones((3, 3)))
            sample.instances[:] = _instances(mask, regions, label)
    return samples


def _ids(file: Path, reading: Reading) -> np.ndarray:
    """A number for each pixel: its grey, its place in the palette or its colour. 0 is no object."""
    with opened(file) as image:
        is_lossy = file.suffix.lower() not in _LOSSLESS or image.format == "JPEG"
        if len(image.getbands()) > 1:
            colours = np.asarray(image.convert("RGBA"), np.int64)
            is_cut_out = not colours[..., 3].all()  # Then black may be an object's colour.
            ids = (colours[..., :3] @ [65536, 256, 1] + is_cut_out) * (colours[..., 3] > 0)
        else:
            ids = np.array(image, np.int64)
        if image.mode == "P" and ids.max() == _VOID and (ids % _VOID).any():
            reading.summary.note(f"In a palette, {_VOID} marks a border and is no object.")
            ids[ids == _VOID] = 0
    if ids.all():
        raise wb.DataError(
            f"The mask {file} has no pixel of 0, which must be its background. Make that black."
        )
    if is_lossy or _is_blurred(ids):
        raise wb.DataError(
            f"The mask {file} is smoothed or compressed, so its {len(np.unique(ids)):,} values are "
            "not objects. Save it as PNG with one flat value for each, resized by nearest pixel."
        )
    return ids


def _is_blurred(ids: np.ndarray) -> bool:
    """Whether most values fill no square of 2 x 2 pixels, like those along a smoothed edge."""
    corner = ids[1:, 1:]
    is_flat = (corner == ids[:-1, 1:]) & (corner == ids[1:, :-1]) & (corner == ids[:-1, :-1])
    solid = len(np.unique(corner[is_flat]))
    return len(np.unique(ids)) > 2 * solid


def _instances(file: Path, ids: np.ndarray, label: int) -> list[Instance]:
    values = np.unique(ids[ids != 0])
    with naming(file, f"a mask of {len(values):,} objects"):
        check_objects(len(values))
    return [Instance(label, bounds(runs), runs) for runs in (compress(ids == v) for v in values)]
