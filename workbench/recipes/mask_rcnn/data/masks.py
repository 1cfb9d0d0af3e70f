"""PNG masks beside their images, with one value for each object, as in Penn-Fudan."""

import re
from collections import Counter, defaultdict
from itertools import chain, filterfalse
from pathlib import Path
from typing import NamedTuple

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

_Group = tuple[str, ...]  # The folders that a file is in, without those like images and masks.
_ByName = dict[tuple[str | None, str], dict[_Group, list[Path]]]


class _Name(NamedTuple):
    part: str | None
    stem: str
    group: _Group


def pair_masks(root: Path, files: list[Path]) -> dict[Path, list[Path]]:
    """The masks of each image that has any. They share a name, and a part such as train."""
    # A folder named both ways holds masks, as mask_images does, unless that leaves no pairs.
    return _pair(root, files, _FOLDER) or _pair(root, files, _ONLY_MASKS)


def _pair(root: Path, files: list[Path], mask_folder: re.Pattern[str]) -> dict[Path, list[Path]]:
    images: dict[Path, _Name] = {}
    masks: _ByName = defaultdict(lambda: defaultdict(list))
    numbered: _ByName = defaultdict(lambda: defaultdict(list))
    for file in files:
        if file.suffix.lower() in layout.PICTURES:
            folder = file.parent.relative_to(root)
            part, group = layout.part_of(folder), tuple(filterfalse(_is_telling, folder.parts))
            if _AFFIX.search(file.stem) or _holds_masks(folder, mask_folder):
                masks[part, _bare(file.stem)][group].append(file)
            else:
                images[file] = _Name(part, _bare(file.stem), group)
            if found := _NUMBERED.fullmatch(file.stem):
                numbered[part, _bare(found[1])][group].append(file)
    groups = {name.group for name in images.values()}
    pairs: dict[Path, list[Path]] = defaultdict(list)
    for image, name in images.items():
        if candidates := _look_up(masks, name, groups):
            pairs[image].append(_choose(image, candidates, root))
    paired = set(chain(pairs, *pairs.values()))  # Such as a photograph called face_mask_1.jpg.
    for image, name in images.items():
        if more := [file for file in _look_up(numbered, name, groups) if file not in paired]:
            pairs[image] += more
    for mask, count in Counter(chain(*pairs.values())).most_common(1):
        if count > 1:
            shared = listed(image for image in pairs if mask in pairs[image])
            raise wb.DataError(f"{shared} would share one mask. Give each a name of its own.")
    return dict(sorted(pairs.items()))


def _bare(stem: str) -> str:
    return _IMAGE_AFFIX.sub("", _AFFIX.sub("", stem)).lower()


def _look_up(masks: _ByName, name: _Name, groups: set[_Group]) -> list[Path]:
    """The masks in the image's own group, or else those that belong to no other group's images."""
    # One folder of masks may serve all the parts.
    found = masks.get((name.part, name.stem)) or masks.get((None, name.stem), {})
    return found.get(name.group) or [
        mask
        for group in found
        if group not in groups or name.group[: len(group)] == group
        for mask in found[group]
    ]


def _is_telling(name: str) -> bool:
    return bool(_FOLDER.search(name) or _IMAGES.search(name))


def _holds_masks(folder: Path, mask_folder: re.Pattern[str]) -> bool:
    """The innermost telling name decides, as in segmentation/images or masks/train."""
    return bool(mask_folder.search(next(filter(_is_telling, reversed(folder.parts)), "")))


def _choose(image: Path, masks: list[Path], root: Path) -> Path:
    """Of several, the nearest, and then the one that tells objects apart rather than classes."""

    def rank(mask: Path) -> tuple[int, bool]:
        shared = len(set(image.parents) & set(mask.parents))
        return shared, bool(_BY_OBJECT.search(str(mask.relative_to(root))))

    highest = max(map(rank, masks))
    best = [mask for mask in masks if rank(mask) == highest]
    if len(best) > 1:
        raise wb.DataError(
            f"{image} has {len(best)} masks ({listed(best)}). Give each image one mask of its "
            "name, or one for each object, as 7_mask_1.png and 7_mask_2.png for 7.jpg."
        )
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
            found = np.unique(ids[ids != 0]).tolist()
            if len(masks) > 1 or (_NUMBERED.match(mask.stem) and not _NUMBERED.match(image.stem)):
                reading.summary.note("An object with a mask file of its own is kept whole.")
                ids = np.sign(ids) if all(value in _NEARLY_WHITE for value in found) else ids
            else:
                values[mask] = found
            objects[mask] = _instances(mask, ids, label)
        if _is_union(objects[masks[0]], [*chain(*map(objects.__getitem__, masks[1:]))]):
            why = "the same objects as in the numbered masks"
            reading.summary.leave_out(why, masks[0].relative_to(reading.root))
            objects[masks[0]] = []
    for mask in _binary(values, reading) if values else []:
        whole = np.any([instance.mask() for instance in objects[mask]], axis=0)
        objects[mask] = _instances(mask, ndimage.label(whole, np.ones((3, 3)))[0], label)
    for image, masks in pairs.items():
        samples[image].instances.extend(chain(*(objects[mask] for mask in masks)))
    return list(samples.values())


def _is_union(first: list[Instance], rest: list[Instance]) -> bool:
    if not (first and rest):
        return False
    return np.array_equal(
        *(np.any([each.mask() for each in side], axis=0) for side in (first, rest))
    )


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
