"""PNG masks beside their images, with one value for each object, as in Penn-Fudan."""

import re
from collections import Counter, defaultdict
from itertools import chain
from pathlib import Path

import numpy as np
from scipy import ndimage

import workbench as wb
from workbench.recipes.data.summary import listed
from workbench.recipes.mask_rcnn.data import layout
from workbench.recipes.mask_rcnn.data.mask_values import WHITE, backgrounds, object_ids
from workbench.recipes.mask_rcnn.data.reading import UNNAMED, Reading, check_objects, naming
from workbench.recipes.mask_rcnn.data.samples import Instance, Sample, bounds, compress

_WORDS = "masks?|seg|segmentation|labels?|gt|instances?"
_AFFIX = re.compile(rf"[-_. ]({_WORDS})$|^({_WORDS})[-_. ]", re.IGNORECASE)
_IMAGE_AFFIX = re.compile(r"[-_. ](image|img)$|^(image|img)[-_. ]", re.IGNORECASE)
_NUMBERED = re.compile(r"(.+)[-_. ]mask[-_. ]?\d+", re.IGNORECASE)  # One file for each object.
_FOLDER = re.compile(r"mask|label|annot|seg|instance|ground.?truth|\bgt\b", re.IGNORECASE)
_IMAGES = re.compile("image|img|photo|picture", re.IGNORECASE)
_ONLY_MASKS = re.compile(f"^(?!.*({_IMAGES.pattern})).*({_FOLDER.pattern})|mask", re.IGNORECASE)
_BY_OBJECT = re.compile("object|instance", re.IGNORECASE)
_NEARLY_WHITE = range(250, 256)

_ByName = dict[tuple[str | None, str], list[Path]]


def pair_masks(root: Path, files: list[Path]) -> dict[Path, list[Path]]:
    """The masks of each image that has any. They share a name, and a part such as train."""
    # A folder named both ways holds masks, as mask_images does, unless that leaves no pairs.
    return _pair(root, files, _FOLDER) or _pair(root, files, _ONLY_MASKS)


def _pair(root: Path, files: list[Path], mask_folder: re.Pattern[str]) -> dict[Path, list[Path]]:
    images: _ByName = defaultdict(list)
    masks: _ByName = defaultdict(list)
    for file in files:
        if file.suffix.lower() in layout.PICTURES:
            folder = file.parent.relative_to(root)
            is_mask = _AFFIX.search(file.stem) or _holds_masks(folder, mask_folder)
            stem = _IMAGE_AFFIX.sub("", _AFFIX.sub("", file.stem)).lower()
            (masks if is_mask else images)[layout.part_of(folder), stem].append(file)
    pairs: dict[Path, list[Path]] = {}
    for (part, stem), found in images.items():
        # One folder of masks may serve all the parts.
        if candidates := masks.get((part, stem)) or masks.get((None, stem)):
            pairs |= {image: [_choose(image, candidates, root)] for image in found}
    paired = set(chain(pairs, *pairs.values()))  # Such as a photograph called face_mask_1.jpg.
    for (part, stem), found in [*masks.items(), *images.items()]:
        if numbered := _NUMBERED.fullmatch(stem):
            for image in images.get((part, _IMAGE_AFFIX.sub("", numbered[1])), []):
                if more := [file for file in found if file not in paired]:
                    pairs.setdefault(image, []).extend(more)
    for mask, count in Counter(chain(*pairs.values())).most_common(1):
        if count > 1:
            shared = listed(image for image in pairs if mask in pairs[image])
            raise wb.DataError(f"{shared} would share one mask. Give each a name of its own.")
    return dict(sorted(pairs.items()))


def _holds_masks(folder: Path, mask_folder: re.Pattern[str]) -> bool:
    """The innermost telling name decides, as in segmentation/images or masks/train."""
    telling = (
        name for name in reversed(folder.parts) if _FOLDER.search(name) or _IMAGES.search(name)
    )
    return bool(mask_folder.search(next(telling, "")))


def _choose(image: Path, masks: list[Path], root: Path) -> Path:
    """Of several, the nearest, and then the one that tells objects apart rather than classes."""

    def rank(mask: Path) -> tuple[int, bool]:
        shared = len(set(image.parents) & set(mask.parents))
        return shared, bool(_BY_OBJECT.search(str(mask.relative_to(root))))

    best = [mask for mask in masks if rank(mask) == max(map(rank, masks))]
    if len(best) > 1:
        raise wb.DataError(f"{image} has {len(best)} masks ({listed(best)}). Keep one.")
    return best[0]


def read_masks(pairs: dict[Path, list[Path]], reading: Reading) -> list[Sample]:
    """One sample for each image. Such masks name no classes, so every object has the same."""
    samples, objects, values, label = {}, {}, {}, reading.label(UNNAMED)
    background = backgrounds(list(chain(*pairs.values())), reading.root, reading.summary)
    for image, masks in pairs.items():
        for mask in masks:
            reading.use(mask)
            ids = object_ids(mask, background[mask], reading.summary)
            if image not in samples:
                samples[image], shape = reading.sample(image, ids.shape), ids.shape
            if ids.shape != shape:
                raise wb.DataError(f"{mask} and {masks[0]} differ in size. Save them alike.")
            objects[mask] = _instances(mask, ids, label)
            if len(masks) > 1 or (_NUMBERED.match(mask.stem) and not _NUMBERED.match(image.stem)):
                reading.summary.note("An object with a mask file of its own is kept whole.")
            else:
                values[mask] = np.unique(ids[ids != 0]).tolist()
    for mask in _binary(values, reading) if values else []:
        whole = np.any([instance.mask() for instance in objects[mask]], axis=0)
        objects[mask] = _instances(mask, ndimage.label(whole, np.ones((3, 3)))[0], label)
    for image, masks in pairs.items():
        samples[image].instances.extend(chain(*(objects[mask] for mask in masks)))
    return list(samples.values())


def _binary(values: dict[Path, list[int]], reading: Reading) -> list[Path]:
    """The masks that only tell objects from the background, and not from each other."""
    single = [mask for mask, found in values.items() if len(found) == 1]
    several = [mask for mask, found in values.items() if len(found) > 1]
    if not several:
        reading.summary.note(
            "No mask has two values but 0, so each connected region is one object."
        )
        return single
    names = listed(mask.relative_to(reading.root) for mask in several)
    if sum(values[mask] == [WHITE] for mask in single) > len(several):
        reading.summary.note(
            "Most masks are black and white, so each connected region is one object. In the rest, "
            f"each value is, unless all are nearly white: {names}."
        )
        return single + [m for m in several if all(v in _NEARLY_WHITE for v in values[m])]
    reading.summary.note(
        "Each value in a mask is taken as one object. If the values are classes, export the "
        "annotations as COCO instead."
    )
    if len(single) > 2 * len(several):
        reading.summary.note(
            f"Few masks have several values: {names}. If those are slips, correct them, and each "
            "connected region will be one object."
        )
    return []


def _instances(file: Path, ids: np.ndarray, label: int) -> list[Instance]:
    values = np.unique(ids[ids != 0])
    with naming(file, f"a mask of {len(values):,} objects"):
        check_objects(len(values))
    return [Instance(label, bounds(runs), runs) for runs in (compress(ids == v) for v in values)]
