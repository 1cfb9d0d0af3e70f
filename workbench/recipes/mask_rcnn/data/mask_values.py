"""What the values in a mask file mean: the background, a border or an object."""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

import workbench as wb
from workbench.recipes.data.summary import Summary, listed
from workbench.recipes.mask_rcnn.data.pictures import opened

WHITE = 255

_LOSSLESS = (".png", ".bmp", ".tif", ".tiff", ".gif")
_VOC_BORDER = 0xE0E0C0  # The colour of 255 in Pascal VOC's palette.
_MOST = 0.75  # The share of the edge that makes a value the background, black or not.
_SPARE = 2**24  # No colour has it, so it can stand for an object whose own value is 0.


def backgrounds(files: list[Path], root: Path, summary: Summary) -> dict[Path, int]:
    """The value of each mask's background, which is 0 unless the edges show otherwise.

    A close-up may fill most of one mask's edge, so the set as a whole is asked first.
    """
    values, shares, enclosed = {}, {}, set()
    for file in files:
        ids = _values(file, Summary(file))
        edge = _edge(ids)
        found, counts = np.unique(edge[edge != 0], return_counts=True)
        values[file] = int(found[counts.argmax()]) if len(found) else 0
        shares[file] = counts.max(initial=0) / len(edge)
        if shares[file] == 1 and not ids.all():
            enclosed.add(file)
    is_usual = np.mean(list(shares.values())) > _MOST
    inverted = {file for file in files if shares[file] > 0.25} if is_usual else enclosed
    if inverted:
        names = listed(file.relative_to(root) for file in sorted(inverted))
        summary.note(f"The background is not black, and is taken to be the edge's value: {names}.")
    if doubtful := [f.relative_to(root) for f in files if shares[f] > 0.5 and f not in inverted]:
        summary.note(
            f"One object fills most of the edge of {listed(doubtful)}. If that is the background, "
            "make it black."
        )
    return {file: values[file] if file in inverted else 0 for file in files}


def object_ids(file: Path, background: int, summary: Summary) -> np.ndarray:
    """A number for each pixel, which is 0 where there is no object."""
    ids = _values(file, summary)
    if background:
        ids = np.select([ids == background, ids == 0], [0, background], ids)
    if ids.all():
        raise wb.DataError(
            f"The mask {file} has no pixel of 0, which must be its background. Make that black."
        )
    if _is_blurred(ids):
        raise _smoothed(file, ids)
    for value, name in ((WHITE, "255"), (_VOC_BORDER, "Pascal VOC's cream")):
        if _is_border(ids == value, ids):
            summary.note(f"A band of {name} around objects is a border, and no object.")
            ids[ids == value] = 0
    return ids


def _values(file: Path, summary: Summary) -> np.ndarray:
    """Each pixel's grey, colour or place in the palette. Black or transparent is 0."""
    with opened(file) as image:
        if image.mode == "P":
            ids = _indices(image, summary)
        elif (
            image.mode == "F" and ((greys := np.asarray(image)) % 1).any()
        ):  # Such as 1/3, 2/3 and 1.
            ids = np.searchsorted(np.union1d(greys, [0]), greys)
        else:
            ids = _colours(image) if len(image.getbands()) > 1 else np.array(image, np.int64)
        is_lossy = file.suffix.lower() not in _LOSSLESS or image.format == "JPEG"
        if image.mode == "1":
            ids = WHITE * (ids > 0)
    if is_lossy:
        raise _smoothed(file, ids)
    return ids


def _colours(image: Image.Image) -> np.ndarray:
    pixels = np.asarray(image.convert("RGBA"))
    rgb, is_shown = pixels[..., :3], pixels[..., 3] > 0
    ids = rgb @ np.array([65536, 256, 1])
    if (rgb == rgb[..., :1]).all():
        ids %= 256  # Greys have the same values however they were saved.
    if not is_shown.all():  # Then black may be an object's colour.
        ids[ids == 0] = _SPARE
    return ids * is_shown


def _indices(image: Image.Image, summary: Summary) -> np.ndarray:
    """Labelling tools put the background first in a palette, and image editors put it anywhere."""
    ids, is_blank = np.array(image, np.int64), _colours(image) == 0
    is_first = ids == 0
    if is_blank.any() and not is_blank[is_first].any() and _edge(is_first).mean() <= _MOST:
        return np.select([is_blank, is_first], [0, _SPARE], ids)
    if ids.max() == WHITE and (ids % WHITE).any():
        summary.note(f"In a palette, {WHITE} marks a border and is no object.")
        ids[ids == WHITE] = 0
    return ids


def _edge(pixels: np.ndarray) -> np.ndarray:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def _is_border(band: np.ndarray, ids: np.ndarray) -> bool:
    """Whether these pixels are a thin band along most of the outline of the other objects."""
    if not band.any() or not (others := (ids != 0) & ~band).any():
        return False
    outline = ndimage.binary_dilation(others) & ~others
    core = ndimage.binary_erosion(band, iterations=3)
    # A speck of another value inside a thin object is surrounded too.
    is_around = band[outline].mean() > 0.5 and outline.sum() > band.sum() / 20
    return bool(is_around and core.sum() < band.sum() / 2)


def _is_blurred(ids: np.ndarray) -> bool:
    """Whether most values fill no square of 2 x 2 pixels, like those along a smoothed edge."""
    corner = ids[1:, 1:]
    is_flat = (corner == ids[:-1, 1:]) & (corner == ids[1:, :-1]) & (corner == ids[:-1, :-1])
    solid = len(np.unique(corner[is_flat]))
    return len(np.unique(ids)) > 2 * solid


def _smoothed(file: Path, ids: np.ndarray) -> wb.DataError:
    return wb.DataError(
        f"The mask {file} is smoothed or compressed, so its {len(np.unique(ids)):,} values are "
        "not objects. Save it as PNG with one flat value for each, resized by nearest pixel."
    )
